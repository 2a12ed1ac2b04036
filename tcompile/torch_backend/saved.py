"""What a compiled node has saved, under PyTorch's rules: versions, hooks, and memory that moves."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..aot.node import CompiledNode
from ..core.storage import Storage
from ..ir.layout import CPU, Meta
from ..runtime.devices import home_of
from ..runtime.memory import LARGE
from .lazy import address_getter
from .memory import HostMemory
from .tensors import copy_in_layout, in_layout, meta_of, owner_for, tensor_behind, tensor_maker

_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_CHANGED = Storage(None)  # a node that finds this beside a saved value knows that it is stale
_CHANGED.version = -1


def _no_values(tensor: torch.Tensor) -> None:
    return None


def _empty(packed: None) -> torch.Tensor:
    return torch.empty(0, device="cpu")


def histories_only() -> AbstractContextManager[None]:
    """A block in which a Function that saves a tensor keeps only its history."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_no_values, _empty)


class SavedValues:
    """Keeps a compiled node's saved values right under PyTorch.

    PyTorch tells no one before a write, and some writes raise no version. So memory that users can
    reach is saved only where eager saves it too. Anything else is copied.
    """

    __slots__ = ("_node", "are_packed", "_marks")

    def __init__(self, node: CompiledNode, results: dict[Storage, torch.Tensor]) -> None:
        """`results` has a tensor over each of the region's outputs that users can reach."""
        self._node = node
        self.are_packed = _hooks(True) is not None
        self._marks: dict[int, tuple[int, int]] = {}  # a tensor's version and address at the time
        held: list[Any] = node.buffers
        region, address_of = node.bound.region, address_getter()
        for place, saved in enumerate(region.saved):
            owner, address, storage, _ = held[place]
            tensor = tensor_behind(owner) if saved.is_source else results.get(storage)
            if tensor is None:
                continue
            if not saved.is_source:  # `hand_over` may have moved it
                owner, address = storage.owner, storage.address()
                held[place] = owner, address, None, 0
            # A higher derivative's sources without a storage are what its lower node has saved.
            is_saved_below = saved.is_source and region.source_storages[saved.place] is None
            if not (saved.eager_saves_it or is_saved_below):
                tensor = self._copy(place)
                held[place] = owner_for(tensor, home_of(owner)), tensor.data_ptr(), None, 0
            elif not tensor.is_inference():  # which has no version
                if type(tensor) is not torch.nn.Parameter:
                    tensor = tensor.detach()  # with its history, it could come to hold this node
                    held[place] = owner_for(tensor, home_of(owner)), address, None, 0
                self._marks[place] = tensor._version, address_of(tensor)

    def _meta(self, place: int) -> Meta:
        owner, _ = self._memory(place)
        return self._node.bound.saved_meta(place, home_of(owner))

    def _memory(self, place: int) -> tuple[object, int]:
        """A saved value's owner and address."""
        buffer = self._node.buffers[place]
        assert buffer is not None
        return buffer[:2]

    def _tensor(self, place: int) -> torch.Tensor:
        owner, address = self._memory(place)
        meta, tensor = self._meta(place), tensor_behind(owner)
        if tensor is not None and (address_getter()(tensor), meta_of(tensor)) == (address, meta):
            return tensor
        return tensor_maker(meta).over(owner, address)

    def _copy(self, place: int) -> torch.Tensor:
        value, meta = self._tensor(place).detach(), self._meta(place)
        if meta.device is not CPU or meta.numel * meta.dtype.itemsize < LARGE or 0 in meta.strides:
            return copy_in_layout(value, meta)
        block = HostMemory(meta.span_bytes())  # which spares it fresh pages
        return tensor_maker(meta).over(block, block.address).copy_(value)

    def hooks(self, outputs: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Saved-tensor hooks that keep no values of the first `outputs` tensors, and leave the rest
        to the user's hooks."""
        if not self.are_packed:
            return _no_values, _empty
        (pack, unpack), numbers = _hooks(True), itertools.count()
        return (
            lambda x: _no_values(x) if next(numbers) < outputs else (pack(x),),
            lambda packed: _empty(packed) if packed is None else unpack(packed[0]),
        )

    def pack(self) -> list[torch.Tensor]:
        """Give the values up, for `saved_tensors_hooks` to have."""
        tensors = list(map(self._tensor, range(len(self._node.buffers))))
        self.drop()
        return tensors

    def drop(self) -> None:
        self._node.buffers = [None] * len(self._node.buffers)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> None:
        for place, tensor in enumerate(tensors):
            got = meta_of(tensor)
            meta = self._node.bound.saved_meta(place, got.device)
            if got.shape != meta.shape or got.dtype is not meta.dtype:
                raise RuntimeError(f"an unpack hook returned a {got} tensor for a {meta} one")
            tensor = in_layout(tensor.detach(), meta)
            self._node.buffers[place] = owner_for(tensor, got.device), tensor.data_ptr(), None, 0

    def check_for_changes(self) -> None:
        """Find what has been changed since the forward, or moved, as FSDP moves parameters."""
        buffers, address_of = self._node.buffers, address_getter()
        for place, (version, start) in self._marks.items():
            if (buffer := buffers[place]) is None:
                continue
            owner = buffer[0]
            tensor: torch.Tensor = tensor_behind(owner)
            if tensor._version != version:
                buffers[place] = owner, 0, _CHANGED, 0
            elif (address := address_of(tensor)) == start:
                continue
            elif self._has_moved_whole(place, tensor):
                buffers[place] = owner, buffer[1] + address - start, None, 0
                self._marks[place] = version, address
            else:
                buffers[place] = owner, 0, _CHANGED, 0

    def _has_moved_whole(self, place: int, tensor: torch.Tensor) -> bool:
        """Whether only its address has changed: it has memory, and a parameter has its old layout."""
        is_alike = type(tensor) is not torch.nn.Parameter or meta_of(tensor) is self._meta(place)
        return is_alike and tensor.untyped_storage().nbytes() > 0
