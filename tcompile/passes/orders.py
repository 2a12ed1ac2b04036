"""Rules of `simplify` for sorts and selections."""

from __future__ import annotations

import math

from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT, float32, int64, uint8
from ..ir.graph import Node, strided
from ..ir.layout import is_contiguous
from ..ir.rewrite import Rewriter
from ..ir.sym import SMALLEST, hint, same
from .primitives import Realize

SHORTEST_BLOCK = 16
LONG_ROW = 1 << 13


def block_width(length: int, count: int) -> int | None:
    """The width of the blocks for `narrow_down`, or None if that does not pay."""
    width = 1 << (math.isqrt(hint(length) // max(hint(count), 1)) or 1).bit_length() - 1
    return width if hint(length) >= LONG_ROW and width >= SHORTEST_BLOCK else None


def narrow_down(build: Rewriter, node: Node) -> Node | None:
    """The first k elements of a long row lie in the k blocks whose own first elements come first.

    So one pass of a plain reduction, which all cores share, leaves about sqrt(k * length) elements.
    """
    (x,), (descending, count) = node.inputs, node.params
    *outer, length = x.shape
    last = len(outer)
    width = block_width(length, count)
    if width is None or same(node.numel, 0):
        return None
    # What is left over always stays in. With fewer than two, it would need a graph of its own.
    blocks = (length if isinstance(length, int) else length - SMALLEST) // width
    if blocks < count:
        return None

    def picked(source: Node, places: Node) -> Node:
        return build(P.Gather, [source, places], (*range(last), None), places.shape)

    def plus(places: Node, number: int) -> Node:
        return build(P.Add, [places, build.constant(number, int64)])

    whole = build.narrow(x, last, 0, blocks * width)
    leaders = _first_along_rows(
        build, build(P.Reshape, [whole], (*outer, blocks, width)), descending
    )
    best = build(P.TopK, [build(P.Reshape, [leaders], (*outer, blocks))], descending, count)
    best = picked(best, build(P.Argsort, [best], False))  # so that ties stay in their order
    starts = build(P.Mul, [best, build.constant(width, int64)])
    starts = build(P.Reshape, [starts], (*outer, count, 1))
    places = build(P.Add, [starts, build(P.Iota, (), (width,))])
    places = build(P.Reshape, [places], (*outer, count * width))
    if not same(rest := length - blocks * width, 0):
        others = build(P.Expand, [plus(build(P.Iota, (), (rest,)), blocks * width)], (*outer, rest))
        places = build(P.Cat, [places, others], last)
    return picked(places, build(P.TopK, [picked(x, places)], descending, count))


def _first_along_rows(build: Rewriter, x: Node, descending: bool) -> Node:
    dims = (len(x.shape) - 1,)
    if descending or x.dtype.kind != FLOAT:
        return build(P.Max if descending else P.Min, [x], dims)
    # NaN comes last, so it leads a row only if there is nothing else.
    is_nan = build(P.NotEqual, [x, x])
    inf, nan = (build.constant(number, x.dtype) for number in (math.inf, math.nan))
    least = build(P.Min, [build(P.Where, [is_nan, inf, x])], dims)
    return build(P.Where, [build(P.Min, [is_nan], dims), nan, least])


def lower_order(build: Rewriter, node: Node) -> Node | None:
    """The templates read contiguous rows of a dtype that C has."""
    if same(node.numel, 0):
        return None

    def readable(x: Node) -> Node:
        if x.dtype.is_half or x.dtype.kind == BOOL:
            x = build(P.Cast, [x], float32 if x.dtype.is_half else uint8)
        layout = strided(x)
        in_rows = layout is not None and same(layout[1], 0) and is_contiguous(x.shape, layout[0])
        return x if in_rows else build(Realize, [x])

    operands = tuple(map(readable, node.inputs))
    return None if operands == node.inputs else build(node.op, operands, *node.params)
