"""Hands convolutions to the CPU's own kernel, which reads windows straight from the image.

One with a window of a single pixel is mostly a matmul instead, which needs no copy and takes an epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..ir import primitives as P
from ..ir.graph import Builder, Graph, Node
from ..ir.layout import Shape
from ..ir.routines import Convolution
from ..ir.sym import hint, same
from ..machine.options import CompileOptions
from .primitives import DirectConvolution
from .split import SMALL_RESULT

MOST_PIECES = 64
SHORTEST_PIECE = 1024  # positions; fewer would not repay storing a copy of the weight
SHORTEST_DEPTHWISE_PIECE = 256  # its weight has one input channel, so a copy is small
PIECES_BYTES = 8 << 20  # a larger weight has enough blocks of its own to share out
FEWEST_CHANNELS, FEWEST_PIXELS = 8, 128  # for a matmul's tiles to be full


def convolve_directly(graph: Graph, options: CompileOptions) -> Graph:
    if not options.traits.has_convolution or not any(map(_is_convolution, graph.nodes())):
        return graph
    return graph.mapped(lambda build, _, x: _direct(build, x) if _is_convolution(x) else x)


def _is_convolution(node: Node) -> bool:
    if node.op is not P.Result:
        return False
    (launch,) = node.inputs
    return launch.op is P.Extern and isinstance(launch.routine, Convolution)


def _direct(build: Builder, result: Node) -> Node:
    operands, (routine, (layout,)) = result.inputs[0].inputs, result.inputs[0].params
    image, weight, _ = routine.roles([x.shape for x in operands], [layout.shape])
    if _is_matmul(routine, image, weight):
        return build(P.Reshape, [_matmul(build, routine, operands)], result.shape)
    count = _pieces(operands[1], result) if routine.gives == "weight" else 1
    pieces = build(DirectConvolution, operands, routine, layout.shape, count)
    total = pieces if count == 1 else build(P.Sum, [pieces], (0,))
    return build(P.Reshape, [total], result.shape)


def _is_matmul(routine: Convolution, image: Shape, weight: Shape) -> bool:
    sizes = *weight[2:], *routine.stride, routine.groups
    if not all(same(size, 1) for size in sizes) or any((*routine.before, *routine.after)):
        return False
    if min(map(hint, weight[:2])) < FEWEST_CHANNELS:
        return False
    if routine.gives == "weight":  # with channels first, it would be a sum of each image's product
        return routine.channels_last and hint(math.prod(weight)) > SMALL_RESULT
    pixels = math.prod(image[2:]) * (image[0] if routine.channels_last else 1)
    return hint(pixels) >= FEWEST_PIXELS


def _matmul(build: Builder, routine: Convolution, operands: Sequence[Node]) -> Node:
    def by_pixel(x: Node) -> Node:
        """The image as a matrix, with a row for each pixel and a column for each channel."""
        shape = x.shape[0] * math.prod(x.shape[2:]), x.shape[1]
        return build(P.Reshape, [build(P.Permute, [x], routine.order)], shape)

    a, b = operands
    if routine.gives == "weight":
        return build(P.Matmul, [build.transposed(by_pixel(b)), by_pixel(a)])
    weight = build(P.Reshape, [b], b.shape[:2])
    if routine.gives == "image":
        weight = build.transposed(weight)
    if routine.channels_last:
        return build(P.Matmul, [by_pixel(a), build.transposed(weight)])
    images = build(P.Reshape, [a], (*a.shape[:2], math.prod(a.shape[2:])))
    return build(P.Matmul, [build(P.Expand, [weight], (a.shape[0], *weight.shape)), images])


def _pieces(output: Node, weight: Node) -> int:
    """A small weight's gradient is summed over pieces of the batch, so that threads can share it.

    Only sizes decide, so the sum has the same bits on any number of cores.
    """
    positions = hint(output.shape[0] * math.prod(output.shape[2:]))
    if positions < 2 * SHORTEST_PIECE:
        return 1
    shortest = SHORTEST_DEPTHWISE_PIECE if same(weight.shape[1], 1) else SHORTEST_PIECE
    most = min(positions // shortest, PIECES_BYTES // hint(weight.nbytes), MOST_PIECES)
    return 1 << (max(most, 1).bit_length() - 1)
