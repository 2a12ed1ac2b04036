"""Sizes and numbers that change become arguments of a few graphs."""

import gc
import random
import weakref

import pytest
from support import assert_same, counted, normal
from tiers import gradients, python_runs, quick

import tcompile as tc
from tcompile.codegen.backends import compile_graph
from tcompile.core.dispatch import op
from tcompile.nn import functional as F

WEIGHT = normal(tc, 8, 8)


def attention(x):
    batch, length, width = x.shape
    heads = (x @ WEIGHT).view(batch, length, 2, width // 2).transpose(1, 2)
    mask = tc.ones(length, length, dtype=tc.bool).tril()
    scores = (heads @ heads.mT).masked_fill(~mask, -1e9).softmax(-1)
    y = (scores @ heads).transpose(1, 2).reshape(batch * length, width)
    return y[1:] / length + tc.arange(batch * length - 1)[:, None] * length**-0.5


FUNCTIONS = {
    "attention": attention,
    "shifted": lambda x: F.layer_norm(x[:, :-1], (8,)).flatten(0, 1).mean(0) * x[:, 1:].numel(),
    "halves": lambda x: tc.cat([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_hundred_shapes_cost_a_handful_of_graphs(name):
    function = FUNCTIONS[name]
    shapes = [(batch, length, 8) for batch in range(2, 12) for length in range(4, 24)]
    random.Random(0).shuffle(shapes)
    compiled = quick(function, fullgraph=True)
    with counted() as rise:
        for shape in shapes:
            x = normal(tc, *shape, dtype="float32", grad=True)
            assert_same(gradients(compiled, x), gradients(function, x), 1e-3)
    assert rise["graphs_compiled"] <= 12 and rise["fallbacks"] == 0  # a forward and a backward each


CUT = {
    "chunks": lambda x: (lambda a, b, c, d: a * b.tanh() + c * d)(*x.chunk(4, -1)),
    "rotated": lambda x: x + tc.cat([-x[..., x.shape[2] // 2 :], x[..., : x.shape[2] // 2]], -1),
    "groups": lambda x: F.group_norm(x.mT, 4) * x.mT,
    "heads": lambda x: x.view(*x.shape[:2], -1, 4).softmax(-1).flatten(2) * x,
    "pairs": lambda x: tc.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(2) * x,
}


@pytest.mark.parametrize("name", CUT)
def test_equal_parts_of_a_symbolic_size_fuse_as_at_a_fixed_one(name):
    def launches(dynamic):
        x = normal(tc, 3, 5, 48, grad=True)
        (graph,) = tc.explain(CUT[name], x, target="cpu", dynamic=dynamic).to_dict()["graphs"]
        return len(graph["forward"] + graph["backward"])

    assert launches(True) <= launches(False)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", CUT)
def test_a_size_that_was_cut_evenly_may_change_and_stop_being_so(name, dynamic):
    def graphs(*widths):
        with counted() as rise:
            for width in widths:
                x = normal(tc, 3, 5, width, grad=True)
                assert_same(gradients(compiled, x), gradients(CUT[name], x), 1e-4)
        return rise["graphs_compiled"]

    compiled = quick(CUT[name], dynamic=dynamic)
    assert graphs(48, 64, 80, 36, 44) <= (2 if dynamic else 4)
    graphs(4, 8, *[17, 19] * (name == "rotated"))


def test_a_thousand_learning_rates():
    w, expected = tc.zeros(3), 0.0
    step = tc.compile(lambda rate: w.mul_(1 - rate * 0.1).add_(1, alpha=rate), fullgraph=True)
    with counted() as rise:
        for n in range(1000):
            step(rate := 1 / (n + 2))
            expected = expected * (1 - rate * 0.1) + rate
    assert w[0].item() == pytest.approx(expected, rel=1e-4) and rise["graphs_compiled"] == 2


def test_a_changing_int():
    function = lambda x, n: x[:n].sum() + x[n] * n  # noqa: E731
    compiled, x = quick(function, fullgraph=True), tc.arange(100.0)
    with counted() as rise:
        for n in range(100):
            assert_same(compiled(x, n), function(x, n))
    assert rise["graphs_compiled"] <= 5


def test_floats_that_operators_branch_on():
    function = lambda x, k: (x**k, tc.arange(0, 2, k), F.dropout(x, min(k, 1.0)) * 0)  # noqa: E731
    compiled, x = quick(function), tc.arange(1.0, 4.0)
    for k in (0.3, 0.4, 0.7, 0.5, 1.0, 2.0, 0.6, 3.0):
        assert_same(compiled(x, k), function(x, k))


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic(dynamic, graphs):
    model = tc.nn.Linear(5, 3)
    compiled = quick(model, dynamic=dynamic)
    with counted() as rise, tc.no_grad():
        for batch in (5, 6, 7, 3, 6):
            assert_same(compiled(normal(tc, batch, 5)), model(normal(tc, batch, 5)))
    assert rise["graphs_compiled"] == graphs


def test_shapes_that_recur_are_guarded():
    compiled = quick(lambda x: x * x.shape[0])
    for _ in range(3):
        with python_runs() as runs:
            for size in range(2, 30):
                assert compiled(tc.ones(size))[0].item() == size
    assert not runs


def test_past_the_limit_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(tc.config, "recompile_limit", 2)
    function = lambda x: (x.exp(), x.view(-1, 1))  # noqa: E731
    compiled = quick(function, dynamic=False)
    with pytest.warns(match="input 0 was 3, and is 4") as caught, counted() as rise:
        for size in range(2, 8):
            x = normal(tc, size, grad=True)
            assert_same(gradients(compiled, x), gradients(function, x))
    assert [warning.filename.endswith("tiers.py") for warning in caught] == [True]
    assert rise["graphs_compiled"] == 4 and rise["fallbacks"] == 8


def test_past_the_limit_fullgraph_raises(monkeypatch):
    monkeypatch.setattr(tc.config, "recompile_limit", 1)
    compiled = quick(lambda x: x.add_(1), dynamic=False, fullgraph=True)
    compiled(tc.ones(2))
    with pytest.raises(tc.CaptureError, match=r"recompile_limit.*was 2, and is 3"):
        compiled(tc.ones(3))


@pytest.mark.parametrize("kind", [AttributeError, TypeError, ValueError])
def test_a_fault_of_the_compiler_is_not_taken_for_a_fixed_size(kind, monkeypatch):
    def fails_on_symbols(graph, options):
        if any(type(size) is not int for size in graph.inputs[0].shape):
            raise kind("planted")
        return compile_graph(graph, options)

    monkeypatch.setattr("tcompile.aot.region.compile_graph", fails_on_symbols)
    with pytest.raises(kind, match="planted"):
        quick(lambda x: x + 1, dynamic=True)(tc.ones(5))


def test_an_operator_that_needs_plain_numbers_keeps_its_sizes_fixed(monkeypatch):
    @op
    def scaled(x):
        return x * x.shape[0].bit_length()

    monkeypatch.setattr(tc.config, "recompile_limit", 2)
    compiled = quick(scaled, dynamic=True)
    assert [compiled(tc.ones(size))[0].item() for size in (3, 4)] == [2, 3]
    with pytest.warns(match="sizes stay fixed, since scaled needs plain numbers"):
        compiled(tc.ones(8))


@pytest.mark.parametrize("from_outside", [False, True])
def test_a_write_through_overlapping_windows_is_a_break(from_outside):
    def function(x):
        windows = x if from_outside else (x * 1).unfold(0, 3, 1)
        return windows.fill_(2) + 1

    def argument():
        return tc.ones(8).unfold(0, 3, 1) if from_outside else tc.ones(8)

    with pytest.raises(tc.CaptureError, match=r"fill_\(2\)(.|\n)*overlapping windows"):
        quick(function, fullgraph=True)(argument())
    if not from_outside:
        with counted() as rise:
            assert_same(quick(function)(argument()), function(argument()))
        assert rise["graph_breaks"] == 1 and rise["fallbacks"] == 0


@pytest.mark.parametrize("repeat", [lambda x: x.unfold(0, 3, 1), lambda x: x.expand(2, 4)])
def test_a_write_to_a_part_of_what_repeats_is_seen_in_the_rest(repeat):
    def function(x):
        x[0] = 5
        return x + 1

    expected = function(repeat(tc.arange(4.0)))
    assert_same(quick(function)(repeat(tc.arange(4.0))), expected)
    inside = quick(lambda x: function(repeat(x)), fullgraph=True)
    assert_same(inside(tc.arange(4.0)), expected)


def test_reset_lets_go_of_what_a_traced_backward_read():
    class Doubled(tc.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g * Setting.scale)

    class Setting:
        scale = 2

    quick(Doubled.apply)(tc.ones(2, requires_grad=True))
    seen, Doubled, Setting = weakref.ref(Setting), None, None
    tc.compiler.reset()
    gc.collect()
    assert seen() is None


def test_reset_forgets():
    compiled = quick(lambda x: x + 1)
    with counted() as rise:
        compiled(tc.ones(2)), compiled(tc.ones(2))
        tc.compiler.reset()
        compiled(tc.ones(2))
    assert rise["graphs_compiled"] == 2
