"""Element types, and PyTorch's rules for mixing them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

BOOL, INTEGER, FLOAT = range(3)  # kinds, in order of promotion


class DType:
    """An element type. There is one instance of each, so `is` compares them."""

    def __init__(self, name: str, short: str, kind: int, itemsize: int) -> None:
        self.name = name
        self.short = short
        self.kind = kind
        self.itemsize = itemsize
        self.is_floating_point = kind == FLOAT
        self.is_complex = False
        self.is_signed = kind != BOOL and name != "uint8"
        self.is_half = kind == FLOAT and itemsize == 2

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes  # slow to import, and most programs never need it

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.name)

    @property
    def wide(self) -> DType:
        """The type in which arithmetic on this one is done."""
        return float32 if self.is_half else self

    def __repr__(self) -> str:
        return f"tcompile.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return by_name, (self.name,)


bool_ = DType("bool", "b8", BOOL, 1)
uint8 = DType("uint8", "u8", INTEGER, 1)
int8 = DType("int8", "i8", INTEGER, 1)
int16 = DType("int16", "i16", INTEGER, 2)
int32 = DType("int32", "i32", INTEGER, 4)
int64 = DType("int64", "i64", INTEGER, 8)
float16 = DType("float16", "f16", FLOAT, 2)
bfloat16 = DType("bfloat16", "bf16", FLOAT, 2)
float32 = DType("float32", "f32", FLOAT, 4)
float64 = DType("float64", "f64", FLOAT, 8)

ALL = (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in ALL}


class NotForComplex(NotImplementedError, TypeError):
    """Something that is defined for real numbers alone has met a complex tensor or dtype."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()}. Complex tensors go only as far as rotary embeddings need "
            "(docs/manual/limits.md): compute on view_as_real(z), or run on PyTorch itself, with "
            'torch.compile(model, backend="tcompile")'
        )


class ComplexDType(DType):
    """The dtype of a pair of floats (`ops/complex.py`). No primitive takes it: asking for its kind raises."""

    def __init__(self, part: DType) -> None:
        self.name, self.short = f"complex{16 * part.itemsize}", f"c{16 * part.itemsize}"
        self.part, self.itemsize = part, 2 * part.itemsize
        self.is_floating_point, self.is_complex, self.is_signed = False, True, True

    def _refuse(self) -> Any:
        raise NotForComplex(f"this operator does not take {self}")

    kind = is_half = numpy = property(_refuse)

    def __reduce__(self) -> Any:
        return self.name


complex64, complex128 = ComplexDType(float32), ComplexDType(float64)
COMPLEX_OF = {float32: complex64, float64: complex128}


def by_name(name: str) -> DType:
    if name.startswith("complex"):
        raise NotForComplex(f"a tensor cannot be made from {name} data")
    if name not in _BY_NAME:
        raise TypeError(f"tcompile has no dtype {name}; it has {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def promote_types(a: DType, b: DType) -> DType:
    """The smallest dtype that holds the values of both."""
    if a is b:
        return a
    if a.kind != b.kind:
        return a if a.kind > b.kind else b
    if a.itemsize == b.itemsize:  # the two half types, or the two byte types
        return float32 if a.kind == FLOAT else int16
    return a if a.itemsize > b.itemsize else b


def extreme(dtype: DType, *, highest: bool) -> Any:
    """The value that no other of this dtype exceeds, in the given direction."""
    if dtype.kind == FLOAT:
        return float("inf") if highest else float("-inf")
    if dtype.kind == BOOL:
        return highest
    limits = np.iinfo(dtype.numpy)
    return int(limits.max if highest else limits.min)


def converted(values: Any, dtype: DType, copy: bool = True) -> Any:
    """The values as a NumPy array of this dtype.

    Like PyTorch, it rounds to a half type by way of float32.
    """
    array = np.asarray(values)
    if dtype.is_half and array.dtype != dtype.numpy:
        array = array.astype(np.float32, copy=False)
    return array.astype(dtype.numpy, copy=copy)
