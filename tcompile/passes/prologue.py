"""Lets a narrow matmul compute its left operand, a tile at a time, from what is in memory anyway.

That is an attention without products or a softmax, and it takes the same kernels. A wide matmul would
compute the operand again for each tile of its columns, so there the operand is an earlier epilogue.
"""

from __future__ import annotations

import math
from collections import Counter

from ..ir import primitives as P
from ..ir.graph import Graph, Node
from ..ir.primitives import Kind
from ..ir.rewrite import Rewriter, Rules
from ..ir.sym import ceil_div, hint
from ..machine.options import CompileOptions
from .attention.body import Live, Output, launch_of
from .attention.find import Sink
from .primitives import Realize, addressable, half_operands

WIDEST = 64
SMALLEST_OPERAND = 1 << 17  # elements; a smaller one stays in the cache
LONGEST_ROW = 1 << 13

_rules = Rules()


def fuse_prologues(graph: Graph, options: CompileOptions) -> Graph:
    nodes = graph.nodes()
    if not any(node.op is P.Matmul and _is_narrow(node, options) for node in nodes):
        return graph
    return _rules.apply(graph, options)


def _is_narrow(matmul: Node, options: CompileOptions) -> bool:
    a = matmul.inputs[0]
    rows, depth, width = map(hint, (*a.shape[-2:], matmul.shape[-1]))
    fits = 1 < width <= WIDEST and 2 * width <= depth <= LONGEST_ROW and rows >= 256
    is_large = hint(a.numel) >= SMALLEST_OPERAND and all(hint(size) > 1 for size in a.shape)
    return fits and is_large and a.dtype in options.traits.matmul_dtypes


def _is_from_memory(node: Node, uses: Counter[Node], size: int, depth: int = 16) -> bool:
    """Whether only this computes its large values, and from the graph's inputs."""
    if node.op.kind is Kind.SOURCE or hint(node.numel) < size:
        return True
    fuses = node.op.kind in (Kind.POINTWISE, Kind.VIEW) and node.op is not Realize
    if not fuses or uses[node] != 1 or not depth:
        return False
    return all(_is_from_memory(x, uses, size, depth - 1) for x in node.inputs)


@_rules.rule(P.Matmul)
def compute_left_operand(build: Rewriter, node: Node) -> Node | None:
    (a, b), options = node.inputs, build.options
    computed = a.inputs[0] if a.op is P.Reshape else a
    if not _is_narrow(node, options) or computed.op.kind is not Kind.POINTWISE:
        return None
    if not _is_from_memory(a, build.uses, hint(a.numel)):
        return None
    if not a.dtype.is_half and half_operands(build, node, options.traits.matmul_dtypes):
        return None  # it needs only tensor cores
    parts = ceil_div(2 * options.attention_threads, hint(math.prod(a.shape[:-2])))
    output = Output(Sink.ACROSS, a, addressable(build, b), node.shape, node.dtype)
    launch = launch_of(build, lambda x: False, a.shape, parts, False, [output], Live())
    return build(P.Result, [launch], node.shape, node.dtype, 0)
