"""What only large kernels do: several vectors a step, streaming stores, and sharing among threads."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile
from tcompile.codegen import backends
from tcompile.codegen.c import schedule as c_schedule


def places(xp, count, below):
    return xp.tensor(np.random.default_rng(0).integers(-below, below, count))


PROGRAMS = {  # of a matrix
    "gate": lambda xp, x: x.tanh() * x.sigmoid().log1p(),
    "softmax": lambda xp, x: x.masked_fill(x < -1, -1e4).softmax(-1),
    "columns": lambda xp, x: x.exp().sum(0),
    "middle": lambda xp, x: x.view(2, 3, -1).log_softmax(1),
    "long middle": lambda xp, x: x.view(1, -1, 3).repeat(2, 1, 11).exp().mean(1),
    "short rows": lambda xp, x: x.view(-1, 6).softmax(-1),
    "halves": lambda xp, x: xp.cat([x.erf(), x.flip(0).tanh()], 1),
    "pairs": lambda xp, x: x.view(-1, 2)[:, 0].tanh() * x.view(-1, 2)[:, 1].exp(),
    "transposed": lambda xp, x: x.view(-1, 6).t().reshape(x.shape).tanh().exp() + x,
    "rows": lambda xp, x: x[places(xp, 50, 6)].tanh(),
    "elements": lambda xp, x: x[:, places(xp, 140, 32)].exp(),
}


@pytest.fixture
def as_if_large(monkeypatch):
    for threshold in ("WORTH_OVERLAPPING", "TASK_COST"):
        monkeypatch.setattr(c_schedule, threshold, 1)
    tiny_caches = replace(backends.this_processor(), second_cache=1, last_cache=1)
    monkeypatch.setattr(backends, "this_processor", lambda: tiny_caches)
    monkeypatch.setattr(backends, "remembered", lambda folder, nodes, roles, run, options: run())
    threads = tcompile.get_num_threads()
    yield
    tcompile.set_num_threads(threads)


CASES = [
    (name, width, dtype, dynamic)
    for name in PROGRAMS
    for width, dtype, dynamic in [
        (307, "float32", False),
        (64, "float32", False),
        (290, "float32", True),
        (141, "bfloat16", True),
        (139, "float16", False),
    ]
]


@pytest.mark.parametrize("case", sampled(CASES, every=9))
def test_values_are_right_and_the_same_on_any_number_of_threads(case, as_if_large):
    name, width, dtype, dynamic = case

    def step(xp, fn, exact=False):
        x = normal(xp, 6, width, dtype=dtype)
        x = (x.double() if exact else x).requires_grad_()
        out = fn(xp, x)
        seed = normal(xp, *out.shape, dtype=dtype).to(x.dtype)
        return [t.to(getattr(xp, dtype)) for t in (out, *xp.autograd.grad(out, x, seed))]

    compiled = tcompile.compile(PROGRAMS[name], backend="c", dynamic=dynamic)
    tcompile.set_num_threads(1)
    alone = step(tcompile, compiled)
    assert_same(alone, step(torch, PROGRAMS[name], exact=True))
    tcompile.set_num_threads(3)
    assert all(map(tcompile.equal, step(tcompile, compiled), alone))


@pytest.mark.parametrize("transposed", [False, True])
def test_random_values_are_eagers(transposed, as_if_large):
    def fn(x):
        noise = tcompile.rand(x.shape[::-1]).t() if transposed else tcompile.rand_like(x)
        return noise * x

    x, drawn = normal(tcompile, 5, 141), []
    with tcompile.random.fork_rng():
        for each in (fn, tcompile.compile(fn, backend="c")):
            tcompile.manual_seed(1)
            drawn.append(each(x))
    assert tcompile.equal(*drawn)


def test_a_bad_index_is_reported_when_threads_share_the_destination(as_if_large):
    tcompile.set_num_threads(3)
    add = tcompile.compile(lambda rows, x: tcompile.zeros(5, 32).index_add(0, rows, x), backend="c")
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        add(tcompile.tensor([4, 5, 0]), tcompile.ones(3, 32))


def forward_kernels(fn, *args, **options):
    return tcompile.explain(fn, *args, target="cpu", **options).to_dict()["graphs"][0]["forward"]


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_reduction_without_a_divisor_goes_in_pieces(dynamic, backend):
    def fn(x):
        return x.exp().sum(), x.amax(), (x > 4).any(), x.argmin()

    compiled = tcompile.compile(fn, backend=backend, dynamic=dynamic)
    with counted() as rise:
        for size in (70_001, 81_920, 81_921, 81_922, 1100, 5) if dynamic else (70_001,):
            x = normal(tcompile, size)
            x[-1] = 9
            assert_same(compiled(x), fn(x))
    assert rise["graphs_compiled"] == 1 + dynamic  # only the last is too short for pieces
    first = forward_kernels(tcompile.sum, tcompile.ones(70_001), dynamic=dynamic)[0]
    assert first["bytes_written"] > 16 * 4


def test_resampling_computes_its_indices_once():
    def fn(x):
        return tcompile.nn.functional.interpolate(x, scale_factor=1.5)

    x = normal(tcompile, 4, 8, 12, 12, grad=True)
    assert not any(k["bytes_read"] and "minimum" in k["source"] for k in forward_kernels(fn, x))
    got, expected = tcompile.compile(fn, backend="c")(x), fn(x)
    assert_same(*([y, tcompile.autograd.grad(y, x, y)] for y in (got, expected)))
