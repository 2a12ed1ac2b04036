"""Groups that do the same work share a kernel, and those that only look alike do not."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import tcompile as tc
from tcompile.codegen.targets import TARGETS
from tcompile.report import describe
from tcompile.schedule import fusion, steps
from tcompile.schedule.kernel import Kernel
from tcompile.schedule.outline import OutlineCache

GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt.py"))["GPT"]


def explain_gpt(layers, target, **options):
    with tc.device("meta"):
        model, ids = GPT(layers, vocabulary=512).bfloat16(), tc.zeros(4, 256, dtype=tc.int64)
    return tc.explain(model, ids, ids.clone(), target=target, **options).to_dict()


@pytest.fixture(autouse=True)
def no_binaries(monkeypatch):
    monkeypatch.setattr(describe, "has_triton", lambda: False)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("target, backend", [("sm_90", "triton"), ("cpu", "c")])
def test_more_layers_lower_and_print_no_more_kernels(target, backend, monkeypatch):
    calls = []

    def counting(function):
        return lambda *args: calls.append(function) or function(*args)

    for module in (fusion, steps):
        monkeypatch.setattr(module, "lower", counting(module.lower))
    real = TARGETS[backend]

    def print_and_count(step, *rest):
        if isinstance(step.job, Kernel):
            calls.append(step.job)
        return real.print(step, *rest)

    monkeypatch.setitem(TARGETS, backend, replace(real, print=print_and_count))
    counts = []
    for layers in (3, 6):
        calls.clear()
        explain_gpt(layers, target)
        counts.append(len(calls))
    assert 0 < counts[1] == counts[0]


@pytest.mark.one_in(4)
@pytest.mark.parametrize("target, dynamic", [("sm_90", True), ("gfx942", False), ("cpu", False)])
def test_sharing_changes_no_plan(target, dynamic, monkeypatch):
    shared = explain_gpt(3, target, dynamic=dynamic)
    get = OutlineCache.get
    monkeypatch.setattr(OutlineCache, "get", lambda _, *args: get(OutlineCache(), *args))
    assert explain_gpt(3, target, dynamic=dynamic) == shared


def look_alikes(xs):
    """One line of code for all, so that only the work tells the groups apart."""
    a, b, c, d, e, f, g, h, i, j, wide, narrow = xs
    operands = [
        (a, b, 0.0),
        (c, d, -0.0),  # another constant
        (e, e, 0.0),  # one buffer twice
        (f, g.T, 0.0),  # another view
        (h, wide, 0.0),  # other strides
        (i, narrow, 0.0),  # another dtype
        (j, j[:1], 0.0),  # broadcast
    ]
    inner = [x * y + 1 / (x * x * number) for x, y, number in operands]
    return [(x * y).sum(1) for x, y, _ in operands] + inner


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_groups_that_differ_in_one_thing_get_their_own_kernels(backend):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((6, 6)) for _ in range(10)]
    arrays += [rng.standard_normal((6, 12))[:, ::2], rng.standard_normal((6, 6), np.float32)]
    wanted = look_alikes([torch.from_numpy(x) for x in arrays])
    got = tc.compile(look_alikes, backend=backend)([tc.from_numpy(x) for x in arrays])
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-12)


def test_a_buffer_is_overwritten_only_in_the_layers_where_it_dies():
    def layers(x, weights):
        kept = []
        for number, weight in enumerate(weights):
            y = (x @ weight).cumsum(1)
            kept += [y] * (number % 2)
            x = y.tanh()
        return [x, *kept]

    rng = np.random.default_rng(0)
    x, *weights = (rng.standard_normal(shape) / 8 for shape in [(4096, 16), *[(16, 16)] * 5])
    wanted = layers(torch.from_numpy(x), map(torch.from_numpy, weights))
    got = tc.compile(layers)(tc.from_numpy(x), list(map(tc.from_numpy, weights)))
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)
