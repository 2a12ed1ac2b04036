"""The ranges of the dtypes, and which holds which."""

from __future__ import annotations

import numpy as np

from ..core.state import state
from ..core.tensor import Tensor
from ..ir.dtypes import FLOAT, INTEGER, DType
from .arguments import checked_dtype, result_type

__all__ = ["can_cast", "finfo", "iinfo", "is_complex", "result_type"]

_BITS = {"float16": (5, 10), "bfloat16": (8, 7), "float32": (8, 23), "float64": (11, 52)}


def can_cast(from_: DType, to: DType) -> bool:
    return from_.kind <= to.kind


def is_complex(input: Tensor) -> bool:
    return input.dtype.is_complex


class finfo:
    def __init__(self, type: DType | None = None) -> None:
        dtype = checked_dtype(type, state.shared.dtype)
        if dtype.kind != FLOAT:
            raise TypeError(f"finfo needs a floating-point dtype; use iinfo for {dtype}")
        exponent, fraction = _BITS[dtype.name]
        top = 2 ** (exponent - 1) - 1
        self.dtype, self.bits, self.eps = dtype.name, 8 * dtype.itemsize, 2.0**-fraction
        self.max = (2 - self.eps) * 2.0**top
        self.min = -self.max
        self.tiny = self.smallest_normal = 2.0 ** (1 - top)
        self.resolution = 10.0 ** -int(fraction * 0.30103)


class iinfo:
    def __init__(self, type: DType) -> None:
        type = checked_dtype(type, type)
        if type.kind != INTEGER:
            raise TypeError(f"iinfo needs an integer dtype, not {type}")
        limits = np.iinfo(type.numpy)
        self.dtype, self.bits, self.min, self.max = type.name, limits.bits, limits.min, limits.max
