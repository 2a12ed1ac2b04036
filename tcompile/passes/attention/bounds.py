"""Finds each row's live columns where a mask adds, or selects, a number such as -10,000.

A score is dead if it is so low, whatever the products are, that its weight is exactly zero. That
takes bounds on the scores, which come from the largest of the operands. Where those prove nothing,
the whole row is live.
"""

from __future__ import annotations

import math
from functools import cache, reduce

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, DType, float32, int32
from ...ir.graph import Builder, Node
from ...ir.layout import Shape
from ...ir.sym import same, source
from .zeros import RISING, Unknown, Zeros, of_rows

MARGIN = 4000.0  # how far a dead score is below what the products alone can reach
VANISHING = 800.0  # exp(-VANISHING) is zero, even in float64
LARGEST = 2.0**20  # of the queries and keys

Bounds = tuple[Node, Node]


def live_by_bounds(build: Builder, zeros: Zeros, own: set[Node], shape: Shape) -> list[Node]:
    return _Bounding(build, zeros, own).live(shape)


def live_columns(build: Builder, dead: Node, shape: Shape, sound: Node | None = None) -> list[Node]:
    """Each row's first column that is not dead, and the one past its last. A row has all its
    columns if none is left, or if the answer is not `sound` for it."""
    if of_rows(dead):
        raise Unknown
    dead = build(P.Reshape, [dead], (*[1] * (len(shape) - len(dead.shape)), *dead.shape))
    column, along = build.cast(build(P.Iota, (), shape[-1:]), int32), (len(shape) - 1,)
    start, end, before = (build.constant(n, int32) for n in (0, shape[-1], -1))
    first = build(P.Min, [build(P.Where, [dead, end, column])], along)
    last = build(P.Sub, [build(P.Max, [build(P.Where, [dead, before, column])], along), before])
    holds = build(P.Less, [first, last])
    if sound is not None:
        holds = build(P.And, [sound, holds])
    return [build(P.Where, [holds, first, start]), build(P.Where, [holds, last, end])]


class _Bounding:
    """Builds nodes for the lowest and the highest that a score can be, by interval arithmetic."""

    def __init__(self, build: Builder, zeros: Zeros, own: set[Node]) -> None:
        self.build, self.own, self.zeros, self.score = build, own, zeros, zeros.score
        self.bounds = cache(self._bounds)
        self.reach: list[Node] = []  # bounds on the scores before any mask
        self.largest = self._largest()

    def _op(self, op: P.Primitive, *inputs: Node | float) -> Node:
        return self.build(
            op, [x if isinstance(x, Node) else self.build.constant(x, float32) for x in inputs]
        )

    def _cast(self, node: Node, dtype: DType = float32) -> Node:
        return self.build.cast(node, dtype)

    def _products(self, nodes: list[Node]) -> list[Node]:
        seen, stack = dict.fromkeys(nodes), list(nodes)
        while stack:
            node = stack.pop()
            if node in self.own and node.op is not P.Matmul:
                stack += [x for x in node.inputs if x not in seen]
                seen |= dict.fromkeys(node.inputs)
        return [node for node in seen if node in self.own and node.op is P.Matmul]

    def _largest(self) -> Node:
        """The largest absolute value in the operands of the score's matmuls.

        Operands of one shape are reduced together, which takes fewer kernels.
        """
        operands = {_elements(x) for p in self._products([self.score]) for x in p.inputs}
        if not operands:
            raise Unknown
        by_shape: dict[str, list[Node]] = {}
        for node in sorted(operands, key=lambda node: node.age):
            by_shape.setdefault(source(node.shape), []).append(self._op(P.Abs, self._cast(node)))
        peaks = []
        for sizes in by_shape.values():
            together = reduce(lambda a, b: self._op(P.Maximum, a, b), sizes)
            peak = self.build(P.Max, [together], tuple(range(len(together.shape))))
            peaks.append(self.build(P.Reshape, [peak], ()))
        return reduce(lambda a, b: self._op(P.Maximum, a, b), peaks)

    def live(self, shape: Shape) -> list[Node]:
        op = self._op
        highest = self._cast(self.bounds(self.score)[1])
        floors = [self._cast(self.bounds(shift)[0]) for shift in dict.fromkeys(self.zeros.shifts)]
        is_bias = same(highest.numel, math.prod(shape)) and self.score.op is not P.Where
        if of_rows(highest) or is_bias or not self.reach:
            raise Unknown
        reach = reduce(lambda a, b: op(P.Maximum, a, b), map(self._cast, self.reach))
        limit = op(P.Sub, -MARGIN, reach)
        conditions = [op(P.Less, self.largest, LARGEST)]
        conditions += [op(P.Less, op(P.Add, limit, VANISHING), floor) for floor in floors]
        for floor in floors:
            conditions.append(op(P.Less, op(P.Abs, floor), LARGEST**3))
        sound = reduce(lambda a, b: op(P.And, a, b), conditions)
        return live_columns(self.build, op(P.Less, highest, limit), shape, sound)

    def _bounds(self, node: Node) -> Bounds:
        """A node's lower and upper bound. Raises `Unknown` for a primitive with no rule here."""
        if node not in self.own:
            return node, node
        build, op = self.build, self._op
        if node.op is P.Matmul:
            depth = node.inputs[0].shape[-1] * 1.02  # for rounding
            top = self._cast(op(P.Mul, op(P.Mul, self.largest, self.largest), depth), node.dtype)
            return op(P.Neg, top), top
        if node.op is P.Where and node.inputs[0] in self.own:
            (a, b), (c, d) = map(self.bounds, node.inputs[1:])
            return op(P.Minimum, a, c), op(P.Maximum, b, d)
        if node.dtype.kind != FLOAT:
            raise Unknown
        lows, highs = zip(*map(self.bounds, node.inputs))
        if node.op is P.Max:
            low, high = (
                x[0] if of_rows(x[0]) else build(P.Max, x, (len(x[0].shape) - 1,))
                for x in (lows, highs)
            )
            return low, high
        if not all(map(of_rows, highs)):  # a mask or a bias meets the scores
            inner = [n for n, x in enumerate(node.inputs) if x in self.own and of_rows(highs[n])]
            self.reach += [op(P.Abs, ends[n]) for n in inner for ends in (lows, highs)]
        if node.op in (*RISING, P.Where):
            return build(node.op, lows, *node.params), build(node.op, highs, *node.params)
        if node.op is P.Sub:
            return op(P.Sub, lows[0], highs[1]), op(P.Sub, highs[0], lows[1])
        by_exact = node.op is P.Mul and not self.own.issuperset(node.inputs)
        if node.op is P.Neg or by_exact or (node.op is P.Div and node.inputs[1] not in self.own):
            ends = build(node.op, lows), build(node.op, highs)
            return op(P.Minimum, *ends), op(P.Maximum, *ends)
        raise Unknown


def _elements(operand: Node) -> Node:
    """A node with the same elements, in the order of their memory."""
    while operand.op in (P.Reshape, P.Permute, P.Expand):
        (operand,) = operand.inputs
    return operand
