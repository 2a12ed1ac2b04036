"""`memory_budget` and `checkpoint` save less, peak lower, and change no gradient."""

import re

import pytest
from footprint import peak_of, report, saved_bytes, step
from support import assert_same, normal, sampled

import tcompile as tc
from tcompile.nn import functional as F
from tcompile.utils.checkpoint import checkpoint

LAYERS, ROWS, WIDTH = 6, 4096, 16
UNIT = ROWS * WIDTH * 4


def layer(x, up, down):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down


def network(x, *weights, run=lambda function, *args: function(*args)):
    for up, down in zip(weights[::2], weights[1::2]):
        x = run(layer, x, up, down)
    return x.square().mean()


def checkpointed(*args):
    return network(*args, run=lambda *call: checkpoint(*call, use_reentrant=False))


def operands(rows=ROWS, layers=LAYERS):
    shapes = [(WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)] * layers
    weights = [(normal(tc, *s, seed=n) / 6).requires_grad_() for n, s in enumerate(shapes)]
    return normal(tc, rows, WIDTH, grad=True), *weights


def test_lower_budgets_hold_and_never_raise_the_real_peak():
    args = operands()
    expected, default = step(network, *args), saved_bytes(tc.compile(network), *args)
    peaks = []
    for budget in (None, 0.5, 0.25, 0):
        compiled = tc.compile(network, memory_budget=budget)
        assert_same(step(compiled, *args), expected, 1e-4)
        assert saved_bytes(compiled, *args) <= (1 if budget is None else budget) * default
        peaks.append(peak_of(step, compiled, *args))
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] < peaks[0] / 2


def test_the_cheapest_values_go_first():
    def matmuls(budget):
        shapes = [(ROWS, 256), *[(256, 512), (512, 256)] * 3]
        args = [tc.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        graph = report(network, *args, memory_budget=budget)
        return sum(k["flops"] for k in graph["backward"] if "matmul" in k["name"])

    assert matmuls(0.6) == pytest.approx(matmuls(None), rel=0.1)
    assert matmuls(0.3) > 1.15 * matmuls(None)


def test_a_budget_that_cannot_be_met_names_the_least_that_can():
    def function(x, w):
        return ((x @ w).tanh() @ w.T).softmax(-1)  # the result itself is saved

    args = operands()[:2]
    with pytest.raises(ValueError, match="cannot be met") as caught:
        tc.compile(function, memory_budget=1000)(*args)
    least, share = re.search(r"is (\d+) bytes, or ([\d.]+)", str(caught.value)).groups()
    assert int(least) == UNIT
    for budget in int(least), float(share):
        assert report(function, *args, memory_budget=budget)["saved_bytes"] == UNIT
    with pytest.raises(ValueError, match="cannot be met"):
        report(function, *args, memory_budget=UNIT - 1)


@pytest.mark.parametrize(
    ("budget", "error"),
    [
        (-1, ValueError),
        (1.5, ValueError),
        (float("nan"), ValueError),
        ("1G", TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_budget(budget, error):
    with pytest.raises(error, match="memory_budget"):
        tc.compile(network, memory_budget=budget)


def test_bytes_hold_as_sizes_grow():
    budget = 3 * UNIT
    compiled = tc.compile(memory_budget=budget, dynamic=True, backend="numpy")(network)
    for rows in (100, 300, 1000, 2000):
        args = operands(rows, layers=3)
        assert 0 < saved_bytes(compiled, *args) <= budget
        assert_same(step(compiled, *args), step(network, *args), 1e-4)


@pytest.mark.parametrize("backend", sampled(["c", "triton"], 2))
def test_random_values_and_second_derivatives(backend):
    def noisy(x, w):
        return F.dropout(F.dropout(x @ w).tanh() @ w.T).sin().sum()

    def derivatives(function):
        tc.manual_seed(1)
        x, w = operands(9)[:2]
        (grad,) = tc.autograd.grad(function(x, w), x, create_graph=True)
        return grad, tc.autograd.grad(grad.square().sum(), w)

    for function in (
        tc.compile(noisy, memory_budget=0.5, backend=backend),
        tc.compile(lambda *args: checkpoint(noisy, *args, use_reentrant=False), backend=backend),
    ):
        assert_same(derivatives(function), derivatives(noisy), 1e-4)


def test_a_checkpoint_saves_only_its_arguments():
    args, compiled = operands(), tc.compile(checkpointed, fullgraph=True)
    assert_same(step(compiled, *args), step(network, *args), 1e-4)
    assert saved_bytes(compiled, *args) == LAYERS * UNIT
    assert peak_of(step, compiled, *args) < peak_of(step, tc.compile(network), *args) / 2


def test_a_checkpoint_saves_no_result_that_only_it_needs():
    def function(x, w):
        return checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False).sum()

    assert report(function, *operands()[:2])["saved_bytes"] == 0


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("function", "budget"), [(checkpointed, None), (network, 0.25)])
def test_inside_a_whole_step(function, budget):
    def train(function, *args):
        return step(function, *args)

    args, compiled = operands(), tc.compile(train, fullgraph=True, memory_budget=budget)
    assert_same(compiled(function, *args), step(network, *args), 1e-4)
    assert peak_of(compiled, function, *args) < peak_of(tc.compile(train), network, *args) / 2


def test_two_backwards_and_an_update_in_one_step():
    def train(x, *weights):
        losses = []
        for half in x.detach().chunk(2):
            losses.append(checkpointed(half, *weights))
            losses[-1].backward()
        with tc.no_grad():
            for w in weights:
                w -= w.grad
                w.grad = None
        return losses, weights

    found, expected = (f(*operands(600, 2)) for f in (tc.compile(train, fullgraph=True), train))
    assert_same(found, expected, 1e-4)


def test_a_graph_break_inside_a_checkpoint():
    def inner(x, w):
        x.sum().item()
        y = (x @ w).tanh()
        y.sum().item()
        return (y @ w.T).sin()

    def function(x, w):
        return checkpoint(inner, x, w, use_reentrant=False).sum()

    args = operands(9)[:2]
    assert_same(step(tc.compile(function, backend="numpy"), *args), step(function, *args), 1e-4)
