"""Runs plans of C kernels on the thread pool of `c/pool.c`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from ..plan import Launch, Symbols, scalars_for
from .threads import cores, get_num_threads
from .toolchain import CFunction, bundled, load

_RunPlan = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_char_p] * 3, *[ctypes.c_int] * 3)


class CExecutor:
    """A launch's first three scalars tell the pool how to share it out: see `c/pool.c`."""

    backend = "c"

    def __init__(self, launches: Sequence[Launch], slots: int) -> None:
        self._launches = launches
        pool = CFunction(bundled("pool.c"), ("-pthread",), alone=True)
        called = list({x: None for each in launches for x in each.scalars if type(x) is CFunction})
        kernels = [launch.code_as(CFunction) for launch in launches]
        self._loaded = load([*called, pool, *kernels], cores())
        found = (function.address for function in self._loaded)
        self._called = dict(zip(called, found))  # a kernel is given another's address as a scalar
        self._run = _RunPlan(next(found))
        steps: list[int] = []
        starts, scalars = [], 0
        for launch in launches:
            starts.append(len(launches) + len(steps))
            steps += [next(found), scalars, len(launch.buffers)]
            steps += [number for address in launch.buffers for number in address]
            scalars += len(launch.scalars)
        self._table = struct.pack(f"{len(starts) + len(steps)}q", *starts, *steps)
        self._pack = struct.Struct(f"{slots}Q").pack

    def prepare(self, symbols: Symbols) -> bytes:
        scalars = scalars_for(self._launches, symbols)
        flat = [self._called[v] if type(v) is CFunction else v for each in scalars for v in each]
        return struct.pack("".join("d" if isinstance(v, float) else "q" for v in flat), *flat)

    def run(self, prepared: bytes, pointers: list[int], begin: int, end: int) -> int:
        slots, threads = self._pack(*pointers), get_num_threads()
        # A long plan comes back now and then, so that Python can act on a signal.
        while (outcome := self._run(self._table, prepared, slots, begin, end, threads)) < 0:
            begin = -outcome
        return outcome
