"""Turns generated Triton source into functions, and compiles those for a GPU that need not be here."""

from __future__ import annotations

import linecache
import os
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

from . import cache as disk
from .counters import counts

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
LOCK = threading.RLock()  # the interpreter patches triton.language for the whole process


@dataclass(frozen=True)
class TritonFunction:
    """A kernel. Its arguments are the launch's buffers, the error word, and the scalars.

    The launch's first scalar is the number of programs, and is not passed.
    """

    name: str
    source: str
    signature: tuple[tuple[str, str], ...]  # each argument's name and Triton type
    aligned: tuple[str, ...]  # the arguments that are promised to be multiples of 16
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True)
class Binary:
    image: bytes  # a cubin, or an hsaco
    assembly: str  # PTX, or AMDGCN
    registers: int
    spill_bytes: int
    shared_bytes: int


def import_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise RuntimeError(
            "this needs Triton, which is published for Linux on x86-64 and AArch64 only"
        ) from error
    return triton


def define(function: TritonFunction) -> dict[str, Any]:
    """The globals of the kernel's source, run as a module."""
    import_triton()
    # Triton reads a kernel's text back through `inspect`, which looks here before the disk.
    file = f"<tcompile-{disk.key(function.source)}>"
    linecache.cache[file] = (len(function.source), None, function.source.splitlines(True), file)
    namespace = {"__name__": "tcompile_kernel"}
    exec(compile(function.source, file, "exec"), namespace)
    return namespace


@cache
def build(function: TritonFunction, target: str) -> Binary:
    triton = import_triton()
    from triton.backends.compiler import GPUTarget

    names = [name for name, _ in function.signature]
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in function.aligned}
    # Without contraction a recomputed value is the same in every kernel, and the same as eager's.
    options = {
        "num_warps": function.warps,
        "num_stages": function.stages,
        "enable_fp_fusion": False,
    }

    def count(*, cache_hit: bool, **details: Any) -> None:
        counts["kernels_built"] += not cache_hit

    knobs = triton.knobs
    with LOCK, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.compilation.listener = str(disk.folder("triton")), count
        jitted = define(function)[function.name]
        source = triton.compiler.ASTSource(jitted, dict(function.signature), {}, hints)
        built = triton.compile(source, target=GPUTarget(*TARGETS[target]), options=options)
    if TARGETS[target][0] == "hip":
        image, assembly = built.asm["hsaco"], built.asm["amdgcn"]
        usage, patterns = (
            assembly,
            (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"),
        )
    else:
        image, assembly = built.asm["cubin"], built.asm["ptx"]
        usage, patterns = _resource_usage(image), (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spill_bytes = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
    return Binary(image, assembly, registers, spill_bytes, built.metadata.shared)


def _resource_usage(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="tcompile-") as scratch:
        path = os.path.join(scratch, "kernel.cubin")
        with open(path, "wb") as file:
            file.write(cubin)
        command = [import_triton().knobs.nvidia.cuobjdump.path, "-res-usage", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
