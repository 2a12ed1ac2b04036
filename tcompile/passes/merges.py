"""Shares the sort of a long row out among a GPU's programs, since one program would take it whole.

Short runs are sorted apart, and then merged: an element's place is the number of elements that
come before it, which a binary search finds in each run. A mixture of experts sorts one such row.
"""

from __future__ import annotations

import math

from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT, extreme, int32, int64, uint8
from ..ir.graph import Builder, Graph, Node
from ..ir.sym import hint
from ..machine.options import CompileOptions
from .orders import block_width
from .primitives import Realize

RUN = 1024  # what one program sorts at once
MERGED = 32  # runs that become one in a round. The last round may take twice as many.


def merge_long_sorts(graph: Graph, options: CompileOptions) -> Graph:
    def is_long(node: Node) -> bool:
        if node.op not in P.ORDERS or not 0 < hint(math.prod(node.shape[:-1])) < options.chip.units:
            return False
        length = node.inputs[0].shape[-1]
        if node.op is P.Argsort:
            return 2 * RUN < length < 2**30
        # One program would select from a very long row more slowly than many sort it.
        is_narrowed = node.op is P.TopK and block_width(length, node.shape[-1]) is not None
        return not is_narrowed and hint(length) > 16 * RUN and node.numel != 0 and length < 2**30

    if options.traits.holds_rows or not any(map(is_long, graph.nodes())):
        return graph
    return graph.mapped(
        lambda build, node, copy: _by_merging(build, copy) if is_long(node) else copy
    )


def _by_merging(build: Builder, node: Node) -> Node:
    x, last = node.inputs[0], len(node.shape) - 1
    order = _in_runs(build, build(P.Argsort, [x], node.op is not P.Kth and node.descending))
    if node.op is P.Kth:
        return build(P.Gather, [order, node.inputs[1]], (*range(last), None), node.shape)
    return build.narrow(order, last, 0, node.shape[-1])


def _in_runs(build: Builder, node: Node) -> Node:
    """Build an argsort as sorts of short runs, and rounds that merge those."""
    (x,), descending = node.inputs, node.descending
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    sizes = [RUN]  # of the runs that each round starts from
    while length > 2 * MERGED * sizes[-1]:
        sizes.append(MERGED * sizes[-1])
    total = (length + sizes[-1] - 1) // sizes[-1] * sizes[-1]

    x = build.cast(x, uint8) if x.dtype.kind == BOOL else x
    keys = _padded(build, build(P.Reshape, [x], (rows, length)), total, descending)
    runs = build(P.Reshape, [keys], (rows, total // RUN, RUN))
    starts = build(P.Mul, [build(P.Iota, (), (total // RUN, 1)), build.constant(RUN, int64)])
    order = build(P.Add, [build(P.Argsort, [runs], descending), starts])
    order = build(P.Reshape, [order], (rows, total))
    for size, merged in zip(sizes, [*sizes[1:], total]):
        in_order = build(Realize, [build(P.Gather, [keys, order], (0, None), order.shape)])
        groups = 1 if merged is total else total // merged
        shape = rows * groups, merged // size, size
        places = _places(build, build(P.Reshape, [in_order], shape), descending)
        order, places = (build(P.Reshape, [y], (shape[0], merged)) for y in (order, places))
        blank = build(P.Full, (), order.shape, int64, 0)
        order = build(P.Scatter, [blank, order, places], (0, None), None)
        order = build(P.Reshape, [order], (rows, total))
    return build(P.Reshape, [build.narrow(order, 1, 0, length)], node.shape)


def _padded(build: Builder, x: Node, total: int, descending: bool) -> Node:
    """The rows padded to `total` with what sorts last, so that a stable sort leaves that at the end."""
    rows, length = x.shape
    is_nan = x.dtype.kind == FLOAT and not descending
    last = build.constant(math.nan if is_nan else extreme(x.dtype, highest=not descending), x.dtype)
    places = build(P.Iota, (), (1, total))
    nearest = build(P.Minimum, [places, build.constant(length - 1, int64)])
    values = build(P.Gather, [x, nearest], (0, None), (rows, total))
    return build(Realize, [build(P.Where, [build(P.Equal, [places, nearest]), values, last])])


def _places(build: Builder, runs: Node, descending: bool) -> Node:
    """For sorted runs, as [groups, runs, size]: each element's place in its group, once merged."""
    groups, count, size = runs.shape
    shape = groups, count, size, count  # the last is the run that is searched
    own = build(P.Reshape, [runs], (groups, count, size, 1))
    own_run, other_run = build(P.Iota, (), (count, 1, 1)), build(P.Iota, (), (count,))
    wins_ties = build(P.Less, [other_run, own_run])

    def precedes(a: Node, b: Node) -> Node:
        a, b = (b, a) if descending else (a, b)
        is_less = build(P.Less, [a, b])
        if a.dtype.kind != FLOAT:
            return is_less
        only_b_is_nan = build(P.And, [build(P.Equal, [a, a]), build(P.NotEqual, [b, b])])
        return build(P.Or, [is_less, only_b_is_nan])

    ahead = build(P.Full, (), shape, int32, 0)
    for step in [*(size >> n for n in range(1, size.bit_length())), 1]:
        place = build.cast(build(P.Add, [ahead, build.constant(step - 1, int32)]), int64)
        other = build(P.Gather, [runs, place], (0, 3, None), shape)
        is_not_after = build(P.Not, [precedes(own, other)])
        is_ahead = build(P.Where, [wins_ties, is_not_after, precedes(other, own)])
        ahead = build(
            P.Where, [is_ahead, build(P.Add, [ahead, build.constant(step, int32)]), ahead]
        )
    in_own_run = build.cast(build(P.Iota, (), (size, 1)), int32)
    ahead = build(P.Where, [build(P.Equal, [other_run, own_run]), in_own_run, ahead])
    return build.cast(build(P.Sum, [ahead], (3,)), int64)
