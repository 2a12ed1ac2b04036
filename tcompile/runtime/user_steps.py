"""Runs a plan on the CPU that has steps of the user's own between its generated kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.layout import CPU
from ..ir.sym import concrete
from ..ir.user import UserRoutine
from .counters import launches as counted
from .plan import Executor, Launch, Symbols


class WithUserSteps:
    """An `Executor`, which hands each run of generated launches to the target's own."""

    def __init__(
        self,
        launches: Sequence[Launch],
        slots: int,
        executor: Callable[[list[Launch], int], Executor],
    ) -> None:
        self._users = {n: launch for n, launch in enumerate(launches) if launch.kind == "user"}
        self._inner = executor([launch for launch in launches if launch.kind != "user"], slots)
        # For each launch, how many of the inner executor's come before it.
        self._inner_number = [0, *itertools.accumulate(x.kind != "user" for x in launches)]
        self.backend = self._inner.backend

    def prepare(self, symbols: Symbols) -> Any:
        own = {number: concrete(launch.scalars, symbols) for number, launch in self._users.items()}
        return self._inner.prepare(symbols), own

    def run(self, prepared: Any, pointers: list[int], begin: int, end: int) -> int:
        for number in [*(n for n in self._users if begin <= n < end), end]:
            first, last = self._inner_number[begin], self._inner_number[number]
            if first < last and (errors := self._inner.run(prepared[0], pointers, first, last)):
                return errors
            if number < end:
                self._run_one(self._users[number], pointers, *prepared[1][number])
            begin = number + 1
        return 0

    def _run_one(
        self, launch: Launch, pointers: list[int], offsets: Sequence[int], numbers: Any
    ) -> None:
        routine = launch.code_as(UserRoutine)
        buffers = [pointers[slot] + start for slot, start in launch.buffers]
        routine.callee.run(CPU, routine.pointers(buffers, offsets), numbers)
        if routine.callee.is_kernel:  # the plan has counted it for its own back end
            counted[self.backend] -= 1
            counted["triton"] += 1
