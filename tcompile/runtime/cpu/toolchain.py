"""Builds C functions into shared libraries, or finds them in the disk cache."""

from __future__ import annotations

import _ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...ir.graph import VERIFY
from ...machine.processor import features
from .. import cache as disk
from ..counters import counts
from ..processes import BuildTimeoutError, ProcessGroup, time_limit

# No -ffast-math, which flushes denormals for the whole process. No contraction, so that a value
# is the same in every kernel that recomputes it, and the same as in eager.
_FLAGS = "-O2 -shared -fPIC -pipe -w -fwrapv -fno-math-errno -fno-strict-aliasing -ffp-contract=off"
_FLAGS += " -fno-tree-ter"  # or GCC undoes the interleaving of neighbouring vectors' operations
_INCLUDE = Path(__file__).parent / "c"
SYMBOL = "KERNEL"  # what a function's source calls it


class ToolchainError(RuntimeError):
    """There is no C compiler, or it fails."""


@dataclass(frozen=True)
class CFunction:
    """The source of one C kernel, with the compiler's flags that it adds to the usual ones."""

    source: str
    flags: tuple[str, ...] = ()
    alone: bool = False  # it defines more than one function, so it needs a file to itself

    @cached_property
    def symbol(self) -> str:
        return "kernel_" + disk.key(_identity(os.environ.get("CC")), self.source, *self.flags)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without `symbol`, which belongs to this process's compiler and CPU."""
        return CFunction, (self.source, self.flags, self.alone)


class _Library:
    """Loaded machine code. It is unloaded with the last plan that uses it."""

    def __init__(self, content: bytes) -> None:
        # From a copy, since a process whose mapped file is truncated or overwritten crashes.
        for place in (None, disk.root() / disk.VERSION):  # either may forbid executing
            try:
                with tempfile.NamedTemporaryFile(
                    prefix="tcompile-", suffix=".so", dir=place
                ) as copy:
                    copy.write(content)
                    copy.flush()
                    self._handle = _ctypes.dlopen(copy.name, os.RTLD_NOW)
                break
            except (OSError, UnicodeError) as error:  # the latter in reading dlopen's message
                reason = error
        else:
            raise ToolchainError(f"what it built cannot be loaded: {reason}")
        weakref.finalize(self, _ctypes.dlclose, self._handle).atexit = False

    def address(self, symbol: str) -> int | None:
        try:
            return _ctypes.dlsym(self._handle, symbol)
        except OSError:
            return None


class Loaded(NamedTuple):
    """A C function that has been loaded into this process."""

    address: int
    library: _Library  # the address is good for as long as this is held


_libraries: weakref.WeakValueDictionary[str, _Library] = weakref.WeakValueDictionary()
_for_ever: dict[str, _Library] = {}  # those with threads or state of their own


def bundled(name: str) -> str:
    return (_INCLUDE / name).read_text()


def compiler_command(chosen: str | None) -> list[str]:
    """The C compiler's command line. `chosen` is the value of CC."""
    for candidate in [chosen] if chosen else ["cc", "gcc", "clang"]:
        with suppress(ValueError):  # no words, or an open quote
            name, *flags = [candidate] if os.path.isfile(candidate) else shlex.split(candidate)
            if path := shutil.which(name):
                return [os.path.abspath(path), *flags]
    raise ToolchainError(f"CC names {chosen!r}, which is not found" if chosen else "none is found")


@cache
def _identity(chosen: str | None) -> str:
    """Everything but a function's source that its machine code depends on."""
    command = compiler_command(chosen)
    binary = os.stat(command[0])
    headers = [path.read_text() for path in sorted(_INCLUDE.glob("*.h"))]
    machine = platform.machine(), features()
    return disk.key(*command, f"{binary.st_size} {binary.st_mtime}", _FLAGS, *machine, *headers)


def load(functions: Sequence[CFunction], jobs: int) -> list[Loaded]:
    """Where each function is in this process. The missing ones are built, `jobs` files at once."""
    wanted, folder = list(dict.fromkeys(functions)), disk.folder("c")
    found: dict[CFunction, Loaded] = {}

    def take(library: _Library, candidates: Sequence[CFunction]) -> None:
        for function in candidates:
            if function not in found and (address := library.address(function.symbol)):
                if function.alone:
                    library = _for_ever.setdefault(function.symbol, library)
                    address = library.address(function.symbol) or 0
                found[function], _libraries[function.symbol] = Loaded(address, library), library

    for function in wanted:
        if (library := _libraries.get(function.symbol)) is not None:
            take(library, [function])
    for function in wanted:
        if function not in found and (content := disk.read(folder / f"{function.symbol}.so")):
            with suppress(ToolchainError):
                take(_Library(content), wanted)  # it mostly has the neighbours too
    missing = [function for function in wanted if function not in found]
    files = [[f] for f in missing if f.alone]
    for flags in dict.fromkeys(f.flags for f in missing if not f.alone):
        shared = [f for f in missing if not f.alone and f.flags == flags]
        shared.sort(key=lambda f: len(f.source))
        files += [shared[i::jobs] for i in range(jobs)]
    files = [file for file in files if file]
    for file, content in zip(files, _build(files)):
        take(_Library(content), file)
        if not all(function in found for function in file):
            raise ToolchainError("what it built lacks a function")
        disk.write([folder / f"{function.symbol}.so" for function in file], content)
        counts["kernels_built"] += len(file)
    return [found[function] for function in functions]


def _build(files: list[list[CFunction]]) -> list[bytes]:
    if not files:
        return []
    try:
        with tempfile.TemporaryDirectory(prefix="tcompile-", ignore_cleanup_errors=True) as scratch:
            return _build_in(scratch, files)
    except OSError as error:
        raise ToolchainError(f"it cannot be run: {error}") from error


def _build_in(scratch: str, files: list[list[CFunction]]) -> list[bytes]:
    """Compile all the files at once in the folder `scratch`, and return each library's bytes."""
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    command = [*compiler_command(os.environ.get("CC")), *_FLAGS.split(), native, f"-I{_INCLUDE}"]
    group, running, deadline = ProcessGroup(), [], time.monotonic() + time_limit()
    try:
        for number, functions in enumerate(files):
            parts = [
                f"#define {SYMBOL} {f.symbol}\n{f.source}\n#undef {SYMBOL}\n" for f in functions
            ]
            Path(scratch, f"{number}.c").write_text("".join(parts), "utf-8")
            job = [*command, *functions[0].flags, f"{number}.c", "-o", f"{number}.so", "-lm"]
            running.append(
                group.start(job, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            )
        for number, (functions, process) in enumerate(zip(files, running)):
            try:
                said, _ = process.communicate(timeout=max(deadline - time.monotonic(), 1))
            except subprocess.TimeoutExpired:
                raise BuildTimeoutError(f"building C kernels with {command[0]}") from None
            if process.returncode or not Path(scratch, f"{number}.so").exists():
                text = said.decode("utf-8", "replace").strip()
                # The bundled files are known to build, but a generated kernel may be our fault.
                error = RuntimeError if VERIFY and not functions[0].alone else ToolchainError
                raise error(f"{command[0]} failed: {text[:2000] or 'it printed nothing'}")
        return [Path(scratch, f"{number}.so").read_bytes() for number in range(len(files))]
    finally:
        group.stop()
