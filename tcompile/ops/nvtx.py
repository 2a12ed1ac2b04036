"""`cuda.nvtx`: marks and ranges for NVIDIA's profilers.

A profiler names itself in NVTX_INJECTION64_PATH when it starts the process. Without one, NVTX
records nothing, so nothing is loaded and `compile` follows these calls without a break.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ..core.state import graph_break

__all__ = ["mark", "range", "range_end", "range_pop", "range_push", "range_start"]

_NAMES = ("libnvtx3interop.so.1", "libnvToolsExt.so.1")  # the newer name, and the older
_UNTRACKED = -2  # the depth that NVTX gives when no profiler counts it
_is_profiled = "NVTX_INJECTION64_PATH" in os.environ


@cache
def _library() -> Any:
    """Load NVTX, from NVIDIA's wheel if that is installed, and else from the system."""
    import importlib.util  # these two are slow to import, and few processes are profiled
    from pathlib import Path

    wheels = importlib.util.find_spec("nvidia")
    folders = [] if wheels is None else list(wheels.submodule_search_locations or ())
    paths = [str(p) for f in folders for name in _NAMES for p in Path(f).glob(f"*/lib/{name}")]
    for path in (*paths, *_NAMES):
        try:
            library = ctypes.CDLL(path)
        except OSError:
            continue
        library.nvtxRangeStartA.restype = ctypes.c_uint64
        return library
    raise RuntimeError("a profiler is attached, and its ranges need NVTX: pip install nvidia-nvtx")


def _tell(function: str, *arguments: object, unprofiled: int = _UNTRACKED) -> int:
    if not _is_profiled:
        return unprofiled
    graph_break("a profiler's range holds only the work that is submitted inside it")
    return getattr(_library(), function)(*arguments)


def mark(msg: str) -> None:
    _tell("nvtxMarkA", msg.encode())


def range_push(msg: str) -> int:
    return _tell("nvtxRangePushA", msg.encode())


def range_pop() -> int:
    return _tell("nvtxRangePop")


def range_start(msg: str) -> int:
    """Starts a range that need not nest, and that any thread may end."""
    return _tell("nvtxRangeStartA", msg.encode(), unprofiled=0)


def range_end(range_id: int) -> None:
    if _is_profiled:
        _tell("nvtxRangeEnd", ctypes.c_uint64(range_id))


@contextmanager
def range(msg: str, *args: object, **kwargs: object) -> Iterator[None]:
    """A range around a block or a function. The other arguments format the message."""
    range_push(msg.format(*args, **kwargs))
    try:
        yield
    finally:
        range_pop()
