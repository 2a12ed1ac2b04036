"""The unit vectors that give a whole Jacobian in one batch."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.dtypes import DType
from ..ir.layout import Device, Shape


@op
def _columns(total: int, start: int, shape: Shape, dtype: DType, device: Device) -> Tensor:
    rows = apply(P.Iota, (), (total, *[1] * len(shape)), device=device)
    return (rows == apply(P.Iota, (), tuple(shape), device=device) + start).to(dtype)


def unit_vectors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An identity matrix over all their elements, cut into a `[total, *shape]` piece for each."""
    total, start, pieces = sum(x.numel() for x in tensors), 0, []
    for x in tensors:
        pieces.append(_columns(total, start, x.shape, x.dtype, x.device))
        start += x.numel()
    return pieces
