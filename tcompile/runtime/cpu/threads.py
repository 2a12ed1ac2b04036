"""How many threads CPU kernels use."""

from __future__ import annotations

import operator
import os

MAX_THREADS = 256


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(asked) if asked.isdecimal() and int(asked) else cores(), MAX_THREADS)


_threads = default_threads()


def get_num_threads() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """Set how many threads compiled CPU kernels use."""
    global _threads
    count = operator.index(count)
    if not 1 <= count <= MAX_THREADS:
        raise RuntimeError(f"set_num_threads wants 1 to {MAX_THREADS} threads, not {count}")
    _threads = count
