"""Reading operators' arguments as PyTorch does: numbers, dtypes, shapes and dimensions."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dispatch import apply
from ..core.state import state
from ..core.tensor import Operand, Tensor, wrap_dim
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT, INTEGER, DType, promote_types
from ..ir.layout import Device, Shape
from ..ir.sym import Symbolic, SymFloat, SymInt
from ..runtime.devices import gpu_of

Dims = int | Sequence[int] | None
DeviceLike = Device | str | int | None

_KINDS = {bool: BOOL, int: INTEGER, float: FLOAT, SymInt: INTEGER, SymFloat: FLOAT}
_LARGEST = {
    dtypes.float16: 65504.0,
    dtypes.bfloat16: 2.0**128 - 2.0**120,
    dtypes.float32: 2.0**128 - 2.0**104,
}


def is_number(value: object) -> bool:
    return isinstance(value, int | float | Symbolic | np.number | np.bool_)


def kind_of(number: object) -> int:
    """BOOL, INTEGER or FLOAT. Raises for anything but a real number."""
    kind = _KINDS.get(type(number))
    if kind is not None:
        return kind
    if isinstance(number, complex | np.complexfloating):
        raise dtypes.NotForComplex("this operator does not take a complex number")
    if not is_number(number):
        raise TypeError(f"expected a tensor or a number, not {type(number).__name__}")
    if isinstance(number, np.bool_):
        return BOOL
    return FLOAT if isinstance(number, float | np.floating) else INTEGER


def default_dtype(kind: int) -> DType:
    return (dtypes.bool_, dtypes.int64, state.shared.dtype)[kind]


def result_type(*operands: Operand) -> DType:
    """The dtype that the operands are promoted to.

    Tensors with dimensions decide. Those without, and then numbers, can only raise the kind.
    """
    result = None
    for rank in (True, False):
        tier = [x.dtype for x in operands if isinstance(x, Tensor) and bool(x._meta.shape) is rank]
        if tier:
            joint = tier[0]
            for dtype in tier[1:]:
                joint = promote_types(joint, dtype)
            if result is None or joint.kind > result.kind:
                result = joint
    kind = max((kind_of(x) for x in operands if not isinstance(x, Tensor)), default=BOOL)
    return default_dtype(kind) if result is None or kind > result.kind else result


def as_number(value: Any, dtype: DType) -> Any:
    """A Python number of the dtype's kind. An integer wraps into its range."""
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, Symbolic):
        return value * 1.0 if dtype.kind == FLOAT and isinstance(value, SymInt) else value
    if dtype.kind != INTEGER:
        return float(value) if dtype.kind == FLOAT else bool(value)
    bits, low = 8 * dtype.itemsize, dtypes.extreme(dtype, highest=False)
    if not -(2**63) <= value < 2**64:
        raise RuntimeError(f"{value} does not fit in {dtype}")
    return (int(value) - low) % 2**bits + low


def fitting(value: Any, dtype: DType) -> Any:
    """A number to fill a tensor with. As in PyTorch, a finite one must be within the dtype's range."""
    if dtype.kind == FLOAT:
        limit = _LARGEST.get(dtype, math.inf)
        fits = not (limit < value < math.inf or -math.inf < value < -limit)
    else:
        highest = dtypes.extreme(dtype, highest=True)
        fits = dtype.kind == BOOL or -highest - 1 <= value <= highest
    if not fits:
        raise RuntimeError(f"{value} does not fit in {dtype}")
    return value


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x._meta.dtype is dtype else apply(P.Cast, (x,), dtype)


def constant(value: Operand, dtype: DType, device: Device, shape: Sequence[int] = ()) -> Tensor:
    return apply(P.Full, (), tuple(shape), dtype, as_number(value, dtype), device=device)


def promoted(a: Any, b: Any, floating: bool = False, arithmetic: bool = False) -> tuple[Any, Any]:
    """Operands of one dtype, of which at least one is a tensor.

    In `arithmetic` on a half type, a tensor of another dtype with no dimensions becomes float32, as
    a number does. It may be a count or a scale that the half type cannot hold.
    """
    if isinstance(a, Tensor):
        dtype = a._meta.dtype
        if dtype.kind == FLOAT and (
            type(b) is float or (isinstance(b, Tensor) and b._meta.dtype is dtype)
        ):
            return a, b
        if dtype.kind == FLOAT and type(b) is int:
            return a, float(b)
    elif type(a) in (int, float) and isinstance(b, Tensor) and b._meta.dtype.kind == FLOAT:
        return float(a), b
    elif not isinstance(b, Tensor):
        a = constant(a, default_dtype(kind_of(a)), state.device)
    dtype = result_type(a, b)
    if floating and dtype.kind != FLOAT:
        dtype = state.shared.dtype

    def converted(x: Operand) -> Any:
        if not isinstance(x, Tensor):
            return as_number(x, dtype)
        is_number = arithmetic and not x._meta.shape and x._meta.dtype is not dtype
        return cast(x, dtype.wide if is_number and has_dtype else dtype)

    has_dtype = any(isinstance(x, Tensor) and x._meta.dtype is dtype for x in (a, b))
    return converted(a), converted(b)


def checked_tensor(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor, not {type(x).__name__}")
    return x


def floating(x: Tensor) -> Tensor:
    """`x`, cast to the default dtype if it has integers or bools."""
    return x if checked_tensor(x)._meta.dtype.kind == FLOAT else cast(x, state.shared.dtype)


def widened(x: Tensor, name: str) -> Tensor:
    """A floating tensor in the dtype that composites compute in."""
    if checked_tensor(x).dtype.kind != FLOAT:
        raise RuntimeError(f"{name} needs a floating-point tensor, not {x.dtype}")
    return cast(x, x.dtype.wide)


def integer(value: Any) -> int:
    """An int, or a symbol that stands for one."""
    return value if isinstance(value, SymInt) else operator.index(value)  # type: ignore[return-value]


def integers(values: Sequence[int | Sequence[int]]) -> Shape:
    """A tuple of ints, from the arguments of `f(2, 3)` and of `f((2, 3))` alike."""
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    return tuple([integer(value) for value in values])


def new_shape(sizes: Sequence[int | Sequence[int]]) -> Shape:
    shape = integers(sizes)
    if any(size < 0 for size in shape):
        raise RuntimeError(f"a tensor cannot have the shape {list(shape)}")
    return shape


def dims_of(x: Tensor, dims: Dims) -> Shape:
    """The dimensions to reduce, in order. None, or none listed, means all."""
    rank = len(checked_tensor(x)._meta.shape)
    if dims is None:
        return tuple(range(rank))
    listed = dims if isinstance(dims, tuple | list) else [dims]
    wrapped = sorted(wrap_dim(dim, rank) for dim in listed)  # type: ignore[arg-type]
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dimension appears twice in {dims}")
    return tuple(wrapped if wrapped and rank else range(rank))


def device_of(device: DeviceLike) -> Device:
    """The device that is meant, with its index if it is a GPU. Raises if there is no such GPU."""
    if device is None:
        return state.device
    device = Device("cuda", device) if isinstance(device, int) else Device(device)
    if device.type == "cuda":
        if state.imagined_gpu is not None:
            return state.imagined_gpu
        device = Device("cuda", state.gpu) if device.index is None else device
        gpu_of(device)
    return device


def checked_dtype(dtype: object, otherwise: DType) -> DType:
    if dtype is None or type(dtype) is DType:
        return dtype or otherwise
    if isinstance(dtype, dtypes.ComplexDType):
        raise dtypes.NotForComplex(f"this operator does not take dtype={dtype}")
    if dtype in (bool, int, float):
        return {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}[dtype]
    raise TypeError(f"dtype must be one of tcompile's, such as tcompile.float32, not {dtype!r}")
