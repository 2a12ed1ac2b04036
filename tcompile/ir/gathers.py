"""What gathers and scatters mean, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .layout import Shape, contiguous_strides

Array = np.ndarray
Axes = tuple[int | None, ...]
MANY = 1 << 12  # updates, from which flat places are worth working out
BATCH = 1 << 16  # of those at a time


def _index(indices: Sequence[Array], axes: Axes, shape: Shape) -> tuple[Array, ...]:
    """The NumPy index that picks the elements of a gather or a scatter.

    Trailing dimensions that are taken whole are left out, since NumPy then copies rows.
    """
    rank, used = len(shape), len(axes)
    while axes[used - 1] == rank - 1 and all(i.shape[rank - 1] == 1 for i in indices):
        rank, used = rank - 1, used - 1
    given = (index.reshape(index.shape[:rank]) for index in indices)
    return tuple(
        np.broadcast_to(
            next(given) if a is None else np.arange(shape[a]).reshape(-1, *[1] * (rank - a - 1)),
            shape[:rank],
        )
        for a in axes[:used]
    )


def gather(x: Array, indices: Sequence[Array], axes: Axes, shape: Shape) -> Array:
    dim, extra = axes.index(None), len(shape) - x.ndim
    if len(indices) == 1 and axes == (*range(dim), None, *range(dim + extra + 1, len(shape))):
        own = shape[dim : dim + extra + 1]
        is_whole = shape == (*x.shape[:dim], *own, *x.shape[dim + 1 :]) and x.flags.c_contiguous
        if is_whole and indices[0].shape == (*[1] * dim, *own, *[1] * (x.ndim - dim - 1)):
            return np.asarray(x.take(indices[0].reshape(own), dim))  # several times as quick
    return np.array(x[_index(indices, axes, shape)], copy=None if shape else True)


def scatter_into(
    result: Array, values: Array, indices: Sequence[Array], axes: Axes, combine: Any
) -> None:
    """Scatter the values into `result`, in place.

    `combine` is a ufunc, or None to replace what is there. Updates are made in their order.
    """
    if combine is None:
        result[_index(indices, axes, values.shape)] = values
    elif values.size < MANY or not result.flags.c_contiguous:
        combine.at(result, _index(indices, axes, values.shape), values)
    else:  # NumPy is quick only with one flat index
        ranges, given = np.indices(values.shape, sparse=True), iter(indices)
        places = [next(given) if axis is None else ranges[axis] for axis in axes]
        rows = max(BATCH // math.prod(values.shape[1:]), 1)
        for start in range(0, len(values), rows):
            own = [x if len(x) == 1 else x[start : start + rows] for x in places]
            terms = sorted(map(np.multiply, own, contiguous_strides(result.shape)), key=np.size)
            part = values[start : start + rows]
            flat = np.broadcast_to(sum(terms[1:], terms[0]), part.shape)
            combine.at(result.reshape(-1), flat.reshape(-1), part.reshape(-1))
