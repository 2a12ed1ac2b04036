"""The process's locks. A forked child has one thread, and must find none held by the others."""

from __future__ import annotations

import os
import threading
from typing import Any

# One compilation at a time: contexts are resumed, and hold one call's sizes.
COMPILING = threading.RLock()
# Triton's interpreter patches triton.language for the whole process, and its compiler's
# worker talks to one thread at a time. It is taken second.
TRITON = threading.RLock()

# A fork waits for both, since what they guard may be half changed. The last one here is taken first.
for _lock in (TRITON, COMPILING):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def brief_lock() -> threading.RLock:
    """A lock that a forked child finds free, for work that leaves nothing half done.

    It lives as long as the process.
    """
    lock: Any = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)
    return lock
