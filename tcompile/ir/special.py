"""NumPy meanings of the primitives that NumPy lacks, or defines otherwise than PyTorch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

Array = Any
BLOCK = 1 << 13

# erfc(x) = exp(-x^2) * t * P(t) with t = 1 / (1 + x / 2): a fit over [0, 6], good to 2e-10.
_ERFC = (
    0.28461130356794395,
    0.2520056304623611,
    0.4019074319733637,
    -0.268525210582821,
    0.8406225583315979,
    -0.7350844203965587,
    0.2460960122361619,
    -0.015935661244636287,
    -0.005697644484209424,
)
# erf(x) = x * P(x^2): the Taylor series, for |x| < 0.25.
_ERF_NEAR_ZERO = tuple(
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5)
)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total *= x
        total += coefficient
    return total


def erf(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)
    if x.size > BLOCK:  # its float64 temporaries then stay in the cache
        flat = x.reshape(-1)
        parts = [erf(flat[start : start + BLOCK]) for start in range(0, x.size, BLOCK)]
        return np.concatenate(parts).reshape(x.shape)
    size = np.minimum(np.abs(x), 6, dtype=np.float64)
    t, square = 1 / (1 + size / 2), size * size
    far = 1 - np.exp(-square) * t * _polynomial(_ERFC, t)
    near = size * _polynomial(_ERF_NEAR_ZERO, square)
    return np.copysign(np.where(size < 0.25, near, far), x).astype(x.dtype)


def power(base: Array, exponent: Array) -> Array:
    """An integer to a negative power is the true result, rounded towards zero."""
    if np.result_type(base, exponent).kind == "f":
        return np.power(base, exponent)
    negative = np.less(exponent, 0)
    result = np.power(
        base, np.where(negative, exponent & 1, exponent).astype(np.result_type(base, exponent))
    )
    return np.where(negative & (np.abs(base) != 1), 0, result).astype(result.dtype)


def _mix(bits: Array) -> Array:
    """MurmurHash3's 32-bit finaliser: each input bit flips each output bit half the time."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def uniform(key: Array, counter: Array) -> Array:
    """A float32 in [0, 1) for each counter. The C and Triton kernels compute the same bits."""
    bits = _mix(counter.astype(np.uint32) + key.astype(np.uint32))
    bits = _mix((bits ^ (key >> 32).astype(np.uint32)) + (counter >> 32).astype(np.uint32))
    return (bits >> 8).astype(np.float32) * np.float32(2**-24)
