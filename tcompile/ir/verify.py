"""What every pass must keep true of a graph. `TCOMPILE_VERIFY=1` checks it after each.

Sizes are compared by their current values, so that checking adds no guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from . import primitives as P
from .dtypes import FLOAT, bool_, float32, int64
from .graph import Graph, Node, ancestors
from .layout import Shape
from .primitives import Kind
from .sym import hint

_FLOATS_ONLY = {P.Sqrt, P.Exp, P.Expm1, P.Log, P.Log1p, P.Tanh, P.Erf, P.Sin, P.Cos, P.Div}
_FLOATS_ONLY |= {P.Atan2, P.CopySign}
_NO_FLOATS = {P.Not, P.And, P.Or, P.Xor, P.CheckIndex}


def verify(graph: Graph) -> None:
    inputs = set(graph.inputs)
    if len(inputs) != len(graph.inputs) or any(x.op is not P.Input for x in inputs):
        raise AssertionError(f"a graph's inputs must be distinct inputs, and are {graph.inputs}")
    for position, value in graph.writes.items():
        if not _alike(graph.inputs[position], value):
            raise AssertionError(f"{value} is written to {graph.inputs[position]}")
    for node in ancestors(graph.results()):
        if node.op is P.Input and node not in inputs:
            raise AssertionError(f"{node} is used, and is not among the graph's inputs")
        for holds, rule in _rules(node):
            if not holds:
                raise AssertionError(f"{node} of {list(node.inputs)} with {node.params}: {rule}")


def verify_rewrite(rule: str, old: Node, new: Node) -> None:
    if not _alike(old, new):
        raise AssertionError(f"the rule {rule} turns {old} into {new}")


def _sizes(shape: Shape) -> Shape:
    return tuple(map(hint, shape))


def _alike(a: Node, b: Node) -> bool:
    return a.dtype is b.dtype and _sizes(a.shape) == _sizes(b.shape)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1]))


def _rules(node: Node) -> Iterator[tuple[bool, str]]:
    """Each rule for the node: whether it holds, and its wording. A rule may count on those before it."""
    op = node.op
    own = _sizes(node.shape)
    shapes = [_sizes(x.shape) for x in node.inputs]
    yield all(x.age < node.age for x in node.inputs), "a node is younger than its operands"
    yield min(own, default=0) >= 0, "no size is negative"
    if op.kind is Kind.POINTWISE:
        yield all(_broadcasts(shape, own) for shape in shapes), "the operands broadcast"
        values = node.inputs[1:] if op is P.Where else node.inputs
        narrowest = min((x.dtype for x in values), key=lambda dtype: dtype.itemsize)
        is_half = narrowest.kind == FLOAT and narrowest.itemsize == 2  # its numbers are float32
        allowed = (narrowest, float32) if is_half else (narrowest,)
        yield all(x.dtype in allowed for x in values), "the operands have one type"
        yield op is not P.Where or node.inputs[0].dtype is bool_, "a condition is a bool"
        yield op not in _FLOATS_ONLY or narrowest.kind == FLOAT, "it takes floats"
        yield op not in _NO_FLOATS or narrowest.kind != FLOAT, "it takes no floats"
    elif op in P.COMBINE or op is P.Flip:
        dims = node.dims
        yield len(set(dims) & set(range(len(own)))) == len(dims), "each dimension is there, once"
    elif op is P.Permute:
        yield sorted(node.order) == list(range(len(shapes[0]))), "the order is a permutation"
    elif op is P.Reshape:
        yield math.prod(shapes[0]) == math.prod(own), "the number of elements stays"
    elif op is P.Expand:
        yield _broadcasts(shapes[0], own), "the operand broadcasts"
    elif op is P.Slice:
        dim, start, length, step = _sizes(node.params)
        inside = start >= 0 and step > 0 and start + (length - 1) * step < shapes[0][dim]
        yield inside or length == 0, "the slice is inside its operand"
    elif op is P.Window:
        dim, size, step = _sizes(node.params)
        yield size <= shapes[0][dim] and step > 0, "a window is inside its operand"
    elif op is P.Matmul:
        a, b = shapes
        yield len(a) == len(b) >= 2 and a[:-2] == b[:-2], "the leading dimensions are the same"
        yield a[-1] == b[-2], "the inner sizes are the same"
        yield node.inputs[0].dtype is node.inputs[1].dtype, "the operands have one type"
    elif op is P.GroupedMatmul:
        a, b, ends = shapes
        yield len(a) == 2 and len(ends) == 1 and b[:-2] in ((), ends), "each group has an end"
        yield a[-1] == b[-2], "the inner sizes are the same"
        yield node.inputs[0].dtype is node.inputs[1].dtype, "the operands have one type"
    elif op in P.SCANS:
        yield 0 <= node.dim < len(own), "the dimension is there"
        yield all(shape == own for shape in shapes), "the operands have one shape"
    elif op is P.Cat:
        dim = node.dim
        others = {shape[:dim] + shape[dim + 1 :] for shape in shapes}
        yield len(others) == 1, "the pieces differ in one dimension only"
        yield all(x.dtype is node.dtype for x in node.inputs), "the pieces have one type"
    elif op is P.Gather or op is P.Scatter:
        axes = node.axes
        first = 2 if op is P.Scatter else 1
        points = own if op is P.Gather else shapes[1]
        yield len(axes) == len(shapes[0]), "each dimension has an axis or an index"
        yield axes.count(None) == len(shapes) - first, "each index has a dimension"
        yield all(x.dtype is int64 for x in node.inputs[first:]), "indices are int64"
        yield all(_broadcasts(shape, points) for shape in shapes[first:]), "the indices broadcast"
        fits = (a is None or points[a] <= size for a, size in zip(axes, shapes[0]))
        yield all(fits), "no axis runs past its dimension"
        yield node.inputs[first - 1].dtype is node.dtype, "the values have the base's type"
