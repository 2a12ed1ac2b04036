"""Brings small kernels together from all over a plan, so that they can share launches.

The casts of weights run early, and the last steps of a bias's gradient run late. A kernel moves only
as far as the plan's peak of memory stays what it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..ir import primitives as P
from ..ir.graph import Graph, Node, size_hint
from ..machine.costs import Costs
from ..passes.primitives import SplitMatmul
from .bundle import MOST_PARTS, bundled
from .kernel import Kernel
from .step import Step
from .tiled import Tiled

LONGEST_COPY = 8  # in launches. A kernel that only moves data takes no tuning, so it may be larger.


@dataclass(eq=False)
class _Entry:
    """A step, and the memory that it touches.

    Buffers that take over one another's memory are all named by the first of them. None stands for
    the errors, which must stay in order with the changes to inputs.
    """

    step: Step
    touched: set[Node | None]
    written: set[Node | None]
    is_small: bool


def gathered(
    steps: list[Step],
    graph: Graph,
    outputs: Sequence[Node],
    costs: Costs,
    arguments_of: Callable[[Kernel], int | None],
) -> list[Step]:
    """The steps in an order in which small ones are neighbours, and are bundled.

    `outputs` are the buffers of the graph's outputs. See `bundled` for `arguments_of`.
    """
    generous = replace(costs, launch_seconds=LONGEST_COPY * costs.launch_seconds)
    first: dict[Node, Node] = {}
    entries = []
    for step in steps:
        first |= {new: first.get(old, old) for new, old in step.reuse.items()}
        entries.append(_entry(step, first, costs, generous))
    if sum(entry.is_small for entry in entries) < 2:
        return steps

    given = set(graph.inputs)
    kept = given.difference(graph.spare).union(first.get(x, x) for x in outputs)
    # Backwards in time, waiting is running early, and inputs and outputs change their parts.
    early = [entry for batch in _batches(entries[::-1], kept, given) for entry in batch][::-1]
    batches = ([entry.step for entry in batch] for batch in _batches(early, given, kept))
    return [
        step
        for batch in batches
        for step in (bundled(batch, generous, arguments_of) if len(batch) > 1 else batch)
    ]


def _entry(step: Step, first: dict[Node, Node], costs: Costs, generous: Costs) -> _Entry:
    touched: set[Node | None] = {first.get(x, x) for x in step.buffers}
    written: set[Node | None] = {first.get(x, x) for x in step.written}
    kernel = step.job.kernel if isinstance(step.job, Tiled) else step.job
    can_fail = isinstance(kernel, Kernel) and kernel.can_fail()
    if can_fail:
        written.add(None)
    if can_fail or any(x.op is P.Input for x in step.written):
        touched.add(None)
    is_small = False
    if isinstance(step.job, Kernel) and not can_fail:
        work = step.job.work()
        is_copy = not work.flops and step.job.chunk is None
        adds_pieces = any(x.op is SplitMatmul for x in step.buffers)
        is_small = (generous if is_copy or adds_pieces else costs).is_launch_bound(work.nbytes)
    return _Entry(step, touched, written, is_small)


def _batches(entries: list[_Entry], before: set[Node], after: set[Node]) -> list[list[_Entry]]:
    """Divide the steps into batches, in the order in which they are to run.

    Small steps wait until one of them is needed, or their memory is, and then run as a batch.

    The memory in `before` is in use before the first step, and that in `after` beyond the last.
    """
    in_use, freed = _lifetimes(entries, before, after)
    peak, batches = max(in_use), list[list[_Entry]]()
    waiting: dict[_Entry, int] = {}  # with the longest chain of others that each must follow
    held = 0  # bytes that would be free by now

    def run_batch() -> None:
        nonlocal held
        if waiting:
            batches.append(sorted(waiting, key=waiting.__getitem__))
        waiting.clear()
        held = 0

    for entry, nbytes, dying in zip(entries, in_use, freed):
        if nbytes + held > peak or len(waiting) == MOST_PARTS:
            run_batch()
        chains = [depth + 1 for other, depth in waiting.items() if _conflict(entry, other)]
        if entry.is_small:
            waiting[entry] = max(chains, default=0)
        else:
            if chains:
                run_batch()
            batches.append([entry])
        held += sum(size_hint(x) for x in dying if any(x in other.touched for other in waiting))
    run_batch()
    return batches


def _conflict(a: _Entry, b: _Entry) -> bool:
    return not (a.written.isdisjoint(b.touched) and b.written.isdisjoint(a.touched))


def _lifetimes(
    entries: list[_Entry], before: set[Node], after: set[Node]
) -> tuple[list[int], list[list[Node]]]:
    """For each step, the bytes in use during it, and the memory that is free afterwards."""
    starts, ends = dict.fromkeys(before, 0), dict[Node, int]()
    for number, entry in enumerate(entries):
        for x in filter(None, entry.touched):
            starts.setdefault(x, number)
            ends[x] = number
    changes = [0] * (len(entries) + 1)
    freed = [list[Node]() for _ in entries]
    for x, end in ends.items():
        changes[starts[x]] += size_hint(x)
        if x not in after:
            changes[end + 1] -= size_hint(x)
            freed[end].append(x)
    return list(itertools.accumulate(changes))[:-1], freed
