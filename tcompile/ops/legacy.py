"""The typed tensor classes of early PyTorch, such as `LongTensor`, and `Tensor.type`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..core.state import state
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.layout import CPU, Size
from .arguments import DeviceLike, device_of
from .convert import make_subclass, tensor
from .creation import zeros
from .defaults import set_default_device, set_default_dtype

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor", "set_default_tensor_type",
]  # fmt: skip


def _constructed(
    args: tuple[Any, ...], dtype: DType, device: DeviceLike, size: Sequence[int] | None = None
) -> Tensor:
    """What `Tensor(...)` makes: zeros from sizes, a copy of data, or a view of a tensor."""
    if size is not None or len(args) != 1 or isinstance(args[0], int | np.integer | Size):
        return zeros(*(args or (0,)), size=size, dtype=dtype, device=device)
    if isinstance(args[0], Tensor):
        return args[0].view_as(args[0]).to(device, dtype)
    return tensor(args[0], dtype, device=device)


def construct(
    cls: type[Tensor], *args: object, size: Sequence[int] | None = None, device: DeviceLike = None
) -> Tensor:
    """`Tensor(...)`, which has the default dtype unless it is given a tensor."""
    dtype = args[0].dtype if len(args) == 1 and isinstance(args[0], Tensor) else state.shared.dtype
    made = _constructed(args, dtype, device, size)
    return made if cls is Tensor else make_subclass(cls, made)


class _TensorType(type):
    """The metaclass of `FloatTensor` and its like, which make and recognise tensors of one dtype."""

    dtype: DType
    device_type = "cpu"
    by_dtype: ClassVar[dict[DType, _TensorType]] = {}

    def __call__(
        cls, *args: object, size: Sequence[int] | None = None, device: DeviceLike = None
    ) -> Tensor:
        if device is not None and device_of(device).type != cls.device_type:
            raise RuntimeError(
                f"{cls.__name__} makes {cls.device_type.upper()} tensors, not ones on {device}"
            )
        return _constructed(args, cls.dtype, cls.device_type if device is None else device, size)

    def __instancecheck__(cls, instance: Any) -> bool:
        is_of_dtype = isinstance(instance, Tensor) and instance.dtype is cls.dtype
        return is_of_dtype and instance.device.type == cls.device_type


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


def on_cuda(cpu_type: _TensorType) -> Any:
    """The class in `tcompile.cuda` for the same dtype."""
    attributes = {"dtype": cpu_type.dtype, "device_type": "cuda", "__module__": "tcompile.cuda"}
    return _TensorType(cpu_type.__name__, (), attributes)


def set_default_tensor_type(t: _TensorType) -> None:
    """The older way to set the default dtype and device, both at once."""
    if not isinstance(t, _TensorType):
        raise TypeError(f"expected a type of tensor, such as FloatTensor, not {t!r}")
    device = device_of(t.device_type)
    set_default_dtype(t.dtype)
    set_default_device(device)


def tensor_type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The names are PyTorch's, such as "torch.FloatTensor", since scripts compare with those."""
    if dtype is None:
        place = "" if self.device is CPU else f"{self.device.type}."
        return f"torch.{place}{_TensorType.by_dtype[self.dtype].__name__}"
    if isinstance(dtype, str):
        *prefix, name = dtype.split(".")[1:] or [dtype]
        if not isinstance(globals().get(name), _TensorType):
            raise ValueError(f"{dtype!r} names no type of tensor")
        return self.to(".".join(prefix) or CPU, globals()[name].dtype, non_blocking)
    if not isinstance(dtype, _TensorType):
        return self.to(dtype=dtype)
    return self.to(
        None if self.device.type == dtype.device_type else dtype.device_type,
        dtype.dtype,
        non_blocking,
    )


def new(self: Tensor, *args: object, device: DeviceLike = None) -> Tensor:
    return _constructed(args, self.dtype, device or self.device)


def new_tensor(
    self: Tensor,
    data: object,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    return tensor(
        data, dtype or self.dtype, device=device or self.device, requires_grad=requires_grad
    )
