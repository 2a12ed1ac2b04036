"""Python loops over slices must cost no more than linearly, in kernels and in traffic."""

import pytest
from support import assert_same, normal

import tcompile


def recurrence(x):
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append((x[:, step] + states[-1] @ x[0, :8]).tanh())
    return tcompile.stack(states, 1)


def filled_by_parts(x):
    out = tcompile.zeros_like(x)
    for step in range(x.shape[1]):
        out[:, step] = x[:, step].sin()
    return out


def forward_kernels(fn, steps):
    x = normal(tcompile, 4, steps, 8)
    return tcompile.explain(fn, x, target="cpu").to_dict()["graphs"][0]["forward"]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fn", [recurrence, filled_by_parts])
def test_steps_share_kernels_and_write_only_their_part(fn):
    short, long = forward_kernels(fn, 16), forward_kernels(fn, 64)
    assert len({k["source"] for k in long}) <= len({k["source"] for k in short}) + 2
    assert sum(k["bytes_written"] for k in long) <= 5 * sum(k["bytes_written"] for k in short)
    x = normal(tcompile, 4, 9, 8, dtype="float64", grad=True)
    got, expected = tcompile.compile(fn)(x), fn(x)
    assert_same(
        [got, tcompile.autograd.grad(got, x, x)], [expected, tcompile.autograd.grad(expected, x, x)]
    )


def test_a_long_chain_of_slices_reaches_a_matmul():
    def fn(x):
        for _ in range(1100):
            x = x[1:]
        return x[:16].view(4, 4) @ x[16:32].view(4, 4)

    x = normal(tcompile, 1200)
    assert_same(tcompile.compile(fn)(x), fn(x))
