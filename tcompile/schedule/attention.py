"""Lowers the body of an attention to a kernel on tiles."""

from __future__ import annotations

from collections.abc import Mapping

from ..ir import primitives as P
from ..ir.dtypes import bool_
from ..ir.graph import Node
from ..ir.primitives import Kind
from ..ir.sym import same
from ..passes.attention.body import Body
from ..passes.attention.find import Sink
from ..passes.primitives import Realize
from ..passes.softmax import is_softmax_total, shifted_exp
from .index import ZERO, Axis, Index, combine
from .kernel import Expr, Kernel, Store, Write, reachable
from .lower import Coordinates, Lowering, moderate_constant
from .tiled import Contraction, Tiled, matrix, product


class _Kernel(Kernel):
    """An attention's kernel, whose axes are never merged."""

    def _coalesce(self, axes: list[Axis]) -> list[Axis]:
        """Keep every axis: the matmuls' operands tell them apart, even if nothing else does."""
        return axes


class _Lowering(Lowering):
    """Lowers an attention's body for one score. Its products are loads, and no axis may split."""

    def __init__(self, body: Body) -> None:
        products = [node for node in body.graph.nodes() if node.op is P.Matmul]
        extents = [list(body.shape[:-1]), [body.shape[-1]]]
        super().__init__(extents, {*body.graph.inputs, *products}, {})
        for axis in self.rows + self.columns:
            axis.may_split = False
        self.point = tuple(Index({axis: 1}) for axis in self.rows + self.columns)

    def value(self, node: Node) -> Expr:
        return self._broadcast(node, self.point)

    def _quotient(self, node: Node, dividend: Expr, divisor: Expr) -> Expr:
        """A division. One by a scale or by a softmax's total multiplies by the reciprocal.

        A division for each score would cost a GPU more than the score's products.
        """
        dtype = divisor.dtype
        if node.inputs[1].dtype.is_half:
            return super()._quotient(node, dividend, divisor)
        if number := moderate_constant(divisor):
            return self._expr(P.Mul, dtype, (dividend, self._constant(1 / number, dtype)))
        if shifted_exp(dividend) is None or divisor.axes & self.columns[0].axes:
            return super()._quotient(node, dividend, divisor)
        if not is_softmax_total(divisor, dividend):  # it may be so small that 1 / total overflows
            size = self._expr(P.Abs, dtype, (divisor,))
            is_tiny = self._expr(P.Less, bool_, (size, self._constant(2.0**-60, dtype)))
            factors = [self._constant(factor, dtype) for factor in (2.0**60, 1.0)]
            boost = self._expr(P.Where, dtype, (is_tiny, *factors))
            dividend, divisor = (self._expr(P.Mul, dtype, (x, boost)) for x in (dividend, divisor))
        reciprocal = self._expr(P.Div, dtype, (self._constant(1.0, dtype), divisor))
        return self._expr(P.Mul, dtype, (dividend, reciprocal))

    def _compute(self, node: Node, at: Coordinates) -> Expr:
        if node.op.kind is not Kind.REDUCE:
            return super()._compute(node, at)
        return self._reduction(node, self.value(node.inputs[0]))


def lower_attention(node: Node, results: Mapping[int, Node]) -> tuple[Tiled, list[Node]]:
    """The kernel for those outputs that have `results`, and the graph's node for each buffer.

    The result of a contraction may be a view of a larger buffer.
    """
    body = node.body
    lowering = _Lowering(body)
    *batch, row = lowering.rows
    part, stores = Axis(body.parts, 0, "part"), []
    contractions: list[Contraction] = []
    for number, result in sorted(results.items()):
        output = body.outputs[number]
        value = lowering.value(output.term)
        if output.operand is None:
            at = [ZERO if same(n, 1) else i for i, n in zip(lowering.point, result.shape)]
            is_sum = output.sink is Sink.TILES and ZERO in at
            per_row = output.sink is Sink.ROWS
            reduction = P.Sum if is_sum else None
            address = combine(at, result.strides)
            stores.append(Store(result, address, value, Write.PLAIN, per_row, reduction))
            continue
        held = next((c.store for c in contractions if c.store.value is value), None)
        if held is None:
            tile = Node(Realize, (output.term,), (), node.origin)
            stores.append(held := Store(tile, lowering.point[-1], value, Write.PLAIN))
        down = output.sink is Sink.DOWN
        place = matrix(result, [part, *batch] if down else batch)
        operand = matrix(output.operand, batch)
        divisor = None
        if output.divisor is not None:
            total = Node(Realize, (output.divisor,), (), node.origin)
            stores.append(
                divisor := Store(total, ZERO, lowering.value(output.divisor), Write.PLAIN, True)
            )
        contractions.append(Contraction(held, operand, place, result.shape[-1], down, divisor))
    kernel = _Kernel(lowering.rows, lowering.columns, stores, None)
    products = [product(x, batch) for x in kernel.loads if x.buffer.op is P.Matmul]
    live = [lowering.value(x) for x in body.live.columns]
    kernel.exprs = reachable([*kernel.exprs, *live])
    downward = [contraction.down for contraction in contractions]
    name = "attention_backward" if any(downward) or len(products) > 1 else "attention"
    name += "_columns" if downward and all(downward) else ""
    name = name if products else "matmul_with_prologue"
    tiled = Tiled(name, kernel, batch, row.extent, products, contractions, part, live)
    tiled.band, tiled.same_bits = body.live.band, body.same_bits
    tiled.within_band = {lowering.value(mask): value for mask, value in body.live.within_band}
    tiled.blocks = [matrix(x, batch) for x in body.live.blocks]
    outer = {inner: x.viewed() for inner, x in zip(body.graph.inputs, node.inputs)}
    return tiled, [outer.get(buffer, buffer) for buffer in tiled.buffers]
