"""A sound Function is part of the graph. An unsound one runs eagerly, and says why."""

import sys
import types

import pytest
from support import assert_same, counted, normal
from tiers import gradients, python_runs, quick

import tcompile as tc
from tcompile.autograd import grad
from tcompile.autograd.function import once_differentiable


def make(forward, backward, **more):
    members = {name: staticmethod(f) for name, f in dict(more, forward=forward).items()}
    return type("Custom", (tc.autograd.Function,), members | {"backward": staticmethod(backward)})


def saving(ctx, x):
    ctx.save_for_backward(x)
    ctx.stride, ctx.is_causal, ctx.shape, ctx.mask = 2, True, x.shape, x > 0
    return x.floor()


def in_place(ctx, x):
    ctx.mark_dirty(x)
    ctx.save_for_backward(x)
    return x.exp_()


def with_indices(ctx, x):
    values, indices = x.max(1)
    ctx.mark_non_differentiable(indices)
    ctx.set_materialize_grads(False)
    return values, indices


def twins(ctx, x):
    ctx.set_materialize_grads(False)
    return x * 2, x * 3


def from_twins(ctx, g, h):
    return g * 100 if h is None else h * 1000 if g is None else g + h


def in_steps(ctx, g):
    result = g.clone()
    result[ctx.saved_tensors[0] < 0] = 0
    return result.mul_(2)


inner = make(saving, lambda ctx, g: g * 3)
SOUND = {
    "saved": make(saving, lambda ctx, g: g * ctx.saved_tensors[0]),
    "plain values": make(saving, lambda ctx, g: g.view(ctx.shape) * ctx.stride * ctx.is_causal),
    "tensor on ctx": make(saving, lambda ctx, g: g * ctx.mask),
    "in place on its own tensor": make(saving, in_steps),
    "once": make(saving, once_differentiable(lambda ctx, g: g * 5)),
    "identity": make(lambda ctx, x: x, lambda ctx, g: -g),
    "view": make(lambda ctx, x: x.view_as(x), lambda ctx, g: g.neg() * 0.5),
    "dirty": make(in_place, lambda ctx, g: g * ctx.saved_tensors[0] * 2),
    "indices": make(with_indices, lambda ctx, g, none: g[:, None].expand(2, 3)),
    "unused output": make(twins, from_twins),
    "nested": make(lambda ctx, x: inner.apply(x) + 1, lambda ctx, g: g * 7),
    "random": make(lambda ctx, x: x * (tc.rand_like(x) < 2), lambda ctx, g: g * 7),
}


def around(cls):
    def function(x):
        y = cls.apply(x * 2)
        return (y[0] if isinstance(y, tuple) else y) * 3

    return function


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_function_is_traced(name):
    function, x = around(SOUND[name]), normal(tc, 2, 3, grad=True)
    compiled = quick(function, fullgraph=True)
    with counted() as rise, python_runs() as runs:
        for _ in range(3):
            assert_same(gradients(compiled, x), gradients(function, x))
    assert (rise["graphs_compiled"], rise["graph_breaks"], rise["fallbacks"]) == (2, 0, 0)
    assert len(runs) == 1


def test_it_fuses_with_its_neighbours():
    x = normal(tc, 2, 3, grad=True)
    with counted() as rise:
        grad(tc.compile(around(SOUND["saved"]))(x), x, tc.ones(2, 3))
    assert rise["c"] == 2


def test_a_dirty_input_gets_its_history():
    function = lambda x: SOUND["dirty"].apply(x) + 1  # noqa: E731
    compiled, x, found = quick(function, fullgraph=True), normal(tc, 3, grad=True), []
    for each in (function, compiled, compiled):
        h = x * 1
        y = each(h)
        found.append((h, y, grad((h * y).sum(), x)))
    assert_same(found[1:], found[:1] * 2)


LOG, OUTSIDE = [], tc.ones(2, 3)


def tallying(ctx, g):
    ctx.calls = getattr(ctx, "calls", 0) + 1
    return g * ctx.calls


UNSOUND = {
    "stride": (lambda ctx, g: g * g.stride(0), "reads stride"),
    "storage offset": (lambda ctx, g: g + g.storage_offset(), "reads storage_offset"),
    "requires_grad": (lambda ctx, g: g * (2 + g.requires_grad), "reads requires_grad"),
    "data": (lambda ctx, g: g.data * 2, "reads data"),
    "is_": (lambda ctx, g: g * (2 + g.is_contiguous()), "reads is_contiguous"),
    "getattr": (lambda ctx, g: g * getattr(g, "stride")(0), "reads stride"),  # noqa: B009
    "computed getattr": (lambda ctx, g: g * getattr(g, "STRIDE".lower())(0), "not written out"),
    "grad mode": (lambda ctx, g: g * (2 + tc.is_grad_enabled()), "reads is_grad_enabled"),
    "value": (lambda ctx, g: g / g.max().item(), "needs the value"),
    "new tensor": (lambda ctx, g: g * OUTSIDE, "was not saved"),
    "side effect": (lambda ctx, g: LOG.append(1) or g, "side effects"),
    "ctx": (tallying, "side effects"),
    "in place": (lambda ctx, g: g.mul_(2), "in place"),
    "print": (lambda ctx, g: print(end="") or g, "print"),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_an_unsound_function_runs_eagerly(name):
    backward, reason = UNSOUND[name]
    function, x = around(make(saving, backward)), normal(tc, 2, 3, grad=True)
    compiled = quick(function)
    LOG.clear()
    with counted() as rise:
        found = [gradients(compiled, x) for _ in range(2)]
    assert len(LOG) == 2 * (name == "side effect")
    assert (rise["graph_breaks"], rise["fallbacks"]) == (2, 0)
    assert_same(found, [gradients(function, x)] * 2)
    with pytest.raises(tc.CaptureError, match=reason):
        quick(function, fullgraph=True)(x)
    (reported,) = tc.explain(function, x, target="cpu").to_dict()["breaks"]
    assert reason in reported["reason"] and reported["file"] == __file__


def test_a_jvp_changes_nothing_for_the_backward():
    cls = make(saving, lambda ctx, g: g * 3, jvp=lambda ctx, g: g)
    x = normal(tc, 2, 3, grad=True)
    functions = quick(around(cls), fullgraph=True), around(cls)
    assert_same(*[tc.autograd.grad(f(x).sum(), x) for f in functions])


def test_the_settings_hold_for_later_calls(monkeypatch):
    x = normal(tc, 2, 3, grad=True)
    compiled = quick(around(SOUND["saved"]), fullgraph=True)
    compiled(x)
    monkeypatch.setattr(tc.config, "strict_backward_banned", ["saved_*", "mul"])
    with pytest.raises(tc.CaptureError, match="reads mul"):
        quick(around(make(saving, lambda ctx, g: g.mul(2))), fullgraph=True)(x)
    monkeypatch.setattr(tc.config, "capture_autograd_function", False)
    with pytest.raises(tc.CaptureError, match="capture_autograd_function"):
        compiled(x)


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: (s,), lambda s: {"s": s}])
def test_state_on_ctx_is_read_when_the_backward_runs(wrap):
    def forward(ctx, x, settings):
        ctx.held = wrap(settings)
        return x + 1

    def backward(ctx, g):
        held = ctx.held
        settings = held[0] if type(held) is tuple else held["s"] if type(held) is dict else held
        return g * settings.k, None

    class Settings:
        def __init__(self, k):
            self.k = k

    cls, x = make(forward, backward), tc.ones(1, requires_grad=True)
    compiled = quick(lambda x, settings: cls.apply(x, settings))
    for k, later in [(2, 2), (2, 2), (3, 3), (2, 5), (2, 2)]:
        settings = Settings(k)
        y = compiled(x, settings)
        settings.k = later
        assert grad(y, x)[0].item() == later


def test_the_general_path_has_second_derivatives():
    settings = types.SimpleNamespace(k=2.0)
    function = around(make(saving, lambda ctx, g: g * ctx.saved_tensors[0] ** 2 * settings.k))
    found = []
    for each in (function, quick(function)):
        x, settings.k = normal(tc, 2, 3, grad=True), 2.0
        y, settings.k = each(x), 3.0
        (g,) = grad(y.sum(), x, create_graph=True)
        found.append((g, grad(g.sum(), x)))
    assert_same(*found)


def test_a_changing_value_on_ctx_costs_few_graphs():
    def forward(ctx, x, k):
        ctx.k = k
        return x * 1

    cls = make(forward, lambda ctx, g, *_: (g * ctx.k, None))
    compiled = quick(lambda x, k: cls.apply(x, k), fullgraph=True)
    with counted() as rise:
        for n in range(2, 22):
            x = tc.ones(n, requires_grad=True)
            assert grad(compiled(x, n + 0.5).sum(), x)[0].tolist() == [n + 0.5] * n
    assert rise["graphs_compiled"] <= 6 and rise["fallbacks"] == 0


def test_it_is_traced_under_a_debugger():
    function, x = around(make(saving, lambda ctx, g: g * 11)), normal(tc, 2, 3, grad=True)
    before, debugger = sys.gettrace(), lambda *event: None
    sys.settrace(debugger)
    try:
        found, still = gradients(quick(function, fullgraph=True), x), sys.gettrace()
    finally:
        sys.settrace(before)
    assert still is debugger
    assert_same(found, gradients(function, x))


def test_an_output_on_ctx_has_its_history():
    def forward(ctx, x):
        ctx.out = x.exp()
        return ctx.out

    function, found = around(make(forward, lambda ctx, g: g * ctx.out)), []
    for each in (function, quick(function, fullgraph=True)):
        x = normal(tc, 3, grad=True)
        found.append(grad(grad((each(x) * x).sum(), x, create_graph=True)[0].sum(), x))
    assert_same(*found)


def test_a_returned_view_is_locked():
    first = make(lambda ctx, x: x[0], lambda ctx, g: g.expand(2, 3) * 5)
    compiled, x = quick(first.apply, fullgraph=True), normal(tc, 2, 3, grad=True)
    for _ in range(2):
        assert_same(gradients(compiled, x), gradients(first.apply, x))
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            compiled(x * 1).add_(1)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tc.compile(f, fullgraph=True)])
def test_a_second_backward_is_refused_only_where_it_meets_once_differentiable(wrap):
    class Square(tc.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    x, y = (tc.ones(3, requires_grad=True) for _ in range(2))
    loss = wrap(lambda x, y: (Square.apply(x.sin()) ** 2 + y**3).sum())(x, y)
    of_x, of_y = tc.autograd.grad(loss, (x, y), create_graph=True)
    of_y.sum().backward(retain_graph=True)
    assert y.grad.tolist() == [6, 6, 6]
    with pytest.raises(RuntimeError, match="once_differentiable"):
        of_x.sum().backward()
