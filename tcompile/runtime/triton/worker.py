"""The script that runs Triton's compiler. In a process of its own, it can be stopped at any time.

It imports nothing of tcompile, so that it starts quickly.
"""

from __future__ import annotations

import hashlib
import linecache
import os
import sys
import traceback
from multiprocessing.connection import Connection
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
    forms = ("hsaco", "amdgcn") if target[0] == "hip" else ("cubin", "ptx")
    return built.metadata._asdict() | {form: built.asm[form] for form in forms}


def _serve(connection: Connection) -> None:
    """Answers each request with `_compile`'s result, or with the text of its error."""
    while True:
        try:
            environment, request = connection.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment)
        try:
            connection.send(_compile(**request))
        except Exception:
            connection.send(traceback.format_exc())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
