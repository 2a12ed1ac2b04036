"""Proves that a score which is masked adds only zeros to all that an attention's launch computes."""

from __future__ import annotations

import math
from functools import cache

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, bool_, float32
from ...ir.graph import Builder, Node
from ...ir.primitives import Kind
from ...ir.sym import same, source
from ..softmax import shifted_exp
from .body import Output
from .find import Sink

RISING = (P.Add, P.Maximum, P.Minimum, P.Cast, P.Tanh)
_TAME = (*RISING, P.Sub, P.Mul, P.Neg, P.Abs, P.Where)


class Unknown(Exception):
    """Raised where a value cannot be shown to vanish, so that no tile can be skipped."""


def of_rows(node: Node) -> bool:
    return not node.shape or same(node.shape[-1], 1)


class Zeros:
    """Shows that values are zero wherever `score` is so low that its weight vanishes.

    It raises `Unknown` where it cannot.
    """

    def __init__(
        self, build: Builder, exp: Node | None, outputs: list[Output], own: set[Node]
    ) -> None:
        self.build, self.outputs, self.own = build, outputs, own
        self.score, self._sigmoid = _score_behind(exp, own)
        self.is_zero, self.is_finite = cache(self._is_zero), cache(self._is_finite)
        self.shifts: list[Node] = []  # values of rows, which must lie far above the dead scores
        for output in outputs:
            if not (self.is_finite if output.sink is Sink.ROWS else self.is_zero)(output.term):
                raise Unknown

    def _is_zero(self, node: Node) -> bool:
        """Whether the node is zero wherever the score is dead."""
        if node not in self.own:
            return node.op is P.Full and source(node.fill_value) in ("0", "0.0", "False")
        inputs = node.inputs
        if node is self._sigmoid or (node.op is P.Exp and inputs[0] is self.score):
            self.shifts.append(self.build.constant(0.0, float32))
            return True
        if node.op in (P.Exp, P.Equal):
            pair = shifted_exp(node) or inputs
            shifted = len(pair) == 2 and pair[0] is self.score and of_rows(pair[1])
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
        return of_rows(divisor) and self.is_finite(divisor)

    def _is_finite(self, node: Node) -> bool:
        """A reduction counts as finite. If it is not, the live scores spoil its row as well."""
        if node not in self.own:
            if node.op is P.Full and isinstance(node.fill_value, int | float):
                return math.isfinite(node.fill_value)
            base = node.viewed()
            is_mask = base.op is P.Cast and base.inputs[0].dtype is bool_
            return of_rows(node) or node.dtype.kind != FLOAT or is_mask
        if node.op.kind is Kind.REDUCE:
            if node.op is P.Max and node.inputs[0] is self.score:
                self.shifts.append(node)
            elif node.op is not P.Sum or not self.is_zero(node.inputs[0]):
                raise Unknown
            return True
        if node.op is P.Matmul or self.is_zero(node):
            return True
        if of_rows(node) or node.dtype is bool_:
            for x in node.inputs:  # for the conditions that they add
                self.is_finite(x)
            return True
        if node.op is P.Div:
            return self.is_finite(node.inputs[0]) and self._can_divide(node.inputs[1])
        return node.op in _TAME and all(map(self.is_finite, node.inputs))


def _score_behind(exp: Node | None, own: set[Node]) -> tuple[Node, Node | None]:
    """The `x` of `exp(x - shift)` or of `exp(x)`; or else that of a sigmoid, and the sigmoid."""
    if exp is not None:
        parts = shifted_exp(exp)
        return parts[0] if parts and of_rows(parts[1]) else exp.inputs[0], None
    for node in sorted(own, key=lambda node: node.age):
        if (x := _sigmoid_of(node)) is not None:
            return x, node
    raise Unknown


def _sigmoid_of(node: Node) -> Node | None:
    """The `x` of `1 / (1 + exp(-x))`."""
    if node.op is not P.Div or node.inputs[0].op is not P.Full or node.inputs[1].op is not P.Add:
        return None
    for one, exp in (node.inputs[1].inputs, node.inputs[1].inputs[::-1]):
        if one.op is P.Full and exp.op is P.Exp and exp.inputs[0].op is P.Neg:
            return exp.inputs[0].inputs[0]
    return None
