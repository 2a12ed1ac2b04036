"""Tensors cross between the libraries as addresses: nothing is copied, and strides are kept."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from ..core.state import state
from ..core.storage import Storage
from ..core.tensor import Tensor, ViewStep, make_tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.layout import CPU, Device, Meta, make_meta
from ..runtime.cuda.memory import ForeignBlock
from ..runtime.devices import gpu_of
from .gpus import capability_of
from .memory import HOST, HostMemory

OUR_DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
THEIR_DTYPES = {ours: theirs for theirs, ours in OUR_DTYPES.items()}
DEVICE_TYPES = ("cpu",) if torch.version.hip else ("cpu", "cuda")  # ROCm says "cuda" too

_VIEWS = {
    P.Permute: torch.Tensor.permute,
    P.Reshape: torch.Tensor.view,
    P.Expand: torch.Tensor.expand,
    P.Window: torch.Tensor.unfold,
    P.Diagonal: lambda x: x.diagonal(0, -2, -1),
    P.Slice: lambda x, dim, start, length, step: x[
        (*[slice(None)] * dim, slice(start, start + length * step, step))
    ],
}


class Planning(FakeTensorMode):
    """The mode of a report's fake tensors. They pass for plain ones, as no kernel will read them."""


def oddity(x: torch.Tensor, plain: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter)) -> str:
    """What keeps our kernels from reading the tensor, if anything does."""
    if type(x) not in plain and not isinstance(getattr(x, "fake_mode", None), Planning):
        return f"a {type(x).__name__}"
    if x.layout is not torch.strided or x.is_nested or x.is_neg():
        return "a tensor that is not plainly strided"
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return "a tensor inside a torch.func transform"
    if x.dtype not in OUR_DTYPES:
        return f"a {x.dtype} tensor"
    if x.device.type not in DEVICE_TYPES:
        return f"a tensor on {x.device.type}"
    return _old_gpu(our_device(x.device))


def _old_gpu(device: Device) -> str:
    if device is CPU or (capability := capability_of(device)) >= (8, 0):
        return ""
    return "a tensor on a GPU of compute capability {}.{}, and 8.0 is needed".format(*capability)


def our_device(device: torch.device) -> Device:
    return state.imagined_gpu or Device(device.type, device.index)


def their_device(device: Device) -> torch.device:
    return torch.device(device.type, device.index)


def meta_of(x: torch.Tensor) -> Meta:
    return make_meta(x.shape, x.stride(), OUR_DTYPES[x.dtype], our_device(x.device))


class _Borrowed(ForeignBlock):
    """The memory of a tensor on a GPU that users can reach."""

    __slots__ = ()


def owner_for(x: torch.Tensor, device: Device) -> torch.Tensor | ForeignBlock:
    """What keeps the tensor's memory alive for a plan."""
    return x if device is CPU else _Borrowed(gpu_of(device), x.data_ptr(), 0, x)


def tensor_behind(owner: Any) -> torch.Tensor | None:
    """The tensor that `owner_for` was given, or None for memory of our own."""
    if isinstance(owner, torch.Tensor):
        return owner
    return owner.base if type(owner) is _Borrowed else None


def borrow(x: torch.Tensor, meta: Meta) -> Tensor:
    return make_tensor(meta, Storage(owner_for(x, meta.device), x.data_ptr()))


def in_layout(x: torch.Tensor, meta: Meta) -> torch.Tensor:
    """The same values with the strides of `meta`, which only then takes a copy."""
    strides = x.stride()
    if strides == meta.strides or all(
        size == 1 or a == b for size, a, b in zip(meta.shape, strides, meta.strides)
    ):
        return x
    return copy_in_layout(x, meta)


def copy_in_layout(x: torch.Tensor, meta: Meta) -> torch.Tensor:
    result = x.new_empty_strided(meta.shape, meta.strides)
    repeats = tuple([slice(1 if stride == 0 else None) for stride in meta.strides])
    if 0 in meta.strides:
        result[repeats] = x[repeats]
        return result
    return result.copy_(x)


class _Memory(ctypes.Array):
    """All memory from an address on, as a buffer that keeps its owner alive."""

    __slots__ = ("owner",)
    _type_, _length_ = ctypes.c_char, sys.maxsize
    owner: Any


class TensorMaker:
    """Makes PyTorch's tensors of one layout over existing memory. Autograd sees none as a view."""

    __slots__ = ("shape", "strides", "offset", "dtype", "count")

    def __init__(self, meta: Meta, offset: int = 0) -> None:
        self.shape, self.strides, self.offset = meta.shape, meta.strides, offset
        self.dtype = THEIR_DTYPES[meta.dtype]
        self.count = meta.numel and offset + meta.span()

    def over(self, owner: Any, address: int) -> torch.Tensor:
        """A tensor over the memory at `address`, which `owner` keeps alive."""
        if type(owner) is HostMemory:
            storage, device = owner.storage, HOST
        elif isinstance(owner, ForeignBlock):  # PyTorch has lent it
            storage, device = owner.base.untyped_storage(), owner.base.device
        else:
            return self._over_ours(owner, address)
        start = (address - storage.data_ptr()) // self.dtype.itemsize + self.offset
        blank = torch.empty(0, dtype=self.dtype, device=device)
        return blank.set_(storage, start, self.shape, self.strides)

    def _over_ours(self, owner: Any, address: int) -> torch.Tensor:
        if not self.count:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        memory = _Memory.from_address(address)
        memory.owner = owner
        flat = torch.frombuffer(memory, dtype=self.dtype, count=self.count)
        return flat.as_strided_(self.shape, self.strides, self.offset)

    def within(self, x: torch.Tensor) -> torch.Tensor:
        """A tensor that shares the storage and version of `x`. The offset counts from that of `x`."""
        start = x.storage_offset() + self.offset
        return x.detach().as_strided(self.shape, self.strides, start).detach()


tensor_maker = functools.lru_cache(4096)(TensorMaker)  # a `TensorMaker`, reused for equal layouts


def replay_view(x: torch.Tensor, steps: Sequence[ViewStep]) -> torch.Tensor:
    """A view that PyTorch's autograd knows of, so that either tensor may be changed in place."""
    for primitive, params in steps:
        x = _VIEWS[primitive](x, *params)
    return x
