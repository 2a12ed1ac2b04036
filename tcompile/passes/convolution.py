"""Hands convolutions to the CPU's own kernel, which reads windows straight from the image."""

from __future__ import annotations

import math

from ..ir import primitives as P
from ..ir.graph import Builder, Graph, Node
from ..ir.routines import Convolution
from ..ir.sym import hint
from ..machine.options import CompileOptions
from .primitives import DirectConvolution

MOST_PIECES = 64
SHORTEST_PIECE = 1024  # positions; fewer would not repay storing a copy of the weight
PIECES_BYTES = 8 << 20  # a larger weight has enough blocks of its own to share out


def convolve_directly(graph: Graph, options: CompileOptions) -> Graph:
    if not options.traits.has_convolution or not any(map(_is_convolution, graph.nodes())):
        return graph
    return graph.mapped(lambda build, _, x: _direct(build, x) if _is_convolution(x) else x)


def _is_convolution(node: Node) -> bool:
    return node.op is P.Result and isinstance(node.inputs[0].params[0], Convolution)


def _direct(build: Builder, result: Node) -> Node:
    operands, (routine, (layout,)) = result.inputs[0].inputs, result.inputs[0].params
    count = _pieces(operands[1], result) if routine.gives == "weight" else 1
    pieces = build(DirectConvolution, operands, routine, layout.shape, count)
    total = pieces if count == 1 else build(P.Sum, [pieces], (0,))
    return build(P.Reshape, [total], result.shape)


def _pieces(output: Node, weight: Node) -> int:
    """A small weight's gradient is summed over pieces of the batch, so that threads can share it.

    Only sizes decide, so the sum has the same bits on any number of cores.
    """
    positions = hint(output.shape[0] * math.prod(output.shape[2:]))
    most = min(positions // SHORTEST_PIECE, PIECES_BYTES // hint(weight.nbytes), MOST_PIECES)
    return 1 << (max(most, 1).bit_length() - 1)
