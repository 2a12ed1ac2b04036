"""Puts fusion groups in an order that needs little memory at once.

The program's own order is good for caches, so it stays unless another is clearly lower.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from ..ir import primitives as P
from ..ir.graph import Node, size_hint
from ..runtime.memory import LARGE
from .fusion import Group, Scheduler
from .roots import Role


def low_peak_order(
    scheduler: Scheduler,
    stored: Collection[Node],
    lasting: Collection[Node],
    computed_by: Callable[[Group], Sequence[Node]],
) -> list[Group]:
    """The scheduler's groups, in the order with the lowest peak of memory that was found.

    The buffers that count are the inputs and the `stored` ones. Those in `lasting` are never freed.
    """
    groups = scheduler.groups
    if sum(map(size_hint, stored)) < LARGE:
        return groups
    numbers = {group: number for number, group in enumerate(groups)}
    needs = [{numbers[scheduler.group_of[r]] for x in g.roots for r in x.needs} for g in groups]
    _keep_errors_in_order(groups, needs, computed_by)
    touched = [{b for root in g.roots for b in (root.buffer, *root.reads)} for g in groups]
    memory = _Memory(
        [{b for b in buffers if b in stored or b.op is P.Input} for buffers in touched],
        [needed - {number} for number, needed in enumerate(needs)],
        lasting,
    )
    best = list(range(len(groups)))
    lowest = memory.peak(best)
    for lazy in (False, True):
        order = memory.greedy(lazy)
        if (peak := memory.peak(order)) < lowest - lowest // 32:
            best, lowest = order, peak
    return [groups[number] for number in best]


def _keep_errors_in_order(
    groups: list[Group], needs: list[set[int]], computed_by: Callable[[Group], Sequence[Node]]
) -> None:
    """Add to `needs`, so that no write to an input moves past a check that may raise an error."""
    overwrites = [any(root.role is Role.OVERWRITE for root in g.roots) for g in groups]
    if not any(overwrites):
        return
    checked: set[Node] = set()
    last_check: list[int] = []
    written_since: list[int] = []  # the overwrites after it
    for number, group in enumerate(groups):
        checks = {node for node in computed_by(group) if node.op in P.FALLIBLE} - checked
        checked |= checks
        if checks:
            needs[number].update(last_check + written_since)
            last_check, written_since = [number], []
        elif overwrites[number]:
            needs[number].update(last_check)
            written_since.append(number)


class _Memory:
    """Acts out orders of steps, to find their peaks. A step is its number in the program's order."""

    def __init__(
        self, buffers: list[set[Node]], needs: list[set[int]], lasting: Collection[Node]
    ) -> None:
        self.buffers, self.needs, self.lasting = buffers, needs, lasting
        self.size = {b: size_hint(b) for each in buffers for b in each}
        self.followers: list[list[int]] = [[] for _ in needs]
        for step, needed in enumerate(needs):
            for earlier in needed:
                self.followers[earlier].append(step)

    def _start(self) -> None:
        self.users: dict[Node, set[int]] = defaultdict(set)  # that have yet to run
        for step, buffers in enumerate(self.buffers):
            for buffer in buffers:
                self.users[buffer].add(step)
        self.made = {buffer for buffer in self.size if buffer.op is P.Input}

    def _taken(self, step: int) -> int:
        return sum(self.size[b] for b in self.buffers[step] if b not in self.made)

    def _freed(self, step: int) -> int:
        dying = (b for b in self.buffers[step] if len(self.users[b]) == 1)
        return sum(self.size[b] for b in dying if b not in self.lasting)

    def _run(self, step: int) -> None:
        self.made |= self.buffers[step]
        for buffer in self.buffers[step]:
            self.users[buffer].remove(step)

    def peak(self, order: list[int]) -> int:
        self._start()
        live = peak = sum(self.size[b] for b in self.made if b not in self.lasting)
        for step in order:
            live += self._taken(step)
            peak = max(peak, live)
            live -= self._freed(step)
            self._run(step)
        return peak

    def greedy(self, lazy: bool) -> list[int]:
        """A step that frees more than it takes runs once it can. With `lazy`, one that takes more
        than it frees waits until it is needed."""
        self._start()
        done: dict[int, None] = {}
        waiting = list(map(len, self.needs))

        def run(first: int) -> None:
            candidates = [first]
            while candidates:
                step = heapq.heappop(candidates)
                if step in done or waiting[step]:
                    continue
                if step != first and self._freed(step) <= self._taken(step):
                    continue
                done[step] = None
                self._run(step)
                for follower in self.followers[step]:
                    waiting[follower] -= 1
                    heapq.heappush(candidates, follower)
                for buffer in self.buffers[step]:
                    if len(self.users[buffer]) == 1:
                        heapq.heappush(candidates, *self.users[buffer])

        for step in range(len(self.needs)):
            for each in sorted(self.needs[step]):
                run(each)
            if not (lazy and self.followers[step] and self._taken(step) > self._freed(step)):
                run(step)
        return list(done)
