"""Tensors from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..core.batching import batched_like
from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Number, Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT, DType
from ..ir.layout import result_order
from ..ir.sym import ceil_div
from .arguments import (
    DeviceLike,
    cast,
    checked_dtype,
    constant,
    default_dtype,
    device_of,
    fitting,
    integer,
    kind_of,
    new_shape,
)

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "hamming_window", "hann_window",
    "linspace", "logspace", "ones", "ones_like", "scalar_tensor",
    "zeros", "zeros_like",
]  # fmt: skip


@op
def full(
    size: Sequence[int],
    fill_value: Number,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if isinstance(fill_value, Tensor):
        dtype = checked_dtype(dtype, default_dtype(fill_value.dtype.kind))
        value = fill_value.detach().reshape(()).to(device_of(device), dtype)
        shape = new_shape([size])
        return apply(P.Copy, (value.expand(shape),), tuple(range(len(shape)))).requires_grad_(
            requires_grad
        )
    dtype = checked_dtype(dtype, default_dtype(kind_of(fill_value)))
    return constant(
        fitting(fill_value, dtype), dtype, device_of(device), new_shape([size])
    ).requires_grad_(requires_grad)


def zeros(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    dtype: DType | None = None,
    **options: Any,
) -> Tensor:
    return full(
        new_shape(sizes) if size is None else size, 0, dtype=dtype or state.shared.dtype, **options
    )


def ones(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    dtype: DType | None = None,
    **options: Any,
) -> Tensor:
    return full(
        new_shape(sizes) if size is None else size, 1, dtype=dtype or state.shared.dtype, **options
    )


def empty(*sizes: int | Sequence[int], **options: Any) -> Tensor:
    """Zeros, so that no result can depend on what memory held before."""
    return zeros(*sizes, **options)


def scalar_tensor(s: Number, *, dtype: DType | None = None, **options: Any) -> Tensor:
    return full((), s, dtype=dtype or state.shared.dtype, **options)


def laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    x, order = batched_like(x, like._meta), result_order(like._meta.shape, [like._meta])
    return x if order == tuple(range(x.ndim)) else apply(P.Copy, (x,), order)


@op
def full_like(
    input: Tensor,
    fill_value: Number,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    filled = full(
        input.shape, fill_value, dtype=dtype or input.dtype, device=device or input.device
    )
    return laid_out_as(filled, input).requires_grad_(requires_grad)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 1, **options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 0, **options)


def new_full(
    self: Tensor,
    size: Sequence[int],
    fill_value: Number,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    filled = full(size, fill_value, dtype=dtype or self.dtype, device=device or self.device)
    if self._meta.batch:  # so that each sample can write its own values into it
        filled = _batched_like(filled, self)
    return filled.requires_grad_(requires_grad) if requires_grad else filled


@op
def _batched_like(x: Tensor, like: Tensor) -> Tensor:
    return batched_like(x, like._meta)


def new_zeros(
    self: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Any
) -> Tensor:
    return new_full(self, new_shape(sizes) if size is None else size, 0, **options)


def new_ones(
    self: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Any
) -> Tensor:
    return new_full(self, new_shape(sizes) if size is None else size, 1, **options)


def iota(shape: Sequence[int], device: DeviceLike) -> Tensor:
    return apply(P.Iota, (), tuple(shape), device=device_of(device))


def places_along(x: Tensor, dim: int) -> Tensor:
    """0, 1, 2, ... along one dimension, to broadcast against `x`."""
    return iota((x.shape[dim], *[1] * (x.ndim - dim - 1)), x.device)


@op
def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if end is None:
        start, end = 0, start
    start, end, step = (x.item() if isinstance(x, Tensor) else x for x in (start, end, step))
    if dtype is dtypes.int64 and any(kind_of(x) == FLOAT for x in (start, end, step)):
        start, end, step = int(start), int(end), int(step)
        if step == 0:
            raise ValueError("an int64 arange needs a step of at least 1")
    real = any(kind_of(x) == FLOAT for x in (start, end, step))
    if (
        step == 0
        or not -math.inf < end - start < math.inf
        or (end < start if step > 0 else end > start)
    ):
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}")
    if real:
        count = math.ceil((end - start) / step)
    else:
        count = (
            ceil_div(integer(end - start), integer(step))
            if step > 0
            else ceil_div(integer(start - end), integer(-step))
        )
    values = cast(iota((count,), device), dtypes.float64 if real else dtypes.int64)
    values = values if step == 1 else values * step
    values = values if start == 0 else values + start
    return cast(
        values, checked_dtype(dtype, state.shared.dtype if real else dtypes.int64)
    ).requires_grad_(requires_grad)


@op
def linspace(
    start: Number,
    end: Number,
    steps: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    start, end = (x.item() if isinstance(x, Tensor) else x for x in (start, end))
    if dtype is not None and checked_dtype(dtype, dtype).kind != FLOAT:
        start, end = int(start), int(end)
    place = cast(iota(new_shape([steps]), device), dtypes.float64)
    step = (end - start) / (steps - 1) if steps > 1 else 0.0
    # From both ends, so that both are exact.
    values = (start + place * step).where(place * 2 < steps, end - (steps - 1 - place) * step)
    return cast(values, checked_dtype(dtype, state.shared.dtype)).requires_grad_(requires_grad)


@op
def logspace(
    start: Number,
    end: Number,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if dtype is not None and checked_dtype(dtype, dtype).kind != FLOAT:
        start, end = int(start), int(end)
    powers = base ** linspace(start, end, steps, dtype=dtypes.float64, device=device)
    return cast(powers, checked_dtype(dtype, state.shared.dtype)).requires_grad_(requires_grad)


@op
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    angle = linspace(0, 2 * math.pi, window_length + periodic, dtype=dtypes.float64, device=device)
    window = alpha - beta * angle[:window_length].cos() if window_length != 1 else angle.new_ones(1)
    return cast(window, checked_dtype(dtype, state.shared.dtype)).requires_grad_(requires_grad)


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return hamming_window(window_length, periodic, 0.5, 0.5, **options)


@op
def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    n, m = new_shape([n, n if m is None else m])
    diagonal = iota((n, 1), device) == iota((m,), device)
    return cast(diagonal, checked_dtype(dtype, state.shared.dtype)).requires_grad_(requires_grad)
