"""Small kernels move through a plan to share launches, and an embedding's gradient stays compact."""

from unittest.mock import patch
from uuid import uuid4

import pytest
import torch
from support import assert_same, normal

import tcompile as tc
import tcompile.nn.functional as F
from tcompile.codegen import planner
from tcompile.passes import scatters


def planned(fn, *args):
    with patch("tcompile.report.describe.has_triton", lambda: False):
        (graph,) = tc.explain(fn, *args, target="sm_90").to_dict()["graphs"]
    return graph


def meta(*shape, dtype=tc.float32, grad=True):
    return tc.empty(shape, dtype=dtype, device="meta").requires_grad_(grad)


def layers(x, *weights):
    for w, b in zip(weights[::2], weights[1::2]):
        x = ((x @ w.to(x.dtype)) * b.to(x.dtype)).softmax(-1)
    return x


def test_casts_of_weights_and_the_ends_of_column_sums_share_launches():
    weights = [meta(*shape) for shape in [(2048, 2048), (2048,)] * 6]
    graph = planned(layers, meta(8192, 2048, dtype=tc.bfloat16), *weights)
    forward, backward = ([k["name"] for k in graph[half]] for half in ("forward", "backward"))
    assert forward[0] == "bundle_of_6" and len(forward) == 1 + 6 * 2
    assert len(backward) <= 6 * 3 + 2


@pytest.mark.parametrize("grad", [False, True])
def test_gathering_never_raises_the_peak(monkeypatch, grad):
    """Without a backward, each cast is let go after its matmul."""
    weights = [meta(*shape, grad=grad) for shape in [(2048, 2048), (2048,)] * 6]
    args = meta(512, 2048, dtype=tc.bfloat16, grad=grad), *weights
    peak = planned(layers, *args)["peak_bytes"]
    monkeypatch.setattr(planner, "gathered", lambda steps, *rest: steps)
    assert peak <= planned(layers, *args)["peak_bytes"]


def test_gathered_kernels_give_pytorchs_values(anywhere):
    def step(xp):
        def fn(x, *weights):
            leaves = [w.detach().requires_grad_() for w in weights]
            grads = xp.autograd.grad(layers(x, *leaves).square().sum(), leaves)
            for w, grad in zip(weights[1::2], grads[1::2]):
                w.sub_(grad)
            return grads

        return fn

    shapes = [(80, 24), *[(24, 24), (24,)] * 3]
    ours, theirs = ([normal(xp, *s, seed=n) for n, s in enumerate(shapes)] for xp in (tc, torch))
    got = tc.compile(step(tc), backend="triton")(*ours)
    assert_same((got, ours), (step(torch)(*theirs), theirs), 1e-4)


@pytest.mark.parametrize(("dtype", "passes"), [(tc.bfloat16, 2.5), (tc.float32, 2.3)])
def test_a_tied_embeddings_gradient_is_read_and_written_once(dtype, passes):
    weight, ids = meta(50304, 768, dtype=dtype), meta(1024, dtype=tc.int64, grad=False)
    backward = planned(lambda w, ids: (F.embedding(ids, w), w.sin()), weight, ids)["backward"]
    assert sum(k["bytes_written"] for k in backward) < 1.2 * weight.nbytes
    assert sum(k["bytes_read"] for k in backward) < passes * weight.nbytes


@pytest.mark.one_in(2)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compact_scatters_give_pytorchs_values(anywhere, monkeypatch, dtype, deterministic):
    def make(xp):
        def fn(weight, ids, grad):
            leaf = weight.detach().requires_grad_()
            results = xp.nn.functional.embedding(ids, leaf, padding_idx=3), leaf * leaf
            return xp.autograd.grad(results, leaf, (grad, weight))

        return fn

    compacted, compact = [], scatters._compact
    monkeypatch.setattr(scatters, "_pays", lambda *arguments: True)
    monkeypatch.setattr(scatters, "_compact", lambda *a: compacted.append(a) or compact(*a))
    monkeypatch.setattr("tcompile.runtime.memo.compiler_version", lambda: uuid4().hex)
    compiled = tc.compile(make(tc), backend="triton", dynamic=True)
    tc.use_deterministic_algorithms(deterministic)
    try:
        for ids in ([[0, 7, 7], [49, 3, 7]], [[5, 5, 5, 5], [1, 0, 1, 5], [2, 2, 48, 3]]):
            ours, theirs = ([normal(xp, 50, 40, dtype=dtype), xp.tensor(ids)] for xp in (tc, torch))
            for xp, args in ((tc, ours), (torch, theirs)):
                args.append(normal(xp, *args[1].shape, 40, dtype=dtype))
                args[2][0, 0, 0] = float("nan")
            assert_same(compiled(*ours), make(torch)(*theirs))
    finally:
        tc.use_deterministic_algorithms(False)
    assert compacted
