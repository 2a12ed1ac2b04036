"""Keeps a scatter of a few rows, such as an embedding's gradient, out of a buffer of all the rows.

Rows that go to one place are combined in a buffer with a row for each update. Whatever uses the
result looks its rows up there, in its own kernel. So the many rows that get no update are neither
filled nor read. Each sum has the same terms as before.
"""

from __future__ import annotations

import math

from ..ir import primitives as P
from ..ir.dtypes import int64
from ..ir.graph import Builder, Graph, Node, users_of
from ..ir.primitives import Kind
from ..ir.sym import hint, same, same_shape
from ..machine.options import CompileOptions

SHORTEST_ROW = 32  # elements


def compact_scatters(graph: Graph, options: CompileOptions) -> Graph:
    nodes = graph.nodes()
    found = {node for node in nodes if _scatters_rows(node) and _pays(node, options)}
    if not found:
        return graph
    users, results = users_of(nodes), set(graph.results())

    def is_read_once(node: Node) -> bool:
        """Whether only a kernel that runs anyway reads it. A half type's sums are rounded in one."""
        if node.dtype.is_half and node.reduction is not None:
            return True
        readers = users[node]
        return node not in results and {x.op.kind for x in readers} == {Kind.POINTWISE}

    found = set(filter(is_read_once, found))
    if not found:
        return graph
    return graph.mapped(lambda build, node, copy: _compact(build, copy) if node in found else copy)


def _scatters_rows(node: Node) -> bool:
    """Whether it puts whole rows into a constant matrix."""
    if node.op is not P.Scatter or node.inputs[0].op is not P.Full or len(node.shape) != 2:
        return False
    values, index, *_ = node.inputs[1:]
    if node.axes != (None, len(values.shape) - 1) or same(values.numel, 0):
        return False
    is_by_rows = same_shape(index.shape, (*values.shape[:-1], 1))
    return is_by_rows and same(values.shape[-1], node.shape[1])


def _pays(scatter: Node, options: CompileOptions) -> bool:
    """Whether compacting saves time.

    It spares filling and reading the other rows, and costs two launches for a table.
    """
    (rows, width), costs = map(hint, scatter.shape), options.costs
    spared = rows - 2 * hint(scatter.inputs[2].numel)
    seconds = costs.traffic(2 * spared * width * scatter.dtype.wide.itemsize)
    return width >= SHORTEST_ROW and seconds > 2 * costs.launch_seconds > 0


def _compact(build: Builder, scatter: Node) -> Node:
    (base, values, index), (axes, reduction) = scatter.inputs, scatter.params
    (rows, width), count = base.shape, math.prod(index.shape)
    # For each row of the result, the last update that goes there, whose row collects them all.
    blank, numbers = build(P.Full, (), (rows, 1), int64, -1), build(P.Iota, (), index.shape)
    table = build(P.Scatter, [blank, numbers, index], axes, P.Max)
    leaders = build(P.Gather, [table, index], axes, index.shape)
    start = build(P.Full, (), (count, width), base.dtype, base.fill_value)
    combined = build(P.Scatter, [start, values, leaders], axes, reduction)

    zero = build.constant(0, int64)
    found = build(P.Gather, [combined, build(P.Maximum, [table, zero])], (None, 1), base.shape)
    return build(P.Where, [build(P.Less, [table, zero]), base, found])
