"""Recognises the parts of a softmax, among a graph's nodes or a kernel's expressions alike."""

from __future__ import annotations

from typing import Protocol, Self, TypeVar

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.sym import same


class Computed(Protocol):
    """What the matchers here need of a graph's `Node`, or of a kernel's `Expr`."""

    @property
    def op(self) -> P.Primitive: ...

    @property
    def inputs(self) -> tuple[Self, ...]: ...


Value = TypeVar("Value", bound=Computed)


def shifted_exp(value: Value) -> tuple[Value, Value] | None:
    """`x` and `shift`, if the value is `exp(x - shift)`."""
    if value.op is not P.Exp or value.inputs[0].op is not P.Sub:
        return None
    x, shift = value.inputs[0].inputs
    return x, shift


def quotient(node: Node) -> tuple[Node, ...] | None:
    """`a` and `b`, for `a / b` or `a * (1 / b)`."""
    if node.op is P.Div:
        return node.inputs
    if node.op is P.Mul:
        for a, factor in (node.inputs, node.inputs[::-1]):
            if factor.op is P.Div and _is_one(factor.inputs[0]):
                return a, factor.inputs[1]
    return None


def _is_one(node: Node) -> bool:
    return node.op is P.Full and same(node.fill_value, 1)


def is_peak_of(x: Value, shift: Value) -> bool:
    return shift.op is P.Max and shift.inputs[0] is x


def is_at_most_one(value: Value) -> bool:
    """Whether it is `exp(x - shift)`, with a shift that follows the largest `x` upward."""

    def covers(x: Value, shift: Value) -> bool:
        # A further score, such as a sink's, may raise it. A masked row's -inf may be replaced.
        if shift.op in (P.Maximum, P.Where):
            return any(covers(x, each) for each in shift.inputs[-2:])
        return is_peak_of(x, shift)

    parts = shifted_exp(value)
    return parts is not None and covers(*parts)


def is_softmax_total(total: Value, weights: Value) -> bool:
    """Whether it is the sum of `weights`, the largest of which is exactly 1."""
    parts = shifted_exp(weights)
    return total.op is P.Sum and total.inputs[0] is weights and bool(parts and is_peak_of(*parts))
