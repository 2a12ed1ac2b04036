"""Random programs in float64, where rounding cannot hide a wrong index, against PyTorch."""

from functools import partial

import pytest
import torch
from support import assert_same, counted, sampled

import tcompile

from .random_programs import make, run


def check(seed, mutating=False, **options):
    source, inputs = make(seed, mutating)
    expected = run(torch, source, inputs(torch))
    with counted() as rise:
        got = run(
            tcompile, source, inputs(tcompile), partial(tcompile.compile, fullgraph=True, **options)
        )
    assert_same(got, expected, floor=1.0, path=source)
    assert rise["fallbacks"] == 0


@pytest.mark.parametrize("seed", sampled(range(1000), every=25))
def test_in_c(seed):
    check(seed, backend="c")


@pytest.mark.parametrize("seed", sampled(range(1000, 1400), every=25))
def test_in_c_with_symbolic_sizes(seed):
    check(seed, backend="c", dynamic=True)


@pytest.mark.parametrize("seed", sampled(range(2000, 2300), every=25))
def test_in_c_with_inputs_changed_in_place(seed):
    check(seed + 1000, mutating=True, backend="c")


@pytest.mark.parametrize("seed", sampled(range(2000, 2300), every=25))
def test_in_triton(seed):
    check(seed, backend="triton")
