"""Our side of `worker.py`: hands it kernels to build, and collects its answers."""

from __future__ import annotations

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..cpu.threads import cores
from ..processes import BuildTimeoutError, ProcessGroup, time_limit
from . import installation

WORKER = os.path.join(os.path.dirname(__file__), "worker.py")
MOST_AT_ONCE = 32  # a large kernel takes some hundred megabytes to build
IDLE_SECONDS = 30.0  # after which the worker ends, and gives its memory back


class Pool:
    """The worker starts on first use, and again if it has ended. Callers hold the `TRITON` lock."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.stop)

    def _forget(self) -> None:
        self._group: ProcessGroup | None = None
        self._pending: dict[Hashable, dict[str, Any]] = {}  # oldest first
        self._folder = ""  # for the builds' files, while any is pending

    def stop(self) -> None:
        """Ends all builds. Those that are still wanted must be submitted again."""
        group, folder = self._group, self._folder
        self._forget()
        if group is not None:
            group.stop()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)

    def wake(self) -> None:
        """Starts the worker if it is not running, and does not wait for it."""
        with self._stopping_on_error():
            if self._group is not None and self._settings != installation.settings():
                self.stop()  # Triton reads some of its variables only as it is imported
            if self._group is None or self._process.poll() is not None:
                self._start()

    def submit(self, ticket: Hashable, request: dict[str, Any]) -> None:
        """Starts a build, unless one with this ticket is pending, and does not wait for it."""
        time_limit()  # a bad one is refused before any work
        self.wake()
        if ticket in self._pending:
            return
        with self._stopping_on_error():
            self._folder = self._folder or tempfile.mkdtemp(prefix="tcompile-")
            self._pending[ticket] = request
            self._send((ticket, self._folder, request))

    def next_answer(self) -> tuple[Any, dict[str, Any] | RuntimeError]:
        """Waits for any build to end. Gives its ticket, and what the worker made or the error."""
        with self._stopping_on_error():
            ticket, answer = self._receive()
            job = _job(self._pending.pop(ticket))
            if not self._pending:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._folder = ""
        if isinstance(answer, str):
            return ticket, RuntimeError(f"{job} failed:\n{answer}")
        if isinstance(answer, int):
            return ticket, RuntimeError(f"{job} crashed, with status {answer}")
        return ticket, answer

    def _receive(self) -> tuple[Any, Any]:
        oldest = _job(next(iter(self._pending.values())))
        while True:
            self._send(None)
            if not self._connection.poll(time_limit()):
                raise BuildTimeoutError(oldest)
            with suppress(EOFError, ConnectionError):
                return self._connection.recv()
            if status := self._process.wait():
                raise RuntimeError(f"{oldest} crashed, with status {status}")
            self._start()  # it ended for being idle

    def _start(self) -> None:
        from multiprocessing.connection import Pipe  # slow to import

        if self._group is not None:
            self._group.stop()
        self._group, self._settings = ProcessGroup(), installation.settings()
        self._connection, theirs = Pipe()
        with theirs:
            arguments = theirs.fileno(), min(cores(), MOST_AT_ONCE), IDLE_SECONDS
            self._process = self._group.start(
                [sys.executable, "-P", WORKER, *map(str, arguments)],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdout=subprocess.DEVNULL,
            )
        for ticket, request in self._pending.items():
            self._send((ticket, self._folder, request))

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # `_receive` finds out why the worker has ended
            self._connection.send(message)

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """After a Ctrl-C, say, a message may be half sent, and nobody wants the builds."""
        try:
            yield
        except BaseException:
            self.stop()
            raise


def _job(request: dict[str, Any]) -> str:
    return f"building the kernel {request['name']} with Triton"
