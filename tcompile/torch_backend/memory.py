"""The CPU's memory for results and gradients. It is PyTorch's, which can resize no other.

PyTorch gives large blocks back to the system, and touching fresh pages can take longer than the
kernels do. So large storages are kept here, and go out again once nothing else refers to them.
"""

from __future__ import annotations

import ctypes
from collections import deque

import torch

from ..core.storage import Storage
from ..runtime import memory
from ..runtime.locks import brief_lock
from ..runtime.ownership import OWN, references

HOST = torch.device("cpu")
_use_count = torch._C._storage_Use_Count


class _Pool:
    """Keeps PyTorch's large CPU storages, and hands one out again once nothing else refers to it."""

    def __init__(self) -> None:
        # By size, in use or not. Both the sizes and each one's storages are in order of last use.
        self._storages: dict[int, deque[torch.UntypedStorage]] = {}
        self._most_in_use = 0
        self._lock = brief_lock()

    def take(self, nbytes: int) -> torch.UntypedStorage:
        with self._lock:
            same = self._storages[nbytes] = self._storages.pop(nbytes, deque())
            for _ in range(len(same)):
                if not _is_unused(same, 0):
                    same.rotate(-1)
                elif _is_as_new(storage := same.popleft(), nbytes):
                    break
            else:
                self._shrink(room_for=nbytes)
                storage = torch.UntypedStorage(nbytes, device=HOST)
            self._storages.setdefault(nbytes, same).append(storage)
            return storage

    def _shrink(self, room_for: int) -> None:
        """Keep the pool within twice the most that has been in use at once."""
        in_use = total = room_for
        for size, same in self._storages.items():
            total += size * len(same)
            in_use += size * sum(not _is_unused(same, place) for place in range(len(same)))
        self._most_in_use = max(self._most_in_use, in_use)
        for size, same in list(self._storages.items()):
            for place in reversed(range(len(same))):
                if total > 2 * self._most_in_use and _is_unused(same, place):
                    del same[place]
                    total -= size
            if not same:
                del self._storages[size]

    def empty(self) -> None:
        with self._lock:
            self._storages.clear()
            self._most_in_use = 0


def _is_unused(storages: deque[torch.UntypedStorage], place: int) -> bool:
    storage = storages[place]
    return _use_count(storage._cdata) == 1 and references(storage) - OWN == 1


def _is_as_new(storage: torch.UntypedStorage, nbytes: int) -> bool:
    """Whether it can go out again: its last user has not resized it, lent it to NumPy, or shared it."""
    return storage.nbytes() == nbytes and storage.resizable() and not storage.is_shared()


_pool = _Pool()
memory.other_caches.append(_pool.empty)


class HostMemory:
    """A `Buffer` in PyTorch's memory."""

    __slots__ = ("storage", "address")

    def __init__(self, nbytes: int) -> None:
        is_large = nbytes >= memory.LARGE
        self.storage = _pool.take(nbytes) if is_large else torch.UntypedStorage(nbytes, device=HOST)
        self.address = self.storage.data_ptr()

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes()


def hand_over(storage: Storage) -> None:
    """Move a result into PyTorch's memory, if NumPy or a copy from a GPU has left it in ours."""
    block = storage.owner
    if type(block) is memory.Block:
        storage.owner = lent = HostMemory(block.nbytes)
        storage._address = ctypes.memmove(lent.address, block.address, block.nbytes)
