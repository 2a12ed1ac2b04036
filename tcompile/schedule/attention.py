"""Lowers the body of an attention to a kernel on tiles."""

from __future__ import annotations

from collections.abc import Mapping

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.primitives import Kind
from ..ir.sym import same
from ..passes.attention.body import Body
from ..passes.attention.find import Sink
from ..passes.primitives import Realize
from .index import ZERO, Axis, Index, combine
from .kernel import Expr, Kernel, Store, Write, reachable
from .lower import Coordinates, Lowering, moderate_constant
from .tiled import Contraction, Tiled, matrix, product


class _Kernel(Kernel):
    def _coalesce(self, axes: list[Axis]) -> list[Axis]:
        """The matmuls' operands tell the axes apart, even if nothing else does."""
        return axes


class _Lowering(Lowering):
    def __init__(self, body: Body) -> None:
        products = [node for node in body.graph.nodes() if node.op is P.Matmul]
        super().__init__([list(body.shape[:-1]), [body.shape[-1]]], {*body.graph.inputs, *products})
        for axis in self.rows + self.columns:
            axis.may_split = False
        self.point = tuple(Index({axis: 1}) for axis in self.rows + self.columns)

    def value(self, node: Node) -> Expr:
        return self._broadcast(node, self.point)

    def _reciprocal(self, node: Node, dividend: Expr, divisor: Expr) -> Expr | None:
        """A division for each score would cost a GPU more than the score's products.

        So this rounds twice, for a scale and for a softmax's total, which is at least 1.
        """
        if divisor.dtype.is_half:
            return super()._reciprocal(node, dividend, divisor)
        if number := moderate_constant(divisor):
            return self._expr(P.Full, divisor.dtype, params=(1 / number,))
        is_weight = dividend.op is P.Exp and dividend.args[0].op is P.Sub
        if not is_weight or divisor.axes & self.columns[0].axes:
            return None
        one = self._expr(P.Full, divisor.dtype, params=(1.0,))
        return self._expr(P.Div, divisor.dtype, (one, divisor))

    def _compute(self, node: Node, at: Coordinates) -> Expr:
        if node.op.kind is not Kind.REDUCE:
            return super()._compute(node, at)
        total = self._expr(node.op, node.dtype, (self.value(node.inputs[0]),))
        total.axes &= ~self.columns[0].axes
        return total


def lower_attention(node: Node, results: Mapping[int, Node]) -> tuple[Tiled, list[Node]]:
    """The kernel for those outputs that have `results`, and the graph's node for each buffer."""
    (body,) = node.params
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
            per_row, reduction = output.sink is Sink.ROWS, P.Sum if is_sum else None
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
        contractions.append(Contraction(held, operand, place, result.shape[-1], down))
    kernel = _Kernel(lowering.rows, lowering.columns, stores, None)
    products = [product(x, batch) for x in kernel.loads if x.params[0].op is P.Matmul]
    live = [lowering.value(x) for x in body.live]
    kernel.exprs = reachable([*kernel.exprs, *live])
    downward = [contraction.down for contraction in contractions]
    name = "attention_backward" if any(downward) or len(products) > 1 else "attention"
    name += "_columns" if downward and all(downward) else ""
    name = name if products else "matmul_with_prologue"
    tiled = Tiled(
        name, kernel, batch, row.extent, products, contractions, part, live, body.same_bits
    )
    outer = {inner: x.viewed() for inner, x in zip(body.graph.inputs, node.inputs)}
    return tiled, [outer.get(buffer, buffer) for buffer in tiled.buffers]
