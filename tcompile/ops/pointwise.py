"""Operators that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..autograd._internal import in_float32, with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Operand, Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT
from ..ir.layout import broadcast_shapes, contiguous_strides
from ..ir.primitives import Primitive
from ..ir.sym import has_changed, same_shape
from .arguments import cast, checked_tensor, constant, fitting, floating, promoted, result_type
from .layouts import follows_operands, gives_contiguous, laid_out_like
from .rounding import rounds_once

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "atan2", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "ceil", "clamp", "clip", "cos", "div", "eq", "erf", "exp", "expm1", "floor",
    "floor_divide", "fmod", "ge", "gt", "isfinite", "isinf", "isnan", "le", "lerp", "log", "log1p",
    "logical_and", "logical_not", "logical_or", "lt", "masked_fill", "maximum", "minimum", "mul",
    "ne", "neg", "pow", "reciprocal", "relu", "remainder", "round", "rsqrt", "sigmoid", "sign",
    "sin", "sqrt", "square", "sub", "tanh", "trunc",
]  # fmt: skip


def _named(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return op(function)


def _on_floats(primitive: Primitive) -> Callable[[Tensor], Tensor]:
    return _named(primitive.name, lambda input: apply(primitive, (floating(input),)))


def _binary(
    name: str, primitive: Primitive, floating: bool = False
) -> Callable[[Operand, Operand], Tensor]:
    return _named(name, lambda input, other: apply(primitive, promoted(input, other, floating)))


def _comparison(
    name: str, primitive: Primitive, swap: bool = False
) -> Callable[[Operand, Operand], Tensor]:
    def compare(input: Operand, other: Operand) -> Tensor:
        a, b = promoted(input, other)
        if isinstance(a, Tensor) and a.dtype.is_half and not isinstance(b, Tensor):
            b = constant(b, a.dtype, a.device)  # rounded, so that it can equal an element
        result = apply(primitive, (b, a) if swap else (a, b))
        if swap and isinstance(b, Tensor) and b._meta is not getattr(a, "_meta", b._meta):
            return laid_out_like(result, a, b)  # the first operand has the say
        return result

    return _named(name, compare)


def _bitwise(name: str, primitive: Primitive) -> Callable[[Operand, Operand], Tensor]:
    def bitwise(input: Operand, other: Operand) -> Tensor:
        if result_type(input, other).kind == FLOAT:
            raise NotImplementedError(f"{name} needs integers or bools")
        return apply(primitive, promoted(input, other))

    return _named(name, bitwise)


def _not_bool(x: Tensor, name: str) -> Tensor:
    if checked_tensor(x).dtype.kind == BOOL:
        raise RuntimeError(f"{name} is not defined for bools; use ~, ^ or a cast")
    return x


exp, expm1, log, log1p = map(_on_floats, (P.Exp, P.Expm1, P.Log, P.Log1p))
sqrt, tanh, erf, sin, cos = map(_on_floats, (P.Sqrt, P.Tanh, P.Erf, P.Sin, P.Cos))
maximum = _binary("maximum", P.Maximum)
minimum = _binary("minimum", P.Minimum)
atan2 = _binary("atan2", P.Atan2, floating=True)
fmod = _binary("fmod", P.Fmod)
eq = _comparison("eq", P.Equal)
ne = _comparison("ne", P.NotEqual)
lt = _comparison("lt", P.Less)
le = _comparison("le", P.LessEqual)
gt = _comparison("gt", P.Less, swap=True)
ge = _comparison("ge", P.LessEqual, swap=True)
bitwise_and = _bitwise("bitwise_and", P.And)
bitwise_or = _bitwise("bitwise_or", P.Or)
bitwise_xor = _bitwise("bitwise_xor", P.Xor)


# Arithmetic


@op
def mul(input: Operand, other: Operand) -> Tensor:
    return apply(P.Mul, promoted(input, other, arithmetic=True))


def _with_alpha(
    primitive: Primitive, input: Operand, other: Operand, alpha: Operand, older: Tensor | None
) -> Tensor:
    """`older` is for PyTorch's first order of arguments, as in `p.add_(-lr, grad)`."""
    if older is not None:
        other, alpha = checked_tensor(older), other
    a, b = promoted(input, other, arithmetic=True)
    if type(alpha) is int and alpha == 1:
        return apply(primitive, (a, b))
    if isinstance(alpha, Tensor) and alpha.ndim:
        raise TypeError("alpha must be a number, or a tensor with no dimensions")
    if result_type(alpha).kind == FLOAT and result_type(a, b).kind != FLOAT:
        raise RuntimeError("with integer operands, alpha must be an integer")
    dtype = result_type(input, other)
    if not dtype.is_half:
        return apply(primitive, promoted(a, b * alpha))
    a, b = (cast(x, dtype.wide) if isinstance(x, Tensor) else x for x in (a, b))
    return cast(apply(primitive, promoted(a, b * alpha)), dtype)


@op
def add(
    input: Operand, other: Operand, _older: Tensor | None = None, *, alpha: Operand = 1
) -> Tensor:
    return _with_alpha(P.Add, input, other, alpha, _older)


@op
def sub(
    input: Operand, other: Operand, _older: Tensor | None = None, *, alpha: Operand = 1
) -> Tensor:
    for x in (input, other):
        if isinstance(x, Tensor):
            _not_bool(x, "subtraction")
    return _with_alpha(P.Sub, input, other, alpha, _older)


@op
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return apply(P.Div, promoted(input, other, floating=True, arithmetic=True))
    if rounding_mode not in ("floor", "trunc"):
        raise RuntimeError(f'rounding_mode must be None, "floor" or "trunc", not {rounding_mode!r}')
    if rounding_mode == "floor":
        return floor_divide(input, other)
    a, b = promoted(input, other)
    return _truncated_ratio(a, b) if result_type(a, b).kind == FLOAT else apply(P.Quotient, (a, b))


@rounds_once
def _truncated_ratio(a: Any, b: Any) -> Tensor:
    return trunc(a / b)


def _signs_differ(rest: Tensor, divisor: Any) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@with_derivative(lambda g: g * 0, lambda g: g * 0)
@rounds_once
def _floor_divide(a: Any, b: Any) -> Tensor:
    rest = apply(P.Fmod, (a, b))
    lower = cast(_signs_differ(rest, b), rest.dtype)
    if rest.dtype.kind != FLOAT:
        return apply(P.Quotient, (a, b)) - lower
    # a - rest is a whole multiple of b, so rounding takes off only the division's error.
    quotient, whole = a / b, round((a - rest) / b - lower)
    return where(isnan(rest) & (b == 0) | (quotient == 0) & (whole == 0), quotient, whole)


@op
def floor_divide(input: Operand, other: Operand) -> Tensor:
    return _floor_divide(*promoted(input, other))


@with_derivative(lambda g: g, in_float32(lambda g, a, b: -g * floor_divide(a, b)))
@rounds_once
def _remainder(a: Any, b: Any) -> Tensor:
    rest = apply(P.Fmod, (a, b))
    return where(_signs_differ(rest, b), rest + b, rest)


@op
def remainder(input: Operand, other: Operand) -> Tensor:
    return _remainder(*promoted(input, other))


_POWERS: dict[float, Callable[[Any], Tensor]] = {
    0: lambda x: x.new_ones(x.shape),
    1: lambda x: x.clone(),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: sqrt(x),
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@in_float32
def _pow_backward(g: Tensor, a: Tensor, exponent: float) -> Tensor:
    return g.new_zeros(g.shape) if exponent == 0 else g * (exponent * a ** (exponent - 1))


@with_derivative(_pow_backward)
@rounds_once
def _pow(x: Tensor, exponent: float) -> Tensor:
    return _POWERS[exponent](x)


@op
def pow(input: Operand, exponent: Operand) -> Tensor:
    base, power = promoted(input, exponent)
    if not isinstance(power, Tensor):
        if base.dtype.kind != FLOAT and power < 0:
            raise RuntimeError("an integer tensor cannot be raised to a negative integer power")
        # Only the roots differ from `Pow` by more than rounding, or than the order of strides.
        is_plain = same_shape(base._meta.strides, contiguous_strides(base._meta.shape))
        for simple in (0.5, -0.5) if has_changed(power) and is_plain else _POWERS:
            if power == simple:
                return _pow(base, simple)
    return apply(P.Pow, (base, power))


@op
def neg(input: Tensor) -> Tensor:
    return apply(P.Neg, (_not_bool(input, "negation"),))


@op
def abs(input: Tensor) -> Tensor:
    return apply(P.Abs, (_not_bool(input, "abs"),))


def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@with_derivative(in_float32(lambda g, out: -g * (out * out)))
def _reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op
def reciprocal(input: Tensor) -> Tensor:
    return _reciprocal(floating(input))


@with_derivative(in_float32(lambda g, out: -0.5 * g * (out * out * out)))
@rounds_once
def _rsqrt(x: Tensor) -> Tensor:
    return 1 / sqrt(x)


@op
def rsqrt(input: Tensor) -> Tensor:
    return _rsqrt(floating(input))


@with_derivative(
    lambda g: g,
    in_float32(lambda g, c, d: g * c * d),
    in_float32(lambda g, b, d: g * (d * b)),
    in_float32(lambda g, b, c: g * c * b),
)
@rounds_once
def _addcmul(x: Tensor, first: Tensor, second: Tensor, value: Operand) -> Tensor:
    return x + value * first * second


@with_derivative(
    lambda g: g,
    in_float32(lambda g, c, d: g / c * d),
    in_float32(lambda g, b, c, d: -g * (d * b / c / c)),
    in_float32(lambda g, b, c: g / c * b),
)
@rounds_once
def _addcdiv(x: Tensor, first: Tensor, second: Tensor, value: Operand) -> Tensor:
    return x + value * first / second


def _adding(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        input: Tensor, tensor1: Any, tensor2: Any, _older: Any = None, *, value: Operand = 1
    ) -> Tensor:
        if _older is not None:  # as for `add`
            value, tensor1, tensor2 = tensor1, tensor2, _older
        return function(input, tensor1, tensor2, value)

    return _named(name, operator)


addcmul, addcdiv = _adding("addcmul", _addcmul), _adding("addcdiv", _addcdiv)


@with_derivative(
    in_float32(lambda g, c: g * (1 - c)),
    lambda g, c: g * c,
    in_float32(lambda g, a, b: g * (b - a)),
)
@rounds_once
def _lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Interpolate from the nearer end, so that both ends are exact."""
    gap = end - input
    if isinstance(weight, Tensor) or has_changed(weight):
        size = (
            weight if isinstance(weight, Tensor) else constant(weight, dtypes.float64, gap.device)
        )
        return where(abs(size) < 0.5, input + weight * gap, end - gap * (1 - weight))
    return input + weight * gap if -0.5 < weight < 0.5 else end - gap * (1 - weight)


@op
@follows_operands
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return _lerp(input, end, weight)


# Rounding and signs


@op
def floor(input: Tensor) -> Tensor:
    return apply(P.Floor, (input,)) if input.dtype.kind == FLOAT else input.clone()


@op
def ceil(input: Tensor) -> Tensor:
    return -floor(-input)


@op
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    if input.dtype.kind != FLOAT:
        return input.clone()
    return apply(P.Round, (input,)) if decimals == 0 else _round_to(input, decimals)


@rounds_once
def _round_to(x: Tensor, decimals: int) -> Tensor:
    return round(x * 10.0**decimals) / 10.0**decimals


@op
def trunc(input: Tensor) -> Tensor:
    return where(input < 0, ceil(input), floor(input))


@with_derivative(lambda g: g.new_zeros(g.shape))
def _sign(x: Tensor) -> Tensor:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@op
def sign(input: Tensor) -> Tensor:
    return input.clone() if input.dtype.kind == BOOL else _sign(input)


# Logic and selection


@op
def bitwise_not(input: Tensor) -> Tensor:
    if input.dtype.kind == FLOAT:
        raise TypeError("~ needs a tensor of integers or bools")
    return apply(P.Not, (input,))


@op
def logical_not(input: Tensor) -> Tensor:
    return input == 0


@op
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return cast(input, dtypes.bool_) & cast(other, dtypes.bool_)


@op
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return cast(input, dtypes.bool_) | cast(other, dtypes.bool_)


def isnan(input: Tensor) -> Tensor:
    return input != input


@op
def isinf(input: Tensor) -> Tensor:
    return abs(floating(input)) == float("inf")


@op
def isfinite(input: Tensor) -> Tensor:
    return abs(floating(input)) < float("inf")


@op
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    if checked_tensor(condition).dtype.kind != BOOL:
        raise RuntimeError(f"a condition or mask must be of bools, not {condition.dtype}")
    return apply(P.Where, (condition, *promoted(input, other)))


@op
@gives_contiguous
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError("masked_fill takes a number, or a tensor with no dimensions")
    fill = (
        cast(value, input.dtype)
        if isinstance(value, Tensor)
        else constant(fitting(value, input.dtype), input.dtype, input.device)
    )
    broadcast_shapes(input.shape, checked_tensor(mask).shape)
    return where(mask, fill, input)


@op
def masked(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`masked_fill` that keeps its input's layout, for derivatives."""
    return masked_fill(input, mask, value)


@with_derivative(
    lambda g, a, b, c: g.where((b is None or a >= b) & (c is None or a <= c), 0),
    lambda g, a, b, c: where((a < b) & (True if c is None else b < c), g, 0),
    lambda g, a, b, c: where((a > c) | (False if b is None else c < b), g, 0),
)
def _clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@op
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise RuntimeError("clamp needs min, max or both")
    return _clamp(input, min, max)


clip = clamp


@with_derivative(lambda g, out: where(out <= 0, 0, g))
def _relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@op
def relu(input: Tensor) -> Tensor:
    return _relu(_not_bool(input, "relu"))


@with_derivative(in_float32(lambda g, out: g * (1 - out) * out))
@rounds_once
def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


@op
def sigmoid(input: Tensor) -> Tensor:
    return _sigmoid(floating(input))
