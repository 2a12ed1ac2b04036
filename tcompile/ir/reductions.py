"""What the reductions mean, in NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .layout import Shape

Array = Any
SHORT = 8  # elements. NumPy starts a loop for each row, which takes longer than so many do.
MANY = 1 << 12
WIDE = 256  # short rows that are laid side by side


def reduce(combine: Any, x: Array, dims: Shape) -> Array:
    """Reduce along `dims` with the ufunc `combine`. The dimensions stay, with size 1."""
    # NumPy adds pairwise along the innermost dimension only; float64 makes up for the others.
    is_inner = x.flags.c_contiguous and dims[0] == x.ndim - len(dims)
    is_serial = combine is np.add and x.dtype == np.float32 and x.size > 256 and not is_inner
    dtype = np.float64 if is_serial else x.dtype
    if x.size >= MANY * SHORT:
        shape = tuple([1 if dim in dims else size for dim, size in enumerate(x.shape)])
        kept = math.prod(shape)
        if x.size <= (SHORT if is_inner else 4 * SHORT) * kept:  # as in a pooling's windows
            return _across_rows(combine, x, dims, dtype)
        if 1 < kept <= 4 * SHORT and x.flags.c_contiguous and dims[-1] == len(dims) - 1:
            return _down_columns(combine, x.reshape(-1, kept), dtype).reshape(shape)
    return combine.reduce(x, dims, dtype, keepdims=True)


def _across_rows(combine: Any, x: Array, dims: Shape, dtype: Any) -> Array:
    """Many short reductions, a term of each at a time."""
    key, total = [slice(None)] * x.ndim, None
    for place in np.ndindex(*[x.shape[dim] for dim in dims]):
        for dim, at in zip(dims, place):
            key[dim] = slice(at, at + 1)
        term = x[tuple(key)]
        if total is not None:
            combine(total, term, out=total)
        else:  # a sum starts at +0.0, as NumPy's does
            total = (
                np.add(term, 0, dtype=dtype)
                if combine is np.add and x.dtype.kind == "f"
                else term.copy()
            )
    return total


def _down_columns(combine: Any, x: Array, dtype: Any) -> Array:
    whole = len(x) // WIDE * WIDE
    parts = combine.reduce(x[:whole].reshape(-1, WIDE * x.shape[1]), 0, dtype).reshape(WIDE, -1)
    return combine.reduce(np.concatenate([parts, x[whole:]]), 0, dtype)
