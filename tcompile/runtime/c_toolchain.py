"""Builds C functions into shared libraries, or finds them in the disk cache."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from . import cache as disk
from .counters import counts

# No -ffast-math, which flushes denormals for the whole process. No contraction, so that a value
# is the same in every kernel that recomputes it, and the same as in eager.
_FLAGS = "-O2 -shared -fPIC -pipe -w -fwrapv -fno-math-errno -fno-strict-aliasing -ffp-contract=off"
_INCLUDE = Path(__file__).parent / "c"
SYMBOL = "KERNEL"  # what a function's source calls it


class ToolchainError(RuntimeError):
    """There is no C compiler, or it cannot build even the runtime."""


@dataclass(frozen=True)
class CFunction:
    source: str
    flags: tuple[str, ...] = ()
    alone: bool = False  # it defines more than one function, so it needs a file to itself

    @cached_property
    def symbol(self) -> str:
        return "kernel_" + disk.key(_identity(os.environ.get("CC")), self.source, *self.flags)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `symbol`, which belongs to this process's compiler and CPU."""
        return CFunction, (self.source, self.flags, self.alone)


_loaded: dict[str, int] = {}


def bundled(name: str) -> str:
    return (_INCLUDE / name).read_text()


def _compiler(chosen: str | None) -> list[str]:
    for candidate in [chosen] if chosen else ["cc", "gcc", "clang"]:
        name, *flags = [candidate] if os.path.isfile(candidate) else shlex.split(candidate)
        if path := shutil.which(name):
            return [path, *flags]
    raise ToolchainError(f"CC names {chosen!r}, which is not found" if chosen else "none is found")


def _cpu_features() -> str:
    try:
        with open("/proc/cpuinfo") as info:
            return next(line for line in info if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.processor()


@cache
def _identity(chosen: str | None) -> str:
    """Everything but a function's source that its machine code depends on."""
    command = _compiler(chosen)
    binary = os.stat(command[0])
    headers = [path.read_text() for path in sorted(_INCLUDE.glob("*.h"))]
    machine = platform.machine(), _cpu_features()
    return disk.key(*command, f"{binary.st_size} {binary.st_mtime}", _FLAGS, *machine, *headers)


def _load(function: CFunction, folder: Path) -> bool:
    path = folder / f"{function.symbol}.so"
    if function.symbol not in _loaded and disk.read(path) is not None:
        address = ctypes.cast(ctypes.CDLL(str(path))[function.symbol], ctypes.c_void_p).value
        _loaded[function.symbol] = address or 0
    return function.symbol in _loaded


def addresses(functions: Sequence[CFunction], jobs: int) -> list[int]:
    """Where each function is in this process. The missing ones are built, `jobs` files at once."""
    folder = disk.folder("c")
    missing = [f for f in dict.fromkeys(functions) if not _load(f, folder)]
    shared = sorted((f for f in missing if not f.alone), key=lambda f: len(f.source))
    files = [[f] for f in missing if f.alone] + [shared[i::jobs] for i in range(jobs)]
    if missing:
        _build([file for file in files if file], folder)
    for function in missing:
        if not _load(function, folder):
            raise RuntimeError(f"a kernel that was just built is gone from {folder}")
    return [_loaded[function.symbol] for function in functions]


def _build(files: list[list[CFunction]], folder: Path) -> None:
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    command = [*_compiler(os.environ.get("CC")), *_FLAGS.split(), native, f"-I{_INCLUDE}"]
    running: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="tcompile-") as scratch:
        try:
            for number, functions in enumerate(files):
                parts = [
                    f"#define {SYMBOL} {f.symbol}\n{f.source}\n#undef {SYMBOL}\n" for f in functions
                ]
                Path(scratch, f"{number}.c").write_text("".join(parts))
                job = [*functions[0].flags, f"{number}.c", "-o", f"{number}.so", "-lm"]
                running.append(subprocess.Popen(command + job, cwd=scratch, stderr=subprocess.PIPE))
            for number, (functions, process) in enumerate(zip(files, running)):
                said = process.communicate()[1].decode(errors="replace").strip()
                built = Path(scratch, f"{number}.so")
                if process.returncode or not built.exists():
                    # Only a generated kernel can be our fault; the bundled files are known to build.
                    error = ToolchainError if functions[0].alone else RuntimeError
                    raise error(f"{command[0]} failed: {said[:2000] or 'it printed nothing'}")
                disk.write([folder / f"{f.symbol}.so" for f in functions], built.read_bytes())
                counts["kernels_built"] += len(functions)
        finally:
            for process in running:
                process.kill()
                process.wait()
