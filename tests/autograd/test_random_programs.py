"""Random programs of views, in-place ops, Functions and backward passes, against PyTorch."""

import functools
import random

import pytest
import torch
from support import assert_same, normal, sampled

import tcompile

VIEWS = (
    lambda t: t.t(),
    lambda t: t.view(4).view(2, 2) if t.is_contiguous() else t,
    lambda t: t.unsqueeze(0)[0],
    lambda t: t.detach(),
)
NEW = (
    lambda a, b: a + b,
    lambda a, b: a * b[0],
    lambda a, b: a @ b,
    lambda a, b: a.sin(),
    lambda a, b: a.tanh(),
    lambda a, b: a.clone(),
    lambda a, b: a.unbind(1)[0] - b,
)
WRITES = (
    lambda a, b: a.add_(b),
    lambda a, b: a.mul_(b),
    lambda a, b: a.copy_(b),
    lambda a, b: a.relu_(),
    lambda a, b: a.sin_(),
    lambda a, b: a.zero_(),
    lambda a, b: a.add_(a),
    lambda a, b: a.__setitem__(b > 0, 2.0),
    lambda a, b: a.__setitem__([0], b[0]) if a.ndim else a,
)
PARTS = (lambda t: t, lambda t: t[0], lambda t: t[:, 1:], lambda t: t[1, 0])


def functions(xp):
    class Fork(xp.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(b)
            return a * b, a + 1

        @staticmethod
        def backward(ctx, g, h):
            return h, None if g is None else g * ctx.saved_tensors[0]

    class Triple(xp.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            ctx.mark_dirty(t)
            return t.mul_(3)

        @staticmethod
        def backward(ctx, g):
            return g * 2

    return Fork.apply, Triple.apply


def run(xp, seed, wrap=lambda write: write):
    rng, (fork, triple) = random.Random(seed), functions(xp)
    leaves = [normal(xp, 2, 2, seed=n, dtype="float64", grad=n < 2) for n in range(3)]
    pool, edges, of_views = [x * 1 for x in leaves], [], []
    for _ in range(rng.randint(2, 8)):
        a, b, kind, part = rng.choice(pool), rng.choice(pool), rng.random(), rng.choice(PARTS)
        assert a.requires_grad == (a.grad_fn is not None)  # asking also updates PyTorch's views
        if kind < 0.2:
            pool.append(rng.choice(VIEWS)(a))
            if pool[-1].requires_grad:
                of_views.append(xp.autograd.graph.get_gradient_edge(pool[-1]))
        elif kind < 0.5:
            pool.append(rng.choice(NEW)(a, b))
            if pool[-1].requires_grad:
                edges.append(xp.autograd.graph.get_gradient_edge(pool[-1]))
        elif kind < 0.8:
            wrap(rng.choice(WRITES))(part(a), part(b).clone())
        elif kind < 0.9:
            pool += fork(a, b)
        else:
            triple(part(a))
    seen = [[x.clone() for x in pool], [x.requires_grad for x in pool]]
    for _ in range(3):
        roots = [(x * x).sum() for x in rng.sample(pool, 2)]
        inputs = rng.sample([*leaves[:2], *edges, *of_views], 2)
        of_views = []  # PyTorch sends a write's second derivative to them, though not its first
        try:
            grads = xp.autograd.grad(
                sum(roots), inputs, None, True, rng.random() < 0.5, allow_unused=True
            )
        except RuntimeError as error:
            if "INTERNAL ASSERT" in str(error):  # PyTorch fails at some old edges of written views
                return None
            seen.append("raises")
            continue
        seen.append(grads)
        pool += [g.clone() for g in grads if g is not None]
    return seen


@pytest.mark.parametrize("batch", sampled(range(20), 5))
def test_random_programs(batch):
    for seed in range(batch * 100, (batch + 1) * 100):
        if (expected := run(torch, seed)) is not None:
            assert_same(run(tcompile, seed), expected, path=f"program {seed}")


@pytest.mark.parametrize("batch", sampled(range(10), 10))
def test_random_programs_with_compiled_writes(batch):
    compiled = functools.cache(functools.partial(tcompile.compile, backend="numpy"))
    for seed in range(batch * 100, (batch + 1) * 100):
        expected = run(torch, seed)
        # A graph keeps its own copy of what it writes, so a later write cannot spoil its backward.
        if expected is not None and not any(isinstance(each, str) for each in expected):
            assert_same(run(tcompile, seed, compiled), expected, path=f"program {seed}")
