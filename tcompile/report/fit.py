"""Will a training step fit in the chip's memory, and at what `memory_budget`?"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..aot.partition.budget import SHARES, BudgetTooLow
from .describe import Data
from .dry import Options


class Usage(NamedTuple):
    """The bytes of one forward and backward."""

    parameters: int
    trained: int  # those of the parameters that get gradients
    inputs: int  # and buffers
    activations: int  # what the forward leaves behind: saved values and results
    gradients: int
    working: int  # the most in use at once, beside parameters and inputs
    is_whole: bool  # or else the report ends before the step does


def memory(usage: Usage, usage_at: Callable[[float], Usage], options: Options) -> Data:
    """A report's entry on whether the step fits in the device's memory.

    `usage_at` plans the step with another budget. It is asked only if this one does not fit.
    """
    state, capacity = round(options.optimizer_states * usage.trained), options.device_memory
    resident = usage.parameters + usage.inputs + state
    fits, found = None, None
    if capacity is not None and resident + usage.working > capacity:
        fits = False
        if usage.is_whole and resident + usage.gradients < capacity:
            found = _budget_for(capacity - resident, usage, usage_at, options.checked.memory_budget)
    elif capacity is not None and usage.is_whole:
        fits = True
    return {
        "parameter_bytes": usage.parameters,
        "optimizer_bytes": state,
        "input_bytes": usage.inputs,
        "activation_bytes": usage.activations,
        "gradient_bytes": usage.gradients,
        "peak_bytes": resident + usage.working,
        "device_bytes": capacity,
        "fits": fits,
        "fitting_budget": found and found[0],
        "peak_bytes_at_budget": found and resident + found[1],
    }


def _budget_for(
    room: int, usage: Usage, usage_at: Callable[[float], Usage], given: float | None
) -> tuple[float, int] | None:
    """A budget whose plan works within `room` bytes, and the bytes that it needs.

    Planning is slow, so shares that would give up less than must go are not tried.
    """
    share = given if isinstance(given, float) and given > 0 else 1.0
    default, working = usage.activations / share, usage.working
    with suppress(BudgetTooLow):
        while lower := [x for x in SHARES if (share - x) * default >= working - room]:
            is_first, before = working is usage.working, working
            share = float(lower[0])
            working = usage_at(share).working
            if working <= room:
                return share, working
            if working >= before and not is_first:  # past the lowest peak
                break
    return None
