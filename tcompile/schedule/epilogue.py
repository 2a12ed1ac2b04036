"""Joins matmuls that share their left operand, and the pointwise work on their results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.sym import divide, hint, same, same_shape
from ..machine.backends import Traits
from ..passes.primitives import MATMULS, Realize, SplitMatmul
from .fusion import MAX_BUFFERS, MAX_DISTANCE, Group, Scheduler
from .grouped import grouped
from .index import Axis
from .lower import lower
from .roots import Role, Root
from .tiled import Tiled, product

MOST_PRODUCTS = 3
LONGEST_EPILOGUE = 96  # scalars; more would crowd the products out of a GPU's registers
NEAR = 16  # launches; a matmul that moves further keeps too much memory alive
_NO_EPILOGUES = (Role.TEMPLATE, Role.SCATTER, Role.REDUCE, Role.SCAN)


def matmuls_of(group: Group) -> list[Node]:
    return [root.buffer for root in group.roots if _is_matmul(root)]


def _is_matmul(root: Root) -> bool:
    return root.role is Role.TEMPLATE and root.buffer.op in (*MATMULS, SplitMatmul)


def _is_narrow(matmul: Node) -> bool:
    """Whether it may join a sibling. Wider results would take much memory at once, to save little."""
    return hint(matmul.shape[-1]) <= 4 * hint(matmul.inputs[0].shape[-1])


def _takes_epilogue(matmul: Node, traits: Traits) -> bool:
    rows, depth, columns = map(hint, (*matmul.inputs[0].shape[-2:], matmul.shape[-1]))
    fewest_rows, fewest_columns = traits.smallest_with_epilogue
    is_large = rows >= fewest_rows and columns >= fewest_columns
    return is_large and depth <= traits.deepest_with_epilogue


def join_matmuls(scheduler: Scheduler) -> None:
    """Merge matmuls with their siblings, and then with the groups that read their results."""
    traits = scheduler.options.traits
    roots = [root for group in scheduler.groups for root in group.roots]
    latest: dict[Node, Root] = {}
    for root in scheduler.revisit(roots):
        if _is_matmul(root) and _takes_epilogue(root.buffer, traits) and _is_narrow(root.buffer):
            sibling = latest.get(root.buffer.inputs[0])
            if sibling is not None:
                _try_to_join(scheduler, sibling, root, NEAR)
            latest[root.buffer.inputs[0]] = root
    for root in scheduler.revisit(roots):
        for matmul in sorted(root.products, key=lambda r: -scheduler.group_of[r].place):
            if _takes_epilogue(matmul.buffer, traits):
                _try_to_join(scheduler, matmul, root, MAX_DISTANCE)


def _try_to_join(scheduler: Scheduler, matmul: Root, other: Root, distance: int) -> None:
    first, second = sorted((scheduler.group_of[r] for r in (matmul, other)), key=lambda g: g.place)
    if first is second or second.place - first.place > distance:
        return
    joined = Group(first.roots + second.roots, matmul.count, None, [], first.exprs + second.exprs)
    joined.strides = first.strides + second.strides
    in_step = all(
        fuses or needed in root.products
        for root in second.roots
        for needed, fuses in root.needs.items()
        if needed in first.roots
    )
    if in_step and _is_one_kernel(joined, matmul.buffer):
        scheduler.merge_if_possible(first, second, joined)


def _is_one_kernel(group: Group, matmul: Node) -> bool:
    """Whether the group's matmuls and its other roots can all run on the tiles of `matmul`."""
    matmuls, columns = matmuls_of(group), matmul.shape[-1]
    rest = [root for root in group.roots if not _is_matmul(root)]
    if len(matmuls) > MOST_PRODUCTS or group.exprs > LONGEST_EPILOGUE:
        return False
    if not all(
        x.inputs[0] is matmul.inputs[0] and same_shape(x.shape, matmul.shape) for x in matmuls
    ):
        return False
    if any(x.inputs[2:] != matmul.inputs[2:] for x in matmuls):  # the ends of their groups
        return False
    if len({b for root in group.roots for b in (root.buffer, *root.reads)}) > MAX_BUFFERS:
        return False
    operands = {x.viewed() for node in matmuls for x in node.inputs}
    partials = [root.buffer for root in rest if root.role is Role.PARTIAL]
    chunks = {x.chunk_rows for x in partials}
    if any(x.period is not None for x in partials):
        return False  # chunks with a period do not line up with tiles
    if chunks and (len(chunks) > 1 or not same(math.prod(matmul.shape[:-2]), 1)):
        return False
    if chunks and matmul.op is P.GroupedMatmul:  # its tiles begin at any row
        return False
    for root in rest:
        if root.role in _NO_EPILOGUES or root.buffer in operands:
            return False
        if not same(root.count, matmul.numel) or not same(root.columns or columns, columns):
            return False
    # The columns must stay one loop, and the others must nest.
    strides = sorted([columns, *group.strides], key=hint)
    nested = all(divide(b, a) is not None for a, b in itertools.pairwise(strides))
    return nested and same(strides[0], columns)


def lower_joined(group: Group, scheduler: Scheduler, stored: Collection[Node]) -> Tiled:
    """Lower a group of matmuls, and any epilogue, to one kernel on tiles."""
    matmuls = matmuls_of(group)
    *batch, height, columns = matmuls[0].shape
    # A product that is wanted in memory is copied there from its tile.
    copies = {Node(Realize, (x,), (), x.origin): x for x in matmuls if x in stored}
    roots = [Root(Role.DEFINE, x, x, tuple(range(len(x.shape)))) for x in copies]
    roots += [root for root in group.roots if not _is_matmul(root)]
    kept = {root.buffer for root in roots if root.buffer in stored or root.buffer in copies}
    kernel = lower(roots, group.count, columns, scheduler.realized, scheduler.places, kept)
    loaded = {x: x.buffer for x in kernel.loads if x.buffer in matmuls}
    for load in loaded:
        load.params = (Node(Realize, (load.buffer,), (), None),)
    for store in kernel.stores:
        store.buffer = copies.get(store.buffer, store.buffer)
    name = "matmul"
    if len(group.roots) > len(matmuls):
        name += f"_{kernel.name().partition('_')[2]}"
    if matmuls[0].op is P.GroupedMatmul:
        return grouped(name, kernel, loaded)
    axes = [Axis(size, 0, f"b{number}") for number, size in enumerate(batch)]
    piece = axes[0] if matmuls[0].op is SplitMatmul else None
    of_operands = [axis for axis in axes if axis is not piece]
    products = [product(load, of_operands, x) for load, x in loaded.items()]
    if piece is not None:
        name += "_split"
    return Tiled(name, kernel, axes, height, products, piece=piece)
