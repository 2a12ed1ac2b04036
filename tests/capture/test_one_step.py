"""The engine's short cut from a compiled call to its leaves gives what the engine gives."""

import pytest
import torch
from support import assert_same, normal

import tcompile
from tcompile.autograd import _api


def function(x, y, unused):
    inner = x.sin()
    return inner, (inner * y).sum(), x + unused


def by_grad(xp, outs, x, y, unused):
    return xp.autograd.grad(outs[1], [y, unused, x, y], allow_unused=True)


def by_backward(xp, outs, x, y, unused):
    outs[1].backward(retain_graph=True)
    outs[0].backward(normal(xp, 3, 2, dtype="float64").t())
    return x.grad, y.grad, unused.grad


def with_a_seed_passed_through(xp, outs, x, y, unused):
    seed = normal(xp, 2, 3)
    outs[2].backward(seed)
    x.grad += 1
    return x.grad, y.grad, unused.grad, seed


def after_asking_for_an_inner_output(xp, outs, x, y, unused):
    first = xp.autograd.grad(outs[1], [outs[0], x], retain_graph=True)
    return first, xp.autograd.grad(outs[1], x)


@pytest.mark.parametrize(
    "use", [by_grad, by_backward, with_a_seed_passed_through, after_asking_for_an_inner_output]
)
def test_it_agrees_with_pytorch(use, monkeypatch):
    def run(xp, fn):
        leaves = [normal(xp, 2, 3, seed=seed, grad=True) for seed in range(3)]
        return use(xp, fn(*leaves), *leaves)

    taken, original = [], _api.run_one_step
    monkeypatch.setattr(_api, "run_one_step", lambda *a: taken.append(original(*a)) or taken[-1])
    assert_same(run(tcompile, tcompile.compile(function, backend="numpy")), run(torch, function))
    assert taken[-1] is not None
