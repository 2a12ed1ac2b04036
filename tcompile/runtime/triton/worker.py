"""The script that runs Triton's compiler. In processes of its own, it can be stopped at any time.

It imports Triton once, and forks a child for each kernel, so a child starts at once and shares
most of its memory. It imports nothing of tcompile, so that it starts quickly.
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
    """The binary and its assembly, under Triton's names for them, and the kernel's metadata."""
    import triton
    from triton.backends.compiler import GPUTarget

    hints = {(list(signature).index(each),): [["tt.divisibility", 16]] for each in aligned}
    kernel = triton.compiler.ASTSource(define(source)[name], signature, {}, hints)
    built = triton.compile(kernel, target=GPUTarget(*target), options=options)
    # Only plain values, or reading the answer would import Triton.
    about = {k: v for k, v in built.metadata._asdict().items() if isinstance(v, (int, str))}
    if target[0] == "hip":
        return about | {form: built.asm[form] for form in ("hsaco", "amdgcn")}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return about | {form: built.asm[form] for form in ("cubin", "ptx")} | {"usage": usage}


def _answer(connection: Connection, folder: str, request: dict[str, Any]) -> None:
    """Sends `_compile`'s result, or the text of its error."""
    answer: dict[str, Any] | str
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            os.environ["TRITON_CACHE_DIR"] = tempfile.tempdir = scratch
            answer = _compile(**request)
    except Exception:
        answer = traceback.format_exc()
    connection.send(answer)


def _prepare() -> None:
    """Does once what each child would do again."""
    import triton.compiler.code_generator
    import triton.language.extra.libdevice
    import triton.runtime.cache

    # It hashes half a gigabyte of Triton's files, to name the entries of a cache that we discard.
    triton.runtime.cache.triton_key = lambda: ""


def _find_tools(target: tuple[str, int | str, int]) -> None:
    """Triton runs each tool to learn its version, and remembers that."""
    import triton
    from triton.backends.compiler import GPUTarget

    with suppress(Exception):  # the child meets it again, and reports it
        triton.compiler.make_backend(GPUTarget(*target)).hash()
        if target[0] == "cuda":
            _ = triton.knobs.nvidia.cuobjdump


def _serve(parent: Connection, most: int, idle_seconds: float) -> None:
    """Builds up to `most` kernels at a time, and ends once it has been idle for long.

    The parent sends requests, or None to ask for the next answer. Nothing is sent unasked, so the
    two never both wait to send. A child that dies is answered for by its exit status.
    """
    processes = multiprocessing.get_context("fork")
    waiting: deque[tuple[Any, str, dict[str, Any]]] = deque()
    running: dict[Any, tuple[Any, Any]] = {}
    answers: deque[tuple[Any, Any]] = deque()
    is_asked = False
    _prepare()
    while ready := wait([parent, *running], None if running else idle_seconds):
        for connection in ready:
            if connection is not parent:
                ticket, child = running.pop(connection)
                answers.append((ticket, _outcome(connection, child)))
            elif (message := parent.recv()) is None:
                is_asked = True
            else:
                waiting.append(message)
        while waiting and len(running) < most:
            ticket, folder, request = waiting.popleft()
            _find_tools(request["target"])
            ours, theirs = processes.Pipe(duplex=False)
            with theirs:
                child = processes.Process(target=_answer, args=(theirs, folder, request))
                child.start()
            running[ours] = ticket, child
        if is_asked and answers:
            parent.send(answers.popleft())
            is_asked = False


def _outcome(connection: Any, child: Any) -> Any:
    answer = None
    with connection, suppress(EOFError, OSError):
        answer = connection.recv()
    child.join()
    return child.exitcode if answer is None else answer


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    to_parent = Connection(descriptor)
    # Or a child would hide from the parent that this process has died.
    os.register_at_fork(after_in_child=to_parent.close)
    with suppress(EOFError, ConnectionError):
        _serve(to_parent, int(sys.argv[2]), float(sys.argv[3]))
    os._exit(0)
