"""A GPU whose driver and libraries do nothing, so that all the time measured is tcompile's own.

Kernels are really built, for sm_90, but no tensor has values. It needs a C compiler.
"""

import ctypes
import importlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tcompile

_SOURCE = Path(__file__).with_suffix(".c")
_GIVES_A_HANDLE = re.compile("Create|Retain|LoadData|GetFunction|Instantiate|Add.*Node")


def _build(folder: str) -> ctypes.CDLL:
    """It has each function that tcompile's source names, so it serves any commit."""
    runtime, written = Path(tcompile.__file__).parent / "runtime", _SOURCE.read_text()
    text = "".join(path.read_text() for path in runtime.rglob("*.py"))
    lines = [written]
    for name in sorted(set(re.findall(r'"(cu(?:blasLt)?[A-Z]\w+)": ', text))):
        if not re.search(rf"\b{name}\b", written):
            result = "*handle = 1;" if _GIVES_A_HANDLE.search(name) else ""
            lines.append(f"uint64_t {name}_calls;")
            lines.append(f"int {name}(uint64_t *handle) {{ {name}_calls++; {result} return 0; }}")
    library = Path(folder, "libcuda.so.1")
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    source = "\n".join(lines).encode()
    subprocess.run([*command, "-xc", "-", "-o", library], input=source, check=True)
    return ctypes.CDLL(str(library))  # from now on, this is what that name loads


class _Anything:
    """Stands for cuDNN's front end, and for all that it returns."""

    __version__, selected_engine = "null", None

    def __getattr__(self, name: str) -> Any:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Anything()

    def __iter__(self) -> Iterator[Any]:
        return iter([_Anything(), _Anything(), _Anything()])

    def backend_version(self) -> int:
        return 92400

    def get_workspace_size(self) -> int:
        return 0

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    execute = set_stream = _nothing


@contextmanager
def null_gpu() -> Iterator[Callable[[str], int]]:
    """In this block "cuda" is the null GPU. It gives the number of calls of a driver's function.

    The process must not have loaded the real driver, and can never use it afterwards.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        library = _build(folder)
        if hasattr(tcompile.config, "libraries"):  # a commit that is compared may have none
            for module, name, value in (
                ("cublas", "load", lambda: library),
                ("cudnn", "load", _Anything),
                ("verdicts", "fault_of", lambda *given: None),  # it would compare values
            ):
                found = importlib.import_module(f"tcompile.runtime.cuda.{module}")
                stack.enter_context(patch.object(found, name, value))
        yield lambda name: ctypes.c_uint64.in_dll(library, f"{name}_calls").value
