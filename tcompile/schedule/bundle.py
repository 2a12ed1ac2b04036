"""Puts kernels that do not depend on each other, such as an optimizer's, into one launch.

Those are small kernels of any kind, and large ones that are equal and only update their inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache

from ..ir import primitives as P
from ..ir.graph import Node, size_hint
from ..ir.sym import same, source
from ..machine.costs import Costs
from .buffers import SMALL
from .index import Index
from .kernel import Kernel, Write
from .step import Bundle, Step
from .tiled import Tiled

MOST_KINDS = 16  # of kernels. Equal ones are compiled once.
MOST_PARTS = 160
MOST_LARGE_PARTS = 16  # each program chooses its part's pointers, at some instructions for each
MOST_RESULTS = 16  # that are not tiny, and so take memory from the launch on
MOST_ARGUMENTS = 500  # a kernel's arguments may take 4 KB
REACH = 32  # how many launches earlier a kernel may run

Memory = Node | tuple[Node, int]  # a buffer, or one element of it


@dataclass
class _Batch:
    """Steps that are to share one launch."""

    steps: list[Step]
    read: set[Memory]  # with what is written whole
    written: set[Memory]
    can_fail: bool = False
    kinds: set[Hashable] = field(default_factory=set)  # none, if it needs a launch to itself
    is_large: bool = False
    is_symbolic: bool = False  # then each part's count of programs, and its end, are arguments too
    numbers: int = 0  # its kernels' arguments that are not buffers
    buffers: set[Node] = field(default_factory=set)
    results: int = 0  # its kernels that make a buffer which is not tiny

    def must_precede(self, later: _Batch) -> bool:
        """Whether the later one touches its memory, or must not run if this one raises an error."""
        is_apart = later.read.isdisjoint(self.written) and later.written.isdisjoint(self.read)
        return self.can_fail or not is_apart

    def has_room_for(self, other: _Batch) -> bool:
        parts = len(self.steps) + len(other.steps)
        if self.is_large or other.is_large:
            fits = self.kinds == other.kinds and parts <= MOST_LARGE_PARTS
        else:
            fits = bool(self.kinds) and len(self.kinds | other.kinds) <= MOST_KINDS
        buffers = len(self.buffers) + len(other.buffers - self.buffers)
        bounds = 2 * parts if self.is_symbolic or other.is_symbolic else 0
        arguments = buffers + self.numbers + other.numbers + bounds
        fits = fits and self.results + other.results <= MOST_RESULTS
        return fits and parts <= MOST_PARTS and arguments <= MOST_ARGUMENTS

    def take(self, other: _Batch) -> None:
        self.steps += other.steps
        self.read |= other.read
        self.written |= other.written
        self.kinds |= other.kinds
        self.buffers |= other.buffers
        self.numbers += other.numbers
        self.results += other.results
        self.is_symbolic |= other.is_symbolic


def bundled(
    steps: list[Step], costs: Costs, arguments_of: Callable[[Kernel], int | None]
) -> list[Step]:
    """The steps, with those that can share a launch joined into bundles.

    Each kernel that can share a launch joins an earlier one that it need not wait for.

    `arguments_of` counts a kernel's arguments, or gives None if it needs a launch to itself.
    """
    launches: list[_Batch] = []
    kind_of = cache(_kind)  # equal layers share their kernels
    for step in steps:
        launch = _batch_of(step)
        job = step.job
        if isinstance(job, Kernel) and not launch.can_fail:
            launch.is_large = not costs.is_launch_bound(job.work().nbytes)
            may_share = not launch.is_large or all(x.op is P.Input for x in step.written)
        else:
            may_share = isinstance(job, Bundle) and not launch.results
        if may_share:
            for part in launch.steps:
                assert isinstance(part.job, Kernel)
                if (arguments := arguments_of(part.job)) is not None:
                    launch.kinds.add(kind_of(part.job))
                    launch.numbers += arguments - len(part.buffers)
                    points = part.job.row_count * part.job.column_count
                    launch.is_symbolic |= not isinstance(points, int)
        home = _find_home(launches, launch) if launch.kinds else None
        if home is None:
            launches.append(launch)
        else:
            home.take(launch)
    return [_joined(launch.steps) for launch in launches]


def single_elements(kernel: Kernel) -> dict[Node, int]:
    """The buffers of which it only stores one element, as for a stack of norms, with its place."""
    touched = [buffer for buffer, _ in kernel.accesses()]
    return {
        store.buffer: store.address.offset
        for store in kernel.stores
        if store.write is Write.PLAIN
        and touched.count(store.buffer) == 1
        and isinstance(store.address.offset, int)
        and all(same(atom.extent, 1) for atom in store.address.terms)
    }


def _batch_of(step: Step) -> _Batch:
    parts = list(step.job.steps) if isinstance(step.job, Bundle) else [step]
    launch = _Batch(parts, set(), {*step.written, *step.reuse.values()}, buffers={*step.buffers})
    for part in parts:
        kernel = part.job.kernel if isinstance(part.job, Tiled) else part.job
        launch.can_fail |= isinstance(kernel, Kernel) and kernel.can_fail()
        launch.results += any(size_hint(x) > SMALL and x.op is not P.Input for x in part.written)
        elements: dict[Node, int] = {}
        if isinstance(part.job, Kernel):
            real = dict(zip(part.job.buffers, part.buffers))
            elements = {real[x]: place for x, place in single_elements(part.job).items()}
        launch.read.update([x for x in part.buffers if x not in elements], elements.items())
        launch.written.update(elements.items())
    return launch


def _kind(kernel: Kernel) -> Hashable:
    """A key that is equal for kernels that are likely to have one source. No result depends on it."""

    def outline(index: Index) -> str:
        return source((index.offset, *index.terms.values()))

    single = single_elements(kernel)
    return (
        source((kernel.row_count, kernel.column_count)),
        *[(e.op, e.dtype, outline(e.index) if e.index else source(e.params)) for e in kernel.exprs],
        *[outline(store.address) for store in kernel.stores if store.buffer not in single],
    )


def _find_home(launches: Sequence[_Batch], new: _Batch) -> _Batch | None:
    homes = []  # the latest first
    for launch in reversed(launches[-REACH:]):
        if launch.must_precede(new):
            break
        if launch.has_room_for(new):
            homes.append(launch)
    if not homes:
        return None
    if new.results:  # they should not wait long in memory
        return homes[0]
    # Running early leaves the later launches to what depends on it.
    return next((home for home in reversed(homes) if new.kinds <= home.kinds), homes[-1])


def _joined(steps: list[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    return Step(
        Bundle(steps),
        list(dict.fromkeys(x for step in steps for x in step.buffers)),
        list(dict.fromkeys(x for step in steps for x in step.written)),
        [node for step in steps for node in step.nodes],
        {new: old for step in steps for new, old in step.reuse.items()},
    )
