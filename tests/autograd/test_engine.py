"""What PyTorch cannot be the oracle for: scale, the work that is done, and the wording of errors."""

import gc
import inspect
import re
import weakref

import pytest
from support import ROOT, run_python

import tcompile as tc
from tcompile import autograd
from tcompile.autograd.graph import GradientEdge, get_gradient_edge
from tcompile.ir import primitives as P
from tcompile.utils.checkpoint import checkpoint


class Twice(autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


def leaf():
    return tc.ones(2, dtype=tc.float64, requires_grad=True)


def write_through_a_view(x):
    x[:1].add_(1)
    return x


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("step", "depth"),
    [
        (lambda y: y + 1.0, 200_000),
        (lambda y: y * y / y.detach() / 2 + 0.5, 10_000),  # saved tensors link the nodes too
        (lambda y: Twice.apply(y) / 2, 10_000),
        (write_through_a_view, 2_000),
        (lambda y: y.view(2), 50_000),
        (lambda y: checkpoint(lambda t: t * t.detach(), y, use_reentrant=False), 2_000),
    ],
)
def test_a_deep_graph_runs_and_is_freed_at_once(step, depth):
    x = leaf()
    y = x * 1
    first = weakref.ref(y.grad_fn)
    gc.disable()
    try:
        for _ in range(depth):
            y = step(y)
        y.sum().backward(retain_graph=True)
        del y
        assert first() is None
    finally:
        gc.enable()
    assert x.grad.tolist() == [1, 1]


def test_a_node_computes_only_what_is_wanted(monkeypatch):
    a, b = (tc.ones(2, 2, requires_grad=True) for _ in range(2))
    loss, products, matmul = (a @ b).sum(), [], P.Matmul.numpy
    monkeypatch.setattr(P.Matmul, "numpy", lambda *xs: products.append(1) or matmul(*xs))
    loss.backward(inputs=[a], retain_graph=True)
    assert len(products) == 1
    loss.backward()
    assert len(products) == 3


def test_a_leaf_takes_a_gradient_that_nothing_else_holds():
    x, addresses = leaf(), []
    x.register_hook(lambda g: addresses.append(g.data_ptr()))
    (x * 2).sum().backward()
    assert x.grad.data_ptr() == addresses[0]


def test_a_view_of_held_memory_is_not_taken():
    x, held = leaf(), tc.ones(2, dtype=tc.float64)
    x.register_hook(lambda g: held[:])
    for _ in range(2):
        x.sum().backward()
    assert (held.tolist(), x.grad.tolist()) == ([1, 1], [2, 2])


def test_anomaly_mode_names_the_forward_line():
    x = leaf()
    with autograd.detect_anomaly():
        y, line = (x - 1).sqrt(), inspect.currentframe().f_lineno
        with pytest.raises(RuntimeError, match=rf"(?s)SqrtBackward0.*test_engine.py:{line} .*sqrt"):
            (y * 0).sum().backward()


def test_anomaly_mode_names_the_line_that_saved_a_changed_tensor():
    with autograd.detect_anomaly():
        y = leaf().exp()
        with pytest.raises(RuntimeError, match="changed in place") as caught:
            y.add_(1).sum().backward()
    assert "y = leaf().exp()" in caught.value.__notes__[0]


def twice_backward():
    loss = leaf().exp().sum()
    loss.backward()
    loss.backward()


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (twice_backward, "retain_graph=True"),
        (lambda: leaf().exp().add_(1).sum().backward(), "ExpBackward0 needs.*clone"),
        (lambda: leaf().add_(1), "no_grad"),
        (lambda: leaf().backward(), "reduce the output"),
        (lambda: autograd.grad(leaf().sum(), leaf()), "allow_unused=True"),
        (lambda: autograd.grad(leaf().sum(), GradientEdge(None, 0)), "get_gradient_edge"),
        (lambda: autograd.backward(get_gradient_edge(leaf())._replace(output_nr=1)), "output 1"),
        (lambda: autograd.backward(leaf().sum(), [None, None]), "2 gradients .* 1 outputs"),
        (lambda: Twice()(leaf()), r"Twice\.apply"),
        (lambda: (leaf() * 1).unbind()[0].add_(1), r"unbind\(\).*clone"),
        (lambda: checkpoint(tc.sin, leaf(), use_reentrant=False, debug=True), "not supported"),
    ],
)
def test_misuse_says_what_to_do(misuse, advice):
    with pytest.raises(RuntimeError, match=advice):
        misuse()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_does_not_break_a_graph(reentrant):
    def f(x):
        return checkpoint(lambda t: t.sin().exp(), x, use_reentrant=reentrant).sum()

    x = leaf()
    compiled = tc.compile(f, fullgraph=True, backend="numpy")
    assert tc.allclose(autograd.grad(compiled(x), x)[0], x.sin().exp() * x.cos())


def test_edges_lower_the_examples_peak():
    printed = run_python(ROOT / "examples/early_release.py").stdout
    with_tensors, with_edges = map(float, re.findall(r": +([\d.]+) MiB", printed))
    assert with_tensors > 32 > 6 * with_edges and "equal: True" in printed
