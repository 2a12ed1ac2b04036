"""Time, peak memory and the machine's limits, on the CPU and on a GPU. Times are in milliseconds."""

import ctypes
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import tcompile
from tcompile.runtime.devices import gpu_of

from .entrants import Entrant
from .timing import race

Times = dict[str, float]  # "ms", and where the step has halves, "forward_ms" and "backward_ms"


def _times(whole: list[float], forward: list[float], typical: Callable) -> Times:
    if not forward:
        return {"ms": typical(whole)}
    backward = [total - first for total, first in zip(whole, forward)]
    return {"ms": typical(whole), "forward_ms": typical(forward), "backward_ms": typical(backward)}


class Meter:
    def limits(self, dtype: str, device: str, nbytes: int, side: int) -> dict[str, float]:
        """What a large copy moves, reading and writing, and what PyTorch's large matmul computes."""
        source = torch.ones(nbytes, dtype=torch.uint8, device=device)
        square = torch.randn(side, side, device=device).to(getattr(torch, dtype))
        works = {
            "copy": partial(torch.empty_like(source).copy_, source),
            "matmul": partial(torch.mm, square, square),
        }
        found = self.times({name: Entrant("torch", work, None) for name, work in works.items()})
        return {
            "bytes_per_ms": 2 * nbytes / found["copy"]["ms"],
            "flops_per_ms": 2 * side**3 / found["matmul"]["ms"],
        }


class CpuMeter(Meter):
    """The machine may be noisy, so entrants take turns, and the least time counts."""

    def __init__(self, rounds: int = 7) -> None:
        self.name = f"{platform.machine()} CPU, {tcompile.get_num_threads()} threads"
        self._rounds = rounds

    def synchronize(self) -> None:
        pass

    def times(self, entrants: dict[str, Entrant]) -> dict[str, Times]:
        whole, forward = ({who: [] for who in entrants} for _ in range(2))

        def timed(who: str, entrant: Entrant) -> None:
            start = time.perf_counter()
            out = entrant.forward()
            if entrant.backward:
                forward[who].append(1e3 * (time.perf_counter() - start))
                entrant.backward(out)
            del out
            whole[who].append(1e3 * (time.perf_counter() - start))

        race({who: partial(timed, who, each) for who, each in entrants.items()}, self._rounds)
        return {who: _times(whole[who], forward[who], min) for who in entrants}

    def peak_bytes(self, entrant: Entrant) -> int | None:
        """How far the resident memory rises in a step, from when every cache has been given back."""

        def resident(field: str) -> int:
            return (
                int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
            )

        tcompile.empty_cache()
        try:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        except (OSError, AttributeError):  # it takes Linux and glibc
            return None
        before = resident("VmRSS")
        entrant.step()
        return max(resident("VmHWM") - before, 0)


class GpuMeter(Meter):
    """Medians by the device's clock, with the L2 cache overwritten before each step.

    PyTorch and tcompile both use the null stream, so one kind of event times both. JAX has its own
    stream, and waits for it, so its time includes that wait's latency.
    """

    def __init__(self, runs: int = 15) -> None:
        self._gpu, self._runs = gpu_of(tcompile.device("cuda", 0)), runs
        self.name, self._scratch = self._gpu.name, self._gpu.allocate(4 * self._gpu.l2_bytes)

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def times(self, entrants: dict[str, Entrant]) -> dict[str, Times]:
        return {who: self._time(entrant) for who, entrant in entrants.items()}

    def _time(self, entrant: Entrant) -> Times:
        whole, forward = [], []
        for _ in range(self._runs):
            start, middle, end = (tcompile.cuda.Event(enable_timing=True) for _ in range(3))
            self._gpu.fill(self._scratch.address, 1, self._scratch.nbytes)
            start.record()
            if entrant.library == "jax":
                start.synchronize()
            out = entrant.forward()
            if entrant.backward:
                middle.record()
                entrant.backward(out)
            end.record()
            end.synchronize()
            del out
            whole.append(start.elapsed_time(end))
            forward += [start.elapsed_time(middle)] if entrant.backward else []
        return _times(whole, forward, statistics.median)

    def peak_bytes(self, entrant: Entrant) -> int | None:
        """By each library's own allocator. JAX's peak cannot be reset."""
        if (
            entrant.library == "jax"
            or not (cuda := sys.modules[entrant.library].cuda).is_available()
        ):
            return None
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        entrant.step()
        return cuda.max_memory_allocated() - before
