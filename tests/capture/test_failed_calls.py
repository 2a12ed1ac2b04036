"""A call that meets a bad index or divisor leaves behind what eager's would."""

import pytest
import torch
from support import assert_same, normal

import tcompile as tc


def around(xp, state, index):
    state[0].add_(1)
    picked = state[1][index]
    state[0].mul_(2)
    state[1].add_(picked.sum())


def into(xp, state, index):
    state[0].sub_(1)
    state[1].index_add_(0, index, state[0][:2])
    state[0].zero_()


def computed_index(xp, state, index):
    state[1].copy_(state[0].view(2, 2).mm(state[1].view(2, 2)).view(4).sin())
    state[0].add_(state[1][(state[1][:2] * 0).long() + index].sum())


def divisor(xp, state, index):
    state[0].neg_()
    state[1][:2] = 6 // (index - 9)
    state[0].exp_()


def training(xp, state, index):
    weight = state[2]
    weight.grad = None
    state[0].add_(1)
    xp.nn.functional.cross_entropy(state[0].view(2, 2) * weight, index).backward()
    with xp.no_grad():
        weight.sub_(weight.grad)


def clearing_late(xp, state, index):
    (state[2] * 3).sum().backward()
    state[2].grad = state[2].grad * 2
    state[0].add_(state[1][index].sum())
    state[2].grad = None


@pytest.mark.parametrize("backend", ["c", "numpy"])
@pytest.mark.parametrize("good_calls", [0, 2])
@pytest.mark.parametrize("step", [around, into, computed_index, divisor, training, clearing_late])
def test_the_changes_before_the_error_are_made_and_no_others(step, good_calls, backend):
    def run(xp, step):
        state = [normal(xp, 4), normal(xp, 4, seed=1), normal(xp, 2, grad=True)]
        for _ in range(good_calls):
            step(xp, state, xp.tensor([0, 1]))
        state[2].grad = xp.ones(2)
        if good_calls:
            step(xp, state, xp.tensor([0, 1]))
            state[2].grad = xp.ones(2)
        versions = [x._version for x in state]
        with pytest.raises((IndexError, RuntimeError)):
            step(xp, state, xp.tensor([9, 0]))
        return state, state[2].grad, state[2]._version - versions[2]

    assert_same(run(tc, tc.compile(step, backend=backend, fullgraph=True)), run(torch, step))


def test_what_was_stored_before_the_error_has_its_values():
    def function(x, index, log):
        log.append(x * 2)
        return x[index]

    log = []
    with pytest.raises(IndexError):
        tc.compile(function, backend="numpy")(tc.ones(2), tc.tensor([2]), log)
    assert log[0].tolist() == [2, 2]


def test_a_guarded_call_draws_what_eager_draws():
    def function(x, index):
        x.add_(tc.rand(2))
        return x[index] + tc.rand(1)

    found = []
    for each in (tc.compile(function, backend="numpy"), function):
        tc.manual_seed(0)
        x = tc.zeros(2)
        each(x, tc.tensor([0]))
        with pytest.raises(IndexError):
            each(x, tc.tensor([2]))
        found.append((x, tc.rand(1)))
    assert_same(*found)


def test_an_error_of_a_hook_does_not_repeat_the_writes():
    def refuse(tensor):
        raise RuntimeError("refused")

    count, x = tc.zeros(()), tc.ones(2, requires_grad=True)
    compiled = tc.compile(lambda x: (count.add_(1), x.sin())[1], backend="numpy")
    with tc.autograd.graph.saved_tensors_hooks(refuse, refuse), pytest.raises(RuntimeError):
        compiled(x)
    assert count.item() == 1
