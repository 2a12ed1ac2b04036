"""Half types: an operator and its derivative work in float32, and round once."""

import numpy as np
import pytest
import torch
from support import assert_same, dtype_name, normal, sampled, to_array
from table import gather
from test_table import tensors_in

import tcompile as tc

ROWS = [row for row in gather()[0] if row.half and "sort" not in row.code]  # ties are new in half


def outcome(row, xp, dtype):
    """The floating results and the gradients, from inputs that float16 holds exactly."""
    inputs = [
        x.detach().to(getattr(xp, dtype)).requires_grad_(x.requires_grad)
        if dtype_name(x) == "float16"
        else x
        for x in row.arguments(xp, "float16", 32)
    ]
    results = [y for y in tensors_in(row.function(xp)(*inputs)) if y.is_floating_point()]
    roots, trained = ([x for x in xs if x.requires_grad] for xs in (results, inputs))
    if roots and trained and row.order:
        seeds = [normal(xp, *y.shape, dtype="float16").to(y.dtype) for y in roots]
        grads = xp.autograd.grad(roots, trained, seeds, allow_unused=True)
        results += [xp.zeros_like(x) if g is None else g for g, x in zip(grads, trained)]
    return [to_array(x).astype(np.float64) for x in results]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", sampled(ROWS, 3))
def test_the_error_is_at_most_twice_pytorchs(row):
    try:
        exact, theirs = (outcome(row, torch, dtype) for dtype in ("float64", "float16"))
    except (RuntimeError, IndexError, ValueError):
        pytest.skip("PyTorch cannot run this row in float16, or at this size")
    for true, their, our in zip(exact, theirs, outcome(row, tc, "float16"), strict=True):
        finite = np.isfinite(true) & np.isfinite(their)
        our_error, their_error, size = (
            np.linalg.norm(x[finite]) for x in (our - true, their - true, true)
        )
        assert our_error <= max(2 * their_error, 2.0**-10 * size, 1e-6)


def ties(x):
    return x.new_ones(70_000) * x[0]


def slots(x):
    return x.new_zeros(70_000).long()


# In each, some step on the way is too large or too small for float16, and the result is not.
BEYOND_THE_RANGE = {
    "count": lambda xp, x: (x.sum() * 4096) / xp.tensor(100_000),
    "scale": lambda xp, x: xp.tensor(2.0**17) * (x / 64) / 64,
    "small scale": lambda xp, x: (x / 4096) / xp.tensor(2.0**-26).double() / 4096,
    "shift": lambda xp, x: (x + 60_000) - xp.tensor(70_000.0),
    "alpha": lambda xp, x: xp.add(x - 60_000, x * 0 + 40_000, alpha=2),
    "addcmul": lambda xp, x: x.addcmul(x + 1024, x / 1024, value=128) / 64,
    "addcdiv": lambda xp, x: x.addcdiv(x / 4096, x.new_full((3,), 2.0**-14), value=2.0**-14),
    "lerp": lambda xp, x: (x * 16 - 60_000).lerp(x + 40_000, 0.25),
    "round": lambda xp, x: (x * 512).round(decimals=3),
    "addmm": lambda xp, x: x.addmm(x[None] * 512, x.expand(3, 3) * 512, alpha=2.0**-10),
    "addmv": lambda xp, x: x.addmv(x.expand(3, 3) * 512, x * 512, alpha=2.0**-10),
    "addr": lambda xp, x: x.addr(x * 512, x * 512, alpha=2.0**-10),
    "atan2": lambda xp, x: xp.atan2(x * 512, x.flip(0) * 512) * 64,
    "rsqrt": lambda xp, x: (x / 8192).rsqrt() / 1024,
    "amax": lambda xp, x: ties(x).amax() * 4096,
    "median": lambda xp, x: ties(x).median() * 4096,
    "scatter mean": lambda xp, x: x.scatter_reduce(0, slots(x), ties(x), "mean") * 4096,
    "scatter amax": lambda xp, x: x.scatter_reduce(0, slots(x), ties(x), "amax") * 4096,
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("backend", [None, "c", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", BEYOND_THE_RANGE)
def test_counts_scales_and_sums_are_float32(name, backend):
    def step(xp, function, dtype):
        x = xp.tensor([1.0, 0.5, 2.0], dtype=dtype, requires_grad=True)
        y = function(xp, x)
        assert xp is torch or y.dtype is dtype
        return [t.detach().double() for t in (y, *xp.autograd.grad(y, x, xp.ones_like(y)))]

    function = BEYOND_THE_RANGE[name]
    ours = tc.compile(function, backend=backend) if backend else function
    assert_same(step(tc, ours, tc.float16), step(torch, function, torch.float64), 4e-3)


def test_the_gradient_of_a_float32_scale_is_summed_in_float32():
    scale = tc.tensor(2.0, requires_grad=True)
    y = tc.ones(70_000).half() * scale
    y.backward(tc.ones_like(y))
    assert scale.grad.item() == 70_000


@pytest.mark.parametrize("compile", [lambda f: f, tc.compile], ids=["eager", "compiled"])
def test_what_is_saved_stays_half(compile):
    def function(a, b):
        return a.addcmul(a, b, value=2).lerp(b, a).tanh().sigmoid().rsqrt().addcdiv(a, b) ** 3

    saved, operands = [], [normal(tc, 9, seed=n, dtype="bfloat16", grad=True) for n in range(2)]
    with tc.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        compile(function)(*operands)
    assert set(saved) == {tc.bfloat16}


@pytest.mark.parametrize("backend", [None, "c", "triton"])
def test_attention_with_values_that_share_an_offset(backend):
    def query_gradient(xp, attend, dtype):
        q, k, v, g = (normal(xp, 1, 1, 64, 16, seed=n) for n in range(4))
        q, k, v, g = (x.bfloat16().to(dtype) for x in (q / 8, k / 8, v + 200, g + 1))
        return xp.autograd.grad(attend(q.requires_grad_(), k, v), q, g)[0].double()

    ours, theirs = (xp.nn.functional.scaled_dot_product_attention for xp in (tc, torch))
    ours = tc.compile(ours, backend=backend) if backend else ours
    expected = query_gradient(torch, theirs, torch.float64)
    got = query_gradient(tc, ours, tc.bfloat16)
    if backend != "triton":
        return assert_same(got, expected, 2e-2)
    # Like PyTorch's fused attention, it takes each row's mean from the rounded output.
    in_pytorch = query_gradient(torch, theirs, torch.bfloat16)
    assert np.linalg.norm(got.numpy() - expected.numpy()) <= 2 * (in_pytorch - expected).norm()


@pytest.mark.parametrize("columns", [32, 96])
def test_a_scaled_product_multiplies_half_operands(columns, monkeypatch):
    def function(c, a, b):
        return c.addmm(a, b, alpha=0.3)

    monkeypatch.setattr(tc.config, "libraries", False, raising=False)
    shapes = (512, columns), (512, 256), (256, columns)
    operands = [normal(tc, *shape, dtype="float16") for shape in shapes]
    (kernel,) = tc.explain(function, *operands).to_dict()["graphs"][0]["forward"]
    assert "tl.dot(left, right, product0)" in kernel["source"]
    expected = function(*[normal(torch, *shape, dtype="float16").double() for shape in shapes])
    assert_same(tc.compile(function, backend="triton")(*operands), expected.half(), 5e-4)
