"""Large blocks of host memory, cut from long mappings, so that a freed one serves any other size.

Pages that were never touched cost nothing. What is resident thus stays near the most in use at once.
"""

from __future__ import annotations

import bisect
import contextlib
import mmap

import numpy as np

from .locks import brief_lock

_HUGE_PAGE = 2 << 20
_SHORTEST = 256 << 20

Range = tuple[int, "_Arena", int, int]  # a block's address, and its start and end in the arena
returned: list[Range] = []  # a finaliser may run at any moment, so all it does is append
_arenas: list[_Arena] = []
_lock = brief_lock()


class _Arena:
    """One long mapping, and the holes in it that are free.

    Each change to `holes` is one assignment, so an interrupt can lose a range but not repeat it.
    """

    def __init__(self, nbytes: int) -> None:
        self._mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
        self._base = np.frombuffer(self._mapping, np.uint8).ctypes.data
        self._advised = first = -self._base % _HUGE_PAGE
        self.nbytes = nbytes
        self.holes = [(first, first + nbytes)]  # in order, and none touches the next

    def is_empty(self) -> bool:
        return len(self.holes) == 1 and self.holes[0][1] - self.holes[0][0] == self.nbytes

    def take(self, place: int, nbytes: int) -> Range:
        start, limit = self.holes[place]
        end = start + nbytes
        self.holes[place : place + 1] = [(end, limit)] if end < limit else []
        # Only whole huge pages, or the last would be resident without being used.
        if (whole := (end - self._advised) // _HUGE_PAGE * _HUGE_PAGE) > 0:
            self._advise("MADV_HUGEPAGE", self._advised, whole)
            self._advised += whole
        # Buffers that begin at the same place in a page would compete for the same cache sets.
        return self._base + start + start // mmap.PAGESIZE * 576 % 4096, self, start, end

    def give_back(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.holes, (start, end))
        if first and self.holes[first - 1][1] == start:
            first -= 1
            start = self.holes[first][0]
        if last < len(self.holes) and self.holes[last][0] == end:
            end = self.holes[last][1]
            last += 1
        self.holes[first:last] = [(start, end)]

    def release_holes(self) -> None:
        for start, end in self.holes:
            self._advise("MADV_DONTNEED", start, end - start)

    def _advise(self, advice: str, start: int, nbytes: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system takes it
            self._mapping.madvise(getattr(mmap, advice), start, nbytes)


def reserve(nbytes: int) -> Range:
    """Take a block from the smallest hole that fits."""
    length = (-(-nbytes // mmap.PAGESIZE) + 1) * mmap.PAGESIZE
    with _lock:
        _collect()
        best, least = None, 0
        for arena in _arenas:
            for place, (start, end) in enumerate(arena.holes):
                if length <= end - start and (best is None or end - start < least):
                    best, least = (arena, place), end - start
        arena, place = best or (_new_arena(length, nbytes), 0)
        return arena.take(place, length)


def _collect() -> None:
    while returned:
        _, arena, start, end = returned.pop()
        arena.give_back(start, end)


def _new_arena(length: int, asked: int) -> _Arena:
    roomy = max(2 * length, _SHORTEST, 2 * sum(arena.nbytes for arena in _arenas))
    release()  # none of the holes is long enough
    for nbytes in roomy, length:
        with contextlib.suppress(OSError, OverflowError):
            _arenas.append(_Arena(nbytes))
            return _arenas[-1]
    raise MemoryError(f"tcompile cannot allocate {asked:,} bytes")


def release() -> None:
    """Give the pages of all holes back to the system."""
    with _lock:
        _collect()
        _arenas[:] = [arena for arena in _arenas if not arena.is_empty()]
        for arena in _arenas:
            arena.release_holes()
