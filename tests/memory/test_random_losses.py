"""Random work on logits: in chunks, and under a budget, it gives what eager gives in float64."""

import random
from dataclasses import replace

import pytest
from support import assert_same, normal, sampled

import tcompile as tc
from tcompile.codegen.numpy_plan import NumpyPlan
from tcompile.machine import backends
from tcompile.machine.backends import ChunkSizes
from tcompile.machine.options import CompileOptions
from tcompile.nn import functional as F
from tcompile.passes.losses.chunk import chunk_losses
from tcompile.passes.primitives import Realize
from tcompile.utils.checkpoint import checkpoint

SIZES = ChunkSizes(64, 6, 0)


def labels(x):
    return (tc.arange(x[..., 0].numel()) * 7 % x.shape[-1]).view(x.shape[:-1])


CHANGES = [
    lambda x, b: x + b[: x.shape[-1]],
    lambda x, b: x * b[0],
    lambda x, b: x * (tc.arange(x[..., 0].numel()).view(*x.shape[:-1], 1) % 3 + b[1]),
    lambda x, b: x.tanh() * 2,
    lambda x, b: x[..., 1:, :],
    lambda x, b: x[:-1] if len(x) > 2 else x,
    lambda x, b: x[..., ::2, :],
    lambda x, b: x[..., 2:-1],
    lambda x, b: x.flatten(0, -2),
    lambda x, b: x[None],
    lambda x, b: x.transpose(0, -2),
    lambda x, b: x.mT.contiguous().mT,
    lambda x, b: x - x.mean(-1, keepdim=True),
    lambda x, b: x - x.mean(tuple(range(x.ndim - 1)), keepdim=True),
    lambda x, b: x / x.std(),
    lambda x, b: x.log_softmax(-1),
    lambda x, b: x.masked_fill(tc.arange(x.shape[-1]) == labels(x)[..., None] + 1, -30),
    lambda x, b: tc.cat([x[..., :1] * 2, x[..., 1:]], -1),
    lambda x, b: tc.cat([x[..., 2:, :], x[..., :2, :] * 2], -2),
    lambda x, b: tc.cat([x[..., :2, :], x[..., 2:, :] * 2], -2),
    lambda x, b: x.scatter(-1, labels(x)[..., None], 0.5),
    lambda x, b: F.dropout(x, 0.2),
    lambda x, b: x + tc.arange(x.numel()).view(x.shape).cos(),
]
LOSSES = [
    lambda x: F.cross_entropy(x.flatten(0, -2), labels(x).flatten(), label_smoothing=0.1),
    lambda x: F.cross_entropy(x.movedim(-1, 1), labels(x), ignore_index=0, reduction="none"),
    lambda x: x.logsumexp(-1).square().mean(),
    lambda x: x.logsumexp(-1).mean().sqrt(),
    lambda x: (x.softmax(-1) * x.log_softmax(-1)).sum(),
    lambda x: x.softmax(-1).flatten(0, -2).mean(0).square().sum(),
    lambda x: x.log_softmax(-1).gather(-1, labels(x)[..., None] // tc.tensor([1, 2, 3])).sum(),
    lambda x: x.log_softmax(-1)[..., 0].mean(),
    lambda x: x.log_softmax(-1).flatten(0, -2)[tc.tensor([0, -1, 0]), tc.tensor([1, 2, 1])].sum(),
    lambda x: (x.max(-1).values - x.amin(-1)).sum(-1),
    lambda x: (x.flatten(0, -2)[:, : x[..., 0].numel()].log_softmax(1)).diagonal().mean(),
    lambda x: F.mse_loss(x, x.detach().sin()),
    lambda x: x.flatten(0, -2).log_softmax(0).amax(1).sum(),
]


@pytest.fixture
def notes(monkeypatch):
    """The NumPy back end runs the chunked graphs."""
    found = []

    def chunked(graph, **options):
        graph = chunk_losses(graph, CompileOptions(traits=backends.TRAITS["c"]))
        found.extend(graph.notes)
        return NumpyPlan(graph, **options)

    monkeypatch.setitem(backends.TRAITS, "c", replace(backends.TRAITS["c"], logits=SIZES))
    monkeypatch.setattr(Realize, "numpy", lambda x, *tag: x)
    monkeypatch.setattr("tcompile.codegen.backends.NumpyPlan", chunked)
    return found


def program(rng):
    changes, losses = (
        rng.choices(CHANGES, k=rng.randrange(4)),
        rng.sample(LOSSES, rng.randint(1, 2)),
    )
    adds, is_checkpointed = rng.random() < 0.7, rng.random() < 0.2

    def head(h, w, b):
        x = h @ w.T
        for change in changes:
            x = change(x, b)
        results = [loss(x) for loss in losses]
        return [sum(y.sum() for y in results)] if adds else results

    def function(h, w, b):
        return checkpoint(head, h, w, b, use_reentrant=False) if is_checkpointed else head(h, w, b)

    return function


@pytest.mark.parametrize("first", sampled(range(0, 400, 20), 10))
def test_random_losses(first, notes):
    for seed in range(first, first + 20):
        rng = random.Random(seed)
        function, dynamic = program(rng), rng.random() < 0.3
        shapes = (rng.randint(1, 3), rng.randint(17, 20), 3), (29, 3), (29,)
        args = [normal(tc, *shape, dtype="float64", grad=True) for shape in shapes]
        found = []
        for each in tc.compile(function, backend="numpy", dynamic=dynamic), function:
            tc.manual_seed(0)
            results = each(*args)
            total = sum(y.sin().sum() for y in results)
            found.append((results, tc.autograd.grad(total, args, allow_unused=True)))
        assert_same(*found, 1e-9, f"seed {seed}", floor=1)
    assert sum(note.obstacle is None for note in notes) >= 5
