"""Schedules a graph, and then again with the choices changed that turned out to cost traffic.

What to store, and in what order to loop, is chosen before it is known which roots share a kernel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from ..ir.graph import Node, ancestors, can_fuse, size_hint
from ..ir.sym import hint, same, same_shape
from ..machine.options import CompileOptions
from ..passes.primitives import Realize
from .fusion import Group, Scheduler
from .roots import Role, Root, Writes

LARGE = 1 << 19  # elements. Smaller values are not worth a second schedule.
MOST_INSTRUCTIONS = 96  # for each element of a value that is computed again
SHORTEST_STRETCH = 32  # elements that reordered loops must still find side by side


def best_schedule(
    outputs: list[Node], writes: Writes, options: CompileOptions, updated: Collection[Node] = ()
) -> Scheduler:
    best = Scheduler(outputs, writes, options, updated=updated)
    if options.traits.works_in_cache:
        return best
    if orders := _orders_of_reductions(best):
        other = Scheduler(outputs, writes, options, orders, updated=updated)
        best = min(best, other, key=_traffic)
    if repeated := _cheaper_to_repeat(best):
        other = Scheduler(outputs, writes, options, best.orders, repeated, updated)
        best = min(best, other, key=_traffic)
    return best


def _loaded(group: Group) -> set[Node]:
    read = {buffer for root in group.roots for buffer in root.reads}
    return read.difference(root.buffer for root in group.roots)


def _nbytes(buffers: Iterable[Node]) -> int:
    return sum(map(size_hint, buffers))


def _traffic(scheduler: Scheduler) -> int:
    """The bytes that a schedule moves, if each load took its whole buffer."""
    loads = [buffer for group in scheduler.groups for buffer in _loaded(group)]
    written = {root.buffer for root in scheduler.group_of} & {*loads, *scheduler.kept}
    return _nbytes(loads) + _nbytes(written)


def _orders_of_reductions(scheduler: Scheduler) -> dict[Node, tuple[int, ...]]:
    """Loop orders for pointwise values, with which they can join a reduction's kernel.

    That is for a reduction whose rows lie in stretches, as a batch norm's channels do.
    """
    orders: dict[Node, tuple[int, ...]] = {}
    leaders = {g: root for g in scheduler.groups for root in g.roots if _is_in_stretches(root)}
    if not leaders:
        return orders
    for root, own in scheduler.group_of.items():
        for other in {scheduler.group_of[needed] for needed in root.needs}:
            for group, leader in ((own, leaders.get(other)), (other, leaders.get(own))):
                if leader is not None and all(_can_follow(r, leader) for r in group.roots):
                    orders |= {r.buffer: leader.order for r in group.roots}
    return orders


def _is_in_stretches(root: Root) -> bool:
    if root.role is not Role.REDUCE or hint(root.count) <= LARGE:
        return False
    shape = root.value.shape
    order = [dim for dim in root.order if not same(shape[dim], 1)]
    moved = [place for place, dim in enumerate(sorted(order)) if order[place] != dim]
    stretch = math.prod(shape[dim] for dim in order[moved[-1] + 1 :]) if moved else 0
    return hint(stretch) >= SHORTEST_STRETCH


def _can_follow(root: Root, leader: Root) -> bool:
    is_free = root.role is Role.DEFINE and not root.products
    return is_free and same_shape(root.value.shape, leader.value.shape)


def _cheaper_to_repeat(scheduler: Scheduler) -> set[Node]:
    """The values that are stored for kernels which read most of their operands anyway."""
    readers: dict[Node, list[Root]] = defaultdict(list)
    for root in scheduler.group_of:
        for buffer in root.reads:
            readers[buffer].append(root)
    loaded = {group: _loaded(group) for group in scheduler.groups}
    stored = scheduler.kept.union(*loaded.values())
    costs, repeated = scheduler.options.costs, set[Node]()
    for root, home in scheduler.group_of.items():
        value = root.buffer
        if hint(root.count) <= LARGE or value not in stored or value in scheduler.kept:
            continue
        if not _may_inline(root) or any(r.role is Role.TEMPLATE for r in readers[value]):
            continue
        # What it is made from, and never left the registers, must be computed again with it.
        unstored = {r.buffer for r in home.roots if _may_inline(r) and r.buffer not in stored}
        operands = scheduler.realized - unstored - {value}
        nodes = ancestors([value], operands)
        read = operands.intersection(nodes)
        instructions = sum(x.op.cost for x in nodes if x not in read and _is_near(x, value))
        if instructions > MOST_INSTRUCTIONS or not repeated.isdisjoint(read):
            continue
        groups = {scheduler.group_of[reader] for reader in readers[value]} - {home}
        # A kernel computes while it waits for memory.
        waiting = sum(_nbytes(loaded[group]) for group in groups) + size_hint(value)
        elements = sum(hint(g.count) * scheduler.accesses(g, value) for g in groups)
        is_hidden = costs.instructions(instructions * elements) <= costs.traffic(waiting)
        # None reads more than before, so none keeps more memory alive.
        more = [_nbytes(x for x in read - loaded[g] if _is_near(x, value)) for g in groups]
        if is_hidden and max(more, default=0) <= size_hint(value):
            repeated |= {value, *unstored.intersection(nodes)}
    return repeated


def _is_near(node: Node, value: Node) -> bool:
    """Whether it has nearly as many elements, or more."""
    return 16 * hint(node.numel) > hint(value.numel)


def _may_inline(root: Root) -> bool:
    value = root.value
    return root.role is Role.DEFINE and can_fuse(value) and value.op is not Realize
