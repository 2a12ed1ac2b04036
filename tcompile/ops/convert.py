"""Between tensors and Python or NumPy values, and between dtypes and devices."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from ..core.batching import hide, reveal
from ..core.dispatch import GpuDispatch, apply, differentiate, op, seams
from ..core.state import graph_break, note_side_effect, state
from ..core.storage import Storage
from ..core.tensor import INFERENCE, Tensor, alias, make_tensor
from ..core.transfer import copy_to, on_host, start_copy_to
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT, INTEGER, DType
from ..ir.layout import (
    CPU,
    MAX_RANK,
    META,
    Device,
    Shape,
    make_meta,
    result_order,
    strides_in_order,
)
from ..runtime import devices
from ..runtime.memory import bytes_at
from .arguments import DeviceLike, cast, checked_dtype, checked_tensor, device_of
from .creation import zeros

__all__ = [
    "as_tensor",
    "clone",
    "from_numpy",
    "is_floating_point",
    "is_tensor",
    "numel",
    "tensor",
]


@functools.cache
def _eager_on_gpus() -> GpuDispatch:
    return importlib.import_module("..capture.eager_gpu", __package__)


seams.gpu = _eager_on_gpus


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


def is_floating_point(input: Tensor) -> bool:
    return input.is_floating_point()


def numel(input: Tensor) -> int:
    return input.numel()


# In


def wrap(array: np.ndarray) -> Tensor:
    """A tensor over an array that nothing else holds."""
    strides = tuple([stride // array.itemsize for stride in array.strides])
    meta = make_meta(
        array.shape,
        None if array.flags.c_contiguous else strides,
        dtypes.by_name(array.dtype.name),
        CPU,
    )
    result = make_tensor(meta, Storage(array), 0, array)
    result._flags = INFERENCE if state.inference else 0
    return result


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
    if any(stride < 0 and size > 1 for stride, size in zip(array.strides, array.shape)):
        raise ValueError(
            "the array has a negative stride, which a tensor cannot; pass array.copy()"
        )
    if not array.dtype.isnative:
        raise ValueError(
            "the array's bytes are not in this machine's order; pass array.astype(array.dtype.newbyteorder())"
        )
    if not array.flags.aligned:
        raise ValueError("the array's elements are not aligned in memory; pass array.copy()")
    note_side_effect("from_numpy() shares memory with an array")
    result = wrap(array.view(np.ndarray))
    result._storage.is_shared = True
    return result


def _without_tensors(data: object, found: list[np.dtype], depth: int = 0) -> Any:
    """Nested lists that NumPy can read. `found` gets the NumPy dtypes of the items that have one."""
    if isinstance(data, Tensor):
        if data.numel() != 1:
            raise ValueError(
                "tensor() takes a list of tensors only if each is one number; use stack()"
            )
        data = values(data, "tensor() copies the values of the tensors in a list").reshape(())
    if isinstance(data, list | tuple):
        if depth == MAX_RANK:
            raise ValueError(f"these lists nest deeper than a tensor's {MAX_RANK} dimensions")
        plain = set(map(type, data)) <= {int, float, bool}
        return data if plain else [_without_tensors(item, found, depth + 1) for item in data]
    if hasattr(data, "__array__"):
        data = np.asarray(data)
        found.append(data.dtype)
    return data


def _check_range(array: np.ndarray, dtype: DType) -> None:
    """Python's numbers must fit the dtype, where an array's are wrapped as in a cast."""
    low, high = (dtypes.extreme(dtype, highest=highest) for highest in (False, True))
    if array.size and not low - 1 < array.min().item() <= array.max().item() < high + 1:
        raise RuntimeError(f"a value cannot be converted to {dtype} without overflow")


def tensor(
    data: object,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A new tensor with a copy of the data."""
    if isinstance(data, Tensor):
        copied = to(data.detach(), device=device, dtype=dtype, copy=True)
        return copied.requires_grad_(requires_grad)
    typed: list[np.dtype] = []
    array = np.array(_without_tensors(data, typed), order="C")
    if array.dtype.kind in "OUScMm":
        raise TypeError(
            f"tensor() takes real numbers that fit in 64 bits, or lists of them; got {array.dtype.name} data"
        )
    if dtype is None:
        floats = [dtypes.by_name(each.name) for each in typed if each.kind in "fV"]
        is_guess = array.dtype.name == "float64" and dtypes.float64 not in floats
        dtype = state.shared.dtype if is_guess else dtypes.by_name(array.dtype.name)
    dtype = checked_dtype(dtype, state.shared.dtype)
    if dtype.kind == INTEGER and not typed and array.dtype != dtype.numpy:
        _check_range(array, dtype)
    result = wrap(state.quiet_numpy.run(dtypes.converted, array, dtype, copy=False))
    if state.tape is not None:
        result = state.tape.constant(result).clone()
    return to(result, device_of(device)).requires_grad_(requires_grad)


def as_tensor(data: object, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """The data as a tensor, with no copy where none is needed."""
    if isinstance(data, np.ndarray) and (not isinstance(dtype, DType) or dtype.numpy == data.dtype):
        data, device = from_numpy(data), device_of(device)
    elif not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__"):
        from .exchange import from_cuda_array  # it stands on this module

        data = from_cuda_array(data)
    if isinstance(data, Tensor):
        return to(data, device=device, dtype=dtype)
    return tensor(data, dtype, device=device)


def make_subclass(cls: type[Tensor], data: Tensor, requires_grad: bool = False) -> Tensor:
    graph_break(f"a {cls.__name__} is made")
    return alias(checked_tensor(data), cls).requires_grad_(requires_grad)


# Out


def values(x: Tensor, why: str) -> np.ndarray:
    """The tensor's own array, or a copy of a GPU's, for reading now."""
    x._check_not_batched(why)
    graph_break(why)
    return on_host(x)


def item(self: Tensor) -> Any:
    if self.numel() != 1:
        raise RuntimeError(f"item() needs a tensor of one element, not {self.numel()}")
    return values(self, "item() needs the value of a tensor").item()


def truth(self: Tensor) -> bool:
    if self.numel() != 1:
        raise RuntimeError(
            f"the truth of a tensor of {self.numel()} elements is ambiguous; use any() or all()"
        )
    return bool(
        values(
            self, "a branch needs the value of a tensor; select with where() to keep one graph"
        ).item()
    )


def index(self: Tensor) -> int:
    if self.dtype.kind == FLOAT or self.numel() != 1:
        raise TypeError("only an integer tensor of one element can stand for an index")
    return int(item(self))


def tolist(self: Tensor) -> Any:
    return values(self, "tolist() needs the values of a tensor").tolist()


def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array that shares the tensor's memory."""
    if self._is_tracked and state.grad_enabled and not force:
        raise RuntimeError(
            "a tensor that requires grad cannot become an array; use tensor.detach().numpy()"
        )
    self._check_not_batched("numpy() needs the values of a tensor")
    graph_break("numpy() needs the values of a tensor")
    if force and self.is_cuda:
        return on_host(self)
    array = self._numpy()
    storage = self._storage
    if storage.readers and storage.is_writable():  # writes through the array will go unseen
        storage.before_write()
    storage.is_shared = True
    root = getattr(storage.owner, "base", None)
    if isinstance(root, np.ndarray) and array.base is not root:
        # `is_exposed` counts the references to the root, so what is handed out must hold one.
        array = Storage(root, storage.address()).array(self._meta, self._offset)
        array.flags.writeable = storage.is_writable()
    return array.view()


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(numpy(self), dtype, copy=copy)


def from_array_result(
    self: Tensor, array: np.ndarray, context: object = None, return_scalar: bool = False
) -> Tensor:
    """`np.exp(tensor)` is a tensor, as in PyTorch."""
    return from_numpy(np.asarray(array, np.uint8 if array.dtype == bool else None))


def reduce(self: Tensor, protocol: object) -> tuple[Any, ...]:
    data: tuple[Shape, DType] | np.ndarray
    if self.device is META:
        data = tuple(self.shape), self.dtype
    else:
        data = values(self, "pickling needs the values of a tensor")
    where = (self.device,) if self.is_cuda else ()
    return _unpickle, (type(self), data, self.requires_grad, *where), vars(self) or None


def _unpickle(
    cls: type[Tensor], data: Any, requires_grad: bool, device: Device | None = None
) -> Tensor:
    """Rebuild a pickled tensor.

    Users' pickles name this function, so it keeps its place and its arguments.
    """
    if isinstance(data, tuple):
        plain = zeros(data[0], dtype=data[1], device=META)
    else:  # pickle may hand over a buffer that is read-only, or the original's own
        plain = wrap(data if data.flags.owndata else data.copy("K"))
    return make_subclass(cls, to(plain, device), requires_grad)


# Dtypes, devices and layout


@op
def copy_in_order(self: Tensor, order: Shape) -> Tensor:
    return apply(P.Copy, (self,), tuple(map(int, order)))


@op
def clone(input: Tensor) -> Tensor:
    return apply(P.Copy, (input,), result_order(input._meta.shape, [input._meta]))


def contiguous(self: Tensor) -> Tensor:
    return self if self.is_contiguous() else copy_in_order(self, tuple(range(self.ndim)))


@op
def _cast(x: Tensor, dtype: DType) -> Tensor:
    return cast(x, dtype)


@op
def _to_copy(x: Tensor, device: Device, non_blocking: bool) -> Tensor:
    if x.device is META:
        raise NotImplementedError("a tensor on the meta device has no values to copy")
    if device.type == x.device.type:
        graph_break("a graph runs on one GPU, and this copies a tensor to another")
    order = result_order(x._meta.shape, [x._meta])
    if state.tracer is not None or device is META:
        return apply(P.Copy, (x,), order, device=device)
    if x._meta.batch:
        level, samples = x._meta.batch[0].level, apply(P.Copy, (x.detach(),), order)
        result = alias(hide(_to_copy(reveal(samples, level), device, non_blocking), level))
    else:
        dense = x if x._meta.is_dense() else apply(P.Copy, (x.detach(),), order)
        there = (start_copy_to if non_blocking else copy_to)(dense, device)
        meta = make_meta(x.shape, strides_in_order(x._meta.shape, order), x.dtype, device)
        result = make_tensor(meta, there._storage)
    result._flags = INFERENCE if state.inference else 0
    differentiate(P.Copy, result, (x,), (order,), x._is_tracked)
    return result


def to(
    self: Tensor,
    *args: Any,
    device: DeviceLike = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """The tensor on another device or in another dtype.

    With `non_blocking`, the host does not wait for a copy between it and a GPU.
    """
    flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking, and then copy
    if len(flags) > 2 or len(args) - len(flags) > 2:
        raise TypeError("to() takes at most a device, a dtype, non_blocking and copy")
    copy = copy or any(flags[1:])
    for arg in args[: len(args) - len(flags)]:
        if isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, str | Device | int):
            device = arg
        elif arg is not None:
            dtype = arg
    result, dtype = self, checked_dtype(dtype, self._meta.dtype)
    if dtype is not self._meta.dtype:
        result = _cast(result, dtype)
    if device is not None and (target := device_of(device)) is not self._meta.device:
        result = _to_copy(result, target, bool(non_blocking or any(flags[:1])))
    return clone(self) if copy and result is self else result


def cuda(self: Tensor, device: DeviceLike = None, non_blocking: bool = False) -> Tensor:
    device = "cuda" if device is None else device
    if not isinstance(device, int) and Device(device).type != "cuda":
        raise RuntimeError(f"cuda() takes a CUDA device, not {device}")
    return to(self, device, non_blocking=non_blocking)


def pin_memory(self: Tensor) -> Tensor:
    """A copy in page-locked memory, which goes to a GPU faster."""
    if self.device is not CPU:
        raise RuntimeError(f"only a CPU tensor can be pinned, not one on {self.device}")
    if is_pinned(self):
        return self
    block = devices.gpu_of(device_of("cuda")).pinned.allocate(self.nbytes)
    memory = bytes_at(block.address, block.nbytes, block)
    pinned = wrap(memory.view(self.dtype.numpy)[: self.numel()].reshape(self.shape))
    return pinned.copy_(self)


def is_pinned(self: Tensor) -> bool:
    graph_break("is_pinned() depends on where the tensor lies in memory")
    return devices.pinned_block(self._storage.owner) is not None


def record_stream(self: Tensor, stream: Any) -> None:
    """Note that another library uses the tensor on this stream. tcompile notes its own uses."""
    graph_break("record_stream() needs the tensor's memory")
    if not self.is_cuda:
        raise NotImplementedError(f"record_stream() is for CUDA tensors, not for {self.device}")
    self._storage.gpu_block.use_on(stream.cuda_stream)
