"""Proves, by algebra, that values among attention's scores are a softmax, or its gradient.

Users spell both in many ways, and a custom backward may compute something else. So each value is
worked out as a polynomial in the symbols below, with rounding left aside, and compared with the
one that is wanted.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, float16
from ...ir.graph import Node
from ...ir.primitives import Kind
from ..attention import axes
from ..attention.axes import CannotFuse, Layout
from ..attention.find import Scores
from ..attention.masks import Steps, combined, constant, steps_of


class Powers(NamedTuple):
    """One term of a polynomial, as the power of each of the four symbols."""

    exps: int = 0  # exp(score - peak)
    total: int = 0  # their sum along the row
    slopes: int = 0  # the gradient of the weights: the output's gradient times the values
    mean: int = 0  # the sum of exps * slopes along the row


Polynomial = dict[Powers, float]
WEIGHTS: Polynomial = {Powers(exps=1, total=-1): 1.0}
GRADIENT: Polynomial = {
    Powers(exps=1, total=-1, slopes=1): 1.0,
    Powers(exps=1, total=-2, mean=1): -1.0,
}


class ScoreFormula(NamedTuple):
    """`scale * (q @ k.mT) + mask`. Where the mask is hugely negative, the product may be missing."""

    scale: float
    mask: Steps
    stage: str = "scores"  # or their "peak", or the "shifted" scores less that


Value = ScoreFormula | Polynomial | Steps | None  # None is anything else


def multiple(value: Value, of: Polynomial) -> float | None:
    """The number that `of` must be multiplied by to give the value, if there is one."""
    if not isinstance(value, dict) or value.keys() != of.keys():
        return None
    first, *others = (value[powers] / of[powers] for powers in of)
    return first if all(math.isclose(first, other) for other in others) else None


class Algebra:
    """Works out what a softmax's values are, as formulas in its scores.

    For one attention, whose scores come from `product`. `slopes` is its only other product.
    """

    def __init__(self, scores: Scores, product: Node, slopes: Node | None) -> None:
        self._scores = scores
        self.formula: ScoreFormula | None = None  # whose exps are taken
        self._known: dict[Node, Value] = {product: ScoreFormula(1.0, constant(0.0))}
        if slopes is not None:
            self._known[slopes] = {Powers(slopes=1): 1.0}
        self._of_rows: dict[tuple[Node, Layout], Value] = {}
        for node in sorted(scores.layouts, key=lambda node: node.age):
            if node not in self._known:
                self._known[node] = self._compute(node, scores.layout(node))

    def __getitem__(self, member: Node) -> Value:
        return self._known[member]

    @property
    def seen(self) -> Steps:
        assert self.formula is not None
        return combined(lambda added: added == 0, self.formula.mask)

    def _value(self, node: Node, layout: Layout, depth: int) -> Value:
        scores = self._scores
        if node in scores.layouts:
            return self._known.get(node) if scores.layout(node) == layout else None
        if (node, layout) not in self._of_rows:
            found: Value = steps_of(node, layout, scores.row, scores.column)
            if found is None and depth:
                found = self._compute(node, layout, depth - 1)
            self._of_rows[node, layout] = found
        return self._of_rows[node, layout]

    def _compute(self, node: Node, layout: Layout, depth: int = 12) -> Value:
        scores = self._scores
        if node.op.kind is Kind.REDUCE and node in scores.sinks:
            (x,) = node.inputs
            of_own_row = layout == axes.broadcast(scores.layout(x), node)
            is_total = of_own_row and scores.summed(node) == (scores.column,)
            return _reduced(node, self._known.get(x)) if is_total else None
        is_view = node.op in (P.Reshape, P.Permute, P.Expand)
        if not (is_view or node.op.kind is Kind.POINTWISE):
            return None
        try:
            layouts = [axes.refined(axes.of_operand(node, layout, x)) for x in node.inputs]
        except CannotFuse:
            return None
        operands = [self._value(x, own, depth) for x, own in zip(node.inputs, layouts)]
        if is_view or (node.op is P.Cast and node.dtype.kind == node.inputs[0].dtype.kind == FLOAT):
            return operands[0]
        if node.op is P.Where and isinstance(mask := operands[0], Steps) and not mask.edges:
            return operands[1 if mask.values[0] else 2]
        if any(isinstance(x, ScoreFormula) for x in operands):
            return self._before_exp(node, operands)
        return self._after_exp(node.op, operands)

    def _before_exp(self, node: Node, operands: list[Value]) -> Value:
        """The value of a pointwise node that has a `ScoreFormula` among its operands, or None.

        It follows a scale, a mask, the subtraction of the row's maximum, and the exp itself.
        """
        op, a, b = node.op, operands[0], operands[-1]
        if op is P.Exp and isinstance(a, ScoreFormula) and a.stage == "shifted":
            if self.formula not in (None, a) or not all(x in (0, -math.inf) for x in a.mask.values):
                return None
            self.formula = a
            return {Powers(exps=1): 1.0}
        if op is P.Sub and isinstance(a, ScoreFormula) and b == a._replace(stage="peak"):
            return a._replace(stage="shifted") if a.stage == "scores" else None
        if op is P.Equal and isinstance(a, ScoreFormula) and a.stage == "peak":
            # No mask that the library takes hides a whole row.
            return constant(False) if b == constant(-math.inf) else None

        formula = next(x for x in operands if isinstance(x, ScoreFormula))
        others = [x for x in operands if isinstance(x, Steps)]
        if formula.stage != "scores" or len(others) != len(operands) - 1:
            return None
        # So low a score has no weight. float16 has no lower number.
        lowest = -65000.0 if node.dtype is float16 else -1e30

        def hidden(added: float) -> float:
            return -math.inf if added <= lowest else added or 0.0

        if op is P.Add:
            return formula._replace(
                mask=combined(lambda x, y: hidden(x + y), formula.mask, *others)
            )
        if op is P.Where and a is not formula:
            kept = operands[1] is formula

            def chosen(condition: bool, fill: float, added: float) -> float:
                if condition == kept:
                    return added
                return -math.inf if fill <= lowest else math.nan

            return formula._replace(mask=combined(chosen, *others, formula.mask))
        if op is P.Mul or (op is P.Div and a is formula):
            edges, (factor, *_) = others[0]
            if not edges and 0 < factor < math.inf and formula.mask == constant(0.0):
                return formula._replace(
                    scale=formula.scale * (factor if op is P.Mul else 1 / factor)
                )
        return None

    def _after_exp(self, op: P.Primitive, operands: list[Value]) -> Value:
        """The polynomial that a pointwise primitive makes of these operands, or None."""
        if op is P.Where:
            condition, a, b = operands[0], *map(_polynomial, operands[1:])
            if a == b == {}:
                return {}
            if not isinstance(condition, Steps):
                return None
            if b == {}:
                return self._masked(a, condition)
            return self._masked(b, combined(lambda x: not x, condition)) if a == {} else None
        a, b = _polynomial(operands[0]), _polynomial(operands[-1])
        # Such as the gradient that reaches the peak: its terms cancel.
        if (op is P.Mul and {} in (a, b)) or (op is P.Div and a == {}):
            return {}
        if a is None or b is None:
            return None
        if op is P.Neg:
            return _product(a, {Powers(): -1.0})
        if op is P.Mul:
            return _product(a, b)
        if op is P.Div and len(b) == 1:
            ((powers, factor),) = b.items()
            is_safe = powers == Powers(total=powers.total)  # the others may be zero
            return _product(a, {Powers(total=-powers.total): 1 / factor}) if is_safe else None
        if op in (P.Add, P.Sub):
            return _sum(a, b if op is P.Add else _product(b, {Powers(): -1.0}))
        return None

    def _masked(self, value: Polynomial | None, kept: Steps) -> Value:
        """The value with zeros outside `kept`.

        That changes nothing if the exps are zero there anyway. In any other case it gives None.
        """
        if value is None or self.formula is None or not all(powers.exps for powers in value):
            return None
        covers = combined(lambda seen, kept: kept or not seen, self.seen, kept)
        return value if covers == constant(True) else None


def _reduced(node: Node, value: Value) -> Value:
    if node.op is P.Max and isinstance(value, ScoreFormula) and value.stage == "scores":
        return value._replace(stage="peak")
    if node.op is not P.Sum or not isinstance(value, dict):
        return None
    total: Polynomial = {}
    for powers, factor in value.items():
        if powers.exps != 1 or powers.slopes > 1:
            return None
        summed = Powers(0, powers.total + 1 - powers.slopes, 0, powers.mean + powers.slopes)
        total = _sum(total, {summed: factor})
    return total


def _polynomial(value: Value) -> Polynomial | None:
    if isinstance(value, Steps) and not value.edges and math.isfinite(number := value.values[0]):
        return {Powers(): float(number)} if number else {}
    return value if isinstance(value, dict) else None


def _sum(a: Polynomial, b: Polynomial) -> Polynomial:
    total = {powers: a.get(powers, 0.0) + b.get(powers, 0.0) for powers in a | b}
    return {powers: factor for powers, factor in total.items() if factor}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, x in a.items():
        total = _sum(total, {Powers(*map(sum, zip(left, right))): x * y for right, y in b.items()})
    return total
