"""Elementary functions and other pointwise operators, composed from those of `pointwise.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ..autograd._internal import Formula, with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Number, Operand, Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT, INTEGER
from . import pointwise
from .arguments import cast, constant, floating, promoted, result_type
from .layouts import follows_operands
from .limits import finfo
from .pointwise import atan2, maximum, minimum, where

__all__ = [
    "absolute", "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "asin", "asinh", "atan", "atanh", "bitwise_left_shift", "bitwise_right_shift",
    "clamp_max", "clamp_min", "conj", "copysign", "cosh", "deg2rad", "divide", "exp2",
    "fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine", "fix", "float_power",
    "fmax", "fmin", "frac", "greater", "greater_equal", "heaviside", "hypot", "isneginf",
    "isposinf", "ldexp", "less", "less_equal", "log10", "log2", "logaddexp", "logaddexp2",
    "logical_xor", "logit", "multiply", "nan_to_num", "negative", "not_equal", "positive",
    "rad2deg", "real", "resolve_conj", "rsub", "sgn", "signbit", "sinc", "sinh", "subtract", "tan",
    "true_divide", "xlogy",
]  # fmt: skip

LN2, LN10 = math.log(2), math.log(10)


def tensor_pair(a: Operand, b: Operand, floating: bool = False) -> tuple[Tensor, Tensor]:
    """Two tensors of one dtype."""
    pair = promoted(a, b, floating)
    like = pair[0] if isinstance(pair[0], Tensor) else pair[1]
    first, second = (
        x if isinstance(x, Tensor) else constant(x, like.dtype, like.device) for x in pair
    )
    return first, second


def unary(*formula: Formula) -> Callable[[Callable[[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    """An operator from a function of float32 or float64 tensors, and perhaps its derivative."""

    def decorate(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        inner = with_derivative(*formula)(function) if formula else function

        @functools.wraps(function)
        def operator(input: Tensor) -> Tensor:
            x = floating(input)
            return cast(inner(cast(x, x.dtype.wide)), x.dtype)

        return op(operator)

    return decorate


def binary(
    *formulas: Formula,
) -> Callable[[Callable[..., Tensor]], Callable[[Operand, Operand], Tensor]]:
    def decorate(function: Callable[..., Tensor]) -> Callable[[Operand, Operand], Tensor]:
        inner = with_derivative(*formulas)(function)

        @functools.wraps(function)
        def operator(input: Operand, other: Operand) -> Tensor:
            a, b = tensor_pair(input, other, floating=True)
            return cast(inner(cast(a, a.dtype.wide), cast(b, a.dtype.wide)), a.dtype)

        return op(follows_operands(operator))

    return decorate


# Signs and selections


@op
def signbit(input: Tensor) -> Tensor:
    if input.dtype.kind != FLOAT:
        return input < 0
    return apply(P.CopySign, (1.0, cast(input.detach(), input.dtype.wide))) < 0


@binary(
    lambda g, a, out: where(a == 0, 0, g * (out / a.masked_fill(a == 0, 1)).sign()), lambda g: g * 0
)
def copysign(input: Tensor, other: Tensor) -> Tensor:
    return apply(P.CopySign, (input, other))


def positive(input: Tensor) -> Tensor:
    if input.dtype.kind == BOOL:
        raise RuntimeError("+ is not defined for a tensor of bools")
    return input


def real(input: Tensor) -> Tensor:
    return input.real if input.is_complex() else input


def conj(input: Tensor) -> Tensor:
    return input.conj() if input.is_complex() else input


def resolve_conj(input: Tensor) -> Tensor:
    return input


@op
def frac(input: Tensor) -> Tensor:
    return input - input.detach().trunc()


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return pointwise.clamp(input, min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return pointwise.clamp(input, None, max)


@op
@follows_operands
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return where((input >= other) | other.isnan(), input, other)


@op
@follows_operands
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return where((input <= other) | other.isnan(), input, other)


@op
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    if input.dtype is not values.dtype:
        raise RuntimeError(f"heaviside needs one dtype, not {input.dtype} and {values.dtype}")
    return where(input == 0, values, cast(input > 0, input.dtype))


def isposinf(input: Tensor) -> Tensor:
    return input == math.inf


def isneginf(input: Tensor) -> Tensor:
    return input == -math.inf


@op
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if input.dtype.kind != FLOAT:
        return input.clone()
    top = finfo(input.dtype).max
    x = input.masked_fill(isposinf(input), top if posinf is None else posinf)
    x = x.masked_fill(isneginf(input), -top if neginf is None else neginf)
    return x.masked_fill(input.isnan(), 0.0 if nan is None else nan)


@op
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    return cast(input, dtypes.bool_) ^ cast(other, dtypes.bool_)


def _shift(input: Operand, other: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """The value, two to the power of the shift in int64, and whether that shift is in range."""
    if result_type(input, other).kind != INTEGER:
        raise NotImplementedError("a shift needs integers")
    value, count = tensor_pair(input, other)
    within = (count >= 0) & (count < 8 * value.dtype.itemsize)
    if isinstance(other, Tensor):
        return value, 2 ** cast(count.where(within, 0), dtypes.int64), within
    return value, constant(2 ** (int(other) % 64), dtypes.int64, value.device), within


@op
@follows_operands
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    value, factor, within = _shift(input, other)
    return cast(cast(value, dtypes.int64) * factor, value.dtype).where(within, 0)


@op
@follows_operands
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    value, factor, within = _shift(input, other)
    shifted = cast(cast(value, dtypes.int64) // factor, value.dtype)
    return shifted.where(within & (factor > 0), -cast(value < 0, value.dtype))


# Powers and logarithms


def _logarithm(x: Tensor, base: float) -> Tensor:
    """Exact at the powers of the base, where floor() and ceil() would magnify any error."""
    result = x.log() / math.log(base)
    return where(
        (base ** result.round() == x) & ((result - result.round()).abs() < 1e-4),
        result.round(),
        result,
    )


@unary(lambda g, a: g / (a * LN2))
def log2(input: Tensor) -> Tensor:
    return _logarithm(input, 2.0)


@unary(lambda g, a: g / (a * LN10))
def log10(input: Tensor) -> Tensor:
    return _logarithm(input, 10.0)


@unary(lambda g, out: g * out * LN2)
def exp2(input: Tensor) -> Tensor:
    return 2.0**input


@op
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    x, exponent = tensor_pair(input, other, floating=True)
    return x * exp2(exponent).contiguous()


@op
def float_power(input: Operand, exponent: Operand) -> Tensor:
    base, power = (
        cast(x, dtypes.float64) if isinstance(x, Tensor) else x for x in (input, exponent)
    )
    return pointwise.pow(base, power)


def _log_add(a: Tensor, b: Tensor, scale: float) -> Tensor:
    gap = (a - b).abs().masked_fill(a == b, 0)  # equal infinities have no difference
    return maximum(a, b) + (gap * -scale).exp().log1p() / scale


@binary(lambda g, a, b: g * (a - b).sigmoid(), lambda g, a, b: g * (b - a).sigmoid())
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    return _log_add(input, other, 1.0)


@binary(
    lambda g, a, b: g * ((a - b) * LN2).sigmoid(), lambda g, a, b: g * ((b - a) * LN2).sigmoid()
)
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return _log_add(input, other, LN2)


@binary(lambda g, a, b: where((a == 0) & (b <= 0), 0, xlogy(g, b)), lambda g, a, b: g * a / b)
def xlogy(input: Tensor, other: Tensor) -> Tensor:
    return where((input == 0) & ~other.isnan(), 0, input * other.log())


@binary(
    lambda g, a, b: where((a == 0) & (b <= -1), 0, xlog1py(g, b)), lambda g, a, b: g * a / (b + 1)
)
def xlog1py(input: Tensor, other: Tensor) -> Tensor:
    return where((input == 0) & ~other.isnan(), 0, input * other.log1p())


@unary(lambda g, a: where((a < 0) | (a > 1), math.nan, g / (a * (1 - a))))
def _logit(input: Tensor) -> Tensor:
    return (input / (1 - input)).log()


@op
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = floating(input)
    if eps is None or eps < 0:
        return _logit(x)
    wide = cast(x, x.dtype.wide)
    return cast(_logit(where(wide < eps, eps, where(wide > 1 - eps, 1 - eps, wide))), x.dtype)


@binary(lambda g, a, out: g * (a / out), lambda g, b, out: g * (b / out))
def hypot(input: Tensor, other: Tensor) -> Tensor:
    """Scaled by the longer side, so that the squares cannot overflow."""
    long, short = maximum(input.abs(), other.abs()), minimum(input.abs(), other.abs())
    length = where(long == 0, 0, long * (1 + (short / long) ** 2).sqrt())
    return length.masked_fill(input.isinf() | other.isinf(), math.inf)


# Circular and hyperbolic functions


@unary()
def deg2rad(input: Tensor) -> Tensor:
    return input * (math.pi / 180)


@unary()
def rad2deg(input: Tensor) -> Tensor:
    return input * (180 / math.pi)


@unary(lambda g, out: g * (1 + out * out))
def tan(input: Tensor) -> Tensor:
    return input.sin() / input.cos()


@unary()
def sinc(input: Tensor) -> Tensor:
    angle = math.pi * input.masked_fill(input == 0, 1)
    return where(input == 0, 1 - (math.pi * input) ** 2 / 6, angle.sin() / angle)


@unary(lambda g, a: g * (1 - a * a).rsqrt())
def asin(input: Tensor) -> Tensor:
    return atan2(input, ((1 - input) * (1 + input)).sqrt())


@unary(lambda g, a: -g * (1 - a * a).rsqrt())
def acos(input: Tensor) -> Tensor:
    return atan2(((1 - input) * (1 + input)).sqrt(), input)


@unary(lambda g, a: g / (1 + a * a))
def atan(input: Tensor) -> Tensor:
    return atan2(input, 1.0)


def _half_exp(size: Tensor) -> Tensor:
    """exp(size) / 2, which is finite a little further than exp."""
    root = (size / 2).exp()
    return root / 2 * root


@unary(lambda g, a: g * cosh(a))
def sinh(input: Tensor) -> Tensor:
    near = (input.expm1() - (-input).expm1()) / 2
    return where(input.abs() > 20, input.sign() * _half_exp(input.abs()), near)


@unary(lambda g, a: g * sinh(a))
def cosh(input: Tensor) -> Tensor:
    half = _half_exp(input.abs())
    return half + 0.25 / half


_HUGE = 1e9  # from here on, x * x + 1 rounds to x * x


@unary(lambda g, a: g * (a * a + 1).rsqrt())
def asinh(input: Tensor) -> Tensor:
    size = input.abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return copysign(where(size > _HUGE, size.log() + LN2, near), input)


@unary(lambda g, a: g * (a * a - 1).rsqrt())
def acosh(input: Tensor) -> Tensor:
    excess = input - 1
    near = (excess + excess.sqrt() * (input + 1).sqrt()).log1p()
    return where(input > _HUGE, input.log() + LN2, near)


@unary(lambda g, a: g / (1 - a * a))
def atanh(input: Tensor) -> Tensor:
    return (input.log1p() - (-input).log1p()) / 2


# Quantisation-aware training


def _on_grid(x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> Tensor:
    """The gradient passes straight through, but where the value is clipped."""
    if low > high:
        raise RuntimeError(f"quant_min ({low}) cannot exceed quant_max ({high})")
    wide, scale = cast(x, x.dtype.wide), scale.detach() if isinstance(scale, Tensor) else scale
    level = (wide.detach() * (1 / scale)).round() + zero_point
    through = (wide - wide.detach()).where((level >= low) & (level <= high), 0)
    return cast((level.clamp(low, high) - zero_point) * scale + through, x.dtype)


@op
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> Tensor:
    scale, zero_point = (x.reshape(()) if isinstance(x, Tensor) else x for x in (scale, zero_point))
    return _on_grid(input, scale, zero_point, quant_min, quant_max)


@op
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = (input.size(axis), *[1] * (input.ndim - 1 - axis % input.ndim))
    return _on_grid(input, scale.view(shape), zero_point.view(shape), quant_min, quant_max)


# Other names


def true_divide(input: Operand, other: Operand) -> Tensor:
    return pointwise.div(input, other)


def rsub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return pointwise.sub(other, input, alpha=alpha)


absolute, negative, sgn, fix = pointwise.abs, pointwise.neg, pointwise.sign, pointwise.trunc
subtract, multiply, divide = pointwise.sub, pointwise.mul, pointwise.div
greater, greater_equal, not_equal = pointwise.gt, pointwise.ge, pointwise.ne
less, less_equal = pointwise.lt, pointwise.le
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
