"""The activations of `nn.functional`."""

from __future__ import annotations

import math

from ..autograd._derivative import with_derivative
from ..core.dispatch import op
from ..core.tensor import Tensor
from . import pointwise
from .arguments import cast, widened
from .pointwise import where
from .random import draw_key, unit_uniform

__all__ = ["dropout", "gelu", "relu", "silu", "softplus"]

_CUBIC, _SCALE = 0.044715, math.sqrt(2 / math.pi)


def _stored(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result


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
    return _stored(input, _silu(input.clone() if inplace else input), inplace)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    return (
        (_SCALE * (x + _CUBIC * x * x * x)).tanh()
        if approximate == "tanh"
        else (x * math.sqrt(0.5)).erf()
    )


def _gelu_backward(g: Tensor, a: Tensor, params: tuple[str]) -> Tensor:
    x = widened(a, "gelu")
    gate = _gelu_gate(x, params[0])
    if params[0] == "tanh":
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


@with_derivative(
    lambda g, a, params: where(a * params[0] > params[1], g, g * (a * params[0]).sigmoid())
)
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    wide = widened(x, "softplus")
    return cast(where(wide * beta > threshold, wide, (wide * beta).exp().log1p() / beta), x.dtype)


@op
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _softplus(input, beta, threshold)


@op
def _dropout(x: Tensor, key: Tensor, p: float, inplace: bool) -> Tensor:
    kept = unit_uniform(key, x.shape, x.device) >= p
    return _stored(x, x * cast(kept, x.dtype) * (1 / (1 - p) if p < 1 else 0.0), inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be from 0 to 1, not {p}")
    return _dropout(input, draw_key(), p, inplace) if training and p > 0 else input
