"""Timing on a noisy machine: contestants take turns within one run, and the best time counts."""

import os
import sys
import time
from collections.abc import Callable

# tcompile's allocator keeps freed memory and asks for huge pages. These make glibc's do the same.
MALLOC = "hugetlb=1", "mmap_max=0", f"trim_threshold={2**62}", "arena_max=1"


def restart_with_equal_memory() -> None:
    """Runs this program again, as glibc reads its settings only at a process's start.

    Without them the peers spend much of a step on page faults.
    """
    tunables = ":".join(f"glibc.malloc.{setting}" for setting in MALLOC)
    if sys.platform == "linux" and os.environ.get("GLIBC_TUNABLES") != tunables:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": tunables})


def race(
    steps: dict[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.05
) -> dict[str, float]:
    """The least time of each step, in seconds. Each turn lasts `seconds`, and at least three calls."""
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(0.03)  # the last contestant's threads stop spinning
            step()
            calls, deadline = 0, time.perf_counter() + seconds
            while calls < 3 or time.perf_counter() < deadline:
                start = time.perf_counter()
                step()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
    return best
