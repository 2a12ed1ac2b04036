"""The error and gamma functions' families, from series that need no primitives of their own."""

from __future__ import annotations

import math

from ..autograd._internal import with_derivative
from ..core.dispatch import op
from ..core.tensor import Tensor
from ..ir.dtypes import float64
from .arguments import cast, floating
from .maths import copysign, unary
from .pointwise import where

__all__ = ["digamma", "erfc", "erfinv", "lgamma", "polygamma"]

_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 12  # of the argument, to where the asymptotic series have float64's precision


@unary(lambda g, a: -2 / _ROOT_PI * (-(a * a)).exp() * g)
def erfc(input: Tensor) -> Tensor:
    """1 - erf. In the tail, where that cancels, it uses Laplace's continued fraction."""
    start, terms = (2, 24) if input.dtype is float64 else (1.25, 12)
    x = input.clamp(start, 30)
    fraction = x * x + (2 * terms + 0.5)
    for k in range(terms, 0, -1):
        fraction = x * x + (2 * k - 1.5) - k * (k - 0.5) / fraction
    return where(input > start, (-(x * x)).exp() * (x / _ROOT_PI / fraction), 1 - input.erf())


@unary(lambda g, out: _ROOT_PI / 2 * (out * out).exp() * g)
def erfinv(input: Tensor) -> Tensor:
    """Winitzki's approximation, refined by Halley's method."""
    size = input.abs()
    log = (-size).log1p() + size.log1p()
    middle = 2 / (math.pi * 0.147) + log / 2
    y = where(
        size < 0.1, size * (_ROOT_PI / 2), ((middle * middle - log / 0.147).sqrt() - middle).sqrt()
    )
    for _ in range(3 if input.dtype is float64 else 2):
        miss = where(size < 0.5, y.erf() - size, (1 - size) - erfc(y))
        y = y - miss / (2 / _ROOT_PI * (-(y * y)).exp() + y * miss)
    return copysign(y.masked_fill(size == 1, math.inf), input)


@unary()
def ndtr(input: Tensor) -> Tensor:
    return erfc(input * -math.sqrt(0.5)) / 2


@unary()
def ndtri(input: Tensor) -> Tensor:
    return cast(erfinv(2 * cast(input, float64) - 1) * math.sqrt(2), input.dtype)


@unary()
def entr(input: Tensor) -> Tensor:
    return where(input < 0, -math.inf, where(input == 0, 0, -input * input.log()))


def _angle(x: Tensor) -> Tensor:
    """Pi times the distance from the nearest integer."""
    return math.pi * (x - x.round())


@unary(lambda g, a: g * digamma(a))
def lgamma(input: Tensor) -> Tensor:
    """Stirling's series. Its terms cancel near 1 and 2, so this family computes in float64."""
    x = cast(input, float64)
    y = where(x < 0, 1 - x, x)
    small = y < _SHIFT
    z = where(small, y + _SHIFT, y)
    result = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        result = result + bernoulli / (2 * k * (2 * k - 1)) / z ** (2 * k - 1)
    result = result - where(small, math.prod((y + k for k in range(1, _SHIFT)), start=y).log(), 0)
    result = where(x < 0, (math.pi / _angle(x).sin().abs()).log() - result, result)
    return cast(
        result.masked_fill(x.isinf(), math.inf).masked_fill((x == 1) | (x == 2), 0), input.dtype
    )


def _cotangent_derivative(n: int, cotangent: Tensor) -> Tensor:
    """The nth derivative of the cotangent c, from c.

    Each is a polynomial P in c, and the next is P' times -(1 + c * c).
    """
    coefficients = [0, 1]
    for _ in range(n):
        slope = [power * c for power, c in enumerate(coefficients)][1:]
        coefficients = [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope])]
    total = cotangent * float(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = (total + float(coefficient)) * cotangent
    return total + float(coefficients[0])


@with_derivative(lambda g, a, n: g * _polygamma(a, n + 1))
def _polygamma(input: Tensor, n: int) -> Tensor:
    x = cast(input, float64)
    y = where(x < 0, 1 - x, x)
    z = y + _SHIFT
    total = math.gamma(n) / z**n if n else -z.log()
    total = total + math.gamma(n + 1) / 2 / z ** (n + 1)
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total = total + bernoulli * math.gamma(2 * k + n) / math.gamma(2 * k + 1) / z ** (2 * k + n)
    for k in range(_SHIFT):
        total = total + math.gamma(n + 1) / (y + k if k else y) ** (n + 1)
    turn = math.pi ** (n + 1) * _cotangent_derivative(n, _angle(x).cos() / _angle(x).sin())
    result = where(x < 0, -total - turn, total if n % 2 else -total)
    return cast(
        result.masked_fill((x < 0) & (x == x.floor()), math.nan) if n == 0 else result, input.dtype
    )


@op
def polygamma(n: int, input: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError(f"polygamma's order cannot be negative; got {n}")
    return _polygamma(floating(input), int(n))


def digamma(input: Tensor) -> Tensor:
    return polygamma(0, input)
