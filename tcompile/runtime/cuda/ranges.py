"""A set of addresses, kept as ranges. It is an allocator's list of free memory."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # its start, and the first address past it


class Ranges:
    """A set of addresses, as ranges.

    `bounds` has each range's start and end, in order. No range touches the next.

    Each change is one assignment, so an interrupt cannot leave it half made.
    """

    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = list(bounds)

    def __iter__(self) -> Iterator[Range]:
        return zip(self.bounds[::2], self.bounds[1::2])

    def covers(self, start: int, end: int) -> bool:
        place = bisect_right(self.bounds, start)
        return place % 2 == 1 and end <= self.bounds[place]

    def add(self, start: int, end: int) -> None:
        self._splice(start, end, 0)

    def remove(self, start: int, end: int) -> None:
        self._splice(start, end, 1)

    def _splice(self, start: int, end: int, parity: int) -> None:
        """A place in `bounds` is odd inside a range, and even between two."""
        first, last = bisect_left(self.bounds, start), bisect_right(self.bounds, end)
        new = [start] if first % 2 == parity else []
        if last % 2 == parity:
            new.append(end)
        self.bounds[first:last] = new

    def flip(self, bounds: list[int]) -> None:
        """Add many ranges that are wholly outside, or remove many that are wholly inside."""
        self.bounds = unpaired(self.bounds + bounds)

    def take(self, nbytes: int) -> int | None:
        """Remove the start of the smallest range that is long enough, and return it."""
        bounds, best, least = self.bounds, -1, 1 << 64
        for place in range(0, len(bounds), 2):
            length = bounds[place + 1] - bounds[place]
            if nbytes <= length < least:
                best, least = place, length
                if length == nbytes:
                    break
        if best < 0:
            return None
        start = bounds[best]
        if least == nbytes:
            del bounds[best : best + 2]
        else:
            bounds[best] = start + nbytes
        return start


def unpaired(bounds: list[int]) -> list[int]:
    """The bounds that occur once, in order.

    Where two ranges touch, or one is cut from the end of another, they share a bound, and it is no
    bound of the result.
    """
    found: list[int] = []
    for bound in sorted(bounds):
        if found and found[-1] == bound:
            found.pop()
        else:
            found.append(bound)
    return found
