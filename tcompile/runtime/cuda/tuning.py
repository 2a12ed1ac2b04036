"""Times the ways to make a launch on the GPU, and keeps the choice on disk."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .. import cache as disk
from ..memory import size_class
from ..triton.function import TritonFunction
from ..triton.toolchain import DoesNotFit, import_triton, without_comments
from .calls import Argument, At, values_of
from .device import Gpu
from .driver import OutOfMemoryError
from .kernel import Grid

RUNS = 7
MARGIN = 0.98  # the default stays unless another beats it by more than noise


class KernelLaunch(NamedTuple):
    """One way to make a launch: a Triton kernel, with its grid and its arguments."""

    function: TritonFunction
    programs: Grid
    arguments: Sequence[Any]  # its addresses are each an `At`
    scratch: Argument = 0  # room for the tensor descriptors of all its programs


class LibraryLaunch(NamedTuple):
    """One way to make a launch: a library call."""

    about: str  # all that its speed depends on
    enqueue: Callable[[list[int]], None]  # is given the slots' addresses


def variations(launch: KernelLaunch) -> list[KernelLaunch]:
    """The default first, then each alternative, and the first with other warps or stages."""
    function = launch.function
    first = replace(function, alternatives=())
    others = [replace(other, aligned=function.aligned) for other in function.alternatives]
    if not first.has_atomics:  # their tiles give each element to one thread
        others += [
            replace(first, warps=n) for n in (first.warps // 2, first.warps * 2) if 0 < n <= 16
        ]
    if first.stages > 1:
        others += [replace(first, stages=first.stages + more) for more in (-1, 1, 2)]
    return [launch._replace(function=each) for each in dict.fromkeys([function, *others])]


def fastest(
    gpu: Gpu,
    choices: Sequence[KernelLaunch | LibraryLaunch],
    pointers: list[int],
    sizes: Sequence[int],
) -> KernelLaunch | LibraryLaunch:
    """The quickest of the choices.

    The first is the default. `pointers` and `sizes` are those of the plan's slots.
    """
    about = gpu.name, import_triton().__version__, repr(list(map(_described, choices)))
    path = disk.folder("tuning") / disk.key(*about)
    stored = disk.read(path)
    if stored is not None:
        return choices[int(stored)]
    try:
        times = _times(gpu, choices, pointers, sizes)
    except OutOfMemoryError:  # no room for the copies; a later process may have it
        return choices[0]
    best = min(times, key=lambda number: times[number] / (1 if number == 0 else MARGIN))
    disk.write([path], str(best).encode())
    return choices[best]


def _described(choice: KernelLaunch | LibraryLaunch) -> object:
    """A choice's part of the key under which a winner is remembered.

    Numbers within a factor of two are alike.
    """
    if isinstance(choice, LibraryLaunch):
        return choice.about
    code, programs, arguments, _ = choice
    grid = programs if isinstance(programs, tuple) else (programs,)
    numbers = [n.bit_length() for n in (*grid, *arguments) if type(n) is int]
    return without_comments(code.source), code.aligned, code.warps, code.stages, numbers


def _times(
    gpu: Gpu,
    choices: Sequence[KernelLaunch | LibraryLaunch],
    pointers: list[int],
    sizes: Sequence[int],
) -> dict[int, float]:
    """Time each choice from a cold L2 cache, on copies of the buffers, which a kernel may change.

    The error words are among the buffers, so a trial reports to a copy.
    """
    kernels = [choice for choice in choices if isinstance(choice, KernelLaunch)]
    gpu.build_kernels(each.function for each in kernels)
    slots = {x.slot for each in kernels for x in each.arguments if type(x) is At}
    regions = {pointers[slot]: sizes[slot] for slot in sorted(slots, key=sizes.__getitem__)}
    copies = {base: gpu.allocate(size_class(nbytes + 16)) for base, nbytes in regions.items()}
    moved = list(pointers)
    for slot in slots:
        moved[slot] = copies[pointers[slot]].address + pointers[slot] % 16
    flushing = gpu.allocate(size_class(2 * gpu.l2_bytes))

    def once(choice: KernelLaunch | LibraryLaunch) -> float:
        if isinstance(choice, LibraryLaunch):
            run = partial(choice.enqueue, moved)
        else:
            kernel, stream = gpu.kernel(choice.function), gpu.current.stream
            *values, scratch = values_of([*choice.arguments, choice.scratch], moved)
            run = partial(kernel.launch, stream, choice.programs, values, scratch)
        for base, nbytes in regions.items():  # each time, since a kernel may count on its values
            gpu.copy(copies[base].address + base % 16, gpu, base, nbytes)
        gpu.fill(flushing.address, 0, flushing.nbytes)
        return gpu.milliseconds(run)

    times = {}
    for number, choice in enumerate(choices):
        try:
            times[number] = statistics.median(once(choice) for _ in range(RUNS))
        except DoesNotFit:
            if number == 0:
                raise
    return times
