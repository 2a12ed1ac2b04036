"""Runs compilers as processes that have a time limit, and that cannot outlive this one."""

from __future__ import annotations

import os
import signal
import subprocess
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

DEFAULT_SECONDS = 300.0


class BuildTimeoutError(RuntimeError):
    """A compiler did not finish in time."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} took more than {time_limit():g} seconds, and was stopped. Set "
            "TCOMPILE_BUILD_SECONDS to allow longer, or compile the function in smaller parts."
        )


def time_limit() -> float:
    """The seconds that one run of a compiler may take."""
    text = os.environ.get("TCOMPILE_BUILD_SECONDS") or DEFAULT_SECONDS
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise ValueError(f"TCOMPILE_BUILD_SECONDS must be above 0 and at most 1000000, not {text!r}")


class ProcessGroup:
    """Processes that are killed, with all that they started, by `stop` or when this process ends.

    The group's leader is a shell that waits for its input to close, as the system sees to even
    after a SIGKILL. Being a group apart, it misses a Ctrl-C that the program handles itself.
    """

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members = [self._leader]
        self.stop = weakref.finalize(self, _kill, self._members)
        _groups.add(self)

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, process_group=self._leader.pid, **options
        )
        self._members.append(process)
        return process

    def _disown(self) -> None:
        """Let go of the group in a forked child, whose copy of the leader's input would keep it
        alive.
        """
        if self.stop.detach():
            assert self._leader.stdin is not None
            self._leader.stdin.close()
            for process in self._members:
                process.poll()  # it learns that this is not its parent


def _kill(members: list[subprocess.Popen[bytes]]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(members[0].pid, signal.SIGKILL)
    for process in members:
        with process:  # closes its pipes, and waits
            pass


def _disown_all() -> None:
    for group in _groups:
        group._disown()


_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
