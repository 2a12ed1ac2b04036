"""What can be compiled, the memory that a call shares, and calls that go wrong."""

import copy
import functools
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, counted, normal
from tiers import assert_guarded, gradients, python_runs, quick

import tcompile as tc


class Scaler:
    def __init__(self, k):
        self.k = k

    def __call__(self, x, shift=0):
        return x * self.k + shift

    @quick(fullgraph=True)
    def method(self, x):
        return x * self.k


@pytest.mark.parametrize(
    "function",
    [
        Scaler(2),
        Scaler(2).__call__,
        functools.partial(Scaler(2), shift=3),
        tc.sin,
        tc.nn.Linear(2, 2),
    ],
    ids=["callable", "bound method", "partial", "operator", "module"],
)
def test_callables(function):
    assert_guarded(function, tc.ones(2))


def test_a_decorated_method_serves_every_instance():
    assert [Scaler(k).method(tc.ones(1)).item() for k in (2, 2, 3, 2)] == [2, 2, 3, 2]


def test_train_and_eval_have_an_entry_each():
    model = tc.nn.Dropout(1.0)
    compiled = quick(model, fullgraph=True)
    with python_runs() as runs:
        for training in (True, False) * 3:
            compiled.train(training)
            assert compiled(tc.ones(1)).item() == (not training) == (not model.training)
    assert len(runs) == 2


@pytest.mark.parametrize("inner", [lambda x: x.sin(), tc.nn.Tanh()])
def test_disable_is_a_break(inner):
    eager = tc.compiler.disable(inner)
    function = lambda x: eager(x * 2) + 1  # noqa: E731
    x = normal(tc, 3, grad=True)
    with counted() as rise:
        assert_same(gradients(quick(function), x), gradients(function, x))
    assert (rise["graph_breaks"], rise["graphs_compiled"], rise["fallbacks"]) == (1, 4, 0)
    assert isinstance(eager, tc.nn.Module) == isinstance(inner, tc.nn.Module)


def test_a_traceback_shows_the_line():
    def function(x):
        x.add_(1)
        return x @ x.new_ones(5)

    x = tc.zeros(2)
    with pytest.raises(RuntimeError) as caught:
        quick(function)(x)
    assert "return x @ x.new_ones(5)" in "".join(traceback.format_tb(caught.tb))
    assert x.tolist() == [1, 1] and not tc.compiler.is_compiling()


def test_a_kernel_error_has_the_line_and_leaves_things_usable():
    compiled, x = tc.compile(lambda x, i: x.gather(0, i) * 2), tc.arange(3.0)
    for _ in range(2):
        assert compiled(x, tc.tensor([2])).item() == 4
        with pytest.raises(RuntimeError) as caught:
            compiled(x, tc.tensor([3]))
        assert "x.gather(0, i)" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("limit", [64, 0])
@pytest.mark.filterwarnings("ignore:.*recompile_limit")
def test_numpy_writes_between_operators(limit, monkeypatch):
    monkeypatch.setattr(tc.config, "recompile_limit", limit)

    def function(x, array):
        before = x * 1
        array += 1
        after = x * 1
        x.mul_(2)
        last = x + float(array[0])
        array += 1
        return before, after, last

    found = []
    for each in (function, quick(function)):
        array = np.ones(2, np.float32)
        found.append([each(tc.from_numpy(array), array) for _ in range(5)])
    assert_same(*found)


def test_an_array_that_comes_to_share_a_tensor():
    compiled = quick(lambda x, array: x.add_(1) * float(array[0]))
    for shares in (False, False, True):
        array = np.ones(1, np.float32)
        x = tc.from_numpy(array if shares else array.copy())
        assert compiled(x, array).item() == (4 if shares else 2)


def test_a_tensor_once_shown_to_numpy_is_no_break():
    w = tc.zeros(2)
    array, step = w.numpy(), quick(lambda rate: w.add_(rate), fullgraph=True)
    with counted() as rise:
        for n in range(20):
            step(n + 0.5)
    assert array.tolist() == [200, 200] and rise["graph_breaks"] == 0


OVERLAPS = {
    "apart": lambda base: (base[:2], base[2:]),
    "shifted": lambda base: (base[:2], base[1:3]),
    "detached": lambda base: (base[:2], base[:2].detach()),
    "arrays": lambda base: (tc.from_numpy(base.numpy()[:2]), tc.from_numpy(base.numpy()[1:3])),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_inputs_that_come_to_overlap(name):
    function = lambda a, b: (b * 1, a.add_(10) * b, b.mul_(2) + a)  # noqa: E731
    compiled = quick(function)
    compiled(tc.ones(2), tc.ones(2))
    bases = tc.arange(4.0), tc.arange(4.0)
    assert_same(compiled(*OVERLAPS[name](bases[0])), function(*OVERLAPS[name](bases[1])))
    assert_same(*bases)


def test_a_write_that_no_graph_can_hold_runs_eagerly():
    def function(x):
        y = x * 1
        y.unfold(0, 2, 1)[1:].zero_()
        return y

    assert_same(quick(function)(tc.ones(4)), function(tc.ones(4)))


def test_threads_share_a_function():
    function = lambda x, k: (x * k).sin().sum(0)  # noqa: E731
    compiled = quick(function)

    def work(seed):
        for n in range(12):
            x = normal(tc, 2 + (n + seed) % 4, 3, grad=True)
            assert_same(gradients(compiled, x, seed + 0.5), gradients(function, x, seed + 0.5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_another_thread_gets_the_values():
    def function(x):
        y = x.add_(1) * 2
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: y.tolist() + x.tolist()).result()

    compiled, x = quick(function), tc.zeros(1)
    assert [compiled(x) for _ in range(4)] == [[2 * n, n] for n in (1, 2, 3, 4)]


def test_meta_tensors():
    x = tc.ones(2, 3, device="meta", requires_grad=True)
    compiled = quick(lambda x: (x.t() @ x).sum(0), fullgraph=True)
    for _ in range(3):
        y, (g,) = gradients(compiled, x)
        assert (y.shape, g.shape, y.is_meta, g.is_meta) == ((3,), (2, 3), True, True)


def test_modes_are_guarded():
    compiled, x = quick(lambda x: x * tc.ones(2), fullgraph=True), tc.ones(2, requires_grad=True)
    for _ in range(2):
        assert compiled(x).requires_grad
        with tc.inference_mode():
            assert compiled(x).is_inference()
        tc.set_default_dtype(tc.float64)
        try:
            assert compiled(x).dtype is tc.float64
        finally:
            tc.set_default_dtype(tc.float32)


def test_an_int_beyond_64_bits_may_change():
    compiled, x = quick(lambda x, n: x / 10**n), tc.ones(2, dtype=tc.float64)
    assert [compiled(x, n).tolist() for n in (3, 4, 20, 21)] == [
        [1 / 10**n] * 2 for n in (3, 4, 20, 21)
    ]


def test_gradients_at_a_view_that_was_changed_in_place():
    def run(wrap):
        base = tc.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True) * 1
        row = base[0]
        out = wrap(lambda row: row.mul_(3).sin())(row)
        return tc.autograd.grad(out.sum() + (base * base).sum(), [row, base])

    assert_same(run(quick), run(lambda function: function))


@pytest.mark.parametrize("wrap", [quick, tc.compiler.disable])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_compiled_method_uses_the_copys_state(wrap, duplicate):
    model, x = tc.nn.Linear(2, 2), tc.ones(2)
    model.forward, model.scaled = wrap(model.forward), wrap(Scaler(2))
    model.with_bias = wrap(functools.partial(tc.add, model.bias))
    before = model(x)
    twin = duplicate(model)
    with tc.no_grad():
        twin.weight.fill_(1), twin.bias.fill_(3)
    twin.scaled.__wrapped__.k = 4
    assert [each(x).tolist() for each in (twin, twin.scaled, twin.with_bias)] == [
        [5, 5], [4, 4], [4, 4],
    ]  # fmt: skip
    assert_same((model(x), model.scaled(x)), (before, x * 2))


def test_a_compiled_method_inside_a_compiled_function_is_guarded():
    scaler = Scaler(2)
    inner = quick(scaler.__call__)
    outer = assert_guarded(lambda x: inner(x) + 1, tc.ones(1))
    scaler.k = 3
    assert outer(tc.ones(1)).item() == 4
