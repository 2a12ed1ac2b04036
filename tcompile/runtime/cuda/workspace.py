"""Fixed places for a plan's buffers, so that many launches can go out with no allocation between.

In our own memory, one `Workspace` serves the whole plan. In memory that another library lends,
its phases are merged into a few `Span`s.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

from ..plan import Phase
from .memory import DeviceBlock, Heap
from .ranges import Range, Ranges, unpaired


class Lifetimes(NamedTuple):
    """When a plan's buffers come and go, with numbers for their sizes."""

    inputs: int  # the first slots
    sizes: Sequence[int]  # of each slot, rounded for the allocator
    phases: Sequence[Phase]
    outputs: frozenset[int]
    donors: Mapping[int, int]  # as in `Plan`
    spare: Sequence[int]  # the inputs that the caller usually gives up


class Donated(NamedTuple):
    """The inputs that nothing else refers to, so that their memory is free after their last use."""

    slots: list[int]
    starts: list[int]  # of their blocks
    sizes: list[int]


class Workspace:
    """The addresses that the allocator would give a plan's buffers, were it asked phase by phase.

    So the peak is no higher than that way. They serve again whenever the same ranges are free, as
    they are in each step of a loop. The slots that are `apart` get no place.
    """

    def __init__(
        self,
        heap: Heap,
        lifetimes: Lifetimes,
        donated: Donated,
        apart: Sequence[int],
        last: Workspace | None,
    ) -> None:
        """`last` is the one that the plan had last, whatever its sizes were."""
        self.heap, self.donated = heap, donated
        self.results = sorted(
            slot for slot in lifetimes.outputs.difference(apart) if slot >= lifetimes.inputs
        )
        self._sizes = [lifetimes.sizes[slot] for slot in self.results]
        taken_over = [(start, start + n) for start, n in zip(donated.starts, donated.sizes)]
        wished = last.places_again(self) if last is not None else {}
        placed = _Placed(heap.free, lifetimes, dict(zip(donated.slots, taken_over)), wished, apart)
        self._fits, self._rise = placed.fits, placed.rise
        self.addresses = placed.addresses[lifetimes.inputs :]
        self._starts = [placed.addresses[slot] for slot in self.results]

        self._needed_bounds = unpaired(heap.free.bounds + placed.untouched.bounds)
        self._needed = list(Ranges(self._needed_bounds))
        others = [bound for place in taken_over + self._places() for bound in place]
        self._left_bounds = unpaired(self._needed_bounds + others)
        self._growth = sum(self._sizes) - sum(donated.sizes)
        # The heap's free list before its latest run, during it and after it. A loop's repeat.
        self._before, self._during, self._after = list[int](), list[int](), list[int]()

    def _places(self) -> list[Range]:
        return [(start, start + n) for start, n in zip(self._starts, self._sizes)]

    def places_again(self, other: Workspace) -> dict[int, Range]:
        """Its results' places, if the other can have them all.

        Gradients often outlive the next forward, which could never settle if they kept moving.
        """
        is_alike = (self.heap, self.results, self._sizes) == (
            other.heap,
            other.results,
            other._sizes,
        )
        if is_alike and all(self.heap.free.covers(*place) for place in self._places()):
            return dict(zip(self.results, self._places()))
        return {}

    def is_free(self) -> bool:
        free = self.heap.free
        return free.bounds == self._before or all(free.covers(*each) for each in self._needed)

    def claim(self) -> bool:
        """Take its ranges from the heap. False if the GPU has no memory for them all."""
        heap, memory = self.heap, self.heap.memory
        if not self._fits:
            return False
        if heap.free.bounds != self._before:
            during = unpaired(heap.free.bounds + self._needed_bounds)
            after = unpaired(during + self._left_bounds)
            self._before, self._during, self._after = heap.free.bounds.copy(), during, after
        heap.free.bounds = self._during.copy()
        is_backed = False
        try:
            is_backed = memory.back(heap, self._needed)
        finally:
            if not is_backed:
                self.abandon()
        if not is_backed:
            return False
        memory.most_allocated = max(memory.most_allocated, memory.allocated + self._rise)
        return True

    def abandon(self) -> None:
        self.heap.free.flip(self._needed_bounds)

    def settle(self, donated: Sequence[DeviceBlock]) -> list[DeviceBlock]:
        """After the last launch, give the blocks of the `results`, and free all the rest."""
        heap = self.heap
        for block in donated:
            block.nbytes = 0
        if heap.free.bounds == self._during:
            heap.free.bounds = self._after.copy()
        else:  # a launch has allocated, or a finaliser has run
            heap.free.flip(self._left_bounds)
        heap.memory.allocated += self._growth
        return list(map(DeviceBlock, repeat(heap), self._starts, self._sizes))


class _Placed:
    """A plan acted out on a copy of a free list. Some results have `wished` places, which are free."""

    def __init__(
        self,
        free: Ranges,
        lifetimes: Lifetimes,
        donated: dict[int, Range],
        wished: dict[int, Range],
        apart: Sequence[int],
    ) -> None:
        self._free, self.untouched = Ranges(free.bounds), Ranges(free.bounds)
        self._lifetimes, self._live, self._wished = lifetimes, donated, wished
        self.addresses = [0] * len(lifetimes.sizes)
        self.rise = self._level = 0  # of the bytes in use: at the highest, and now
        numbered = list(enumerate(lifetimes.phases))
        self._deaths = {slot: number for number, phase in numbered for slot in phase.release}
        self._unborn = {s: n for n, phase in numbered for s in phase.allocate if s in wished}
        self.fits = all(self._act_out(phase, set(apart)) for phase in lifetimes.phases)

    def _act_out(self, phase: Phase, apart: set[int]) -> bool:
        """Give one phase's buffers their addresses. False if the heap has too few."""
        for slot in phase.allocate:
            if slot not in apart:
                place = self._inherited(slot) or self._new(slot)
                if place is None:
                    return False
                self._live[slot], self.addresses[slot] = place, place[0]
        self.rise = max(self.rise, self._level)
        for slot in phase.release:
            if slot in self._live:
                start, end = self._live.pop(slot)
                self._free.add(start, end)
                self._level -= end - start
        return True

    def _inherited(self, slot: int) -> Range | None:
        donor = self._lifetimes.donors.get(slot, -1)
        old = self._live.get(donor)
        if old is None or old[1] - old[0] != self._lifetimes.sizes[slot]:
            return None
        self._unborn.pop(slot, None)  # its wish would raise the peak
        return self._live.pop(donor)

    def _new(self, slot: int) -> Range | None:
        nbytes = self._lifetimes.sizes[slot]
        if self._unborn.pop(slot, None) is not None:
            start: int | None = self._wished[slot][0]
        else:
            room, death = Ranges(self._free.bounds), self._deaths.get(slot, math.inf)
            for result, birth in self._unborn.items():  # in order
                if birth > death:
                    break
                room.remove(*self._wished[result])
            start = room.take(nbytes)
        if start is None:
            return None
        self._free.remove(start, start + nbytes)
        self.untouched.remove(start, start + nbytes)
        self._level += nbytes
        return start, start + nbytes


class Span(NamedTuple):
    """Launches whose memory is all there before the first."""

    begin: int
    end: int
    allocate: list[tuple[int, int, int | None]]  # what outlives it: slot, size and donor
    scratch_bytes: int
    scratch: list[tuple[int, int]]  # its temporaries: slot, and offset in one block
    release: list[int]


def one_span(lifetimes: Lifetimes) -> list[Span]:
    """All the launches as one span.

    Its peak is higher where outputs could have had the memory of inputs that go earlier.
    """
    return [_merged(lifetimes, lifetimes.phases)]


def span_for_each_phase(lifetimes: Lifetimes) -> list[Span]:
    return [_merged(lifetimes, [phase]) for phase in lifetimes.phases]


def fewest_spans(lifetimes: Lifetimes) -> list[Span]:
    """The fewest spans that keep the phases' peak in lent memory, where no input is taken over."""
    phases, sizes, donated = lifetimes.phases, lifetimes.sizes, lifetimes.spare
    counted = {*donated, *range(lifetimes.inputs, len(sizes))}
    before, peak = [sum(sizes[slot] for slot in donated)], 0  # the bytes in use before each phase
    for phase in phases:
        during = before[-1] + sum(sizes[slot] for slot in phase.allocate)
        peak = max(peak, during)
        before.append(during - sum(sizes[slot] for slot in phase.release if slot in counted))

    def split(first: int, last: int) -> list[Span]:
        span = _merged(lifetimes, phases[first:last])
        needs = span.scratch_bytes + sum(nbytes for _, nbytes, _ in span.allocate)
        if before[first] + needs <= peak or last - first == 1:
            return [span]
        middle = (first + last) // 2
        return split(first, middle) + split(middle, last)

    return split(0, len(phases))


def _merged(lifetimes: Lifetimes, phases: Sequence[Phase]) -> Span:
    sizes, donors = lifetimes.sizes, lifetimes.donors
    born = [slot for phase in phases for slot in phase.allocate]
    dying = {slot for phase in phases for slot in phase.release}
    if phases[-1] is lifetimes.phases[-1]:
        dying.update(slot for slot in born if slot not in lifetimes.outputs)
    # A temporary that can take an input over needs no room, where that input is ours to give.
    temporaries = dying.intersection(born) - (donors.keys() if len(phases) == 1 else set())
    free, offsets, length = Ranges([0, 1 << 63]), {}, 0
    for phase in phases:
        for slot in filter(temporaries.__contains__, phase.allocate):
            offsets[slot] = free.take(sizes[slot]) or 0
            length = max(length, offsets[slot] + sizes[slot])
        for slot in filter(temporaries.__contains__, phase.release):
            free.add(offsets[slot], offsets[slot] + sizes[slot])
    allocate = [(slot, sizes[slot], donors.get(slot)) for slot in born if slot not in temporaries]
    release = sorted(dying - temporaries)
    return Span(phases[0].begin, phases[-1].end, allocate, length, list(offsets.items()), release)
