"""A GPU's allocator. Blocks are cut from long runs of addresses, and joined again when they are freed.

A stream does its work in order, so memory can go out again on the same stream the moment that
Python lets go of it. Memory that other streams have used waits until they have caught up.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import driver as cu
from .pages import Pages, smallest_page
from .ranges import Range, Ranges

if TYPE_CHECKING:
    from .device import Event, Gpu

ALIGNMENT = 512  # as in PyTorch; the libraries' workspaces need 256
_PAGES = 4096  # of large blocks, in a full GPU. Each takes four calls of the driver to map.


def rounded(nbytes: int) -> int:
    """The size of the block that holds this many bytes."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT


class DeviceBlock:
    """GPU memory that returns to its heap when the last reference to it goes."""

    __slots__ = ("heap", "address", "nbytes", "streams")
    is_own = True

    def __init__(self, heap: Heap, address: int, nbytes: int) -> None:
        self.heap = heap
        self.address = address
        self.nbytes = nbytes  # 0 once a workspace has taken the memory over
        self.streams: frozenset[int] | None = None  # that used it, beside its own

    @property
    def gpu(self) -> Gpu:
        return self.heap.memory.gpu

    def use_on(self, stream: int) -> None:
        if stream != self.heap.stream:
            self.streams = (self.streams or frozenset()) | {stream}

    def __del__(self) -> None:
        """It can run anywhere, even at exit, so it needs no lock, no driver and no global."""
        if nbytes := self.nbytes:
            heap, start = self.heap, self.address
            heap.memory.allocated -= nbytes
            if self.streams is None:
                heap.freed += start, start + nbytes
            else:
                heap.memory.shared.append((self.streams, heap, (start, start + nbytes)))


class ForeignBlock:
    """GPU memory of another library's, which `base` keeps alive."""

    __slots__ = ("gpu", "address", "nbytes", "base")

    def __init__(self, gpu: Gpu, address: int, nbytes: int, base: Any) -> None:
        self.gpu, self.address, self.nbytes, self.base = gpu, address, nbytes, base

    def use_on(self, stream: int) -> None:
        """Its library decides when it can be used again."""


class Heap:
    """Addresses for one stream. Free ones keep their pages until memory runs short."""

    def __init__(self, memory: Allocator, stream: int, page_bytes: int) -> None:
        self.memory, self.stream = memory, stream
        self.pages = Pages(memory.gpu, page_bytes)
        self.free = Ranges([self.pages.start, self.pages.end])
        self.freed: list[int] = []  # the bounds of each block since the last `collect`

    def collect(self) -> None:
        freed = self.freed[:]
        del self.freed[: len(freed)]  # a finaliser may have appended meanwhile
        if 8 * len(freed) > len(self.free.bounds):
            self.free.flip(freed)
            return
        for start, end in zip(freed[::2], freed[1::2]):
            self.free.add(start, end)


class Heaps(NamedTuple):
    """One stream's two heaps. Small blocks are apart, or one that lives long would split a large
    range.
    """

    small: Heap
    large: Heap


class Allocator:
    """Gives out one GPU's memory, from a pair of heaps for each stream.

    Its methods take the GPU's lock, but for `take`, `collect` and `back`, which need it held.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.heaps: dict[int, Heaps] = {}  # by stream
        self.shared: list[tuple[frozenset[int], Heap, Range]] = []
        self._waiting: list[tuple[list[Event], Heap, Range]] = []
        self._most_small = 0  # bytes, of a block in the heap of small ones
        self._readers = [gpu.ordinal]
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0
        self.retries = self.failures = 0
        self.limit: int | None = None  # the most bytes to reserve

    def heaps_of(self, stream: int) -> Heaps:
        with self.gpu.lock:
            if stream not in self.heaps:
                small = smallest_page(self.gpu)
                self._most_small = small // 2
                large = small * max(self.gpu.total_bytes // _PAGES // small, 1)
                self.heaps[stream] = Heaps(Heap(self, stream, small), Heap(self, stream, large))
            return self.heaps[stream]

    def allocate(self, nbytes: int, stream: int) -> DeviceBlock:
        with self.gpu.lock:
            return self.take(rounded(nbytes), stream)

    def take(self, nbytes: int, stream: int) -> DeviceBlock:
        """A block for this stream. `nbytes` has been `rounded`."""
        small, large = self.heaps.get(stream) or self.heaps_of(stream)
        heap = small if nbytes <= self._most_small else large
        freed = heap.freed
        if len(freed) == 2 and freed[1] - freed[0] == nbytes:  # as in a loop of one call
            start = freed[0]
            del freed[:2]
        else:
            start = self._best_fit(heap, nbytes)
        self.allocated += nbytes
        if self.allocated > self.most_allocated:
            self.most_allocated = self.allocated
        return DeviceBlock(heap, start, nbytes)

    def _best_fit(self, heap: Heap, nbytes: int) -> int:
        self.collect(heap)
        start = heap.free.take(nbytes) if nbytes <= self.gpu.total_bytes else None
        if start is not None:
            try:
                if self.back(heap, [(start, start + nbytes)]):
                    return start
            except BaseException:  # mapping is slow, so this is where an interrupt comes
                heap.free.add(start, start + nbytes)
                raise
            heap.free.add(start, start + nbytes)
            self.empty_cache()  # or the pages that it did get would be all of the GPU's
        raise self._out_of_memory(f"{nbytes:,} bytes were asked for")

    def collect(self, heap: Heap) -> None:
        """Bring the heap's free list up to date."""
        if self.shared or self._waiting:
            self._collect_shared()
        if heap.freed:
            heap.collect()

    def _collect_shared(self) -> None:
        while self.shared:
            streams, heap, freed = self.shared.pop()
            self._waiting.append(([self.gpu.mark(s) for s in streams], heap, freed))
        waiting, self._waiting = self._waiting, []
        for events, heap, freed in waiting:
            if all(event.is_done() for event in events):
                heap.freed += freed
            else:
                self._waiting.append((events, heap, freed))

    def back(self, heap: Heap, ranges: Iterable[Range]) -> bool:
        """Put memory behind ranges that were taken from the free list. False if there is too little."""
        pages = heap.pages
        for start, end in ranges:
            while (page := pages.first_missing(start, end)) is not None:
                if not self._map(pages, page):
                    self._make_room()
                    if not self._map(pages, page):
                        return False
        return True

    def _map(self, pages: Pages, address: int) -> bool:
        if self.limit is not None and self.reserved + pages.page_bytes > self.limit:
            return False
        try:
            pages.map(address, self._readers)
        except cu.CudaError as error:
            if error.code != cu.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            return False
        self.reserved += pages.page_bytes
        self.most_reserved = max(self.most_reserved, self.reserved)
        return True

    def with_room(self, name: str, *arguments: Any) -> Any:
        """The result of a driver's call that takes GPU memory, of which the cache may hold the last."""
        for is_last in (False, True):
            try:
                return self.gpu.get(name, *arguments)
            except cu.CudaError as error:
                if error.code != cu.CUDA_ERROR_OUT_OF_MEMORY:
                    raise
            if not is_last:
                self._make_room()
        raise self._out_of_memory(f"{name} has no room")

    def _make_room(self) -> None:
        self.retries += 1
        self.empty_cache()
        if (lender := self.gpu.current.lender) is not None:
            lender.empty_cache()

    def _out_of_memory(self, asked: str) -> cu.OutOfMemoryError:
        self.failures += 1
        gpu = self.gpu
        free, total = gpu.free_and_total()
        message = f"CUDA out of memory: {asked}. {gpu.name} has {free:,} free of {total:,}"
        if gpu.current.lender is None:
            message += f", and tcompile is using {self.allocated:,}"
        if self.limit is not None:
            message += f"; set_per_process_memory_fraction allows {self.limit:,}"
        return cu.OutOfMemoryError(f"{message}.", cu.CUDA_ERROR_OUT_OF_MEMORY)

    def share_with(self, ordinal: int) -> None:
        """Let another GPU reach all this memory, from now on."""
        with self.gpu.lock:
            for heap in self._all_heaps():
                for page in heap.pages.mapped_within(heap.pages.start, heap.pages.end):
                    heap.pages.allow(page, [ordinal])
            self._readers.append(ordinal)

    def empty_cache(self) -> None:
        """Give back each page on which no block lies."""
        with self.gpu.lock:
            self._collect_shared()
            for heap in self._all_heaps():
                heap.collect()
            # Kernels may still be using what is free. What another thread frees during the wait
            # may have later work, so that is not collected.
            self.gpu.wait_until_idle()
            while self._waiting:
                _, heap, freed = self._waiting.pop()
                heap.free.add(*freed)
            for heap in self._all_heaps():
                self._unmap_free_pages(heap)

    def _unmap_free_pages(self, heap: Heap) -> None:
        for start, end in heap.free:
            for page in heap.pages.mapped_within(start, end):
                heap.pages.unmap(page)
                self.reserved -= heap.pages.page_bytes

    def _all_heaps(self) -> list[Heap]:
        return [heap for heaps in self.heaps.values() for heap in heaps]
