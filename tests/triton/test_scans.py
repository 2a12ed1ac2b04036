"""Scans inside fused kernels: their values against PyTorch's, and their launches and bytes."""

import random
from math import inf, nan

import numpy as np
import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile

SCANS = {
    "cumsum": lambda x, dim: x.cumsum(dim),
    "cumprod": lambda x, dim: (1 + x / 16).cumprod(dim),
    "logcumsumexp": lambda x, dim: x.logcumsumexp(dim),
    "reversed": lambda x, dim: x.flip(dim).cumsum(dim).flip(dim),
}
# Held in registers and swept, with whole and ragged ends, along inner and outer dimensions.
SHAPES = [((3, 37), 1), ((2, 4500), 1), ((2, 70, 35), 1), ((4096,), 0), ((40, 3), 0), ((70, 3), 1)]


@pytest.fixture(params=["numpy", "c", "triton", "gpu"])
def backend(request):
    """For `gpu`, the compiled PTX runs."""
    if request.param == "gpu":
        request.getfixturevalue("cuda")
    return request.param


def with_gradients(fn, backend, make, **options):
    """Ours, compiled, and PyTorch's."""
    results = []
    for xp in (tcompile, torch):
        device = "cuda" if backend == "gpu" and xp is tcompile else "cpu"
        run = fn
        if xp is tcompile:
            named = "auto" if backend == "gpu" else backend
            run = tcompile.compile(fn, backend=named, fullgraph=True, **options)
        leaves = [x.to(device).requires_grad_() for x in make(xp)]
        with counted() as rise:
            out = run(*leaves)
            seed = normal(xp, *out.shape, seed=9).to(out.dtype).to(device)
            results.append((out, xp.autograd.grad(out, leaves, seed)))
        assert rise["fallbacks"] == 0 or backend == "numpy"
    return results


@pytest.mark.parametrize(
    "case", sampled([(name, *shape) for shape in SHAPES for name in SCANS], every=20)
)
def test_fused_scans_equal_pytorch(backend, case):
    name, shape, dim = case

    def fn(x, y):
        return (SCANS[name](x * y, dim) / 64).tanh() * y

    def make(xp):
        return normal(xp, *shape), normal(xp, *shape, seed=1)

    assert_same(*with_gradients(fn, backend, make))


NEIGHBOURS = {
    "normalised": lambda x, b: (c := x.exp().cumsum(-1)) / c.sum(-1, keepdim=True) * b,
    "of a softmax": lambda x, b: (x + b).softmax(-1).cumsum(-1),
    "twice": lambda x, b: (x + b).cumsum(-1).cumsum(-1),
    "both ways": lambda x, b: (x * b).cumsum(-1).flip(-1).cumsum(-1).flip(-1),
    "two dimensions": lambda x, b: (x * b).cumsum(0).cumsum(1) + x.cumsum(2),
    "of a broadcast": lambda x, b: x[..., :1].expand(x.shape).cumsum(-1) + b.cumsum(0),
    "split rows": lambda x, b: (x * b).transpose(0, 1).flatten(1).logcumsumexp(1),
    "summed across": lambda x, b: (x + b).cumsum(1).square().sum(-1),
    "exclusive": lambda x, b: (x + b).sigmoid().cumprod(1)[:, :-1] * x[:, 1:],
}


@pytest.mark.parametrize(
    "case", sampled([(n, w) for w in (21, 2100) for n in NEIGHBOURS], every=18)
)
def test_scans_beside_other_work(backend, case):
    name, width = case

    def make(xp):
        return normal(xp, 2, 3, width), normal(xp, width)

    assert_same(*with_gradients(NEIGHBOURS[name], backend, make))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dim", sampled([1, 0], every=2))
@pytest.mark.parametrize("name", ["cumprod", "logcumsumexp"])
def test_zeros_and_infinities(backend, name, dim):
    rows = [[2, 0, 3, 4, 5], [0, 2, 0, 3, 0], [2, 3, 4, 5, 0], [inf, 1, 2, 3, 4], [1, nan, 2, 3, 4]]
    if name == "logcumsumexp":
        rows += [[-inf, -inf, 1, 2, -inf], [1, inf, 2, inf, 3], [-110, -111, 0, 100, 3]]

    def make(xp):
        return [xp.tensor(rows).transpose(dim, 1).contiguous()]

    assert_same(*with_gradients(lambda x: getattr(x, name)(dim), backend, make))


def test_a_zero_stays_zero_before_factors_that_would_overflow(backend):
    (out, (grad,)), expected = with_gradients(
        lambda x: x.cumprod(0), backend, lambda xp: [xp.arange(3000.0) % 2000]
    )
    # The first gradient does overflow.
    assert_same((out, grad[1:]), (expected[0], expected[1][0][1:]))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", ["cumsum", "logcumsumexp"])
def test_long_rows_do_not_drift(backend, name):
    values = np.random.default_rng(0).random(60_000, np.float32)

    def make(xp):
        return [xp.tensor(values, dtype=xp.float32 if xp is tcompile else xp.float64)]

    (out, (grad,)), expected = with_gradients(lambda x: getattr(x, name)(0), backend, make)
    np.testing.assert_allclose(out.detach().cpu().numpy(), expected[0].detach(), rtol=2e-7)
    assert_same(grad.cpu().double(), expected[1][0], tolerance=2e-6)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("dim", [0, 1])
def test_one_graph_serves_every_length(backend, dim):
    def fn(x):
        return sum(scan(x, dim).tanh() for scan in SCANS.values())

    compiled = tcompile.compile(fn, backend=backend, dynamic=True, fullgraph=True)
    with counted() as rise:
        for shape in ((5, 40), (37, 9), (6, 131)):
            x, theirs = (normal(xp, *shape, grad=True) for xp in (tcompile, torch))
            got, expected = compiled(x), fn(theirs)
            got.square().sum().backward(), expected.square().sum().backward()
            assert_same((got, x.grad), (expected, theirs.grad))
    assert rise["graphs_compiled"] == 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["cumprod", "logcumsumexp"])
def test_higher_derivatives_hold_at_zeros(name, compiled):
    def slope(x):
        out = getattr(x, name)(0)
        return tcompile.autograd.grad((out * weights).sum(), x, create_graph=True)[0]

    weights = tcompile.tensor([1.0, 0.0, -2.0, 3.0, 0.5], dtype=tcompile.float64)
    x = tcompile.tensor([0.5, 0.0, 0.0, -2.0, 0.0], dtype=tcompile.float64, requires_grad=True)
    assert tcompile.autograd.gradcheck(tcompile.compile(slope) if compiled else slope, (x,))
    assert compiled or tcompile.autograd.gradgradcheck(slope, (x,))


# Tensors read and written. The forward also saves the scan's result, and the backward reads that.
TRAFFIC = {"forward": (2, 2), "backward": (4, 2)}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("shape", [(512, 8192), (8, 512, 1024)])
@pytest.mark.parametrize("name", SCANS)
def test_each_half_is_one_pass(name, shape, target):
    x, y = (tcompile.empty(shape, device="meta", requires_grad=True) for _ in range(2))
    report = tcompile.explain(lambda x, y: SCANS[name](x * y, 1).tanh() * y, x, y, target=target)
    (graph,) = report.to_dict()["graphs"]
    for half, tensors in TRAFFIC.items():
        (kernel,) = graph[half]
        assert (kernel["bytes_read"], kernel["bytes_written"]) == tuple(
            count * x.nbytes for count in tensors
        )
        assert not kernel["spill_bytes"]


STEPS = (
    *["{x}.cumsum({d})", "(1 + {x}.tanh() / 4).cumprod({d})", "{x}.logcumsumexp({d})"] * 2,
    *("{x}.flip({d}).cumsum({d}).flip({d}, {e})", "{x}.cummax({d})[0]", "{x}.flip({d})"),
    *("{x} * {y}.tanh()", "{x} + {y}", "{x}.softmax({d})", "{x} - {y}.mean({d}, True)"),
    *("{x} * ({y} > 0).cumsum({d})", "{x}.mT.reshape({x}.shape)", "{x}.roll(1, {d})"),
    *("{x}.flatten(1).cumsum(1).view({x}.shape)", "{x}.clone().cumsum_({d})", "{x} * b"),
)


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("seed", sampled(range(60), every=31))
def test_random_chains_of_scans(seed, backend):
    rng, names, lines = random.Random(seed), ["a"], []
    shape, favourite = rng.sample([1, 2, 3, 8, 13, 33, 70], 3), rng.randrange(3)
    for number in range(rng.randint(2, 6)):
        d = rng.choice([favourite, favourite, rng.randrange(3)])
        step = rng.choice(STEPS).format(x=names[-1], y=rng.choice(names), d=d, e=(d + 1) % 3)
        lines.append(f"    v{number} = ({step}) / 2")
        names.append(f"v{number}")
    lines.append(f"    return {names[-1]} + {rng.choice(names)} * b")
    scope = {}
    exec("\n".join(["def fn(a, b):", *lines]), scope)

    def make(xp):
        return [normal(xp, *each, dtype="float64") for each in (shape, shape[-1:])]

    assert_same(*with_gradients(scope["fn"], backend, make, dynamic=seed % 3 == 0), floor=1.0)
