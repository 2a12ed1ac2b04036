"""Turns generated Triton source into functions, and compiles those for a GPU that need not be here."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ...machine.chips import Chip
from .. import cache as disk
from ..counters import counts
from ..locks import TRITON
from . import installation
from .function import TritonFunction
from .pool import WORKER, Pool

_TENSOR_COLUMNS = 512  # Triton compiles a kernel that wants more, and only its launcher refuses
_SCRATCH_ALIGNMENT = 128  # bytes. Every block of GPU memory has it.


@dataclass(frozen=True)
class Binary:
    """A Triton kernel that has been compiled for one chip, and the resources that it uses."""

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
    """The source without the comments that quote the user's code, so that equal kernels are one."""
    return re.sub(r"(?m)^ *#.*\n?", "", source)


def import_triton() -> ModuleType:
    try:
        import triton
    except ImportError as error:
        raise RuntimeError(installation.MISSING) from error
    return triton


_pool = Pool()
# Both go by the place in the disk cache. An error is kept only until `build` has raised it.
_outcomes: dict[Path, Binary | RuntimeError] = {}
_asked: dict[Path, tuple[TritonFunction, TritonFunction, Chip]] = {}  # a kernel and its choice


def expect_builds() -> None:
    """Lets the worker import Triton while this process is still planning."""
    if installation.folder() is not None:
        with TRITON:
            _pool.wake()


def start_building(functions: Sequence[TritonFunction], chip: Chip) -> None:
    """Sets all cores to work on the kernels that are not built yet, and does not wait."""
    with TRITON:
        for function in sorted(functions, key=lambda f: -len(f.source)):  # the slowest first
            _progress(function, chip)


def build_all(functions: Sequence[TritonFunction], chip: Chip) -> None:
    """Builds on all cores. Afterwards `build` gives each binary, or raises its error, at once."""
    with TRITON:
        start_building(functions, chip)
        for function in functions:
            _finish(function, chip)


@cache
def build(function: TritonFunction, chip: Chip) -> Binary:
    """The first alternative that fits the chip and does not spill, or else the least spilling."""
    binaries = [function.binary] if function.binary else []
    with TRITON:
        for choice, path in _finish(function, chip):
            outcome = _outcomes[path]
            if isinstance(outcome, RuntimeError):
                del _outcomes[path]
                raise outcome
            binaries.append(replace(outcome, function=choice))
    if fitting := [binary for binary in binaries if _fits(binary, chip)]:
        return min(fitting, key=lambda binary: binary.spill_bytes)
    last = binaries[-1]
    needs, has, what = (
        (last.shared_bytes, chip.shared_bytes, "bytes of shared")
        if last.shared_bytes > chip.shared_bytes
        else (last.tensor_columns, _TENSOR_COLUMNS, "columns of tensor")
    )
    raise DoesNotFit(
        f"the kernel {function.name} needs {needs:,} {what} memory, and the GPU has {has:,}"
    )


def _fits(binary: Binary, chip: Chip) -> bool:
    return binary.shared_bytes <= chip.shared_bytes and binary.tensor_columns <= _TENSOR_COLUMNS


def _finish(function: TritonFunction, chip: Chip) -> list[tuple[TritonFunction, Path]]:
    while (tried := _progress(function, chip)) is None:
        _collect_one()
    return tried


def _progress(function: TritonFunction, chip: Chip) -> list[tuple[TritonFunction, Path]] | None:
    """Take the kernel's build one step further, without waiting.

    It returns the alternatives that were tried, once no more are needed. Until then it starts to
    build the next one, and returns None.
    """
    tried = []
    choices = [] if function.binary else _choices(function)  # a user's kernel comes built
    for choice in choices:
        request = _request(choice, chip)
        # Binaries are kept in our cache, since Triton neither checks nor bounds its own.
        identity = installation.version(), installation.settings(), _our_version()
        path = disk.folder("triton") / disk.key(repr((request, identity)))
        if path not in _outcomes:
            stored = disk.read_object(path)
            if stored is None:
                _asked[path] = function, choice, chip
                _pool.submit(path, request)
                return None
            _outcomes[path] = Binary(choice, *stored)
        tried.append((choice, path))
        outcome = _outcomes[path]
        if isinstance(outcome, RuntimeError) or (_fits(outcome, chip) and not outcome.spill_bytes):
            break
    return tried


def _collect_one() -> None:
    """Waits for any build to end, and starts that kernel's next choice if it needs one."""
    path, answer = _pool.next_answer()
    function, choice, chip = _asked.pop(path)
    try:
        if isinstance(answer, RuntimeError):
            raise answer
        _outcomes[path] = binary = described(answer, choice, chip)
    except RuntimeError as error:
        _outcomes[path] = error
        return
    counts["kernels_built"] += 1
    disk.write_object(path, [getattr(binary, field.name) for field in fields(Binary)[1:]])
    _progress(function, chip)


def _choices(function: TritonFunction) -> Iterator[TritonFunction]:
    for choice in (function, *function.alternatives):
        yield replace(choice, aligned=function.aligned, alternatives=())


def _request(function: TritonFunction, chip: Chip) -> dict[str, Any]:
    """All that the worker is told."""
    # Without contraction a recomputed value is the same in every kernel, and the same as eager's.
    options = {
        "num_warps": function.warps,
        "num_stages": function.stages,
        "enable_fp_fusion": False,
    }
    if chip.vendor == "cuda":
        options["enable_reflect_ftz"] = False  # or libdevice takes denormals for zero
    return {
        "source": without_comments(function.source),
        "name": function.name,
        "signature": dict(function.signature),
        "aligned": function.aligned,
        "target": (chip.vendor, chip.architecture, chip.warp_size),
        "options": options,
    }


@cache
def _our_version() -> str:
    """A key that changes with our code that makes a `Binary` from a request."""
    return disk.key(*(Path(file).read_text("utf-8") for file in (__file__, WORKER)))


def described(about: dict[str, Any], function: TritonFunction, chip: Chip) -> Binary:
    """The `Binary` for the worker's answer, `about`."""
    if chip.vendor == "hip":
        image, assembly = about["hsaco"], about["amdgcn"]
        registers = _figure(r"\.vgpr_count:\s*(\d+)", assembly)
        spilled = _figure(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    else:
        image, assembly, usage = about["cubin"], about["ptx"], about["usage"]
        # The stack also holds the array that sine and cosine use for huge arguments.
        arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", assembly)))
        registers = _figure(r"REG:(\d+)", usage)
        spilled = max(_figure(r"STACK:(\d+)", usage) - -(-arrays // 8) * 8, 0)
    # Triton's own launcher would supply these, and ours does not.
    fits = (about.get("global_scratch_size") or 0) <= function.scratch_bytes
    fits = fits and (about.get("global_scratch_align") or 1) <= _SCRATCH_ALIGNMENT
    if not fits or about.get("profile_scratch_size") or about["num_warps"] != function.warps:
        raise NotImplementedError(
            f"Triton {about['triton_version']} gave {function.name} more scratch memory or warps "
            "than were planned"
        )
    columns = about.get("tmem_size") or 0
    return Binary(function, image, assembly, registers, spilled, about["shared"], columns)


def _figure(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
