"""Page-locked host memory, which a GPU copies from and to while the host goes on.

Locking pages is slow and unlocking them waits for the GPU, so blocks are used again.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import TYPE_CHECKING

from . import driver as cu

if TYPE_CHECKING:
    from .device import Event, Gpu

LARGEST_KEPT = 256 << 20  # a larger block is not rounded up, and is unlocked once it is free
MOST_BUSY = 1 << 30  # bytes of free blocks that copies still use; then the host is too far ahead


class PinnedBlock:
    """Page-locked memory that returns to its pool when the last reference to it goes."""

    __slots__ = ("pool", "address", "nbytes", "events", "is_filling")
    is_page_locked = True

    def __init__(self, pool: PinnedPool, address: int, nbytes: int) -> None:
        self.pool, self.address, self.nbytes = pool, address, nbytes
        self.events: dict[tuple[Gpu, int], Event] = {}  # after its last copy on each stream
        self.is_filling = False  # a copy from a GPU may be under way

    def copied_on(self, gpu: Gpu) -> Event:
        """Note that the GPU's current stream has been asked for a copy from or to it."""
        stream = gpu.current.stream
        event = self.events[gpu, stream] = gpu.mark(stream)
        return event

    def wait_until_filled(self) -> None:
        if self.is_filling:
            for event in list(self.events.values()):
                event.synchronize()
            self.is_filling = False

    def __del__(self) -> None:
        self.pool.returned.append((self.address, self.nbytes, list(self.events.values())))


class PinnedPool:
    """Gives out page-locked blocks, and takes them back. Its memory serves every GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.returned: deque[tuple[int, int, list[Event]]] = deque()  # oldest first
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by size

    def allocate(self, nbytes: int) -> PinnedBlock:
        if nbytes <= LARGEST_KEPT:
            nbytes = 1 << max(nbytes - 1, 255).bit_length()
        with self._gpu.lock:
            self._collect(MOST_BUSY if not self._free[nbytes] else None)
            if self._free[nbytes]:
                return PinnedBlock(self, self._free[nbytes].pop(), nbytes)
        address = self._gpu.get("cuMemHostAlloc", nbytes, cu.CU_MEMHOSTALLOC_PORTABLE)
        return PinnedBlock(self, address, nbytes)

    def _collect(self, most_busy: int | None) -> None:
        """Free the blocks whose copies have ended, and wait for more while too many have not."""
        while self.returned:
            address, nbytes, events = self.returned[0]
            if not all(event.is_done() for event in events):
                if most_busy is None or sum(x[1] for x in self.returned.copy()) <= most_busy:
                    return
                for event in events:
                    event.synchronize()
            self.returned.popleft()
            if nbytes <= LARGEST_KEPT:
                self._free[nbytes].append(address)
            else:
                self._gpu.call("cuMemFreeHost", address)

    def empty_cache(self) -> None:
        with self._gpu.lock:
            self._collect(0)
            for addresses in self._free.values():
                while addresses:
                    self._gpu.call("cuMemFreeHost", addresses.pop())
