"""Quick arithmetic before a rounding to a half type, with the worst errors that NVIDIA allows it."""

import re

import numpy as np
import pytest
import torch
from simulated_gpu import instructions
from support import assert_same, normal, sampled, to_array

import tcompile as tc
from tcompile.utils.checkpoint import checkpoint

F = tc.nn.functional
ULPS = {
    "ex2": 2,
    "div": 2,
    "rcp": 1,
}  # from the PTX manual, as are tanh's bound and the exact cases


def erring(sign):
    def approximate(name, nearest, operand):
        is_exact = ~np.isfinite(nearest) | (nearest == 0) | (operand == 0) | np.isinf(operand)
        if name == "tanh":
            wrong = (nearest * (1 + sign * 2.0**-11)).astype(np.float32)
            return np.where(is_exact | (np.abs(operand) < 2.0**-126), nearest, wrong)
        wrong = nearest
        for _ in range(ULPS.get(name, 0)):
            wrong = np.nextafter(wrong, np.copysign(np.float32(np.inf if sign > 0 else 0), nearest))
        return np.where(is_exact, nearest, wrong)

    return approximate


@pytest.fixture(params=[1, -1], ids=["above", "below"])
def worst_case(request, cuda, monkeypatch):
    monkeypatch.setattr(instructions, "approximate", erring(request.param))


def in_float32(function):
    return lambda xp, x: function(xp, x.to(xp.promote_types(x.dtype, xp.float32))).to(x.dtype)


FUNCTIONS = {
    "silu": lambda xp, x: xp.nn.functional.silu(x),
    "tanh": lambda xp, x: x.tanh(),
    "exp": lambda xp, x: x.exp(),
    "sigmoid": lambda xp, x: x.sigmoid(),
    "gelu": lambda xp, x: xp.nn.functional.gelu(x),
    "gelu_tanh": lambda xp, x: xp.nn.functional.gelu(x, approximate="tanh"),
    "gelu_written_out": lambda xp, x: 0.5 * x * (1 + (0.79788456 * (x + 0.044715 * x**3)).tanh()),
    "softplus": lambda xp, x: xp.nn.functional.softplus(x),
    "mish": lambda xp, x: xp.nn.functional.mish(x),
    "quotients": lambda xp, x: 3 / x + x / 3,
    "one_less_sigmoid": in_float32(lambda xp, x: 1 - x.sigmoid()),
    "one_less_tanh_squared": in_float32(lambda xp, x: 1 - x.tanh() ** 2),
    "exp_less_one": in_float32(lambda xp, x: x.exp() - 1),
    "ratio_less_one": in_float32(lambda xp, x: x / x.abs() - 1),
}
CASES = [(name, dtype) for name in FUNCTIONS for dtype in ("bfloat16", "float16")]


def with_gradient(xp, function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return [
        to_array(y).astype(np.float64) for y in (out, *xp.autograd.grad(out, x, xp.ones_like(out)))
    ]


def largest(values, counts):
    """In each stretch of 128 neighbouring inputs, so that small results count too."""
    return np.where(counts, np.abs(values), 0).reshape(-1, 128).max(1)


@pytest.mark.parametrize("case", sampled(CASES, every=5, ids="-".join))
def test_every_half_value(case, worst_case):
    function, dtype = FUNCTIONS[case[0]], case[1]
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(getattr(torch, dtype))
    x = tc.tensor(to_array(every)).to(getattr(tc, dtype))
    compiled = tc.compile(lambda x: function(tc, x), fullgraph=True)
    got = with_gradient(tc, compiled, x.cuda())
    # A GPU's careful exp is itself good to only two units in the last place, which this one shows.
    eager = with_gradient(
        tc, lambda x: function(tc, x), x.cuda() if case[0] == "exp_less_one" else x
    )
    exact = with_gradient(torch, lambda x: function(torch, x), every.double())
    limits = torch.finfo(every.dtype)
    for ours, theirs, right in zip(got, eager, exact):
        is_finite = np.isfinite(theirs)
        np.testing.assert_array_equal(np.isfinite(ours), is_finite)
        np.testing.assert_array_equal(ours[~is_finite], theirs[~is_finite])

        counts = is_finite & np.isfinite(right)
        with np.errstate(invalid="ignore"):
            error, eager_error = largest(ours - right, counts), largest(theirs - right, counts)
        ulp = limits.eps * np.maximum(largest(right, counts), limits.smallest_normal)
        too_far = error > np.maximum(2 * eager_error, ulp)
        assert not too_far.any(), (every[::128][too_far], error[too_far], eager_error[too_far])


def shortcuts_in(fn, *args, target="sm_90"):
    (graph,) = tc.explain(fn, *args, target=target).to_dict()["graphs"]
    pattern = r"tl\.exp\(| / |(?<=[ (])reciprocal\(|quick_tanh\(|tl\.fma\("
    bodies = [
        "".join(k["source"].rpartition("def ")[2] for k in graph[half])
        for half in ("forward", "backward")
    ]
    return [
        {word.strip("( ") for word in re.findall(pattern, re.sub("#.*", "", body))}
        for body in bodies
    ]


def test_where_shortcuts_are_taken():
    half, single = (normal(tc, 64, dtype=name, grad=True) for name in ("bfloat16", "float32"))
    assert shortcuts_in(F.silu, half) == [{"tl.exp", "/"}, {"tl.exp", "reciprocal", "tl.fma"}]
    assert shortcuts_in(tc.tanh, half.detach()) == [{"quick_tanh"}, set()]
    for fn, x in [
        (F.silu, single),
        (tc.tanh, half.detach().half()),
        (lambda x: (y := x.float().exp(), y.bfloat16()), half.detach()),  # the float32 is seen too
        (lambda x: x.exp().bfloat16(), single),  # and here its gradient
        (lambda x: (x.float() / 3).floor().bfloat16(), half.detach()),
        (lambda x: (x * x.flip(0) - x.flip(0) * x).bfloat16(), single.detach()),
    ]:
        assert shortcuts_in(fn, x) == [set(), set()]
    assert shortcuts_in(F.silu, half, target="gfx942") == [set(), set()]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("has_checkpoint", [False, True], ids=["two graphs", "one step"])
def test_a_backward_finds_the_very_maximum_again(has_checkpoint, worst_case):
    """The gain's float32 gradient needs the exp, which a backward for `x` alone would only round."""

    def fn(x, gain, shift):
        wide = x.float()
        product = wide * 1.1
        scores = wide.exp() * gain + wide, product + shift, F.silu(x).tanh()
        return product, *[each.half().amax(1) for each in scores]

    def step(x, gain, shift):
        peaks = checkpoint(fn, x, gain, shift, use_reentrant=False)[1:]
        return tc.autograd.grad(sum(peaks).sum(), x)

    # The sums all but cancel, so that their terms' last bits show.
    x, noise = normal(tc, 512, 2, dtype="float16") * 2, 1 + normal(tc, 512, 2) / 4096
    args = x, -x * noise / x.float().exp(), -1.1 * x.float() * noise
    args = [each.cuda().requires_grad_() for each in args]
    if has_checkpoint:
        (grad,) = tc.compile(step)(*args)
    else:
        peaks = tc.compile(fn, fullgraph=True)(*args)[1:]
        (grad,) = tc.autograd.grad(sum(peaks).sum(), args[0])
    assert grad.isfinite().all()  # a maximum that is not found again is divided among no elements


def test_in_the_interpreter():
    def fn(xp, x):
        return xp.nn.functional.silu(x).tanh()

    ours, theirs = (normal(xp, 300, dtype="bfloat16", grad=True) for xp in (tc, torch))
    got, expected = tc.compile(lambda x: fn(tc, x), backend="triton")(ours), fn(torch, theirs)
    got.sum().backward()
    expected.sum().backward()
    assert_same((got, ours.grad), (expected, theirs.grad))
