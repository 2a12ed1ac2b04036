"""Rounding to a grid of integers, with the gradient of the identity inside the grid's range."""

from __future__ import annotations

from typing import Any

from ..autograd._derivative import with_derivative
from ..core.dispatch import op
from ..core.tensor import Tensor, wrap_dim
from .arguments import cast, widened
from .windows import trailing

__all__ = ["fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine"]


@with_derivative(lambda g, b: g.where(b, 0), None)
def _straight_through(x: Tensor, inside: Tensor, rounded: Tensor) -> Tensor:
    return cast(rounded, x.dtype)


def _quantized(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    if low > high:
        raise RuntimeError(f"quant_min, {low}, is above quant_max, {high}")
    scale, zero_point = (v.detach() if isinstance(v, Tensor) else v for v in (scale, zero_point))
    level = (widened(x.detach(), "fake_quantize") * (1 / scale)).round() + zero_point
    inside = (level >= low) & (level <= high)
    return _straight_through(x, inside, (level.clamp(low, high) - zero_point) * scale)


@op
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | int, quant_min: int, quant_max: int
) -> Tensor:
    numbers = [v.reshape(()) if isinstance(v, Tensor) else v for v in (scale, zero_point)]
    return _quantized(input, numbers[0], numbers[1], quant_min, quant_max)


@op
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    if not scale.shape == zero_point.shape == (input.size(axis),):
        raise RuntimeError(
            f"scale and zero_point need a value for each of {input.size(axis)} channels"
        )
    after = input.ndim - 1 - wrap_dim(axis, input.ndim)
    return _quantized(
        input, trailing(scale, after), trailing(zero_point, after), quant_min, quant_max
    )
