"""The matmul templates, at the edges of their tiles and in every transposition."""

import itertools

import numpy as np
import pytest

import tcompile


def operand(rng, batch, rows, columns, layout, dtype):
    """Each layout has its own way of being packed."""
    if layout == "transposed":
        return rng.standard_normal((*batch, columns, rows)).astype(dtype).swapaxes(-1, -2)
    step = 2 if layout == "stepped" else 1
    return rng.standard_normal((*batch, rows, columns * step + 3)).astype(dtype)[
        ..., 1 : 1 + columns * step : step
    ]


def check(backend, batch, m, n, k, layouts, dtype):
    rng = np.random.default_rng(m * n * k)
    a, b = (
        operand(rng, batch, m, k, layouts[0], dtype),
        operand(rng, batch[1:], k, n, layouts[1], dtype),
    )
    got = tcompile.compile(tcompile.matmul, backend=backend)(
        tcompile.from_numpy(a), tcompile.from_numpy(b)
    )
    bound = 8 * np.finfo(dtype).eps * (np.abs(a).astype(np.float64) @ np.abs(b))
    assert (np.abs(got.numpy() - a.astype(np.float64) @ b) <= bound).all()


@pytest.mark.parametrize(
    "layouts", list(itertools.product(["plain", "transposed", "stepped"], repeat=2)), ids="-".join
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_in_c(layouts, dtype):
    for batch, m, n, k in [
        ((), 2, 2, 2),
        ((), 97, 33, 259),
        ((), 7, 530, 64),
        ((), 400, 17, 515),
        ((), 31, 70, 509),  # rows of A that are a power of two apart
        ((3, 2), 50, 70, 31),
    ]:
        check("c", batch, m, n, k, layouts, dtype)


@pytest.mark.parametrize(
    "layouts", [("plain", "transposed"), ("transposed", "stepped")], ids="-".join
)
def test_in_triton(layouts):
    check("triton", (2, 2), 70, 67, 19, layouts, np.float32)
    check("triton", (), 700, 130, 5, layouts, np.float32)
