"""Keeps the bias of a half matmul in the matmul's kernel, where a kernel of rows would take it on.

That kernel would read the unrounded product from memory, which is twice the bytes.
"""

from __future__ import annotations

from ..ir import primitives as P
from ..ir.graph import Graph, Node, rounded_product, users_of
from ..ir.primitives import Kind
from ..ir.sym import same
from ..machine.options import CompileOptions
from .primitives import Realize
from .simplify import reduced_dims

LONGEST_SEARCH = 64  # nodes of an epilogue


def _is_along_rows(reduction: Node) -> bool:
    kept, reduced = reduced_dims(reduction)
    return max(reduced, default=-1) > max(kept, default=-1)


def epilogue_of(node: Node, users: dict[Node, list[Node]]) -> set[Node] | None:
    """The pointwise work and reshapes that follow. None if a kernel that sweeps the rows has them."""
    seen, stack = {node}, [node]
    while stack and len(seen) < LONGEST_SEARCH:
        value = stack.pop()
        for user in users[value]:
            if user.op in P.SCANS or (user.op.kind is Kind.REDUCE and _is_along_rows(user)):
                return None
            follows = user.op is P.Reshape or user.op.kind is Kind.POINTWISE
            if follows and user.op is not Realize and same(user.numel, node.numel):
                stack += {user} - seen
                seen.add(user)
    return seen - {node}


def round_in_matmuls(graph: Graph, options: CompileOptions) -> Graph:
    nodes = graph.nodes()
    sums = [node for node in nodes if rounded_product(node)]
    if not sums:
        return graph
    users = users_of(nodes)
    apart = {node for node in sums if epilogue_of(node, users) is None}
    if not apart:
        return graph
    return graph.mapped(
        lambda build, node, copy: build(Realize, [copy], "rounded") if node in apart else copy
    )
