"""One launch's share of an attention, as a graph on `[*batch, row, column]`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import DType
from ...ir.graph import Builder, Graph, Node, ancestors, can_fuse, extract
from ...ir.layout import Shape
from ...ir.primitives import Kind
from ...ir.sym import same
from ..primitives import Attention, Realize
from .find import Sink

BLOCK = 128  # rows and columns, of an entry in a table of blocks
COSTLIEST_MASK = 24  # instructions; a mask or a bias that takes more is computed once, and read


class Output(NamedTuple):
    """One result of an attention's launch.

    `term` is a reduction for ROWS, and otherwise is shaped, or broadcasts, like the scores.

    ACROSS is `term @ operand`. DOWN is `term.mT @ operand`, for each of the parts that the rows are
    dealt into. TILES is the sum of `term` over the dimensions where `shape` has a 1.
    """

    sink: Sink
    term: Node
    operand: Node | None
    shape: Shape
    dtype: DType
    divisor: Node | None = None  # of each row of an ACROSS, once its sum is complete


class Band(NamedTuple):
    """The least and the greatest `column - row` that a mask leaves. None is no bound."""

    low: int | None
    high: int | None


class Live(NamedTuple):
    """Which scores can matter. It is told in one of three ways, or else they all can."""

    band: Band | None = None
    within_band: Sequence[tuple[Node, Any]] = ()  # masks, each with its one value there
    # For each block of the side that a program holds: the other side's blocks, live ones first,
    # and how many those are.
    blocks: Sequence[Node] = ()
    columns: Sequence[Node] = ()  # each row's first live one, and the one past its last


@dataclass(eq=False)
class Body:
    """What one launch of an attention computes. It is the parameter of an `Attention` node.

    `shape` is the scores', and `parts` is how many threads share each matrix's rows.
    """

    graph: Graph  # its inputs are the launch's, and its matmuls are the products
    shape: Shape
    parts: int
    same_bits: bool  # whether every launch must get the very same scores, to find a maximum again
    outputs: list[Output]
    live: Live


def launch_of(
    build: Builder,
    own: Callable[[Node], bool],
    shape: Shape,
    parts: int,
    same_bits: bool,
    outputs: list[Output],
    live: Live,
) -> Node:
    """The node that computes `outputs`. What is not its `own` it reads, or inlines."""
    operands = [*filter(None, (output.operand for output in outputs)), *live.blocks]
    values = [x for output in outputs for x in (output.term, output.divisor) if x is not None]
    values += [*live.columns, *(mask for mask, _ in live.within_band)]
    buffers = _buffers(values, operands, own, shape)
    graph = extract({node: node.strides for node in buffers}, values + operands)
    new: dict[Any, Any] = {None: None, **dict(zip(values + operands, graph.outputs))}
    moved = [
        o._replace(term=new[o.term], operand=new[o.operand], divisor=new[o.divisor])
        for o in outputs
    ]
    live = Live(
        live.band,
        [(new[mask], value) for mask, value in live.within_band],
        [new[x] for x in live.blocks],
        [new[x] for x in live.columns],
    )
    body = Body(graph, shape, parts, same_bits, moved, live)
    return build(Attention, buffers, body)


def _buffers(
    values: list[Node], operands: list[Node], own: Callable[[Node], bool], shape: Shape
) -> list[Node]:
    buffers = dict.fromkeys(operand.viewed() for operand in operands)
    seen, stack = set(values), list(values)
    while stack:
        node = stack.pop()
        if own(node) and node.op is P.Matmul:
            buffers.update(dict.fromkeys(x.viewed() for x in node.inputs))
        elif own(node) or _is_inlined(node, shape):
            stack += [x for x in node.inputs if x not in seen]
            seen.update(node.inputs)
        else:
            buffers[node] = None
    return list(buffers)


class Unfusable:
    """The set of all nodes that a kernel cannot compute inline. It only answers `in`."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (node.op is Realize or not can_fuse(node))


def _is_inlined(node: Node, shape: Sequence[int]) -> bool:
    """Whether the launch computes the node itself.

    Masks and biases that are worked out from positions must not take a matrix of memory.
    """
    if node.op.kind is Kind.VIEW or node.op in (P.Full, P.Iota):
        return True
    if node in Unfusable():
        return False
    if same(node.numel, math.prod(shape)):
        return True
    if _is_vector(node):
        return node.op.cost == 1 and all(x.viewed().op in (P.Full, P.Iota) for x in node.inputs)
    tree = ancestors([node], Unfusable())
    smaller = all(not same(x.numel, node.numel) for x in tree if x in Unfusable())
    return (
        smaller
        and sum(x.op.cost for x in tree if can_fuse(x) and not _is_vector(x)) <= COSTLIEST_MASK
    )


def _is_vector(node: Node) -> bool:
    return len([size for size in node.shape if not same(size, 1)]) < 2
