"""The plain definition of a convolution and of its two gradients: matrix products over windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..core.dispatch import apply
from ..core.state import state
from ..core.tensor import Tensor
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.graph import Builder, Node, ancestors
from ..ir.layout import CPU, Shape, make_meta
from ..ir.sym import ceil_div
from .arguments import constant
from .padding import padded
from .windows import Slide, counts_of, slid, windows

if TYPE_CHECKING:
    from ..ir.routines import Convolution

Slides = Sequence[Slide]
Role = Literal["output", "image", "weight"]


def convolve(
    gives: Role, a: Tensor, b: Tensor, slides: Slides, groups: int, shape: Shape
) -> Tensor:
    """The operands are as for a `Convolution`. The result is contiguous, and has `shape`."""
    if gives == "image":
        return _transposed(a, b, slides, groups, shape[2:])
    return (_convolution if gives == "output" else _correlated)(a, b, slides, groups)


def plain_definition(
    routine: Convolution, build: Builder, operands: Sequence[Node], shape: Shape
) -> Node:
    """`convolve`, traced into a graph."""
    sizes = routine.roles([x.shape for x in operands], [shape])[1][2:]
    slides = list(
        map(Slide, sizes, routine.stride, routine.before, routine.after, routine.dilation)
    )
    context = TracingContext()
    with context.active():
        state.grad_enabled, state.autocast, state.operator = False, None, "convolution"
        a, b = (context.input(make_meta(x.shape, None, x.dtype, CPU)) for x in operands)
        result = context.value(convolve(routine.gives, a, b, slides, routine.groups, shape))
    new, origin = dict(zip((context.value(a), context.value(b)), operands)), build.origin
    for node in ancestors([result], new):
        if node not in new:
            node.origin = origin
            new[node] = build.copy(node, [new[x] for x in node.inputs])
    return new[result]


def _columns(x: Tensor, slides: Slides, groups: int) -> Tensor:
    """The windows as matrices: `[group, output row, place in a window, sample and output column]`.

    Only the later spatial dimensions are unrolled. The first is outermost in the copy, so that one
    output row's matrix is a run of input rows, and overlaps the next. A 3x3 kernel thus costs three
    copies of the input and not nine; and the last dimension stays last, so nothing is transposed.
    """
    first, rest = slides[0], len(slides) - 1
    x = windows(x.unflatten(1, (groups, x.shape[1] // groups)), slides[1:])
    x = x.permute(1, 3, 2, *range(4 + rest, 4 + 2 * rest), 0, *range(4, 4 + rest))
    rows = padded(x, 1, first.before, first.after).contiguous().flatten(3 + rest).flatten(2, -2)
    return slid(rows, 1, first).movedim(-1, 2).flatten(2, 3)


def _convolution(x: Tensor, weight: Tensor, slides: Slides, groups: int) -> Tensor:
    columns = _columns(x, slides, groups)
    filters = weight.transpose(1, 2).flatten(1).unflatten(0, (groups, 1, weight.shape[0] // groups))
    product = apply(P.Matmul, (filters.expand(*columns.shape[:2], -1, -1), columns))
    product = product.unflatten(3, (x.shape[0], *counts_of(x.shape[3:], slides[1:])))
    return product.permute(3, 0, 2, 1, *range(4, product.ndim)).contiguous().flatten(1, 2)


def _correlated(x: Tensor, grad: Tensor, slides: Slides, groups: int) -> Tensor:
    """The gradient of a convolution's weight: a product for each row of the kernel, over all pixels.

    As in `_columns`, only the later spatial dimensions are unrolled.
    """
    first, rest, channels = slides[0], len(slides) - 1, x.shape[1] // groups
    x = windows(x.unflatten(1, (groups, channels)), slides[1:])
    x = x.permute(1, 2, *range(4 + rest, 4 + 2 * rest), 3, 0, *range(4, 4 + rest))
    rows = padded(x, 2 + rest, first.before, first.after).contiguous().flatten(1, 1 + rest)
    # [group, row of the kernel, channel and place in that row, output row and sample and column]
    rows = slid(rows, 2, first).movedim(-1, 1).flatten(3)
    grad = grad.unflatten(1, (groups, 1, grad.shape[1] // groups))
    grad = grad.permute(1, 2, 3, 4, 0, *range(5, grad.ndim)).flatten(3)
    total = apply(P.Matmul, (grad.expand(-1, first.size, -1, -1), rows.mT))
    total = total.unflatten(3, (channels, *[slide.size for slide in slides[1:]]))
    return total.movedim(1, 3).contiguous().flatten(0, 1)


class _Phases(NamedTuple):
    """Consecutive places within a stride, along one dimension, that meet the same inputs."""

    places: slice
    taps: slice  # of the kernel, once that has been cut into rows of one stride
    slide: Slide | None  # over the input. None if no tap reaches these places.


def _phases_of(slide: Slide, length: int, given: int) -> list[_Phases]:
    """Split one dimension of a transposed convolution into its phases.

    The result has `length`, and the input `given`. The kernel's rows have been reversed.
    """
    stride, rows = slide.stride, ceil_div(slide.span, slide.stride)
    before = rows - 1 - slide.before // stride
    after = (slide.before + length - 1) // stride + 1 - given
    if stride == 1:
        return [_Phases(slice(None), slice(None), slide._replace(before=before, after=after))]

    def rows_met(place: int) -> list[int]:
        taps = range(0, slide.span, slide.dilation)
        return sorted(int(rows) - 1 - at // int(stride) for at in taps if at % stride == place)

    found = []
    for met, group in itertools.groupby(range(stride), rows_met):
        places = list(group)
        taps, own = slice(0), None
        if met:
            step = met[1] - met[0] if len(met) > 1 else 1
            taps = slice(met[0], met[-1] + 1, step)
            own = Slide(len(met), 1, before - met[0], after - (rows - 1 - met[-1]), step)
        found.append(_Phases(slice(places[0], places[-1] + 1), taps, own))
    return found


def _transposed(x: Tensor, weight: Tensor, slides: Slides, groups: int, lengths: Shape) -> Tensor:
    """The gradient of a convolution's input, which has `lengths`.

    Places that are a stride apart meet the same taps of the kernel. Each such phase is a plain
    convolution, so the phases are computed as channels and then interleaved. Phases that meet other
    inputs are computed apart: a zero in place of a tap would turn an infinity into NaNs.
    """
    rank, channels = len(slides), weight.shape[1] * groups
    for dim, slide in reversed(list(enumerate(slides, 2))):
        if slide.stride != 1 and slide.dilation != 1:
            spread = padded(weight.unsqueeze(dim + 1), dim + 1, 0, slide.dilation - 1)
            weight = spread.flatten(dim, dim + 1).narrow(dim, 0, slide.span)
        rows = ceil_div(weight.shape[dim], slide.stride)
        weight = padded(weight, dim, 0, rows * slide.stride - weight.shape[dim])
        weight = weight.unflatten(dim, (rows, slide.stride)).flip(dim)
    weight = weight.unflatten(0, (groups, weight.shape[0] // groups))
    # [group, channel of the result, *places, channel of the input, *taps]
    weight = weight.permute(0, 2, *range(4, weight.ndim, 2), 1, *range(3, weight.ndim, 2))
    choices = list(map(_phases_of, slides, lengths, x.shape[2:]))
    counts = [
        (s.before + n - 1) // s.stride + 1 - s.before // s.stride for s, n in zip(slides, lengths)
    ]

    def computed(chosen: list[_Phases]) -> Tensor:
        """As `[sample, channel, *places, *positions]`, with all phases of the dimensions left."""
        if len(chosen) < rank:
            parts = [computed([*chosen, phases]) for phases in choices[len(chosen)]]
            return parts[0] if len(parts) == 1 else apply(P.Cat, parts, 2 + len(chosen))
        own = weight[(slice(None), slice(None), *[phases.places for phases in chosen])]
        places = own.shape[2 : 2 + rank]
        plain = [phases.slide for phases in chosen if phases.slide is not None]
        if len(plain) < rank:
            return constant(0, x.dtype, x.device, (x.shape[0], channels, *places, *counts))
        own = own[(..., *[phases.taps for phases in chosen])].flatten(0, 1 + rank)
        return _cropping_convolution(x, own, plain, groups).unflatten(1, (channels, *places))

    result = computed([]).permute(0, 1, *[d for n in range(2, 2 + rank) for d in (n + rank, n)])
    if result.shape[-1] != 1:
        # A cat's pieces are stored into place by plain loops. A view would have each kernel that
        # reads the result divide for every element.
        result = apply(P.Cat, result.split(1, -1), result.ndim - 1)
    sizes = result.shape
    result = result.reshape(*sizes[:2], *[a * b for a, b in zip(sizes[2::2], sizes[3::2])])
    for dim, (slide, length) in enumerate(zip(slides, lengths), 2):
        result = result.narrow(dim, slide.before % slide.stride, length)
    # In a graph a copy is free, and asking whether anything was cut off would cost a guard.
    return result._copy_in_order(tuple(range(result.ndim))) if state.tracer else result.contiguous()


def _cropping_convolution(x: Tensor, weight: Tensor, slides: list[Slide], groups: int) -> Tensor:
    """Padding comes first, since a crop at one end may reach into the other's padding."""
    for number, (_, _, before, after, _) in enumerate(slides):
        if before < 0 or after < 0:
            x = padded(x, 2 + number, max(before, 0), max(after, 0))
            x = padded(x, 2 + number, min(before, 0), min(after, 0))
            slides[number] = slides[number]._replace(before=0, after=0)
    return _convolution(x, weight, slides, groups)
