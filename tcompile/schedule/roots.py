"""Chooses which values are computed in loops of their own. The rest are inlined where they are used."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ir import primitives as P
from ..ir.checks import checks_among
from ..ir.graph import Builder, Graph, Node, ancestors, can_fuse, strided, users_of
from ..ir.layout import CPU, Meta, Shape, memory_order
from ..ir.primitives import Kind
from ..ir.sym import at_most, hint, same, same_shape
from ..machine.options import CompileOptions
from ..passes.primitives import Partial, Realize, is_template
from ..passes.simplify import reduced_dims
from .places import Places, pieces_of

MAX_DEPTH = 48
MOST_READS = 16  # buffers
LONG_ROW = 256  # elements
ROW_INSTRUCTIONS = 40  # the most for a value that is computed once in each long row
LARGE_MASK = 1 << 20  # elements
MASK_INSTRUCTIONS = 48  # the most for a large mask that is made from far smaller values
Writes = dict[Node, list[tuple[Node, int]]]  # for an input, its new parts and their offsets


class Role(enum.Enum):
    """What a root's loops do to its buffer."""

    DEFINE = "computes `buffer` itself, element by element"
    REDUCE = "computes `buffer`, an element for each row"
    SCAN = "computes `buffer`, element by element along each row"
    PARTIAL = "computes `buffer`, a row for each chunk of rows"
    FILL = "copies `value` into part of `buffer`"
    OVERWRITE = "copies `value` into an input"
    SCATTER = "updates `buffer` after it was filled"
    TEMPLATE = "is a launch of its own, such as a matmul, or one of its results"


@dataclass(eq=False)
class Root:
    """One nest of loops over the elements of `value`, which writes to `buffer`.

    The loops run over its dimensions in `order`.
    """

    role: Role
    buffer: Node
    value: Node
    order: tuple[int, ...]
    columns: Any = None  # for reductions and scans, the elements in a row
    offset: int = 0  # where in `buffer` a FILL or an OVERWRITE starts
    strides: Shape | None = None  # and its steps there, if they are not the buffer's
    needs: dict[Root, bool] = field(default_factory=dict)  # what comes first, and if it can fuse
    reads: set[Node] = field(default_factory=set)
    products: list[Root] = field(default_factory=list)  # the matmuls that it reads in step

    @property
    def count(self) -> int:
        return self.value.numel


def scan_of(roots: Iterable[Root]) -> tuple[int, bool]:
    """How many points apart the elements of a row are, and whether rows run from their end."""
    for root in roots:
        if root.role is Role.SCAN:
            scan = root.value
            return math.prod(scan.shape[scan.dim + 1 :]), scan.reverse
    return 1, False


def own_buffers(graph: Graph, may_pad: bool) -> tuple[list[Node], Writes]:
    """The graph's outputs and the new parts of its inputs, as nodes that each can own a buffer."""
    taken: set[Node] = set()
    copies = {x.inputs[0]: x for x in graph.nodes() if x.op is Realize}

    def owner(node: Node, shareable: bool) -> Node:
        base = node if shareable else _holder(node, may_pad)
        if base.op.kind is Kind.VIEW and not shareable:
            base = copies.get(base, base)
        if base.op.kind in (Kind.VIEW, Kind.SOURCE) or (base in taken and not shareable):
            base = Node(Realize, (node,), (), node.origin)
        taken.add(base)
        return base

    outputs = [owner(node, False) for node in graph.outputs]
    writes: Writes = {}
    for position, value in graph.writes.items():
        parts = _changed_parts(graph.inputs[position], value, 0)
        # A computed value is read where it lies. An input's may be overwritten first.
        writes[graph.inputs[position]] = [
            (owner(part, True) if part.viewed().op.kind is Kind.SOURCE else part, offset)
            for part, offset in parts
        ]
    return outputs, writes


def scatters_in_place(graph: Graph) -> dict[Node, Node]:
    """The scatters that give an input its new value, and can do so in that input's own memory.

    Whatever else reads the old value must come first. So it may only be gathered from, earlier.
    """
    found = {
        value: graph.inputs[position]
        for position, value in graph.writes.items()
        if value.op is P.Scatter and value.inputs[0] is graph.inputs[position]
    }
    if not found:
        return {}
    users = users_of(graph.nodes())
    shown = Counter(x.viewed() for x in graph.results())
    checked = set(ancestors(checks_among(graph.outputs)))

    def is_alone(scatter: Node, base: Node) -> bool:
        earlier = ancestors(scatter.inputs[1:])
        others = [x for x in users[base] if x is not scatter]
        is_gathered = all(x.op is P.Gather and x.inputs[0] is base and x in earlier for x in others)
        is_dense = same_shape(base.strides, scatter.strides) and base not in scatter.inputs[1:]
        return is_gathered and is_dense and not shown[base] and shown[scatter] == 1

    return {x: base for x, base in found.items() if x not in checked and is_alone(x, base)}


def _holder(output: Node, may_pad: bool) -> Node:
    """The value whose buffer begins with the output's bytes. It may go on with a little padding."""
    base, layout = output.viewed(), strided(output)
    if may_pad and base.op is P.Result and layout is not None and same(layout[1], 0):
        is_most = at_most(16 * (base.numel - output.numel), base.numel)
        if is_most and same_shape(layout[0], output.strides):
            return base
    return output.inputs[0] if output.op is P.Reshape else output


def _changed_parts(destination: Node, value: Node, offset: int) -> list[tuple[Node, int]]:
    """The parts of an input's new value that must be stored, each with its offset.

    A write to a slice is a cat, whose other pieces are in place already.
    """
    if value.viewed() is destination and (layout := strided(value)) is not None:
        moves = zip(value.shape, layout[0], destination.strides)
        alike = all(same(size, 1) or same(a, b) for size, a, b in moves)
        if alike and same(layout[1], offset):
            return []
    if value.op is P.Cat:
        dim, start, parts = value.dim, offset, []
        for piece in value.inputs:
            parts += _changed_parts(destination, piece, start)
            start = start + piece.shape[dim] * destination.strides[dim]
        if sum(hint(part.numel) for part, _ in parts) < hint(value.numel):
            return parts
    return [(value, offset)]


def choose_realized(nodes: list[Node], forced: set[Node], options: CompileOptions) -> set[Node]:
    """The values that are stored to memory, among them the `forced` ones.

    Any other is inlined: its elements are each used once, or it is cheap to compute again.
    """
    realized, uses = set(forced), _Uses(nodes)
    for node in filter(is_template, nodes):
        realized.update(x.viewed() for x in node.inputs)

    masks: set[Node] = set()  # inlined, and made by simple ops from far smaller values
    inlined: dict[Node, _Inlined] = {}
    for node in nodes:
        if node.op is Realize or not can_fuse(node):
            realized.add(node)
        if node in realized or node.op.kind is Kind.VIEW:
            continue
        bases = {x.viewed() for x in node.inputs}
        size = hint(node.numel)
        parts = [inlined.get(x) or _Inlined(0, 0, frozenset([x])) for x in bases]
        cost = node.op.cost + sum(part.cost for part in parts)
        depth = 1 + max((part.depth for part in parts), default=0)
        read = frozenset[Node]().union(*(part.read for part in parts))

        is_mask = node.op.cost <= 1 and all(x in masks or 64 * hint(x.numel) <= size for x in bases)
        if _is_row_scalar(node, uses, options):
            is_cheap = cost <= ROW_INSTRUCTIONS
            cost = 0  # beside the work on the row's elements
        else:
            is_cheap = _is_cheap_to_repeat(node, cost, read, uses, options)
        if is_mask and size >= LARGE_MASK and not uses.is_broadcast(node):
            is_cheap = cost <= MASK_INSTRUCTIONS

        is_repeated = uses.elements[node] > size and not is_cheap
        if is_repeated and _widens_half(node) and not options.traits.works_in_cache:
            realized.add(node.inputs[0].viewed())  # which takes half the bytes
            inlined.pop(node.inputs[0].viewed(), None)
            inlined[node] = _Inlined(node.op.cost, 1, frozenset(bases))
        elif depth > MAX_DEPTH or len(read) > MOST_READS or is_repeated:
            realized.add(node)
        else:
            inlined[node] = _Inlined(cost, depth, read)
            if is_mask:
                masks.add(node)
    return realized


class _Inlined(NamedTuple):
    """What it takes to compute one element of a value inside a kernel that uses it."""

    cost: int  # instructions
    depth: int  # of its expression
    read: frozenset[Node]  # the buffers that it loads from


class _Uses:
    """How much each value is read, through any views of it."""

    def __init__(self, nodes: list[Node]) -> None:
        self.elements = Counter[Node]()  # that its users read, in all
        self.users = Counter[Node]()
        self.along_rows: set[Node] = set()  # broadcast, but not the same all along a row
        for node in nodes:
            if node.op.kind is Kind.VIEW:
                continue
            broadcasts = node.op.kind is Kind.POINTWISE or node.op is P.Gather
            for x in set(node.inputs):
                self.elements[x.viewed()] += hint(node.numel if broadcasts else x.numel)
                self.users[x.viewed()] += 1
                has_columns = bool(x.shape) and not same(x.shape[-1], 1)
                if broadcasts and has_columns and hint(x.numel) < hint(node.numel):
                    self.along_rows.add(x.viewed())

    def is_broadcast(self, node: Node) -> bool:
        return self.elements[node] > self.users[node] * hint(node.numel)


def _is_row_scalar(node: Node, uses: _Uses, options: CompileOptions) -> bool:
    """Whether a kernel would compute it only once for each long row, as it does a norm's scale."""
    # A GPU's tile computes a column's value once too. A CPU would for every element.
    if node in uses.along_rows and options.traits.works_in_cache:
        return False
    is_one_column = bool(node.shape) and same(node.shape[-1], 1)
    return is_one_column and uses.elements[node] >= LONG_ROW * hint(node.numel)


def _is_cheap_to_repeat(
    node: Node, cost: int, read: frozenset[Node], uses: _Uses, options: CompileOptions
) -> bool:
    """Whether computing an element again beats storing and loading it, and adds no traffic."""
    stays_cached = uses.is_broadcast(node) or options.traits.works_in_cache
    if not options.costs.is_cheaper_to_repeat(cost, stays_cached=stays_cached):
        return False
    large_operands = [x for x in read if 4 * hint(x.numel) > hint(node.numel)]
    return len(large_operands) <= 1


def _widens_half(node: Node) -> bool:
    x = node.inputs[0] if node.op is P.Cast else node
    return x.dtype.is_half and node.dtype.itemsize > 2 and same(x.viewed().numel, node.numel)


def roots_of(node: Node, places: Places) -> Iterator[Root]:
    """The loops that fill a realized node's buffer, or its place in another's."""
    buffer = places.get(node, node).viewed()

    def root(role: Role, value: Node, **more: Any) -> Root:
        return Root(role, buffer, value, tuple(range(len(value.shape))), **more)

    if node.op is P.Input or same(node.numel, 0):
        return
    if is_template(node):
        yield root(Role.TEMPLATE, node)
    elif node.op is P.Cat:
        for piece, place in pieces_of(Builder(), node, places):
            layout = strided(place)
            assert layout is not None
            if piece.viewed() not in places or places[piece.viewed()].viewed() is not buffer:
                yield root(Role.FILL, piece, strides=layout[0], offset=layout[1])
    elif node.op is Realize and _is_written_in_place(node, places):
        return
    elif node.op is P.Scatter:
        yield root(Role.FILL, node.inputs[0])
        yield root(Role.SCATTER, node.inputs[1])
    elif node.op in P.SCANS:
        yield root(Role.SCAN, node, columns=node.shape[node.dim])
    elif node.op is Partial:
        yield root(Role.PARTIAL, node.inputs[0], columns=math.prod(node.shape[1:]))
    elif node.op.kind is Kind.REDUCE:
        x, reduced = node.inputs[0], reduced_dims(node)[1]
        order = (*(d for d in range(len(x.shape)) if d not in reduced), *reduced)
        yield Root(Role.REDUCE, node, x, order, math.prod(x.shape[d] for d in reduced))
    else:
        yield root(Role.DEFINE, node)


def _is_written_in_place(copy: Node, places: Places) -> bool:
    """Whether the launch that computes the copy's operand writes it straight into the copy."""
    (x,) = copy.inputs
    return places.get(x.viewed(), x).viewed() is copy


def overwrite(destination: Node, value: Node, offset: int) -> Root:
    shape: Shape = destination.shape
    order = memory_order(shape, [Meta(shape, destination.strides, destination.dtype, CPU)])
    return Root(Role.OVERWRITE, destination, value, order, offset=offset)
