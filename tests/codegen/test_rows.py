"""The scan and sort templates."""

import numpy as np
import pytest
import torch
from support import assert_same, counted

import tcompile


def awkward(length, dtype):
    values = np.random.default_rng(length).integers(-9, 9, (3, length)).astype(np.float64)
    if dtype.startswith(("float", "bfloat")) and length > 4:
        values[0, [1, -2]], values[1, 2], values[1, 3] = np.nan, np.inf, -0.0
    return lambda xp: xp.tensor(values).to(getattr(xp, dtype))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, "float32"), (37, "float32"), (21, "int16"), (9, "bool"), (12, "bfloat16")],
)
def test_scans_and_sorts_equal_pytorch(backend, length, dtype):
    def fn(x):
        return (
            x.cumsum(1),
            x.cumsum(0),
            x.argsort(dim=1, stable=True),
            x.t().argsort(dim=0, descending=True, stable=True),
        )

    make = awkward(length, dtype)
    with counted() as rise:
        got = tcompile.compile(fn, backend=backend, fullgraph=True)(make(tcompile))
    assert_same(got, fn(make(torch)))
    assert rise["fallbacks"] == 0


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_rows_longer_than_a_block(backend):
    def fn(x):
        return x.cumsum(0), x.argsort(dim=0, stable=True)

    values = np.random.default_rng(0).integers(-500, 500, 1100).astype(np.float32)
    assert_same(
        tcompile.compile(fn, backend=backend)(tcompile.tensor(values)), fn(torch.tensor(values))
    )


def test_they_compile_for_a_gpu():
    def kernels(fn, length):
        x = tcompile.zeros(64, length, device="meta")
        (graph,) = tcompile.explain(fn, x).to_dict()["graphs"]
        return [(k["name"], k["spill_bytes"]) for k in graph["forward"]]

    assert kernels(lambda x: x.cumsum(1), 5000) == [("scan", 0)]
    assert kernels(lambda x: x.argsort(1), 1000) == [("argsort", 0)]
    merged = kernels(lambda x: x.argsort(1), 5000)  # programs sort pieces of a long row
    assert ("argsort", 0) in merged and not any(spilled for _, spilled in merged)
