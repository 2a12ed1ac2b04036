"""The operands and results of the matmuls around an attention's scores."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import primitives as P
from ...ir.graph import Builder, Node
from ..primitives import before_widening
from . import axes
from .axes import CannotFuse, Dim, Layout
from .find import Scores, Sink


class MatmulOperand:
    """An operand of one of the matmuls, with its casts and views taken off."""

    def __init__(self, build: Builder, node: Node, layout: Layout, sides: tuple[Dim, Dim]) -> None:
        """`sides` are its positions and its features. Equal operands need the same builder."""
        self.node, self.layout, self.sides = before_widening(build, node), layout, sides
        while self.node.op in (P.Reshape, P.Permute, P.Expand):
            (inner,) = self.node.inputs
            try:
                self.node, self.layout = inner, axes.of_operand(self.node, self.layout, inner)
            except CannotFuse:
                break

    @property
    def dims(self) -> tuple[Dim, ...]:
        return axes.flat(dim for dims in self.layout for dim in dims)

    def is_same(self, other: MatmulOperand) -> bool:
        return self.node is other.node and self.dims == other.dims

    def arranged(self, build: Builder, order: Sequence[Dim]) -> Node:
        return axes.arranged(build, _copied(build, self.node), self.layout, order)


def _copied(build: Builder, node: Node) -> Node:
    """The views that `before_widening` made are younger than a node that is to be redefined."""
    if node.viewed() is node:
        return node
    return build(node.op, [_copied(build, node.inputs[0])], *node.params)


def features(size: int) -> Dim:
    dim = Dim(size)
    dim.may_split = False
    return dim


def factors(
    build: Builder, scores: Scores, product: Node, depth: Dim
) -> tuple[MatmulOperand, MatmulOperand]:
    """A product's operand along the rows, and that along the columns."""
    (a, b), (*batch, left, right) = product.inputs, scores.layout(product)
    pairs = [(a, (*batch, left, (depth,))), (b, (*batch, (depth,), right))]
    of_rows, of_columns = pairs if right == (scores.column,) else pairs[::-1]
    sides = (scores.row, depth), (scores.column, depth)
    return MatmulOperand(build, *of_rows, sides[0]), MatmulOperand(build, *of_columns, sides[1])


def width_of(scores: Scores, sink: Node) -> int:
    """The features of a matmul that takes the scores."""
    return sink.shape[-1 if scores.operand_of(sink) is sink.inputs[0] else -2]


def mixed_in(
    build: Builder, scores: Scores, sink: Node, width: Dim
) -> tuple[MatmulOperand, Layout]:
    """The other operand of a matmul that takes the scores, and how its result lies."""
    source = scores.operand_of(sink)
    (*batch, left, right), is_left = scores.layout(source), source is sink.inputs[0]
    along = scores.row if scores.sinks[sink] is Sink.DOWN else scores.column
    if is_left:
        other, own = (*batch, right, (width,)), (*batch, left, (width,))
    else:
        other, own = (*batch, (width,), left), (*batch, (width,), right)
    return MatmulOperand(build, sink.inputs[is_left], other, (along, width)), own
