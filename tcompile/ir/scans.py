"""What the scans mean, in NumPy. Floats build up in float64, as in PyTorch on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any


def _in_order(x: Array, dim: int, reverse: bool) -> Array:
    """A view whose first dimension runs as the scan does."""
    return x.swapaxes(0, dim)[:: -1 if reverse else 1]


def running(x: Array, combine: Any, dim: int, reverse: bool) -> Array:
    result = np.empty(x.shape, np.float64 if x.dtype == np.float32 else x.dtype)
    given, made = (_in_order(each, dim, reverse) for each in (x, result))
    combine.accumulate(given, 0, result.dtype, made)
    return result


def _by_doubling(
    step: Callable[[Array, Array, int], None], terms: Array, other: Array, dim: int, reverse: bool
) -> Array:
    """Each `step` doubles the number of terms that an element has taken in."""
    result, other, reach = terms.astype(np.float64, "C"), other.astype(np.float64), 1
    while reach < result.shape[dim]:
        step(_in_order(result, dim, reverse), _in_order(other, dim, reverse), reach)
        reach *= 2
    return result


def recurrence(terms: Array, factors: Array, dim: int, reverse: bool) -> Array:
    def times(a: Array, b: Array) -> Array:
        return np.where((a == 0) | (b == 0), 0, a * b)

    def step(totals: Array, factors: Array, reach: int) -> None:
        totals[reach:] += times(factors[reach:], totals[:-reach])
        factors[reach:] = times(factors[reach:], factors[:-reach])

    return _by_doubling(step, terms, np.roll(factors, -1 if reverse else 1, dim), dim, reverse)


def decayed_sum(terms: Array, levels: Array, dim: int, reverse: bool) -> Array:
    def step(totals: Array, levels: Array, reach: int) -> None:
        earlier, later = levels[:-reach], levels[reach:]
        totals[reach:] += totals[:-reach] * np.where(earlier == later, 1, np.exp(earlier - later))

    return _by_doubling(step, terms, levels, dim, reverse)
