"""One launch's share of an attention, as a graph on `[*batch, row, column]`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import DType
from ...ir.graph import Builder, Graph, Node, ancestors, can_fuse, extract
from ...ir.layout import Shape
from ...ir.primitives import Kind
from ...ir.sym import same
from ..primitives import Attention, Realize
from .find import Sink

COSTLIEST_MASK = 24  # instructions; a mask or a bias that takes more is computed once, and read


class Output(NamedTuple):
    """`term` is a reduction for ROWS, and otherwise is shaped, or broadcasts, like the scores.

    ACROSS is `term @ operand`. DOWN is `term.mT @ operand`, for each of the parts that the rows are
    dealt into. TILES is the sum of `term` over the dimensions where `shape` has a 1.
    """

    sink: Sink
    term: Node
    operand: Node | None
    shape: Shape
    dtype: DType


@dataclass(eq=False)
class Body:
    graph: Graph  # its inputs are the launch's, and its matmuls are the products
    shape: Shape
    parts: int
    same_bits: bool  # whether every launch must get the very same scores, to find a maximum again
    outputs: list[Output]
    live: list[Node]  # if any, each row's first column that matters, and the one past its last


def launch_of(
    build: Builder,
    own: Callable[[Node], bool],
    shape: Shape,
    parts: int,
    same_bits: bool,
    outputs: list[Output],
    live: list[Node],
) -> Node:
    """The node that computes `outputs`. What is not its `own` it reads, or inlines."""
    operands = [output.operand for output in outputs if output.operand is not None]
    values = [output.term for output in outputs] + live
    buffers = _buffers(values, operands, own, shape)
    graph = extract({node: node.strides for node in buffers}, values + operands)
    new = dict(zip(values + operands, graph.outputs))
    moved = [o._replace(term=new[o.term], operand=o.operand and new[o.operand]) for o in outputs]
    body = Body(graph, shape, parts, same_bits, moved, [new[x] for x in live])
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


class _Unfusable:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (node.op is Realize or not can_fuse(node))


def _is_inlined(node: Node, shape: Sequence[int]) -> bool:
    """Masks and biases that are worked out from positions must not take a matrix of memory."""
    if node.op.kind is Kind.VIEW or node.op in (P.Full, P.Iota):
        return True
    if node in _Unfusable():
        return False
    if same(node.numel, math.prod(shape)):
        return True
    if len([size for size in node.shape if not same(size, 1)]) < 2:
        return node.op.cost == 1 and all(x.viewed().op in (P.Full, P.Iota) for x in node.inputs)
    tree = ancestors([node], _Unfusable())
    smaller = all(not same(x.numel, node.numel) for x in tree if x in _Unfusable())
    return smaller and sum(x.op.cost for x in tree if can_fuse(x)) <= COSTLIEST_MASK
