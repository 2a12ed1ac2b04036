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


@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_kernels_fill_a_stack_in_one_launch(dynamic, anywhere):
    def function(*tensors):
        sums = [x.mul_(2).square().sum() for x in tensors]
        return (tc if isinstance(sums[0], tc.Tensor) else torch).stack(sums).flip(0).exp()

    compiled = tc.compile(function, backend="triton", dynamic=dynamic)
    for more in range(1 + dynamic):
        ours, theirs = (
            [normal(xp, more + (33, 70)[n % 2], seed=n) / 20 for n in range(20)]
            for xp in (tc, torch)
        )
        with counted() as rise:
            got = compiled(*ours)
        assert_same((got, ours), (function(*theirs), theirs))
        assert rise["triton"] == 2


def test_equal_kernels_of_several_programs(anywhere):
    def function(*tensors):
        return [x.add_(1).sin() for x in tensors]

    ours, theirs = ([normal(xp, 2100 - n // 3, seed=n) for n in range(5)] for xp in (tc, torch))
    assert_same((tc.compile(function, backend="triton")(*ours), ours), (function(*theirs), theirs))


def whole_step(xp, params, optimizer):
    def step():
        sum(x.sin().sum() for x in params).backward()
        norm = xp.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def test_a_compiled_step_updates_many_parameters_in_each_launch(cuda):
    found = []
    for xp, device, wrap in ((torch, "cpu", lambda step: step), (tc, "cuda", tc.compile)):
        params = [normal(xp, 5 + n % 2, 3, seed=n).to(device).requires_grad_() for n in range(24)]
        step = wrap(whole_step(xp, params, xp.optim.SGD(params, lr=0.5, weight_decay=0.1)))
        for _ in range(2):
            with counted() as rise:
                norm = step()
        found.append((params, norm))
    assert rise["triton"] <= 4
    assert_same(*found[::-1])


def test_large_equal_updates_share_a_launch_and_one_function():
    params = [tc.empty(1 << 22, device="meta", requires_grad=True) for _ in range(20)]
    for x in params:
        x.grad = tc.empty_like(x)
    optimizer = tc.optim.SGD(params, lr=0.5)
    (graph,) = tc.explain(lambda: optimizer.step()).to_dict()["graphs"]
    assert [kernel["name"] for kernel in graph["forward"]] == ["bundle_of_16", "bundle_of_4"]
    assert all(kernel["source"].count("@triton.jit") == 2 for kernel in graph["forward"])
    assert not any(kernel["spill_bytes"] for kernel in graph["forward"])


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
