"""Splits a deep matmul along its inner size, where its tiles alone would leave the GPU idle.

A weight's gradient is the usual case: a small result, summed over every token.
"""

from __future__ import annotations

import math
from functools import reduce

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.rewrite import Rewriter
from ..ir.sym import same
from ..machine.options import CompileOptions
from ..machine.tiling import Tiling
from .primitives import SplitMatmul

MOST_TERMS = 16  # pieces that pointwise work adds up, which fuses with whatever follows


def tiling_of(matmul: Node, options: CompileOptions) -> Tiling:
    a, b = matmul.inputs
    *batch, rows, depth = a.shape
    tf32 = options.settings.matmul_tf32
    return Tiling(options.chip, a.dtype, tf32, math.prod(batch), rows, depth, b.shape[-1])


def split_matmul(build: Rewriter, node: Node) -> Node | None:
    """The pieces are float32, and are added in a fixed order and rounded once. The choice looks at
    nothing but sizes, so a product that is computed again has the same bits."""
    if build.options.chip.vendor == "cpu" or same(node.numel, 0):
        return None
    count = tiling_of(node, build.options).best_pieces()
    if count == 1:
        return None
    pieces = build(SplitMatmul, node.inputs, count)
    if count > MOST_TERMS:
        total = build(P.Sum, [pieces], (0,))
    else:
        terms = [build.narrow(pieces, 0, number, 1) for number in range(count)]
        total = reduce(lambda a, b: build(P.Add, [a, b]), terms)
    return build.cast(build(P.Reshape, [total], node.shape), node.dtype)
