"""Puts small kernels that do not depend on each other, such as an optimizer's, into one launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..ir.graph import Node
from ..machine.costs import Costs
from .kernel import Kernel
from .step import Bundle, Step
from .tiled import Tiled

MOST_PARTS = 16
MOST_ARGUMENTS = 256  # a kernel's arguments may take 4 KB
REACH = 32  # how many launches earlier a kernel may run


@dataclass
class _Launch:
    is_open: bool  # whether more kernels may join it
    can_fail: bool
    steps: list[Step] = field(default_factory=list)
    read: set[Node] = field(default_factory=set)
    written: set[Node] = field(default_factory=set)
    arguments: int = 0


def bundled(
    steps: list[Step], costs: Costs, arguments_of: Callable[[Kernel], int | None]
) -> list[Step]:
    """Each small kernel joins the latest bundle that it need not wait for.

    `arguments_of` counts a kernel's arguments, or gives None if it needs a launch to itself.
    """
    launches: list[_Launch] = []
    for step in steps:
        job = step.job.kernel if isinstance(step.job, Tiled) else step.job
        can_fail, arguments = isinstance(job, Kernel) and job.can_fail(), None
        if isinstance(step.job, Kernel) and not can_fail:
            is_small = costs.is_launch_bound(step.job.work().nbytes)
            arguments = arguments_of(step.job) if is_small else None
        read, written = set(step.buffers), {*step.written, *step.reuse.values()}
        home = None if arguments is None else _find_home(launches, read, written, arguments)
        if home is None:
            launches.append(home := _Launch(arguments is not None, can_fail))
        home.steps.append(step)
        home.read |= read
        home.written |= written
        home.arguments += (arguments or 0) + 1
    return [_joined(launch.steps) for launch in launches]


def _find_home(
    launches: list[_Launch], read: set[Node], written: set[Node], arguments: int
) -> _Launch | None:
    for launch in reversed(launches[-REACH:]):
        depends = not (read.isdisjoint(launch.written) and written.isdisjoint(launch.read))
        if depends or launch.can_fail:  # an error must stop what comes later
            return None
        has_room = launch.arguments + arguments < MOST_ARGUMENTS and len(launch.steps) < MOST_PARTS
        if launch.is_open and has_room:
            return launch
    return None


def _joined(steps: list[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    return Step(
        Bundle(steps),
        list(dict.fromkeys(x for step in steps for x in step.buffers)),
        [x for step in steps for x in step.written],
        [node for step in steps for node in step.nodes],
        {new: old for step in steps for new, old in step.reuse.items()},
    )
