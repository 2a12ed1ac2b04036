"""Pauses Python's cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compilation makes many objects that last, and each full collection would visit them all."""
    was_collecting = gc.isenabled()
    try:
        if was_collecting:  # else another thread's pause may end first, and ours would stay
            gc.disable()
        yield
    finally:
        if was_collecting:
            gc.enable()
