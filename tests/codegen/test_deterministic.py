"""A GPU's scatters under `use_deterministic_algorithms(True)`."""

import math

import pytest
import torch
from support import assert_same, normal

import tcompile as tc


@pytest.fixture(autouse=True)
def deterministic():
    tc.use_deterministic_algorithms(True)
    yield
    tc.use_deterministic_algorithms(False)


def updates(xp, dtype):
    values = normal(xp, 60, 3) * 10 ** (normal(xp, 60, 3, seed=1) * 2)
    return normal(xp, 5, 3, seed=2).to(dtype), xp.arange(60) * 7 % 11 % 4, values.to(dtype)


def add_rows(base, index, values):
    return base.index_add(0, index, values)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_does_not_depend_on_the_order_of_its_terms(dtype, dynamic):
    f = tc.compile(add_rows, backend="triton", dynamic=dynamic)
    base, index, values = updates(tc, getattr(tc, dtype))
    result = f(base, index, values)
    assert tc.equal(result, f(base, index.flip(0), values.flip(0)))
    exact = [
        [math.fsum([base[row, c].item(), *values[index == row, c].tolist()]) for c in range(3)]
        for row in range(5)
    ]
    error = (result.double() / tc.tensor(exact, dtype=tc.float64) - 1).abs().max()
    assert error <= 4 * tc.finfo(result.dtype).eps


SCATTERS = {
    "columns": lambda base, index, values: base.T.index_add(1, index, values.T),
    "elements": lambda base, index, values: base.scatter_add(0, index.view(20, 3), values[:20]),
    "two indices": lambda base, index, values: base.index_put(
        (index[:, None], index[:3] % 3), values, accumulate=True
    ),
    "the last wins": lambda base, index, values: base.index_put((index,), values),
    "a product": lambda base, index, values: base.scatter_reduce(
        0, index.view(20, 3), values[:20], "prod"
    ),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_each_kind_equals_pytorchs_with_infinities_and_zeros(name):
    def given(xp):
        base, index, values = updates(xp, xp.float32)
        values[0, 0], values[1, 1], values[12, 1], values[2, 2] = math.inf, math.inf, -math.inf, 0
        return base, index, values

    got = tc.compile(SCATTERS[name], backend="triton")(*given(tc))
    assert_same(got, SCATTERS[name](*given(torch)))


def test_eager_on_a_gpu_follows_the_setting(cuda):
    def gradient(order):
        base, index, values = (x.cuda() for x in updates(tc, tc.float32))
        table = base.requires_grad_()
        tc.nn.functional.embedding(order(index), table).backward(order(values))
        return table.grad.cpu()

    assert tc.equal(gradient(lambda x: x), gradient(lambda x: x.flip(0)))
    base, index, values = updates(torch, torch.float32)
    assert_same(gradient(lambda x: x), add_rows(base * 0, index, values))
