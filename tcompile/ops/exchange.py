"""Memory shared with other libraries, through DLPack and Python's buffers."""

from __future__ import annotations

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..core.state import graph_break, note_side_effect, state
from ..core.storage import Storage
from ..core.tensor import Tensor, make_tensor
from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.layout import CPU, META, Device, Meta, make_meta
from ..runtime import devices
from ..runtime.memory import array_at, bytes_at
from .arguments import DeviceLike, checked_dtype, checked_tensor, device_of
from .convert import as_tensor, from_numpy, numpy, tensor, to
from .creation import zeros

__all__ = ["asarray", "from_dlpack", "frombuffer", "to_dlpack"]

# NumPy makes and reads the capsules. It has no bfloat16, so that passes through it as uint16, with
# the type code changed in the capsule. A GPU's memory passes as an array that is never read, with
# the device changed. The offsets and codes are those of dlpack.h.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_UINT, _BFLOAT = 1, 4
_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_MANAGED = 1, 2, 13
_FLAGS_OFFSET, _IS_COPIED = 24, 2  # in a versioned capsule
_NULL_STREAM = 1  # as both protocols spell it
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


def _header(capsule: object) -> _Header:
    if type(capsule).__name__ != "PyCapsule":
        raise TypeError(
            f"from_dlpack takes a capsule or an object with __dlpack__, not a {type(capsule).__name__}"
        )
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise RuntimeError("this is not a DLPack capsule, or it was used already: each serves once")
    return _Header.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def dlpack_device(self: Tensor) -> tuple[int, int]:
    if self.device is META:
        raise BufferError(f"a tensor on {self.device} has no memory to share")
    return (_DLPACK_CPU, 0) if self.device is CPU else (_DLPACK_CUDA, self.get_device())


def _device_for(kind: int, index: int) -> Device:
    """Managed memory is on no one GPU, so it counts as the current one's."""
    if kind == _DLPACK_MANAGED:
        return device_of("cuda")
    return device_of(index) if kind == _DLPACK_CUDA else CPU


def current_in_pytorch(device: Device) -> AbstractContextManager[Any]:
    """Makes a GPU PyTorch's current one for a block: its DLPack and its collectives need that."""
    torch = sys.modules.get("torch")
    return (
        nullcontext() if torch is None or device.type != "cuda" else torch.cuda.device(device.index)
    )


def _lend(x: Tensor) -> int:
    """A GPU tensor's address. Writes through it will go unseen."""
    address, storage = x.data_ptr(), x._storage
    storage.before_write()
    storage.is_shared = True
    return address


def over_gpu_memory(address: int, meta: Meta, owner: object) -> Tensor:
    """A tensor over another library's memory on `meta.device`, which `owner` keeps alive."""
    from ..runtime.cuda.memory import ForeignBlock

    nbytes = meta.span_bytes()
    block = ForeignBlock(devices.gpu_of(meta.device), address, nbytes, owner)
    return make_tensor(meta, Storage(block, address))


def _borrowed(array: np.ndarray, device: Device) -> Tensor:
    """A tensor over the GPU memory that the array describes."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        raise ValueError("a tensor cannot have a negative stride, or one of part of an element")
    strides = (
        None if array.flags.c_contiguous else tuple(n // array.itemsize for n in array.strides)
    )
    meta = make_meta(array.shape, strides, dtypes.by_name(array.dtype.name), device)
    note_side_effect("a tensor shares memory with another library")
    result = over_gpu_memory(array.ctypes.data, meta, array)
    result._storage.is_shared = True
    return result


def cuda_array_interface(self: Tensor) -> dict[str, Any]:
    """The tensor's `__cuda_array_interface__`, for Numba and CuPy."""
    if not self.is_cuda or self.dtype is dtypes.bfloat16:
        raise AttributeError(
            "only a CUDA tensor, and no bfloat16 one, has __cuda_array_interface__"
        )
    if self.requires_grad:
        raise RuntimeError("a tensor that requires grad cannot be shared; use tensor.detach()")
    strides = tuple([n * self.dtype.itemsize for n in self.stride()])
    return {
        "version": 3,
        "typestr": self.dtype.numpy.str,
        "shape": tuple(self.shape),
        "strides": None if self.is_contiguous() else strides,
        "data": (_lend(self) if self.numel() else 0, False),
        "stream": devices.gpu_of(self.device).current.stream or _NULL_STREAM,
    }


def from_cuda_array(source: Any) -> Tensor:
    from ..runtime.cuda.driver import CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

    about, device = source.__cuda_array_interface__, device_of("cuda")
    address, is_read_only = about["data"]
    if is_read_only or about.get("mask") is not None:
        raise TypeError("a CUDA array that is read-only, or has a mask, cannot become a tensor")
    if not address:
        return zeros(
            about["shape"], dtype=dtypes.by_name(np.dtype(about["typestr"]).name), device=device
        )
    ask = "cuPointerGetAttribute", CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    device = device_of(devices.gpu_of(device).get(*ask))
    if about.get("stream") is not None:
        gpu = devices.gpu_of(device)
        gpu.wait(gpu.current.stream, gpu.mark(about["stream"]))
    described = {key: about.get(key) for key in ("typestr", "shape", "strides", "data")}
    holder = SimpleNamespace(__array_interface__=described | {"version": 3}, base=source)
    return _borrowed(np.asarray(holder), device)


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
    if dl_device is not None and tuple(dl_device) != dlpack_device(self):
        if dl_device[0] not in (_DLPACK_CPU, _DLPACK_CUDA) or copy is False:
            raise BufferError(
                f"this tensor is on {self.device}, and cannot be shared with {dl_device}"
            )
        self, copy = to(self, _device_for(*dl_device)), True
    elif copy:
        self = self.clone()
    if self.is_cpu and stream not in (None, -1):
        raise BufferError("a tensor on the CPU can go to no stream")
    is_bfloat = self.dtype is dtypes.bfloat16
    if self.is_cuda:
        array = array_at(_lend(self), self._meta, self._storage.owner)
        gpu = devices.gpu_of(self.device)
        theirs = 0 if stream in (None, _NULL_STREAM) else stream
        if theirs not in (-1, gpu.current.stream):
            gpu.wait(theirs, gpu.mark(gpu.current.stream))
    else:
        array = numpy(self)
    array = array.view(np.uint16) if is_bfloat else array
    options = {} if max_version is None else {"max_version": max_version}
    capsule = array.__dlpack__(**options)
    if copy and (name := _capsule_name(capsule)) != b"dltensor":
        flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET)
        flags.value |= _IS_COPIED
    if is_bfloat:
        _header(capsule).code = _BFLOAT
    _header(capsule).device_type, _header(capsule).device_id = dlpack_device(self)
    return capsule


def to_dlpack(data: Tensor) -> Any:
    """A DLPack capsule over the tensor's memory."""
    return dlpack(checked_tensor(data).detach())


def _shared(array: np.ndarray, writable: bool) -> Tensor:
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = bytes_at(low, (high - low) * bool(array.size), array)
    offset = (array.ctypes.data - low) * bool(array.size)
    array = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    array.flags.writeable = writable
    return from_numpy(array)


def from_dlpack(
    ext_tensor: object, *, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares memory with another library's, given itself or as a capsule."""
    if isinstance(ext_tensor, np.ndarray):
        result = from_numpy(ext_tensor)
    elif isinstance(ext_tensor, Tensor) and not ext_tensor.requires_grad:
        result = ext_tensor.detach()
    else:
        result = _from_capsule(_capsule_of(ext_tensor))
    return asarray(result, device=device, copy=copy)


def is_pytorchs(value: object) -> bool:
    theirs = getattr(sys.modules.get("torch"), "Tensor", ())
    return isinstance(value, theirs) and not isinstance(value, Tensor)


def adopted(value: Any) -> Any:
    """Ours over the memory of one of PyTorch's tensors, as a library may give a script. Else the value."""
    return from_dlpack(value.detach()) if is_pytorchs(value) else value


def _capsule_of(source: object) -> Any:
    if not hasattr(source, "__dlpack__"):
        return source
    kind, index = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (0, 0)
    device = _device_for(kind, index)
    ours = {}  # the stream that the source must make wait for its own work
    if device is not CPU:
        ours["stream"] = devices.gpu_of(device).current.stream or _NULL_STREAM
    with current_in_pytorch(device) if is_pytorchs(source) else nullcontext():
        try:  # only the newer capsule says whether the memory may be written to
            newest = (1, 0) if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else None
            return source.__dlpack__(max_version=newest, **ours)
        except TypeError:
            return source.__dlpack__(**ours)


def _from_capsule(capsule: object) -> Tensor:
    header, is_versioned = _header(capsule), _capsule_name(capsule) != b"dltensor"
    code, bits, kind = header.code, header.bits, header.device_type
    device = _device_for(kind, header.device_id)
    header.device_type = kind if device is CPU else _DLPACK_CPU
    header.code = _UINT if (code, bits) == (_BFLOAT, 16) else code
    try:
        source: Any = type("Source", (), {"__dlpack__": lambda self, **options: capsule})()
        array = np.from_dlpack(source)
    except (RuntimeError, BufferError) as error:
        raise BufferError(
            f"only CPU and CUDA memory, in tcompile's dtypes, can be taken in: {error}"
        ) from None
    finally:
        header.code, header.device_type = code, kind
    array = array.view(dtypes.bfloat16.numpy) if code == _BFLOAT else array
    if device is not CPU:
        return _borrowed(array, device)
    return _shared(array, array.flags.writeable or not is_versioned)


class UntypedStorage:
    """A stand-in for PyTorch's, which only tells which tensors share memory."""

    def __init__(self, tensor: Tensor) -> None:
        graph_break("untyped_storage() needs the tensor's memory")
        self._storage, self.device = tensor._storage, tensor.device

    def data_ptr(self) -> int:
        return self._storage.address() if self.device is not META else 0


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
    obj: object,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """The object as a tensor. `copy` demands a copy if true, and forbids one if false."""
    if isinstance(obj, Tensor | np.ndarray) or (
        hasattr(obj, "__cuda_array_interface__") and not hasattr(obj, "__dlpack__")
    ):
        source = as_tensor(obj)
    elif hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule":
        source = from_dlpack(obj)
    elif isinstance(obj, bytes | bytearray | memoryview) or hasattr(obj, "buffer_info"):
        source = frombuffer(obj, dtype=dtype or state.shared.dtype)
    elif copy is False:
        raise ValueError(f"a {type(obj).__name__} cannot become a tensor without a copy")
    else:
        return tensor(obj, dtype, device=device, requires_grad=bool(requires_grad))
    result = to(source, device=device, dtype=dtype, copy=bool(copy))
    if copy is False and result is not source:
        raise ValueError("another dtype or device takes a copy, which copy=False forbids")
    if requires_grad is None or requires_grad == result._is_tracked:
        return result
    return result.requires_grad_() if requires_grad else result.detach()
