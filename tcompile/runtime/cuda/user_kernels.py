"""Launches users' kernels on a GPU, and chooses among the configurations of autotuned ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..triton.user_kernel import Pointer, UserKernel, buildable, check_globals
from .calls import Argument, At, values_of
from .device import Gpu
from .tuning import KernelLaunch, fastest

# Eager and compiled launches share the choice, so that they give the same bits.
_chosen: dict[Any, int] = {}


class Choices:
    """The ways to make one launch. There is one unless it has yet to be tuned, or none if it is empty."""

    def __init__(
        self,
        gpu: Gpu,
        kernel: UserKernel,
        pointers: Sequence[At],
        slots: Sequence[int],
        numbers: Any,
        scratch: Callable[[int], Argument],
    ) -> None:
        """Of the `slots`, only the alignment counts. `scratch` gives room for so many bytes."""
        check_globals(kernel.function)
        variants = kernel.variants(values_of(pointers, slots), numbers)
        # Sizes within a factor of two are alike.
        scales = [n.bit_length() for n in numbers if type(n) is int]
        self._gpu, self._key = gpu, (kernel, gpu.name, *scales)
        if self._key in _chosen:
            variants = [variants[_chosen[self._key]]]
        self.launches: list[KernelLaunch] = []
        self._numbers = []
        for number, grid, function, passed in buildable(kernel.function, variants, gpu.chip):
            if programs := math.prod(grid):
                arguments = [pointers[x.number] if type(x) is Pointer else x for x in passed]
                room = scratch(programs * function.scratch_bytes) if function.scratch_bytes else 0
                self.launches.append(KernelLaunch(function, grid, arguments, room))
                self._numbers.append(number)

    def fastest(self, slots: list[int], sizes: Sequence[int]) -> KernelLaunch:
        """The quickest configuration. Nothing can be timed while a CUDA graph is being captured."""
        if len(self.launches) == 1 or self._gpu.is_capturing():
            return self.launches[0]
        best = fastest(self._gpu, self.launches, slots, sizes)
        assert isinstance(best, KernelLaunch)
        _chosen[self._key] = self._numbers[self.launches.index(best)]
        return best


def launch_now(
    gpu: Gpu,
    kernel: UserKernel,
    pointers: Sequence[At],
    slots: list[int],
    sizes: Sequence[int],
    numbers: Any,
) -> None:
    """Launch a user's kernel eagerly.

    `slots` and `sizes` are those of the blocks of memory that the pointers lie in.
    """
    check_globals(kernel.function)
    key = kernel, numbers, *pointers, *[slot & 15 for slot in slots]
    launch, blocks = gpu.plans.get(key), []

    def scratch(nbytes: int) -> int:
        blocks.append(gpu.allocate(nbytes))
        return blocks[-1].address

    with gpu:
        if launch is None:
            choices = Choices(gpu, kernel, pointers, slots, numbers, scratch)
            if not choices.launches:
                return
            launch = choices.fastest(slots, sizes)
            if not blocks:
                gpu.plans[key] = launch
        *values, room = values_of([*launch.arguments, launch.scratch], slots)
        gpu.kernel(launch.function).launch(gpu.current.stream, launch.programs, values, room)
