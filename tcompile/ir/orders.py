"""What sorting and selecting mean, in NumPy.

Each gives places in the stable order of the last dimension, in which NaN is the largest value.
"""

from __future__ import annotations

import numpy as np

Array = np.ndarray


def argsort(x: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def _around(x: Array, bound: Array, descending: bool) -> tuple[Array, Array, Array]:
    """Which elements come before each row's `bound`. Then the flat places of those that equal it,
    and where each row starts among these."""
    ahead = ~(x <= bound) if descending else x < bound
    tied = x == bound
    if (is_nan := bound != bound).any():
        ahead = np.where(is_nan, False if descending else x == x, ahead)
        tied = np.where(is_nan, x != x, tied)
    ties = np.flatnonzero(tied)
    return ahead, ties, np.searchsorted(ties, np.arange(0, x.size, x.shape[-1]))


def top(x: Array, descending: bool, count: int) -> Array:
    """The first `count` places."""
    length = x.shape[-1]
    if count == 0 or x.size == 0:
        return np.empty((*x.shape[:-1], count), np.int64)
    rows = x.reshape(-1, length)
    last = length - count if descending else count - 1
    chosen, ties, starts = _around(rows, np.partition(rows, last)[:, [last]], descending)
    ends = starts + count - np.count_nonzero(chosen, 1)
    chosen.flat[ties[np.arange(len(ties)) < ends[ties // length]]] = True
    places = np.flatnonzero(chosen).reshape(-1, count) % length
    order = argsort(np.take_along_axis(rows, places, 1), descending)
    return np.take_along_axis(places, order, 1).reshape(*x.shape[:-1], count)


def kth(x: Array, ranks: Array) -> Array:
    """For each row, the one place that has its rank in the rising order."""
    if x.size == 0:
        return np.empty(ranks.shape, np.int64)
    rows, wanted = x.reshape(-1, x.shape[-1]), ranks.reshape(-1)
    bound = np.take_along_axis(np.partition(rows, np.unique(wanted)), wanted[:, None], 1)
    ahead, ties, starts = _around(rows, bound, False)
    return (ties[starts + wanted - np.count_nonzero(ahead, 1)] % x.shape[-1]).reshape(ranks.shape)
