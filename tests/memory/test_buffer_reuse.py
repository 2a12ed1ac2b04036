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


def two_heads(x, w, v):
    return (x @ w).sin().sum(), (x @ v).tanh().sum()


def test_a_dropped_output_frees_what_was_saved_for_it_alone():
    x, w = operands()
    args, compiled = (x, w, (w * 2).detach().requires_grad_()), tc.compile(two_heads)
    for _ in range(2):  # recorded, and then guarded
        with allocated() as usage:
            first, second = compiled(*args)
            later = second * 2
            del second
            assert usage.live >= 2 * UNIT
            del later
            assert UNIT <= usage.live < 1.5 * UNIT
            found = tc.autograd.grad(first, [x, w])
        assert_same(found, tc.autograd.grad(two_heads(*args)[0], [x, w]), 1e-4)


def test_an_edge_or_a_higher_derivative_keeps_a_dropped_outputs_values():
    def gradients(function):
        x, w = operands(5, 7)
        first, second = function(x, w, w * 2)
        edge = tc.autograd.graph.get_gradient_edge(second)
        del second
        (grad,) = tc.autograd.grad(edge, x, tc.ones(()), create_graph=True)
        del edge
        return tc.autograd.grad(grad.square().sum() + first, [x, w])

    assert_same(gradients(tc.compile(two_heads, backend="numpy")), gradients(two_heads), 1e-4)
