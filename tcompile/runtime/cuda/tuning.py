"""Times a kernel's alternatives on the GPU, and keeps the choice on disk."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import cache as disk
from ..memory import size_class
from ..triton.function import TritonFunction
from ..triton.toolchain import DoesNotFit, import_triton, without_comments
from .device import Gpu
from .driver import OutOfMemoryError

RUNS = 7
MARGIN = 0.98  # the default stays unless another beats it by more than noise


def candidates(function: TritonFunction) -> list[TritonFunction]:
    """The default first, then each alternative, and the first with other warps or stages."""
    first = replace(function, alternatives=())
    others = [replace(other, aligned=function.aligned) for other in function.alternatives]
    if not first.has_atomics:  # their tiles give each element to one thread
        others += [
            replace(first, warps=n) for n in (first.warps // 2, first.warps * 2) if 0 < n <= 16
        ]
    if first.stages > 1:
        others += [replace(first, stages=first.stages + more) for more in (-1, 1, 2)]
    return list(dict.fromkeys([function, *others]))


def fastest(
    gpu: Gpu,
    function: TritonFunction,
    programs: int,
    arguments: Sequence[Any],
    bases: Sequence[int],
    regions: dict[int, int],
) -> TritonFunction:
    """`bases` has the region that each leading argument points into, and `regions` their sizes."""
    choices = candidates(function)
    sizes = [n.bit_length() for n in (programs, *arguments[len(bases) :]) if type(n) is int]
    codes = [(without_comments(c.source), c.aligned, c.warps, c.stages) for c in choices]
    about = gpu.name, import_triton().__version__, repr(codes), repr(sizes)
    path = disk.folder("tuning") / disk.key(*about)
    stored = disk.read(path)
    if stored is not None:
        return choices[int(stored)]
    try:
        times = _times(gpu, choices, programs, arguments, bases, regions)
    except OutOfMemoryError:  # no room for the copies; a later process may have it
        return function
    best = min(times, key=lambda number: times[number] / (1 if number == 0 else MARGIN))
    disk.write([path], str(best).encode())
    return choices[best]


def _times(
    gpu: Gpu,
    choices: list[TritonFunction],
    programs: int,
    arguments: Sequence[Any],
    bases: Sequence[int],
    regions: dict[int, int],
) -> dict[int, float]:
    """On copies of the buffers, since a kernel may change its inputs, and from a cold L2 cache."""
    copies = {base: gpu.allocate(size_class(nbytes + 16)) for base, nbytes in regions.items()}
    moved = {base: block.address + base % 16 - base for base, block in copies.items()}
    given = [x + moved[base] for x, base in zip(arguments, bases)] + [*arguments[len(bases) :]]
    for base, nbytes in regions.items():
        gpu.copy(base + moved[base], gpu, base, nbytes)
    scratch = gpu.allocate(size_class(2 * gpu.l2_bytes))

    def once(choice: TritonFunction) -> float:
        kernel = gpu.kernel(choice)
        gpu.fill(scratch.address, 0, scratch.nbytes)
        return gpu.milliseconds(lambda: kernel.launch(gpu.current.stream, programs, given))

    times = {}
    for number, choice in enumerate(choices):
        try:
            times[number] = statistics.median(once(choice) for _ in range(RUNS))
        except DoesNotFit:
            if number == 0:
                raise
    return times
