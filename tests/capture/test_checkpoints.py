"""`checkpoint` inside a compiled function gives what PyTorch's gives in eager."""

import importlib

import pytest
import torch
from support import assert_same, counted, normal
from tiers import assert_guarded, quick

import tcompile as tc
from tcompile.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(requires.grad|use_reentrant)")


class Model:
    """Each method is a program. `self.call` is the checkpoint, of either kind."""

    def __init__(self, xp, reentrant):
        self.xp, self.reentrant = xp, reentrant
        self.checkpoint = importlib.import_module(f"{xp.__name__}.utils.checkpoint").checkpoint
        self.a, self.b = (normal(xp, 3, 3, seed=n, grad=True) for n in range(2))
        self.norm, self.count, self.aside = xp.nn.BatchNorm1d(3), xp.zeros(()), None

    def call(self, function, *args):
        return self.checkpoint(function, *args, use_reentrant=self.reentrant)

    def block(self, t):
        return self.norm((t @ self.a).tanh()).sin()

    def statistics(self, x):
        return self.call(self.block, self.call(self.block, x.cos())) @ self.b

    def a_write_after_the_last_saved_tensor(self, x):
        def function(t):
            t = (t @ self.a).sin() + 1
            self.count.add_(1)
            return t

        return self.call(function, x)

    def a_gradient_from_the_second_runs_state(self, x):
        return self.call(lambda t: (t * self.count.add_(1).clone()).sin(), x * 2)

    def a_break_and_then_a_write(self, x):
        return self.call(lambda t: self.block(t.exp() / t.max().item()), x @ self.b)

    def a_plain_one_inside(self, x):
        return self.call(lambda t: self.block(self.call(lambda u: (u @ self.b).exp(), t.sin())), x)

    def inside_a_plain_one(self, x):
        return self.call(lambda t: self.call(self.block, (t @ self.b).exp()).cos(), x)

    def no_trained_argument(self, x):
        return self.call(lambda t: (t @ self.a).sin(), x.detach()) @ self.b

    def a_result_in_a_list(self, x):
        first, (second,) = self.call(lambda t: (t @ self.a, [t @ self.b]), x)
        return first * second

    def a_result_put_aside(self, x, block=lambda t: t):
        def function(t):
            self.aside = (t @ self.b).square()
            return block(t @ self.a)

        return self.call(function, x) + self.aside

    def a_result_put_aside_and_a_write(self, x):
        return self.a_result_put_aside(x, self.block)

    def an_unused_result(self, x):
        return self.call(lambda t: (t @ self.a, t @ self.b), x)[0]

    def a_context(self, x):
        def contexts():
            return self.xp.enable_grad(), self.xp.enable_grad()

        def function(t):
            return ((t @ self.a).sin() * t).exp()

        return self.checkpoint(function, x, use_reentrant=False, context_fn=contexts)


PROGRAMS = [name for name in vars(Model) if name not in ("call", "block") and name[0] != "_"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_state_and_gradients(name, reentrant):
    def run(xp, wrap):
        model, seen = Model(xp, reentrant), []
        program = wrap(getattr(model, name))
        for seed in range(3):
            x, model.a.grad, model.b.grad = normal(xp, 4, 3, seed=seed, grad=True), None, None
            y = program(x)
            (y * normal(xp, 4, 3, seed=9)).sum().backward()
            state = [each.clone() for each in (model.count, *model.norm.buffers())]
            seen.append((y, x.grad, model.a.grad, model.b.grad, state))
        return seen

    assert_same(run(tc, quick), run(torch, lambda program: program), 1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_second_run_draws_the_first_runs_numbers(reentrant):
    def run(wrap):
        tc.manual_seed(0)
        model, x = Model(tc, reentrant), normal(tc, 4, 3, grad=True)
        drop = tc.nn.functional.dropout
        wrap(lambda x: model.call(lambda t: model.block(drop(t)), drop(x)))(x).sum().backward()
        return x.grad, tc.rand(1)

    assert_same(run(quick), run(lambda program: program), 1e-3)


def test_only_a_function_that_changes_outside_tensors_is_a_break():
    model, x = Model(tc, False), normal(tc, 4, 3, grad=True)
    with pytest.raises(tc.CaptureError, match="changes tensors from outside"):
        quick(model.statistics, fullgraph=True)(x)
    assert_guarded(lambda x: checkpoint(lambda t: (t * 2).relu_(), x, use_reentrant=False), x)
    model.norm.eval()
    assert_guarded(model.statistics, x)


def test_what_comes_before_an_eager_checkpoint_is_compiled_from_the_second_call():
    model, x = Model(tc, False), normal(tc, 4, 3, grad=True)
    compiled = quick(model.statistics)
    with counted() as first:
        compiled(x)
    with counted() as second:
        compiled(x)
    assert first["fallbacks"] > 0 and second["fallbacks"] == 0 and second["graph_breaks"] == 2


def test_an_error_inside_leaves_no_hooks_behind():
    def function(t):
        raise ValueError(t.sin().sum().item())

    with pytest.raises(ValueError):
        quick(lambda x: checkpoint(function, x, use_reentrant=False))(normal(tc, 2, grad=True))
    with tc.autograd.graph.disable_saved_tensors_hooks("hooks are set"):
        assert not tc.compiler.is_compiling()
