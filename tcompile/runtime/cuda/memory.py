"""A GPU's caching allocator, ordered by streams.

A stream does its work in order, so memory can go out again on the same stream the moment that
Python lets go of it. Memory that other streams have used waits until they have caught up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

from . import driver as cu

if TYPE_CHECKING:
    from .device import Event, Gpu

# One stream's free addresses, by size. The lowest goes out first, so that a loop's steps get the
# same addresses, and a CUDA graph seldom needs new ones.
Pools = defaultdict[int, list[int]]


class DeviceBlock:
    """GPU memory that returns to its pool when the last reference to it goes."""

    __slots__ = ("gpu", "address", "nbytes", "pools", "streams")
    is_own = True

    def __init__(self, gpu: Gpu, address: int, nbytes: int, pools: Pools) -> None:
        self.gpu, self.address, self.nbytes, self.pools = gpu, address, nbytes, pools
        self.streams: frozenset[int] | None = None  # that used it, beside its own

    def use_on(self, stream: int) -> None:
        if self.pools is not self.gpu.memory.pools[stream]:
            self.streams = (self.streams or frozenset()) | {stream}

    def __del__(self, heappush: Any = heappush) -> None:
        """It can run anywhere, even at exit, so it needs no lock, no driver and no global."""
        memory = self.gpu.memory
        memory.allocated -= self.nbytes
        if self.streams is None:
            heappush(self.pools[self.nbytes], self.address)
        else:
            memory.shared.append((self.streams, self.pools[self.nbytes], self.address))


class ForeignBlock:
    """GPU memory of another library's, which `base` keeps alive."""

    __slots__ = ("gpu", "address", "nbytes", "base")
    pools = None

    def __init__(self, gpu: Gpu, address: int, nbytes: int, base: Any) -> None:
        self.gpu, self.address, self.nbytes, self.base = gpu, address, nbytes, base

    def use_on(self, stream: int) -> None:
        """Its library decides when it can be used again."""


class Allocator:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.pools: defaultdict[int, Pools] = defaultdict(lambda: defaultdict(list))
        self.shared: list[tuple[frozenset[int], list[int], int]] = []
        self._waiting: list[tuple[list[Event], list[int], int]] = []
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0
        self.retries = self.failures = 0
        self.limit: int | None = None  # the most bytes to reserve
        self.before_freeing: Callable[[], None] | None = None  # submits launches that are held back
        self.spared: Sequence[int] = ()  # the addresses of those launches, while they are submitted

    def allocate(self, nbytes: int, stream: int) -> DeviceBlock:
        """Only blocks of equal size are shared, so round with `memory.size_class` first."""
        with self._gpu.lock:
            if self.shared or self._waiting:
                self._collect()
            pools = self.pools[stream]
            pool = pools[nbytes]
            address = heappop(pool) if pool else self._reserve(nbytes)
            self.allocated += nbytes
            if self.allocated > self.most_allocated:
                self.most_allocated = self.allocated
            return DeviceBlock(self._gpu, address, nbytes, pools)

    def _collect(self) -> None:
        while self.shared:
            streams, pool, address = self.shared.pop()
            self._waiting.append(([self._gpu.mark(s) for s in streams], pool, address))
        waiting, self._waiting = self._waiting, []
        for events, pool, address in waiting:
            if all(event.is_done() for event in events):
                heappush(pool, address)
            else:
                self._waiting.append((events, pool, address))

    def _reserve(self, nbytes: int) -> int:
        asked = f"{nbytes:,} bytes were asked for"
        if self.limit is not None and self.reserved + nbytes > self.limit:
            self.empty_cache()
            if self.reserved + nbytes > self.limit:
                self.failures += 1
                raise cu.OutOfMemoryError(
                    f"CUDA out of memory: {asked}. tcompile is using {self.allocated:,}, and "
                    f"set_per_process_memory_fraction allows {self.limit:,}.",
                    cu.CUDA_ERROR_OUT_OF_MEMORY,
                )
        address = self.with_room("cuMemAlloc_v2", min(nbytes, 2**62), asked=asked)
        self.reserved += nbytes
        self.most_reserved = max(self.most_reserved, self.reserved)
        return address

    def with_room(self, name: str, *arguments: Any, asked: str | None = None) -> Any:
        """The result of a call that takes GPU memory, of which the cache may hold the last."""
        gpu = self._gpu
        for is_last in (False, True):
            try:
                return gpu.get(name, *arguments)
            except cu.CudaError as error:
                if error.code != cu.CUDA_ERROR_OUT_OF_MEMORY:
                    raise
            if not is_last:
                self.retries += 1
                self.empty_cache()
                if gpu.current.empty_lenders_cache is not None:
                    gpu.current.empty_lenders_cache()
        self.failures += 1
        free, total = gpu.free_and_total()
        ours = "" if gpu.current.lender else f", and tcompile is using {self.allocated:,}"
        raise cu.OutOfMemoryError(
            f"CUDA out of memory: {asked or f'{name} has no room'}. {gpu.name} has {free:,} "
            f"free of {total:,}{ours}.",
            cu.CUDA_ERROR_OUT_OF_MEMORY,
        )

    def empty_cache(self) -> None:
        with self._gpu.lock:
            self._release()

    def _release(self) -> None:
        if self.before_freeing is not None:
            self.before_freeing()
        self._collect()
        self._gpu.synchronize()  # kernels may still be using what is free
        self._collect()
        for pools in list(self.pools.values()):
            for nbytes, pool in list(pools.items()):
                for address in [pool.pop() for _ in range(len(pool))]:
                    if any(0 <= used - address < nbytes for used in self.spared):
                        heappush(pool, address)
                    else:
                        self._gpu.call("cuMemFree_v2", address)
                        self.reserved -= nbytes
