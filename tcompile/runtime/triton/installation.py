"""Says which Triton would build a kernel, without importing it: that alone takes a quarter second."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Iterator
from functools import cache

from .. import cache as disk

MISSING = "this needs Triton, which is published for Linux on x86-64 and AArch64 only"
# How the names of the variables begin that Triton, its LLVM and `ptxas` read.
_PREFIXES = (
    "ALLOW_LHS_",
    "AMDGCN_",
    "DISABLE_LLVM_",
    "DISABLE_MMA_",
    "DISABLE_PTXAS_",
    "LLVM_",
    "MLIR_",
    "NVPTX_",
    "PTXAS_",
    "STORE_TMEM_",
    "TRITON_",
    "USE_IR_LOC",
)


def folder() -> str | None:
    """Triton's package, if it is installed."""
    found = importlib.util.find_spec("triton")
    if found is None or found.origin is None:  # without one, it is only a folder of that name
        return None
    return os.path.dirname(found.origin)


def settings() -> list[tuple[str, str, list[str]]]:
    """Triton's variables, each with the state of the files that it names, such as another `ptxas`."""
    names = sorted(n for n in os.environ if n.startswith(_PREFIXES) and n != "TRITON_CACHE_DIR")
    return [(name, os.environ[name], list(_named_by(os.environ[name]))) for name in names]


def _named_by(value: str) -> Iterator[str]:
    for part in value.split(os.pathsep):
        path = shutil.which(part) or part
        if os.path.isfile(path):
            yield _state(path)


@cache
def version() -> str:
    """Changes with any file of Triton's, its `ptxas` and libdevice among them."""
    package = folder()
    if package is None:
        raise RuntimeError(MISSING)
    states = []
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name not in ("__pycache__", "include")]
        paths = [os.path.join(parent, name) for name in names]
        states += [path.removeprefix(package) + _state(path) for path in paths]
    return disk.key(*sorted(states))


def _state(path: str) -> str:
    """Triton's files are too large to read."""
    try:
        status = os.stat(path)
    except OSError:  # a broken link
        return ""
    return f" {status.st_size} {status.st_mtime_ns}"
