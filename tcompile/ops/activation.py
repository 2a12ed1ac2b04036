"""The activations of `nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..autograd._internal import in_float32, with_derivative
from ..core.dispatch import op
from ..core.tensor import Tensor
from ..ir.dtypes import DType
from . import pointwise
from .arguments import cast, widened
from .autocast import lower_precision
from .history import without_derivative
from .inplace import without_repeats
from .pointwise import where
from .random import rand_like
from .rounding import rounds_once

__all__ = [
    "celu",
    "celu_",
    "elu",
    "elu_",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "leaky_relu",
    "leaky_relu_",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rrelu",
    "rrelu_",
    "selu",
    "selu_",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanhshrink",
    "threshold",
    "threshold_",
]

_CUBIC, _SCALE = 0.044715, math.sqrt(2 / math.pi)
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _source(input: Tensor, name: str, inplace: bool) -> Tensor:
    """Values that a derivative can still read after the input is overwritten."""
    return widened(input.clone() if inplace else input, name)


def stored(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result.to(input.dtype)


def _unless_sign_is_lost(result: Tensor, slope: float, inplace: bool) -> Tensor:
    """The result, but with no derivative if it is in place and the slope is negative.

    PyTorch's in-place backward reads the input's sign from the result, so it refuses this.
    """
    if not inplace or slope >= 0:
        return result
    refusal = RuntimeError("an in-place activation with a negative slope has no derivative")
    return without_derivative(result, result, refusal)


def _in_place(function: Any) -> Callable[..., Tensor]:
    def changed(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        return function(input, *args, **kwargs, inplace=True)

    changed.__name__ = changed.__qualname__ = f"{function.__name__}_"  # by which it pickles
    return changed


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else pointwise.relu(input)


def _silu_backward(g: Tensor, a: Tensor) -> Tensor:
    x = widened(a, "silu")
    gate = x.sigmoid()
    return g * gate * (1 + x * (1 - gate))


@with_derivative(_silu_backward)
def _silu(x: Tensor) -> Tensor:
    wide = widened(x, "silu")
    return cast(wide / (1 + (-wide).exp()), x.dtype)


@op
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return stored(input, _silu(input.clone() if inplace else input), inplace)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    return (
        (_SCALE * (x + _CUBIC * x * x * x)).tanh()
        if approximate == "tanh"
        else (x * math.sqrt(0.5)).erf()
    )


def _gelu_backward(g: Tensor, a: Tensor, approximate: str) -> Tensor:
    x = widened(a, "gelu")
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (_SCALE / 2 + 1.5 * _SCALE * _CUBIC * (x * x))
    else:
        slope = (-0.5 * x * x).exp() * (_SCALE / 2)
    return g * (0.5 * (1 + gate) + x * slope)


@with_derivative(_gelu_backward)
def _gelu(x: Tensor, approximate: str) -> Tensor:
    wide = widened(x, "gelu")
    return cast(0.5 * wide * (1 + _gelu_gate(wide, approximate)), x.dtype)


@op
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _gelu(input, approximate)


@in_float32
def _softplus_backward(g: Tensor, a: Tensor, beta: float, threshold: float) -> Tensor:
    return where(a * beta > threshold, g, g * (a * beta).sigmoid())


@with_derivative(_softplus_backward)
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    wide = widened(x, "softplus")
    return cast(where(wide * beta > threshold, wide, (wide * beta).exp().log1p() / beta), x.dtype)


@op
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _softplus(input, beta, threshold)


@op
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    x = _source(input, "mish", inplace)
    return stored(input, x * _softplus(x, 1.0, 20.0).tanh(), inplace)


@with_derivative(lambda g, a: g * (-a).sigmoid())
def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@op
def logsigmoid(input: Tensor) -> Tensor:
    return cast(_log_sigmoid(widened(input, "logsigmoid")), input.dtype)


@op
def glu(input: Tensor, dim: int = -1) -> Tensor:
    if input.ndim == 0 or input.size(dim) % 2 != 0:
        raise RuntimeError(f"glu halves dimension {dim}, which {list(input.shape)} does not allow")
    value, gate = widened(input, "glu").chunk(2, dim)
    return cast(value * gate.sigmoid(), input.dtype)


@op
def softsign(input: Tensor) -> Tensor:
    return input / (input.abs() + 1)


@op
def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


# Exponential units


def _exponential(
    input: Tensor, alpha: float, inplace: bool, rate: float = 1, scale: float = 1
) -> Tensor:
    x = _source(input, "elu", inplace)
    below = alpha * (x.clamp(max=0) * rate).expm1()
    result = x.where(x > 0, below) * scale
    return stored(input, _unless_sign_is_lost(result, alpha, inplace), inplace)


@op
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _exponential(input, alpha, inplace)


@op
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise RuntimeError("celu's alpha cannot be 0")
    return _exponential(input, alpha, inplace, rate=1 / alpha)


@op
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _exponential(input, SELU_ALPHA, inplace, scale=SELU_SCALE)


# Piecewise linear. The comparisons are chosen for PyTorch's gradients at the corners.


@op
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    x = widened(input, "leaky_relu")
    result = x.where(x > 0, x * negative_slope)
    return stored(input, _unless_sign_is_lost(result, negative_slope, inplace), inplace)


@op
@lower_precision
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels) or weight.dtype is not input.dtype:
        raise RuntimeError(
            f"prelu needs 1 or {channels} slopes of {input.dtype}, not {list(weight.shape)} of {weight.dtype}"
        )
    slope = weight.reshape([-1] + [1] * (input.ndim - 2) if input.ndim else [])
    return input.where(input > 0, input * slope)


def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    if lower > upper:
        raise RuntimeError(f"rrelu's lower bound, {lower}, is above its upper, {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    slope = lower + (upper - lower) * rand_like(input)
    return stored(input, input.where(input > 0, input * slope).contiguous(), inplace)


@op
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    if not inplace:
        return input.masked_fill(input <= threshold, value)
    elements = without_repeats(input)
    elements.masked_fill_(elements <= threshold, value)
    return input


@op
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh's min_val, {min_val}, is above its max_val, {max_val}")
    bounded = input.masked_fill(input <= min_val, min_val).masked_fill(input >= max_val, max_val)
    return stored(input, bounded, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


@op
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return stored(input, relu6(widened(input, "hardsigmoid") + 3) / 6, inplace)


@op
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    x = _source(input, "hardswish", inplace)
    return stored(input, x * relu6(x + 3) / 6, inplace)


@op
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.masked_fill(input.abs() <= lambd, 0)


@op
@rounds_once
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise RuntimeError(f"softshrink's lambd cannot be negative: {lambd}")
    return (input - input.detach().sign() * lambd).masked_fill(input.abs() <= lambd, 0)


relu_, elu_, celu_, selu_, leaky_relu_, rrelu_, threshold_, hardtanh_ = map(
    _in_place, (relu, elu, celu, selu, leaky_relu, rrelu, threshold, hardtanh)
)


# Distributions over a dimension


def _classes(x: Tensor, dim: int | None) -> int:
    """The dimension of the classes: `dim`, or PyTorch's old guess if that is None."""
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    return input.softmax(_classes(input, dim), dtype=dtype)


def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    return softmax(-input, dim, dtype=dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    return input.log_softmax(_classes(input, dim), dtype=dtype)


def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """`eps` keeps the noise finite."""
    noise = -(-(rand_like(logits, dtype=logits.dtype.wide) + eps).log()).log()
    soft = ((logits + noise.to(logits.dtype)) / tau).softmax(dim)
    if not hard:
        return soft
    chosen = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return chosen - soft.detach() + soft
