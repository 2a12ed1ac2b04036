"""What the scans mean, in NumPy. Floats build up in float64, as in PyTorch on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def _in_order(x: Array, dim: int, reverse: bool) -> Array:
    """A view whose first dimension runs as the scan does."""
    return x.swapaxes(0, dim)[:: -1 if reverse else 1]


def running(x: Array, combine: Any, dim: int, reverse: bool) -> Array:
    result = np.empty(x.shape, np.float64 if x.dtype == np.float32 else x.dtype)
    given, made = (_in_order(each, dim, reverse) for each in (x, result))
    combine.accumulate(given, 0, result.dtype, made)
    return result


def _in_a_tree(
    step: Callable[[Array, Array, slice, slice], None],
    terms: Array,
    other: Array,
    dim: int,
    reverse: bool,
) -> Array:
    """Brent and Kung's scan. A `step` adds what some earlier elements have taken in to later ones.

    Going up the tree, each joins two runs of equal length. Going down, it fills in those between.
    """
    result, length = terms.astype(np.float64, "C"), terms.shape[dim]
    views = [_in_order(each, dim, reverse) for each in (result, other.astype(np.float64))]
    reaches = [1 << level for level in range(length.bit_length() - 1)]
    for first, reach in [(n - 1, n) for n in reaches] + [(2 * n - 1, n) for n in reaches[::-1]]:
        earlier = slice(first, length - reach, 2 * reach)
        later = slice(first + reach, None, 2 * reach)
        step(views[0], views[1], earlier, later)
    return result


def recurrence(terms: Array, factors: Array, dim: int, reverse: bool) -> Array:
    def times(a: Array, b: Array) -> Array:
        return np.where((a == 0) | (b == 0), 0, a * b)

    def step(totals: Array, factors: Array, earlier: slice, later: slice) -> None:
        totals[later] += times(factors[later], totals[earlier])
        factors[later] = times(factors[later], factors[earlier])

    return _in_a_tree(step, terms, np.roll(factors, -1 if reverse else 1, dim), dim, reverse)


def decayed_sum(terms: Array, levels: Array, dim: int, reverse: bool) -> Array:
    def step(totals: Array, levels: Array, earlier: slice, later: slice) -> None:
        low, high = levels[earlier], levels[later]
        totals[later] += totals[earlier] * np.where(low == high, 1, np.exp(low - high))

    return _in_a_tree(step, terms, levels, dim, reverse)
