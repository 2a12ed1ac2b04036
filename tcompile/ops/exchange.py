"""Memory shared with other libraries, through DLPack and Python's buffers."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ..core.state import graph_break, shared
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.layout import CPU
from ..runtime.memory import bytes_at
from .arguments import DeviceLike, checked_dtype, checked_tensor
from .convert import as_tensor, from_numpy, numpy, tensor, to

__all__ = ["asarray", "from_dlpack", "frombuffer", "to_dlpack"]

# NumPy makes and reads the capsules. It has no bfloat16, so that passes through it as uint16, with
# the type code changed in the capsule. The offsets and codes are those of dlpack.h.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_UINT, _BFLOAT = 1, 4
_DLPACK_CPU = 1
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *[(name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")],
        *[(name, ctypes.c_uint8) for name in ("code", "bits")],
    )


def _header(capsule: Any) -> _Header:
    if type(capsule).__name__ != "PyCapsule":
        raise TypeError(
            f"from_dlpack takes a capsule or an object with __dlpack__, not a {type(capsule).__name__}"
        )
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise RuntimeError("this is not a DLPack capsule, or it was used already: each serves once")
    return _Header.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def dlpack_device(self: Tensor) -> tuple[int, int]:
    if self.device is not CPU:
        raise BufferError(f"a tensor on {self.device} has no memory to share")
    return _DLPACK_CPU, 0


def dlpack(
    self: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if self.requires_grad:
        raise BufferError("a tensor that requires grad cannot be shared; use tensor.detach()")
    if dl_device not in (None, dlpack_device(self)) or stream not in (None, -1):
        raise BufferError("this tensor is on the CPU, and can go to no other device or stream")
    array, is_bfloat = numpy(self), self.dtype is dtypes.bfloat16
    array = array.view(np.uint16) if is_bfloat else array
    options = {} if max_version is None else {"max_version": max_version}
    capsule = (array.copy("K") if copy else array).__dlpack__(**options)
    if is_bfloat:
        _header(capsule).code = _BFLOAT
    return capsule


def to_dlpack(data: Tensor) -> Any:
    """A DLPack capsule over the tensor's memory."""
    return dlpack(checked_tensor(data).detach())


def _shared(array: Any, writable: bool) -> Tensor:
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = bytes_at(low, (high - low) * bool(array.size), array)
    offset = (array.ctypes.data - low) * bool(array.size)
    array = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    array.flags.writeable = writable
    return from_numpy(array)


def from_dlpack(ext_tensor: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares memory with another library's, given itself or as a capsule."""
    if isinstance(ext_tensor, np.ndarray):
        result = from_numpy(ext_tensor)
    elif isinstance(ext_tensor, Tensor) and not ext_tensor.requires_grad:
        result = ext_tensor.detach()
    else:
        result = _from_capsule(_capsule_of(ext_tensor))
    return asarray(result, device=device, copy=copy)


def _capsule_of(source: Any) -> Any:
    if not hasattr(source, "__dlpack__"):
        return source
    try:  # only the newer capsule says whether the memory may be written to
        return source.__dlpack__(
            max_version=(1, 0) if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else None
        )
    except TypeError:
        return source.__dlpack__()


def _from_capsule(capsule: Any) -> Tensor:
    header, is_versioned = _header(capsule), _capsule_name(capsule) != b"dltensor"
    code, bits = header.code, header.bits
    header.code = _UINT if (code, bits) == (_BFLOAT, 16) else code
    try:
        source: Any = type("Source", (), {"__dlpack__": lambda self, **options: capsule})()
        array = np.from_dlpack(source)
    except (RuntimeError, BufferError) as error:
        raise BufferError(
            f"only CPU memory, in tcompile's dtypes, can be taken in: {error}"
        ) from None
    finally:
        header.code = code
    array = array.view(dtypes.bfloat16.numpy) if code == _BFLOAT else array
    return _shared(array, array.flags.writeable or not is_versioned)


class UntypedStorage:
    """Only as much of PyTorch's as tells which tensors share memory."""

    def __init__(self, tensor: Tensor) -> None:
        graph_break("untyped_storage() needs the tensor's memory")
        self._storage, self.device = tensor._storage, tensor.device

    def data_ptr(self) -> int:
        return self._storage.address() if self.device is CPU else 0


def untyped_storage(self: Tensor) -> UntypedStorage:
    return UntypedStorage(self)


def frombuffer(
    buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A tensor of one dimension over the buffer's memory. `offset` is in bytes."""
    array = np.frombuffer(buffer, checked_dtype(dtype, dtypes.uint8).numpy, count, offset)
    if not array.size:
        raise ValueError("frombuffer needs a buffer and a count that are not empty")
    return _shared(array, array.flags.writeable).requires_grad_(requires_grad)


def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """The object as a tensor. `copy` demands a copy if true, and forbids one if false."""
    if isinstance(obj, Tensor | np.ndarray):
        source = as_tensor(obj)
    elif hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule":
        source = from_dlpack(obj)
    elif isinstance(obj, bytes | bytearray | memoryview) or hasattr(obj, "buffer_info"):
        source = frombuffer(obj, dtype=dtype or shared.dtype)
    elif copy is False:
        raise ValueError(f"a {type(obj).__name__} cannot become a tensor without a copy")
    else:
        return tensor(obj, dtype, device=device, requires_grad=bool(requires_grad))
    result = to(source, device=device, dtype=dtype, copy=bool(copy))
    if copy is False and result is not source:
        raise ValueError("another dtype or device takes a copy, which copy=False forbids")
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()
