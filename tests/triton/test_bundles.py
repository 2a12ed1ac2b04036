"""Small kernels that share a launch, and the user's lines in generated source."""

import importlib.util

import pytest
import torch
from support import assert_same, counted, normal

import tcompile as tc

SHAPES = [(3, 50), (7,), (1100,), (4, 9), (7,)]


def each(*tensors):
    return [x.add_(1).softmax(-1) if x.ndim == 2 else x.mul_(2).sin() for x in tensors]


@pytest.mark.parametrize("dynamic", [False, True])
def test_independent_small_kernels_are_one_launch(dynamic, anywhere):
    compiled = tc.compile(each, backend="triton", dynamic=dynamic)
    for more in range(1 + dynamic):
        ours, theirs = (
            [normal(xp, *(n + more for n in shape), seed=seed) for seed, shape in enumerate(SHAPES)]
            for xp in (tc, torch)
        )
        with counted() as rise:
            got = compiled(*ours)
        assert_same((got, ours), (each(*theirs), theirs))
        assert rise["triton"] == 1


def test_a_kernel_never_joins_or_passes_one_that_it_depends_on(anywhere):
    def function(a, b):
        first = a.flip(0).sum(1)
        a.mul_(b.sum())
        return first.flip(0).exp().sum() * b, a.t().contiguous()

    ours, theirs = ([normal(xp, 40, 30), normal(xp, 3000)] for xp in (tc, torch))
    assert_same((tc.compile(function, backend="triton")(*ours), ours), (function(*theirs), theirs))


def test_an_optimizer_updates_many_tensors_in_each_launch(cuda):
    found = []
    for xp, device in ((torch, "cpu"), (tc, "cuda")):
        params = [normal(xp, 3 + n).to(device).requires_grad_() for n in range(8)]
        optimizer = xp.optim.SGD(params, lr=0.5)
        for parameter in params:
            parameter.grad = normal(xp, *parameter.shape, seed=1).to(device)
        for _ in range(2):
            with counted() as rise:
                optimizer.step()
        found.append(params)
    assert rise["triton"] == 1
    assert_same(*found[::-1])


SOURCE = '''
def first(x):
    centred = x - x.mean(1, keepdim=True)  # f(errors, bf16(x)) \\f """ é
    return centred.exp()

def second(y):
    return (y - y.mean(1, keepdim=True)).exp()
'''


def test_comments_give_the_users_lines_and_cost_no_build(tmp_path):
    path = tmp_path / "odd\nname.py"
    path.write_text(SOURCE)
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("m", path)
    )
    spec.loader.exec_module(module)
    x = tc.empty(3, 4321, device="meta", requires_grad=True)
    (graph,) = tc.explain(module.first, x).to_dict()["graphs"]
    forward, backward = (graph[half][0]["source"] for half in ("forward", "backward"))
    assert "# odd name.py:3  centred = x - x.mean(" in forward and "def bf16" not in forward
    assert "# backward of odd name.py:4  return centred.exp()" in backward
    with counted() as rise:
        tc.explain(module.second, x)
    assert rise["kernels_built"] == 0
