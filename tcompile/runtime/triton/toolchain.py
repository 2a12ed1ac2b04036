"""Turns generated Triton source into functions, and compiles those for a GPU that need not be here."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ...machine.chips import Chip
from .. import cache as disk
from ..counters import counts
from ..locks import TRITON
from ..processes import BuildTimeoutError, ProcessGroup, time_limit
from .function import TritonFunction

_WORKER = os.path.join(os.path.dirname(__file__), "worker.py")
_TENSOR_COLUMNS = 512  # Triton compiles a kernel that wants more, and only its launcher refuses


@dataclass(frozen=True)
class Binary:
    function: TritonFunction  # the alternative that was chosen
    image: bytes  # a cubin, or an hsaco
    assembly: str  # PTX, or AMDGCN
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_columns: int = 0  # of tensor memory, where Blackwell keeps a matmul's sums


class DoesNotFit(RuntimeError):
    """A kernel needs more shared or tensor memory than the chip has."""


def without_comments(source: str) -> str:
    """Those on lines of their own quote the user's code. Kernels that differ only in them are one."""
    return re.sub(r"(?m)^ *#.*\n?", "", source)


def import_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise RuntimeError(
            "this needs Triton, which is published for Linux on x86-64 and AArch64 only"
        ) from error
    return triton


@cache
def build(function: TritonFunction, chip: Chip) -> Binary:
    """The first alternative that fits the chip and does not spill, or else the least spilling."""
    fitting = []
    for choice in (function, *function.alternatives):
        choice = replace(choice, aligned=function.aligned, alternatives=())
        binary = _compile(replace(choice, source=without_comments(choice.source)), chip)
        binary = replace(binary, function=choice)
        if binary.shared_bytes <= chip.shared_bytes and binary.tensor_columns <= _TENSOR_COLUMNS:
            if not binary.spill_bytes:
                return binary
            fitting.append(binary)
    if not fitting:
        needs, has, what = (
            (binary.shared_bytes, chip.shared_bytes, "bytes of shared")
            if binary.shared_bytes > chip.shared_bytes
            else (binary.tensor_columns, _TENSOR_COLUMNS, "columns of tensor")
        )
        raise DoesNotFit(
            f"the kernel {function.name} needs {needs:,} {what} memory, and the GPU has {has:,}"
        )
    return min(fitting, key=lambda binary: binary.spill_bytes)


def _compile(function: TritonFunction, chip: Chip) -> Binary:
    """Kept in our cache, since Triton neither checks nor bounds its own."""
    # Without contraction a recomputed value is the same in every kernel, and the same as eager's.
    options = {
        "num_warps": function.warps,
        "num_stages": function.stages,
        "enable_fp_fusion": False,
    }
    if chip.vendor == "cuda":
        options["enable_reflect_ftz"] = False  # or libdevice takes denormals for zero
    target = chip.vendor, chip.architecture, chip.warp_size
    path = disk.folder("triton") / disk.key(repr((function, _identity(target, options))))
    stored, label = disk.read(path), path.name.encode()
    if stored is not None and stored.startswith(label):
        return pickle.loads(stored[len(label) :])
    request = {
        "source": function.source,
        "name": function.name,
        "signature": dict(function.signature),
        "aligned": function.aligned,
        "target": target,
        "options": options,
    }
    binary = _described(_worker.compile(request), function, chip)
    counts["kernels_built"] += 1
    disk.write([path], label + pickle.dumps(binary))
    return binary


def _identity(target: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Everything but a function that its binary depends on."""
    triton = import_triton()
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    files = [__file__, _WORKER]
    if target[0] == "cuda":
        files.append(get_ptxas(target[1]).path)
    backend = triton.compiler.make_backend(GPUTarget(*target))
    return (
        triton.__version__,
        target,
        backend.parse_options(dict(options)).hash(),  # with the defaults, and libdevice's content
        sorted(get_cache_invalidating_env_vars().items()),
        [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)],
    )


class _Worker:
    """The process that compiles. It starts on first use, and again if it was stopped."""

    def __init__(self) -> None:
        self._group: ProcessGroup | None = None

    def _start(self) -> ProcessGroup:
        from multiprocessing.connection import Pipe  # slow to import

        group, (self._connection, theirs) = ProcessGroup(), Pipe()
        with theirs:
            self._process = group.start(
                [sys.executable, "-P", _WORKER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdout=subprocess.DEVNULL,
            )
        return group

    def compile(self, request: dict[str, Any]) -> dict[str, Any]:
        job = f"building the kernel {request['name']} with Triton"
        with TRITON, tempfile.TemporaryDirectory(prefix="tcompile-") as scratch:
            group, self._group = self._group, None
            if group is None or not group.stop.alive or self._process.poll() is not None:
                group = self._start()
            try:
                self._connection.send((os.environ | {"TRITON_CACHE_DIR": scratch}, request))
                if not self._connection.poll(time_limit()):
                    raise BuildTimeoutError(job)
                answer = self._connection.recv()
                self._group = group
            except (EOFError, ConnectionError):
                raise RuntimeError(f"{job} crashed, with status {self._process.wait()}") from None
            finally:
                if self._group is None:  # it may still be at work, as after a Ctrl-C
                    group.stop()
        if isinstance(answer, str):
            raise RuntimeError(f"{job} failed:\n{answer}")
        return answer


_worker = _Worker()


def _described(about: dict[str, Any], function: TritonFunction, chip: Chip) -> Binary:
    """`about` is the worker's answer."""
    if chip.vendor == "hip":
        image, assembly = about["hsaco"], about["amdgcn"]
        registers = _figure(r"\.vgpr_count:\s*(\d+)", assembly)
        spilled = _figure(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    else:
        image, assembly = about["cubin"], about["ptx"]
        usage = _resource_usage(image)
        # The stack also holds the array that sine and cosine use for huge arguments.
        arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", assembly)))
        registers = _figure(r"REG:(\d+)", usage)
        spilled = max(_figure(r"STACK:(\d+)", usage) - -(-arrays // 8) * 8, 0)
    # Triton's own launcher would supply these, and ours does not.
    wants_scratch = about.get("global_scratch_size") or about.get("profile_scratch_size")
    if wants_scratch or about["num_warps"] != function.warps:
        raise NotImplementedError(
            f"Triton {import_triton().__version__} gave {function.name} scratch memory or more warps"
        )
    columns = about.get("tmem_size") or 0
    return Binary(function, image, assembly, registers, spilled, about["shared"], columns)


def _figure(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _resource_usage(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="tcompile-") as scratch:
        path = os.path.join(scratch, "kernel.cubin")
        with open(path, "wb") as file:
            file.write(cubin)
        command = [import_triton().knobs.nvidia.cuobjdump.path, "-res-usage", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
