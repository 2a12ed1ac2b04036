"""Works out masks that follow from positions, as functions of `column - row`."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...ir import primitives as P
from ...ir.dtypes import INTEGER, converted
from ...ir.graph import Node
from ...ir.primitives import Kind
from ...ir.sym import Symbolic
from . import axes
from .axes import CannotFuse, Dim, Layout

DEEPEST = 32  # nodes between a mask and its positions
_COMPARISONS = (P.Less, P.LessEqual, P.Equal, P.NotEqual)


class Steps(NamedTuple):
    """A value that is `values[i]` from `edges[i - 1]` up to, but without, `edges[i]`."""

    edges: tuple[int, ...]
    values: tuple[Any, ...]

    def at(self, distance: int) -> Any:
        return self.values[bisect.bisect_right(self.edges, distance)]


def constant(value: Any) -> Steps:
    return Steps((), (value,))


def combined(function: Callable[..., Any], *operands: Steps) -> Steps:
    """`function` of the operands' values, at each distance."""
    edges = sorted({edge for each in operands for edge in each.edges})
    starts = [edges[0] - 1, *edges] if edges else [0]
    values = [function(*[each.at(start) for each in operands]) for start in starts]
    changes = [n for n in range(len(edges)) if values[n + 1] != values[n]]
    return Steps(tuple([edges[n] for n in changes]), (values[0], *[values[n + 1] for n in changes]))


class _Linear(NamedTuple):
    """A linear function of a score's position: the factors of its row and column, and an offset."""

    row: int
    column: int
    offset: int


class _Absolute(NamedTuple):
    """The absolute value of a `_Linear`."""

    of: _Linear


_Value = Steps | _Linear | _Absolute


def steps_of(node: Node, layout: Layout, row: Dim, column: Dim) -> Steps | None:
    """A mask's value for each distance between row and column.

    It is None if the value depends on a tensor, or on more than the distance.
    """
    try:
        found = _evaluate(node, layout, row, column, DEEPEST)
    except CannotFuse:
        return None
    return found if isinstance(found, Steps) else None


def _evaluate(node: Node, layout: Layout, row: Dim, column: Dim, depth: int) -> _Value:
    if node.op is P.Full and not isinstance(value := node.fill_value, Symbolic):
        return constant(converted(value, node.dtype).item() if node.dtype.is_half else value)
    if node.op is P.Iota:
        dims = axes.flat(dim for dims in layout for dim in dims)
        if dims in ((row,), (column,)):
            return _Linear(int(dims == (row,)), int(dims == (column,)), 0)
    is_view = node.op in (P.Reshape, P.Permute, P.Expand)
    if not depth or not (is_view or node.op.kind is Kind.POINTWISE) or node.op in P.FALLIBLE:
        raise CannotFuse
    operands = [
        _evaluate(x, axes.of_operand(node, layout, x), row, column, depth - 1) for x in node.inputs
    ]
    if is_view:
        return operands[0]
    steps = [x for x in operands if isinstance(x, Steps)]
    if len(steps) == len(operands):
        return combined(lambda *values: _in_numpy(node, values), *steps)
    if any(isinstance(x, _Absolute) for x in operands):
        return _of_absolute(node, operands[0], operands[-1])
    return _of_positions(node, list(map(_as_linear, operands)))


def _in_numpy(node: Node, values: tuple[Any, ...]) -> Any:
    with np.errstate(all="ignore"):
        arrays = [converted(value, x.dtype) for value, x in zip(values, node.inputs)]
        return node.op.evaluate(arrays, node.params, node.dtype).item()


def _as_linear(value: _Value) -> _Linear:
    if isinstance(value, _Linear):
        return value
    if isinstance(value, _Absolute):
        raise CannotFuse
    if value.edges or type(value.values[0]) is not int or abs(value.values[0]) >= 2**30:
        raise CannotFuse
    return _Linear(0, 0, value.values[0])


def _of_positions(node: Node, operands: list[_Linear]) -> _Value:
    a, b = operands[0], operands[-1]
    difference = _Linear(*[x - y for x, y in zip(a, b)])
    if node.op in _COMPARISONS and (difference.row, difference.column) in ((-1, 1), (1, -1)):
        tie = -difference.offset * difference.column
        signs = -difference.column, 0, difference.column
        holds = tuple([bool(node.op.numpy(sign, 0)) for sign in signs])
        return combined(bool, Steps((tie, tie + 1), holds))
    if node.dtype.kind == INTEGER and node.dtype.itemsize >= 4:  # a shorter one may wrap
        if node.op is P.Mul and not (b.row or b.column):
            return _Linear(*[x * b.offset for x in a])
        results: dict[P.Primitive, _Value] = {
            P.Add: _Linear(*[x + y for x, y in zip(a, b)]),
            P.Sub: difference,
            P.Neg: _Linear(*[-x for x in a]),
            P.Cast: a,
            P.Abs: _Absolute(a),
        }
        if node.op in results:
            return results[node.op]
    raise CannotFuse


def _of_absolute(node: Node, a: _Value, b: _Value) -> _Value:
    """`|x| < c` holds where both `x < c` and `-x < c` do, and `c < |x|` where either does."""
    if node.op is P.Cast and node.dtype.kind == INTEGER and node.dtype.itemsize >= 4:
        return a
    size, bound = (a, b) if isinstance(a, _Absolute) else (b, a)
    if node.op not in (P.Less, P.LessEqual) or not isinstance(size, _Absolute):
        raise CannotFuse
    sides = []
    for signed in (size.of, _Linear(*[-x for x in size.of])):
        pair = [signed, _as_linear(bound)]
        side = _of_positions(node, pair if size is a else pair[::-1])
        assert isinstance(side, Steps)
        sides.append(side)
    return combined(operator.and_ if size is a else operator.or_, *sides)


def causal_window(seen: Steps) -> tuple[bool, int | None]:
    """Whether a mask is causal, and how many keys it leaves to a query, if that is bounded."""
    if seen == constant(True):
        return False, None
    if seen == Steps((1,), (True, False)):
        return True, None
    if seen.values == (False, True, False) and seen.edges[1] == 1:
        return True, 1 - seen.edges[0]
    raise CannotFuse("its mask is neither causal nor a causal window")
