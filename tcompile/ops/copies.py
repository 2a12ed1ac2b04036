"""Tensors under Python's `copy` module."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from ..core.state import graph_break
from ..core.storage import Owner, Promise, Storage
from ..core.tensor import Tensor, make_tensor
from ..ir.graph import Node
from ..ir.layout import CPU
from ..runtime import devices
from ..runtime.memory import bytes_at
from .convert import make_subclass


def _end_of(owner: Owner) -> int:
    """The address after the host memory that this owns."""
    if isinstance(owner, np.ndarray):
        return np.lib.array_utils.byte_bounds(owner)[1]
    assert not isinstance(owner, Promise | Node | None)
    return owner.address + owner.nbytes


def _copy_of_storage(storage: Storage, memo: dict[int, Any]) -> Storage:
    """One copy for all the tensors that share the storage."""
    if id(storage) not in memo:
        owner, copied = storage.owner, Storage(None)
        if (device := devices.home_of(owner)) is not CPU:
            old = storage.gpu_block
            new = devices.copied(device, device, old.address, old.nbytes, old)
            copied = Storage(new, new.address + storage.address() - old.address)
        elif owner is not None:
            nbytes = max(_end_of(owner) - storage.address(), 0)
            copied = Storage(bytes_at(storage.address(), nbytes).copy())
        memo[id(storage)] = copied
        memo.setdefault(id(memo), []).append(storage)  # as `copy` does, so that its id stays taken
    return memo[id(storage)]


def deepcopy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    """Tensors that share memory have copies that do. A subclass's copy, as a Parameter's, is its own."""
    if not self.is_leaf:
        raise RuntimeError("only a leaf tensor can be deep-copied; detach() it first")
    graph_break("deepcopy needs the values of a tensor")
    is_plain = type(self) is Tensor
    if is_plain:
        data = make_tensor(self._meta, _copy_of_storage(self._storage, memo), self._offset)
    else:
        data = self.detach().clone()
    result = memo[id(self)] = make_subclass(type(self), data, self.requires_grad)
    result._grad = copy.deepcopy(self._grad, memo) if is_plain else None
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result


def shallow_copy(self: Tensor) -> Tensor:
    result = make_subclass(type(self), self, self.requires_grad)
    vars(result).update(vars(self))
    return result
