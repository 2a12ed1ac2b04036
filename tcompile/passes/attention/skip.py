"""Works out, in ordinary nodes, which columns of each row a mask leaves to be computed.

A score is dead if it is so low, whatever the products are, that its weight is exactly zero. That
takes bounds on the scores, which come from the largest of the operands. Dead scores add only zeros
to each sink, unless a zero meets a NaN or an infinity. Where one might, the whole row is live.
"""

from __future__ import annotations

import math
from functools import cache, reduce

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, DType, bool_, float32, int32
from ...ir.graph import Builder, Node
from ...ir.layout import Shape
from ...ir.primitives import Kind
from ...ir.sym import same, source
from ..softmax import shifted_exp
from .body import Output
from .find import Sink, is_short

SHORTEST = 128  # columns; with fewer, finding out costs more than it saves
MARGIN = 4000.0  # how far a dead score is below what the products alone can reach
VANISHING = 800.0  # exp(-VANISHING) is zero, even in float64
LARGEST = 2.0**20  # of the queries and keys; other operands may be its square

Bounds = tuple[Node, Node]
_RISING = (P.Add, P.Maximum, P.Minimum, P.Cast, P.Tanh)
_TAME = (*_RISING, P.Sub, P.Mul, P.Neg, P.Abs, P.Where)


class _Unknown(Exception):
    """Nothing can be skipped."""


def live_columns(
    build: Builder, exp: Node, outputs: list[Output], own: set[Node], shape: Shape
) -> list[Node]:
    """For each row, the first live column and the one past the last; or nothing, if all may be."""
    if isinstance(shape[-1], int) and shape[-1] < SHORTEST:
        return []
    try:
        live = _Skipping(build, exp, outputs, own).live(shape)
    except _Unknown:
        return []
    return [] if is_short(shape[-1], SHORTEST) else live


def _of_rows(node: Node) -> bool:
    return not node.shape or same(node.shape[-1], 1)


class _Skipping:
    def __init__(self, build: Builder, exp: Node, outputs: list[Output], own: set[Node]) -> None:
        self.build, self.outputs, self.own = build, outputs, own
        (self.score,) = exp.inputs
        if (parts := shifted_exp(exp)) and _of_rows(parts[1]):
            self.score = parts[0]
        self.bounds, self.is_zero = cache(self._bounds), cache(self._is_zero)
        self.is_finite = cache(self._is_finite)
        self.shifts: list[Node] = []  # values of rows, which must lie far above the dead scores
        self.factors: list[Node] = []  # and those that must be finite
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
        """Of all the operands, in as few kernels as their shapes allow."""
        scoring = self._products([self.score])
        others = [x for p in self._products([o.term for o in self.outputs]) for x in p.inputs]
        others += [output.operand for output in self.outputs if output.operand is not None]
        scales = dict.fromkeys(map(_elements, others), 1 / LARGEST)
        scales |= dict.fromkeys((_elements(x) for p in scoring for x in p.inputs), 1.0)
        by_shape: dict[str, list[Node]] = {}
        for node, scale in sorted(scales.items(), key=lambda pair: pair[0].age):
            size = self._op(P.Abs, self._cast(node))
            size = size if scale == 1 else self._op(P.Mul, size, scale)
            by_shape.setdefault(source(node.shape), []).append(size)
        peaks = []
        for sizes in by_shape.values():
            together = reduce(lambda a, b: self._op(P.Maximum, a, b), sizes)
            peak = self.build(P.Max, [together], tuple(range(len(together.shape))))
            peaks.append(self.build(P.Reshape, [peak], ()))
        return reduce(lambda a, b: self._op(P.Maximum, a, b), peaks)

    def live(self, shape: Shape) -> list[Node]:
        op, build, last_dim = self._op, self.build, (len(shape) - 1,)
        for output in self.outputs:
            if not (self.is_finite if output.sink is Sink.ROWS else self.is_zero)(output.term):
                raise _Unknown
        highest = self._cast(self.bounds(self.score)[1])
        floors = [self._cast(self.bounds(shift)[0]) for shift in dict.fromkeys(self.shifts)]
        is_bias = same(highest.numel, math.prod(shape)) and self.score.op is not P.Where
        if _of_rows(highest) or is_bias or not self.reach:
            raise _Unknown
        reach = reduce(lambda a, b: op(P.Maximum, a, b), map(self._cast, self.reach))
        limit = op(P.Sub, -MARGIN, reach)
        conditions = [op(P.Less, self.largest, LARGEST)]
        conditions += [op(P.Less, op(P.Add, limit, VANISHING), floor) for floor in floors]
        for value in dict.fromkeys([*floors, *self.factors]):
            conditions.append(op(P.Less, op(P.Abs, self._cast(value)), LARGEST**3))
        sound = reduce(lambda a, b: op(P.And, a, b), conditions)

        dead = op(P.Less, highest, limit)
        dead = build(P.Reshape, [dead], (*[1] * (len(shape) - len(dead.shape)), *dead.shape))
        column = self._cast(build(P.Iota, (), shape[-1:]), int32)
        start, end, before = (build.constant(n, int32) for n in (0, shape[-1], -1))
        first = build(P.Min, [op(P.Where, dead, end, column)], last_dim)
        last = op(P.Sub, build(P.Max, [op(P.Where, dead, before, column)], last_dim), before)
        sound = op(P.And, sound, op(P.Less, first, last))
        return [op(P.Where, sound, first, start), op(P.Where, sound, last, end)]

    def _bounds(self, node: Node) -> Bounds:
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
            raise _Unknown
        lows, highs = zip(*map(self.bounds, node.inputs))
        if node.op is P.Max:
            low, high = (
                x[0] if _of_rows(x[0]) else build(P.Max, x, (len(x[0].shape) - 1,))
                for x in (lows, highs)
            )
            return low, high
        if not all(map(_of_rows, highs)):  # a mask or a bias meets the scores
            inner = [n for n, x in enumerate(node.inputs) if x in self.own and _of_rows(highs[n])]
            self.reach += [op(P.Abs, ends[n]) for n in inner for ends in (lows, highs)]
        if node.op in (*_RISING, P.Where):
            return build(node.op, lows, *node.params), build(node.op, highs, *node.params)
        if node.op is P.Sub:
            return op(P.Sub, lows[0], highs[1]), op(P.Sub, highs[0], lows[1])
        by_exact = node.op is P.Mul and not self.own.issuperset(node.inputs)
        if node.op is P.Neg or by_exact or (node.op is P.Div and node.inputs[1] not in self.own):
            ends = build(node.op, lows), build(node.op, highs)
            return op(P.Minimum, *ends), op(P.Maximum, *ends)
        raise _Unknown

    def _is_zero(self, node: Node) -> bool:
        """Where the score is dead."""
        if node not in self.own:
            return node.op is P.Full and source(node.params[2]) in ("0", "0.0", "False")
        inputs = node.inputs
        if node.op is P.Exp and inputs[0] is self.score:
            self.shifts.append(self.build.constant(0.0, float32))
            return True
        if node.op in (P.Exp, P.Equal):
            pair = shifted_exp(node) or inputs
            shifted = len(pair) == 2 and pair[0] is self.score and _of_rows(pair[1])
            self.shifts += pair[1:] * shifted
            return shifted
        if node.op is P.NotEqual:
            return inputs == (self.score, self.score)
        if node.op in (P.Cast, P.Neg, P.Add, P.Sub, P.Or, P.Where):
            return all(map(self.is_zero, inputs[node.op is P.Where :]))
        if node.op in (P.Mul, P.And):
            return any(self.is_zero(a) and self.is_finite(b) for a, b in (inputs, inputs[::-1]))
        return node.op is P.Div and self.is_zero(inputs[0]) and self._can_divide(inputs[1])

    def _can_divide(self, divisor: Node) -> bool:
        if divisor not in self.own and _of_rows(divisor):
            self.factors.append(self._op(P.Div, 1.0, self._cast(divisor)))
        return _of_rows(divisor) and self.is_finite(divisor)

    def _is_finite(self, node: Node) -> bool:
        """A reduction counts as finite. If it is not, the live scores spoil its row as well."""
        if node not in self.own:
            if node.op is P.Full and isinstance(node.params[2], int | float):
                return math.isfinite(node.params[2])
            if _of_rows(node) and node.dtype.kind == FLOAT:
                self.factors.append(node)
            base = node.viewed()
            is_mask = base.op is P.Cast and base.inputs[0].dtype is bool_
            return _of_rows(node) or node.dtype.kind != FLOAT or is_mask
        if node.op.kind is Kind.REDUCE:
            if node.op is P.Max and node.inputs[0] is self.score:
                self.shifts.append(node)
            elif node.op is not P.Sum or not self.is_zero(node.inputs[0]):
                raise _Unknown
            return True
        if node.op is P.Matmul or self.is_zero(node):
            return True
        if _of_rows(node) or node.dtype is bool_:
            for x in node.inputs:  # for the conditions that they add
                self.is_finite(x)
            return True
        if node.op is P.Div:
            return self.is_finite(node.inputs[0]) and self._can_divide(node.inputs[1])
        return node.op in _TAME and all(map(self.is_finite, node.inputs))


def _elements(operand: Node) -> Node:
    """A node with the same elements, in the order of their memory."""
    while operand.op in (P.Reshape, P.Permute, P.Expand):
        (operand,) = operand.inputs
    return operand
