"""Kernels write over what dies in them, but never over what can still be seen."""

import pytest
from footprint import allocated, peak_of, step
from support import assert_same, normal

import tcompile as tc
from tcompile.autograd.graph import saved_tensors_hooks

ROWS = 300
UNIT = ROWS * 256 * 4  # the bytes of one activation


def widened(x, w):
    return (x @ w).sin().softmax(-1).square().sum()


def operands(rows=ROWS, columns=256):
    return normal(tc, rows, 4, grad=True), normal(tc, 4, columns, grad=True)


def test_a_gradient_takes_the_place_of_a_saved_value():
    compiled, args = tc.compile(widened), operands()
    assert_same(step(compiled, *args), step(widened, *args), 1e-4)
    assert UNIT <= peak_of(step, compiled, *args) < 1.5 * UNIT


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_retained_graph_keeps_its_values(backend):
    args = operands(67, 75)
    loss, expected = tc.compile(widened, backend=backend)(*args), step(widened, *args)[1]
    for retain in (True, True, False):
        assert_same(tc.autograd.grad(loss, args, retain_graph=retain), expected, 1e-4)


def test_what_a_hook_holds_is_not_overwritten():
    seen = []
    with saved_tensors_hooks(lambda x: seen.append((x, x.clone())) or x, lambda x: x):
        loss = tc.compile(widened)(*operands())
    loss.backward()
    assert max(x.numel() for x, _ in seen) == ROWS * 256
    assert all(tc.equal(x, before) for x, before in seen)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y + y.t(),
        lambda y: y.flip(1) * 2,
        lambda y: y - y[:, :1],
        lambda y: y[:, tc.arange(75) * 2 % 75] + y,
        lambda y: (y.exp(), y.cos(), y / y.sum(1, keepdim=True)),
        lambda y: tc.cat([y[40:], y[:40]]),
    ],
)
def test_a_buffer_that_is_read_at_other_places(use):
    x, w = (x.detach() for x in operands(75, 75))
    assert_same(tc.compile(lambda x, w: use(x @ w))(x, w), use(x @ w), 1e-4)


def test_branches_are_finished_one_by_one():
    def branches(x, *weights):
        wide = [x @ w for w in weights]
        return [y.amax(1) for y in wide]

    x, w = (x.detach() for x in operands())
    args = [x] + [w * n for n in range(1, 7)]
    compiled = tc.compile(branches)
    assert_same(compiled(*args), branches(*args))
    assert peak_of(compiled, *args) < 2 * UNIT


def test_all_memory_comes_back():
    compiled, args = tc.compile(widened), operands()
    with allocated() as usage:
        step(compiled, *args)
    assert usage.peak and not usage.live
