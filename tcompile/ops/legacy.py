"""The typed tensor classes of early PyTorch, such as `LongTensor`, and `Tensor.type`."""

from __future__ import annotations

from typing import Any, ClassVar

from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.layout import CPU, Size
from .convert import tensor
from .creation import zeros

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip


def _constructed(args: tuple[Any, ...], dtype: DType, device: Any) -> Tensor:
    """From data, or from sizes."""
    if len(args) == 1 and not isinstance(args[0], int | Size):
        return tensor(args[0], dtype, device=device)
    return zeros(*(args or (0,)), dtype=dtype, device=device)


class _TensorType(type):
    """Its classes make and recognise CPU tensors of one dtype."""

    dtype: DType
    by_dtype: ClassVar[dict[DType, _TensorType]] = {}

    def __call__(cls, *args: Any) -> Tensor:
        return _constructed(args, cls.dtype, CPU)

    def __instancecheck__(cls, instance: Any) -> bool:
        return (
            isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.device is CPU
        )


def _typed(name: str, dtype: DType) -> Any:
    return _TensorType.by_dtype.setdefault(
        dtype, _TensorType(name, (), {"dtype": dtype, "__module__": __name__})
    )


BoolTensor = _typed("BoolTensor", dtypes.bool_)
ByteTensor = _typed("ByteTensor", dtypes.uint8)
CharTensor = _typed("CharTensor", dtypes.int8)
ShortTensor = _typed("ShortTensor", dtypes.int16)
IntTensor = _typed("IntTensor", dtypes.int32)
LongTensor = _typed("LongTensor", dtypes.int64)
HalfTensor = _typed("HalfTensor", dtypes.float16)
BFloat16Tensor = _typed("BFloat16Tensor", dtypes.bfloat16)
FloatTensor = _typed("FloatTensor", dtypes.float32)
DoubleTensor = _typed("DoubleTensor", dtypes.float64)


def tensor_type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The names are PyTorch's, such as "torch.FloatTensor", since scripts compare with those."""
    if dtype is None:
        place = "" if self.device is CPU else f"{self.device.type}."
        return f"torch.{place}{_TensorType.by_dtype[self.dtype].__name__}"
    if isinstance(dtype, str):
        *prefix, name = dtype.split(".")[1:] or [dtype]
        if name not in __all__:
            raise ValueError(f"{dtype!r} names no type of tensor")
        return self.to(".".join(prefix) or CPU, globals()[name].dtype)
    return self.to(CPU, dtype.dtype) if isinstance(dtype, _TensorType) else self.to(dtype=dtype)


def new(self: Tensor, *args: Any, device: Any = None) -> Tensor:
    return _constructed(args, self.dtype, device or self.device)


def new_tensor(
    self: Tensor,
    data: Any,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    return tensor(
        data, dtype or self.dtype, device=device or self.device, requires_grad=requires_grad
    )
