"""Follows the dimensions of attention's scores through reshapes and transposes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ir import primitives as P
from ...ir.graph import Builder, Node
from ...ir.layout import Shape, inverse, permuted
from ...ir.sym import hint, same


class CannotFuse(Exception):
    """Why something that looks like attention is not fused."""


class Dim:
    """A dimension of the scores. A reshape may split it into an outer and an inner part."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: tuple[Dim, ...] = ()
        self.may_split = True


# For each dimension of a node, those that run along it. One of size 1 has none.
Layout = tuple[tuple[Dim, ...], ...]


def flat(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple([atom for dim in dims for atom in (flat(dim.parts) if dim.parts else (dim,))])


def refined(layout: Layout) -> Layout:
    return tuple(map(flat, layout))


def fresh(shape: Shape) -> Layout:
    return tuple(() if same(size, 1) else (Dim(size),) for size in shape)


def broadcast(layout: Layout, operand: Node) -> Layout:
    own = layout[len(layout) - len(operand.shape) :]
    return tuple(() if same(size, 1) else dims for dims, size in zip(own, operand.shape))


def regrouped(layout: Layout, shape: Shape) -> Layout:
    """The layout after a reshape. Symbolic sizes that only happen to agree become guards."""
    waiting = [dim for dims in layout for dim in flat(dims)]
    groups: list[tuple[Dim, ...]] = []
    for size in reversed(shape):
        group, taken = [], 1
        while hint(taken) < hint(size):
            dim = waiting.pop()
            if hint(taken * dim.size) > hint(size):
                inner = size // taken
                if not dim.may_split or hint(size % taken) or hint(dim.size % inner):
                    raise CannotFuse("a reshape of the scores cuts across their rows")
                dim.parts = Dim(dim.size // inner), Dim(inner)
                assert dim.parts[0].size * inner == dim.size
                waiting.append(dim.parts[0])
                dim = dim.parts[1]
            group.append(dim)
            taken = taken * dim.size
        assert taken == size
        groups.append(tuple(reversed(group)))
    return tuple(reversed(groups))


def of_operand(node: Node, layout: Layout, operand: Node) -> Layout:
    """The layout of an operand of a pointwise op, a reshape, a permute or an expand."""
    if node.op is P.Permute:
        return permuted(layout, inverse(node.order))
    if node.op is P.Reshape:
        return regrouped(layout, operand.shape)
    return broadcast(layout, operand)


def of_user(user: Node, layout: Layout) -> Layout:
    """The other way, between nodes with as many elements."""
    if user.op is P.Permute:
        return permuted(layout, user.order)
    return regrouped(layout, user.shape)


def arranged(build: Builder, node: Node, layout: Layout, order: Sequence[Dim]) -> Node:
    """A view with one dimension for each in `order`, of size 1 where the node has none."""
    own = [dim for dims in layout for dim in flat(dims)]
    node = build(P.Reshape, [node], tuple(dim.size for dim in own))
    node = build(P.Permute, [node], tuple(own.index(dim) for dim in order if dim in own))
    return build(P.Reshape, [node], tuple(dim.size if dim in own else 1 for dim in order))


def restored(
    build: Builder, node: Node, order: Sequence[Dim], layout: Layout, shape: Shape
) -> Node:
    """The inverse of `arranged`."""
    own = [dim for dims in layout for dim in flat(dims)]
    present = [dim for dim in order if dim in own]
    node = build(P.Reshape, [node], tuple(dim.size for dim in present))
    return build(P.Reshape, [build(P.Permute, [node], tuple(map(present.index, own)))], shape)
