"""Errors that kernels find, such as a bad index. The host learns of them when it next synchronises.

Each check has a word of page-locked host memory, to which a kernel stores only if the check fails.
So a step that is right costs no copy, no fill and no wait.
"""

from __future__ import annotations

import ctypes
import os
import sys
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..memory import bytes_at
from ..plan import Check
from . import driver as cu

if TYPE_CHECKING:
    from .device import Gpu

WORDS = 1 << 13  # when so many different checks have run, the host waits, and starts afresh


class ErrorWords:
    """One GPU's error words: it gives them to checks, and raises the errors that kernels store."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._process = gpu, os.getpid()
        self._address = 0
        self._words = np.zeros(0, np.int64)
        self._checks: list[Check] = []  # of each word that is in use
        self._addresses: dict[tuple[Check, ...], int] = {}
        self._found: list[Exception] = []

    def address_for(self, checks: tuple[Check, ...]) -> int:
        """The address of a row of error words, one for each check. It needs the GPU's lock."""
        if checks not in self._addresses:
            if len(self._checks) + len(checks) > len(self._words):
                self._start_afresh(max(WORDS, len(checks)))
            self._addresses[checks] = self._address + 8 * len(self._checks)
            self._checks += checks
        return self._addresses[checks]

    def _start_afresh(self, count: int) -> None:
        if self._checks:
            self._gpu.wait_until_idle()
            self._collect()
        self._checks, self._addresses = [], {}
        if count > len(self._words):
            # With unified addressing, kernels reach it at the host's address.
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            self._address = self._gpu.get("cuMemHostAlloc", 8 * count, flags)
            self._words = bytes_at(self._address, 8 * count).view(np.int64)
            self._words.fill(0)

    def _collect(self) -> None:
        for place in self._words[: len(self._checks)].nonzero()[0]:
            self._found.append(self._checks[place].exception(int(self._words[place])))
            self._words[place] = 0

    def raise_any(self) -> None:
        """Raise the first error that has not been raised yet. Any others become notes of it."""
        if not (self._found or self._words[: len(self._checks)].any()):
            return
        with self._gpu.lock:
            self._collect()
            found, self._found = self._found, []
        if found:
            said = dict.fromkeys(f"{type(error).__name__}: {error}" for error in found)
            for other in list(said)[1:]:
                found[0].add_note(f"Also {other}")
            raise found[0]

    def may_have_any(self) -> bool:
        return bool(self._checks) and os.getpid() == self._process


def report_at_exit(gpus: Iterable[Gpu]) -> None:
    """An error that the program never waited for is printed, and makes its exit status 1."""
    for gpu in gpus:
        try:
            if gpu.error_words.may_have_any():
                gpu.synchronize()
        except (IndexError, RuntimeError) as error:
            print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
            # Not `os._exit`: Python must first run the other handlers, and flush open files.
            libc = ctypes.CDLL(None)
            libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
