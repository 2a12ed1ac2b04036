"""The cut is a cheapest one, and no more is saved than eager saves."""

import itertools
import random
import weakref

import pytest
from support import assert_same, normal
from tiers import gradients, quick

import tcompile as tc
from tcompile.aot.partition.mincut import SINK, SOURCE, Network
from tcompile.autograd.graph import saved_tensors_hooks
from tcompile.nn import functional as F


def cost(arcs, behind):
    return sum(room for tail, head, room in arcs if tail not in behind and head in behind)


def test_the_cut_against_brute_force():
    for seed in range(200):
        rng, network = random.Random(seed), Network(8)
        arcs = [
            (*rng.sample(range(8), 2), rng.randint(1, 4) << rng.choice([0, 40])) for _ in range(18)
        ]
        for arc in arcs:
            network.connect(*arc)
        sides = [{SINK, *c} for n in range(7) for c in itertools.combinations(range(2, 8), n)]
        cheapest = min(sides, key=lambda side: (cost(arcs, side), len(side)))
        assert network.sink_side() == cheapest and SOURCE not in cheapest


def attention(x, w):
    q, k, v = x @ w, x @ w.t(), x * 2
    return ((q @ k.mT) * 0.25).softmax(-1) @ v


BLOCKS = {
    "pointwise": lambda x, w: x.cos().cos().exp() * w[0],
    "mlp": lambda x, w: F.gelu(x @ w) @ w,
    "relu": lambda x, w: ((x @ w).relu() @ w).relu() @ w,
    "gated": lambda x, w: (F.silu(x @ w) * (x @ w.t())) @ w,
    "norm": lambda x, w: F.layer_norm(x + x @ w, (16,), w[0], w[1]) @ w,
    "rms": lambda x, w: (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w[0]) @ w,
    "dropout": lambda x, w: F.dropout(x @ w, 0.5).tanh() @ w,
    "attention": attention,
    "loss": lambda x, w: F.cross_entropy((x @ w).flatten(0, 1), tc.arange(48) % 16),
}


def saved_bytes(function, *inputs):
    """Of the memory that is neither an input's nor the result's."""
    saved = []
    with saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(*inputs)
    sizes = {}
    for x in saved:
        sizes[x._storage.address()] = x._meta.span() * x.element_size()
    for x in (*inputs, result):
        sizes.pop(x._storage.address(), None)
    return sum(sizes.values())


@pytest.mark.parametrize("name", BLOCKS)
def test_no_more_is_saved_than_in_eager(name):
    function, inputs = (
        BLOCKS[name],
        (normal(tc, 2, 24, 16, grad=True), normal(tc, 16, 16, grad=True)),
    )
    compiled, found = quick(function), []
    assert saved_bytes(compiled, *inputs) <= saved_bytes(function, *inputs) * (name != "pointwise")
    for each in (compiled, function):
        tc.manual_seed(0)
        found.append(gradients(each, *inputs))
    assert_same(*found, 1e-3)


@pytest.mark.parametrize("first", [lambda x, w: x + x.sin() * w[0], lambda x, w: x @ w])
def test_an_output_that_eager_does_not_save_goes_when_it_is_dropped(first):
    def function(x, w):
        hidden = first(x, w)
        return hidden, F.layer_norm(hidden, (16,))

    found, inputs = [], (normal(tc, 24, 16, grad=True), normal(tc, 16, 16, grad=True))
    for each in (quick(function), function):
        hidden, normed = each(*inputs)
        loss, memory = (normed + hidden.detach()).cumsum(1).sum(), weakref.ref(normed._storage)
        del hidden, normed
        assert memory() is None
        found.append(tc.autograd.grad(loss, inputs))
    assert_same(*found, 1e-3)
