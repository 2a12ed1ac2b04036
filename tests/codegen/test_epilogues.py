"""Matmuls take the pointwise work after them, and each other, into one launch."""

from functools import partial

import pytest
import torch
from fuzz.run import last_alternatives
from support import assert_same, counted, normal, sampled

import tcompile as tc


def mlp(xp, x, up, bias, down):
    F = xp.nn.functional
    return x + F.linear(F.gelu(F.linear(x, up, bias)), down)


def gated(xp, x, gate, up, down):
    return (xp.nn.functional.silu(x @ gate) * (x @ up)) @ down


def projections(xp, x, *weights):
    return xp.stack([x @ weight for weight in weights]).cumsum(-1)


def batched(xp, a, b, shift):
    return (a.mT @ b + shift).relu()


def by_position(xp, x, weight, positions):
    return (x @ weight + positions).transpose(0, 1).contiguous()


def own_operand(xp, x, weight):
    y = x.sin()
    return y + y @ weight


# A program, its inputs' shapes for a number of rows, and its forward's launches on a GPU.
CASES = {
    mlp: (lambda n: [(n, 37), (300, 37), (300,), (37, 300)], 2),
    gated: (lambda n: [(2, n, 37), (37, 150), (37, 150), (150, 33)], 2),
    projections: (lambda n: [(n, 20), *[(20, 45)] * 3], 2),
    batched: (lambda n: [(3, 300, n), (3, 300, 70), (3, 1, 70)], 1),
    by_position: (lambda n: [(3, n, 20), (20, 50), (n, 50)], 2),
    own_operand: (lambda n: [(3 * n, 70), (70, 70)], 2),
}
cases = pytest.mark.parametrize("fn", CASES, ids=lambda fn: fn.__name__)


def step(xp, fn, shapes, dtype, device="cpu"):
    made = [normal(xp, *shape, seed=n).bfloat16() for n, shape in enumerate(shapes)]
    args = [x.to(device, getattr(xp, dtype)).requires_grad_() for x in made]
    out = fn(*args)
    cotangent = normal(xp, *out.shape, seed=9).bfloat16().to(out.device, out.dtype)
    return [x.detach().cpu().double() for x in (out, *xp.autograd.grad(out, args, cotangent))]


def check(fn, compiled, rows, dtype="float32", device="cpu", tolerance=1e-5):
    shapes = CASES[fn][0](rows)
    expected = step(torch, partial(fn, torch), shapes, "float64")
    assert_same(step(tc, compiled, shapes, dtype, device), expected, tolerance)


@pytest.mark.one_in(3)
@cases
@pytest.mark.parametrize("backend", ["c", "triton"])
def test_values(fn, backend):
    check(fn, tc.compile(partial(fn, tc), backend=backend), 101)


@pytest.mark.one_in(2)
@cases
def test_symbolic_sizes(fn):
    compiled = tc.compile(partial(fn, tc), dynamic=True)
    for rows in (131, 5, 1500):
        check(fn, compiled, rows)


@pytest.mark.parametrize("fn", [mlp, pytest.param(gated, marks=pytest.mark.long)])
def test_on_a_gpu(fn, cuda):
    check(fn, tc.compile(partial(fn, tc)), 101, "bfloat16", "cuda", 3e-2)


@pytest.mark.parametrize("fn", sampled(CASES, 6, ids=lambda fn: fn.__name__))
def test_half_a_tile_at_a_time(fn):
    with last_alternatives():
        check(fn, tc.compile(partial(fn, tc), backend="triton"), 101)


@pytest.mark.long
@pytest.mark.parametrize("fn", [mlp, gated])
def test_half_a_tile_at_a_time_on_a_gpu(fn, cuda):
    with last_alternatives():
        check(fn, tc.compile(partial(fn, tc)), 101, "bfloat16", "cuda", 3e-2)


def launches(fn, shapes, target):
    args = [tc.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    (graph,) = tc.explain(partial(fn, tc), *args, target=target).to_dict()["graphs"]
    return [[launch["name"] for launch in graph[side]] for side in ("forward", "backward")]


@cases
def test_launches(fn):
    shapes, count = CASES[fn]
    assert len(launches(fn, shapes(128), "cpu")[0]) <= count


def test_a_bias_gradient_is_summed_in_the_matmul():
    backward = launches(mlp, CASES[mlp][0](128), "cpu")[1]
    assert len(backward) == 5 and sum(name.startswith("matmul") for name in backward) == 4


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_gradients_accumulate_in_place(backend):
    def fn(total, x, grad):
        total += grad.T @ x
        x += x @ total

    args = [[normal(xp, *s) for s in [(70, 70), (90, 70), (90, 70)]] for xp in (tc, torch)]
    tc.compile(fn, backend=backend)(*args[0])
    fn(*args[1])
    assert_same(*args)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_narrow_matmul_computes_its_left_operand(backend):
    def route(xp, x, gain, weight):
        return (x.float() * gain).tanh() @ weight.T

    shapes = [(3, 101, 450), (450,), (7, 450)]
    args = [[normal(xp, *shape) for shape in shapes] for xp in (tc, torch)]
    with counted() as rise:
        got = tc.compile(partial(route, tc), backend=backend)(args[0][0].half(), *args[0][1:])
    assert_same(got, route(torch, args[1][0].half(), *args[1][1:]))
    assert rise[backend] == 1
