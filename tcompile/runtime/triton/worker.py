"""The script that runs Triton's compiler. In processes of its own, it can be stopped at any time.

It imports Triton once, and forks a child for each core that has work, so a child starts at once and
shares most of its memory. It imports nothing of tcompile, so that it starts quickly.
"""

from __future__ import annotations

import hashlib
import linecache
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any


def define(source: str) -> dict[str, Any]:
    """The globals of a kernel's source, run as a module."""
    # Triton reads a kernel's text back through `inspect`, which looks here before the disk.
    file = f"<tcompile-{hashlib.sha256(source.encode()).hexdigest()[:32]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    namespace = {"__name__": "tcompile_kernel"}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def _compile(
    source: str,
    name: str,
    signature: dict[str, str],
    aligned: tuple[str, ...],
    target: tuple[str, int | str, int],
    options: dict[str, Any],
) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget

    hints = {(list(signature).index(each),): [["tt.divisibility", 16]] for each in aligned}
    kernel = triton.compiler.ASTSource(define(source)[name], signature, {}, hints)
    return summary(triton.compile(kernel, target=GPUTarget(*target), options=options), target[0])


def summary(built: Any, vendor: str) -> dict[str, Any]:
    """The binary and its assembly, under Triton's names for them, and the kernel's metadata."""
    import triton

    # Only plain values, or reading the answer would import Triton.
    about = {k: v for k, v in built.metadata._asdict().items() if isinstance(v, (int, str))}
    if vendor == "hip":
        return about | {form: built.asm[form] for form in ("hsaco", "amdgcn")}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return about | {form: built.asm[form] for form in ("cubin", "ptx")} | {"usage": usage}


def _answer_all(connection: Connection) -> None:
    """A child's life. It answers each request with `_compile`'s result, or the text of its error."""
    while True:
        folder, request = connection.recv()
        answer: dict[str, Any] | str
        try:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                os.environ["TRITON_CACHE_DIR"] = tempfile.tempdir = scratch
                answer = _compile(**request)
        except Exception:
            answer = traceback.format_exc()
        connection.send(answer)


class _Child:
    """A forked process that builds one kernel at a time, and the pipe to it."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        with theirs:
            self.process = context.Process(target=_answer_all, args=(theirs,))
            self.process.start()

    def fileno(self) -> int:
        return self.connection.fileno()

    def answer(self) -> Any:
        """The child's answer, or its exit status if it has died."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            return self.process.exitcode


def _prepare() -> None:
    """Does once what each child would do again."""
    import triton.compiler.code_generator
    import triton.language.extra.libdevice
    import triton.runtime.cache

    # It hashes half a gigabyte of Triton's files, to name the entries of a cache that we discard.
    triton.runtime.cache.triton_key = lambda: ""


def _find_tools(target: tuple[str, int | str, int]) -> None:
    """Have Triton find its tools now, so that the children inherit the answers.

    Triton runs each tool to learn its version, and remembers that.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    with suppress(Exception):  # the child meets it again, and reports it
        triton.compiler.make_backend(GPUTarget(*target)).hash()
        if target[0] == "cuda":
            _ = triton.knobs.nvidia.cuobjdump


def _serve(parent: Connection, most: int, idle_seconds: float) -> None:
    """Builds up to `most` kernels at a time, and ends once it has been idle for long.

    The parent sends requests, or None to ask for the next answer. Nothing is sent unasked, so the
    two never both wait to send.
    """
    waiting: deque[tuple[Any, str, dict[str, Any]]] = deque()
    busy: dict[Any, Any] = {}  # each child's ticket
    idle: list[_Child] = []
    answers: deque[tuple[Any, Any]] = deque()
    is_asked = False
    _prepare()
    while ready := wait([parent, *busy], None if busy else idle_seconds):
        for child in [child for child in busy if child in ready]:
            answers.append((busy.pop(child), child.answer()))
            idle.append(child)
        if parent in ready:
            if (message := parent.recv()) is None:
                is_asked = True
            else:
                waiting.append(message)
        while waiting and len(busy) < most:
            ticket, folder, request = waiting.popleft()
            _find_tools(request["target"])
            idle = [child for child in idle if child.process.is_alive()]
            child = idle.pop() if idle else _Child()
            busy[child] = ticket
            with suppress(ConnectionError):  # its answer says why it has died
                child.connection.send((folder, request))
        if is_asked and answers:
            parent.send(answers.popleft())
            is_asked = False


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    to_parent = Connection(descriptor)
    # Or a child would hide from the parent that this process has died.
    os.register_at_fork(after_in_child=to_parent.close)
    with suppress(EOFError, ConnectionError):
        _serve(to_parent, int(sys.argv[2]), float(sys.argv[3]))
    for each in multiprocessing.active_children():
        each.kill()
        each.join()
    os._exit(0)
