"""Splits a deep matmul along its inner size, where its tiles alone would leave the chip idle.

A weight's gradient is the usual case: a small result, summed over every token.
"""

from __future__ import annotations

import math
from functools import reduce

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.rewrite import Rewriter
from ..ir.sym import divide, hint, same
from ..machine.options import CompileOptions
from ..machine.tiling import Tiling
from .primitives import SplitMatmul

MOST_TERMS = 16  # pieces that pointwise work adds up, which fuses with whatever follows
SMALL_RESULT, SHORTEST_PIECE = 128 * 128, 1024  # on a CPU: elements, and steps of the inner size


def tiling_of(matmul: Node, options: CompileOptions) -> Tiling:
    a, b = matmul.inputs
    *batch, rows, depth = a.shape
    tf32 = options.settings.matmul_tf32
    return Tiling(options.chip, a.dtype, tf32, math.prod(batch), rows, depth, b.shape[-1])


def split_matmul(build: Rewriter, node: Node) -> Node | None:
    """Compute a deep matmul as the sum of products over pieces of its inner size.

    The pieces are float32, and are added in a fixed order and rounded once. The choice looks at
    nothing but sizes, so a product that is computed again has the same bits.
    """
    if same(node.numel, 0):
        return None
    is_cpu = build.options.chip.vendor == "cpu"
    count = _cpu_pieces(node) if is_cpu else tiling_of(node, build.options).best_pieces()
    if count == 1:
        return None
    pieces = _as_batch(build, node, count) if is_cpu else build(SplitMatmul, node.inputs, count)
    if count > MOST_TERMS:
        total = build(P.Sum, [pieces], (0,))
    else:
        terms = [build.narrow(pieces, 0, number, 1) for number in range(count)]
        total = reduce(lambda a, b: build(P.Add, [a, b]), terms)
    return build.cast(build(P.Reshape, [total], node.shape), node.dtype)


def _cpu_pieces(matmul: Node) -> int:
    """The number of cores has no say, so that the sum's bits do not depend on it."""
    depth = matmul.inputs[0].shape[-1]
    if len(matmul.shape) > 2 or hint(matmul.numel) > SMALL_RESULT:
        return 1
    fitting = (n for n in (16, 8, 4) if hint(depth) >= n * SHORTEST_PIECE)
    return next((n for n in fitting if divide(depth, n) is not None), 1)


def _as_batch(build: Rewriter, matmul: Node, count: int) -> Node:
    a, b = matmul.inputs
    piece = a.shape[1] // count
    a = build(P.Permute, [build(P.Reshape, [a], (a.shape[0], count, piece))], (1, 0, 2))
    return build(P.Matmul, [a, build(P.Reshape, [b], (count, piece, b.shape[1]))])
