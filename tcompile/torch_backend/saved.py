"""What a compiled node has saved, under PyTorch's rules: versions, hooks, and memory that moves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..aot.node import CompiledNode
from ..core.storage import Storage
from ..ir.layout import Meta
from ..runtime.devices import home_of
from .tensors import in_layout, lender, meta_of, owner_for, tensor_behind

_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_CHANGED = Storage(None)  # a node that finds this beside a saved value knows that it is stale
_CHANGED.version = -1


class Watch:
    """Which of a program's saved values the user changes in place, where eager would allow that.

    PyTorch tells no one before a write. So the first calls save copies and watch the originals,
    and later ones copy only what was seen to change.
    """

    def __init__(self, trials: int = 2) -> None:
        self.trials = trials
        self.changed: set[int] = set()


class SavedValues:
    __slots__ = ("_node", "_watch", "are_packed", "_marks", "_originals")

    def __init__(self, node: CompiledNode, seen: Sequence[torch.Tensor], watch: Watch) -> None:
        """`seen` has a tensor over each of the region's outputs that users can reach."""
        self._node, self._watch = node, watch
        self.are_packed = _hooks(True) is not None
        self._marks: dict[int, tuple[int, int]] = {}  # a tensor's version and address at the time
        self._originals: dict[int, tuple[torch.Tensor, int]] = {}  # of copies, with the version
        held: list[Any] = node.held
        for place, kept in enumerate(node.bound.region.kept):
            owner, address = held[place][:2]
            is_seen = not kept.is_source and kept.place < len(seen)
            tensor = seen[kept.place] if is_seen else tensor_behind(owner)
            if tensor is None or tensor.is_inference():  # which has no version
                continue
            if type(tensor) is not torch.nn.Parameter:
                tensor = tensor.detach()  # with its history, it could come to hold this node
                is_at_risk = watch.trials or self.are_packed or place in watch.changed
                if is_at_risk and not kept.eager_saves_it:
                    if not self.are_packed:
                        self._originals[place] = tensor, tensor._version
                    tensor = in_layout(self._tensor(place).detach().clone(), self._meta(place))
                    address = tensor.data_ptr()
                held[place] = owner_for(tensor, home_of(owner)), address, None, 0
            self._marks[place] = tensor._version, tensor.data_ptr()

    def _meta(self, place: int) -> Meta:
        held: Any = self._node.held[place]
        return self._node.bound.kept_meta(place, home_of(held[0]))

    def _tensor(self, place: int) -> torch.Tensor:
        held: Any = self._node.held[place]
        meta, tensor = self._meta(place), tensor_behind(held[0])
        if tensor is not None and (tensor.data_ptr(), meta_of(tensor)) == (held[1], meta):
            return tensor
        return lender(meta).over(*held[:2])

    def pack(self) -> list[torch.Tensor]:
        """Give the values up, for `saved_tensors_hooks` to have."""
        tensors = list(map(self._tensor, range(len(self._node.held))))
        self.drop()
        return tensors

    def drop(self) -> None:
        self._node.held = [None] * len(self._node.held)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> None:
        for place, tensor in enumerate(tensors):
            got = meta_of(tensor)
            meta = self._node.bound.kept_meta(place, got.device)
            if got.shape != meta.shape or got.dtype is not meta.dtype:
                raise RuntimeError(f"an unpack hook returned a {got} tensor for a {meta} one")
            tensor = in_layout(tensor.detach(), meta)
            self._node.held[place] = owner_for(tensor, got.device), tensor.data_ptr(), None, 0

    def look_again(self) -> None:
        """Find what has been changed since the forward, or moved, as FSDP moves parameters."""
        watch, held = self._watch, self._node.held
        if self._originals:
            watch.changed.update(
                [n for n, (x, was) in self._originals.items() if x._version != was]
            )
            self._originals = {}
        watch.trials -= watch.trials > 0
        for place, (version, start) in self._marks.items():
            if (now := held[place]) is None:
                continue
            tensor = tensor_behind(now[0])
            if tensor._version != version:
                watch.changed.add(place)
                held[place] = now[0], 0, _CHANGED, 0
            elif tensor.data_ptr() != start and self._has_moved_whole(place, tensor):
                held[place] = now[0], now[1] + tensor.data_ptr() - start, None, 0
                self._marks[place] = version, tensor.data_ptr()
            elif tensor.data_ptr() != start:
                held[place] = now[0], 0, _CHANGED, 0

    def _has_moved_whole(self, place: int, tensor: torch.Tensor) -> bool:
        """Not so if its storage is left empty, or a parameter's `.data` has got another layout."""
        is_alike = type(tensor) is not torch.nn.Parameter or meta_of(tensor) is self._meta(place)
        return is_alike and tensor.untyped_storage().nbytes() > 0
