"""Convolutions, as matrix products over windows.

A convolution is bilinear, so it and its two gradients are each other's derivatives, to any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..autograd._derivative import with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.layout import Shape
from ..ir.sym import ceil_div
from .arguments import checked_tensor, integer
from .autocast import lower_precision
from .padding import padded
from .windows import (
    Sizes,
    Slide,
    check_spatial,
    counts_of,
    per_dim,
    slid,
    slides_of,
    trailing,
    windows,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]

Slides = Sequence[Slide]
_STILL = Slide(1, 1, 0, 0, 1)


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


def _weight_gradient(g: Tensor, a: Tensor, params: tuple[Slides, int]) -> Tensor:
    """Where it can, this slides over the gradient and not the input.

    The input's gradient needs the same windows, so a graph copies them once, and the input's
    windows need not be kept for the backward.
    """
    slides, groups = params
    if not a.requires_grad or any(
        s.stride != 1 or max(s.before, s.after) >= s.span or s.after < 0 for s in slides
    ):
        return _correlated(a, g, slides, groups)
    mirrored = [
        s._replace(before=s.span - 1 - s.before, after=s.span - 1 - s.after) for s in slides
    ]
    total = _correlated(g, a, mirrored, groups).unflatten(0, (groups, a.shape[1] // groups))
    return total.transpose(1, 2).flip(tuple(range(3, total.ndim))).contiguous().flatten(0, 1)


@with_derivative(
    lambda g, a_shape, b, params: _transposed(g, b, *params, a_shape[2:]), _weight_gradient
)
def _convolution(x: Tensor, weight: Tensor, slides: Slides, groups: int) -> Tensor:
    columns = _columns(x, slides, groups)
    filters = weight.transpose(1, 2).flatten(1).unflatten(0, (groups, 1, weight.shape[0] // groups))
    product = apply(P.Matmul, (filters.expand(*columns.shape[:2], -1, -1), columns))
    product = product.unflatten(3, (x.shape[0], *counts_of(x.shape[3:], slides[1:])))
    return product.permute(3, 0, 2, 1, *range(4, product.ndim)).contiguous().flatten(1, 2)


@with_derivative(
    lambda g, a_shape, b, params: _transposed(b, g, *params, a_shape[2:]),
    lambda g, a, params: _convolution(a, g, *params),
)
def _correlated(x: Tensor, grad: Tensor, slides: Slides, groups: int) -> Tensor:
    """The gradient of a convolution's weight."""
    grad = grad.unflatten(1, (groups, grad.shape[1] // groups))
    rows = grad.permute(1, 3, 2, 0, *range(4, grad.ndim)).flatten(3)
    total = apply(P.Matmul, (_columns(x, slides, groups), rows.mT)).sum(1)
    first, *others = (slide.size for slide in slides)
    total = total.mT.unflatten(2, (first, x.shape[1] // groups, *others))
    return total.transpose(2, 3).contiguous().flatten(0, 1)


@with_derivative(
    lambda g, b, params: _convolution(g, b, *params[:2]),
    lambda g, a, params: _correlated(g, a, *params[:2]),
)
def _transposed(x: Tensor, weight: Tensor, slides: Slides, groups: int, lengths: Shape) -> Tensor:
    """The gradient of a convolution's input, which has `lengths`.

    Places that are a stride apart meet the same taps of the kernel. Each such phase is a plain
    convolution, so the phases are computed as channels and then interleaved.
    """
    rank = len(slides)
    plain: list[Slide] = []
    for dim, slide in reversed(list(enumerate(slides, 2))):
        stride, dilation = slide.stride, slide.dilation
        if stride != 1 and dilation != 1:
            spread = padded(weight.unsqueeze(dim + 1), dim + 1, 0, dilation - 1)
            weight, dilation = spread.flatten(dim, dim + 1).narrow(dim, 0, slide.span), 1
        taps = ceil_div(weight.shape[dim], stride)
        weight = padded(weight, dim, 0, taps * stride - weight.shape[dim])
        weight = weight.unflatten(dim, (taps, stride)).flip(dim)
        before = (taps - 1) * dilation - slide.before // stride
        after = (slide.before + lengths[dim - 2] - 1) // stride + 1 - x.shape[dim]
        # Padding comes first, since a crop at one end may reach into the other's padding.
        if before < 0 or after < 0:
            x = padded(
                padded(x, dim, max(before, 0), max(after, 0)), dim, min(before, 0), min(after, 0)
            )
            before = after = 0
        plain.insert(0, Slide(taps, 1, before, after, dilation))
    channels = weight.shape[1] * groups
    weight = weight.unflatten(0, (groups, weight.shape[0] // groups))
    weight = weight.permute(0, 2, *range(4, weight.ndim, 2), 1, *range(3, weight.ndim, 2))
    phases = _convolution(x, weight.flatten(0, 1 + rank), plain, groups)
    phases = phases.unflatten(1, (channels, *[slide.stride for slide in slides]))
    result = phases.permute(0, 1, *[d for n in range(2, 2 + rank) for d in (n + rank, n)])
    if result.shape[-1] != 1:
        # A cat's pieces are stored into place by plain loops. A view would have each kernel that
        # reads the result divide for every element.
        result = apply(P.Cat, result.split(1, -1), result.ndim - 1)
    sizes = result.shape
    result = result.reshape(*sizes[:2], *[a * b for a, b in zip(sizes[2::2], sizes[3::2])])
    for dim, (slide, length) in enumerate(zip(slides, lengths), 2):
        result = result.narrow(dim, slide.before % slide.stride, length)
    return result.contiguous()


def _check(
    name: str, rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> None:
    check_spatial(x, rank, name)
    shape = checked_tensor(weight).shape
    if len(shape) != rank + 2 or integer(groups) < 1 or shape[0] % groups != 0 or shape[0] == 0:
        raise RuntimeError(f"{name} in {groups} groups cannot have a weight of {list(shape)}")
    taken, given = shape[1] * groups, shape[0]
    if "transpose" in name:
        taken, given = given, taken
    if x.shape[-rank - 1] != taken:
        raise RuntimeError(
            f"{name} with a weight of {list(shape)} in {groups} groups takes {taken} channels, "
            f"but the input of {list(x.shape)} has {x.shape[-rank - 1]}"
        )
    if bias is not None and checked_tensor(bias).shape != (given,):
        raise RuntimeError(f"{name} needs a bias of [{given}], not {list(bias.shape)}")
    for other in (weight, bias):
        if other is not None and other.dtype is not x.dtype:
            raise RuntimeError(f"{name} needs one dtype, not {x.dtype} and {other.dtype}")


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slides: Slides,
    groups: int,
    lengths: Shape | None = None,
) -> Tensor:
    """For any rank, with or without a batch. `lengths` asks for the transposed convolution."""
    rank, outer = len(slides), x.shape[: -len(slides) - 1]
    x = x if outer else x.unsqueeze(0)
    if rank == 1:  # as an image of one row
        x, weight, slides = x.unsqueeze(2), weight.unsqueeze(2), (_STILL, *slides)
    if lengths is None:
        result = _convolution(x, weight, slides, groups)
    else:
        result = _transposed(x, weight, slides, groups, (1, *lengths)[-len(slides) :])
    if rank == 1 or not outer:
        result = result.view(*outer, result.shape[1], *result.shape[-rank:])
    return result if bias is None else result + trailing(bias, rank)


def _forward(rank: int) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        _check(f"conv{rank}d", rank, input, weight, bias, groups)
        named = padding if isinstance(padding, str) else None
        ends = 0 if isinstance(padding, str) else padding
        slides = slides_of(rank, weight.shape[2:], stride, ends, dilation)
        if named not in (None, "valid", "same"):
            raise RuntimeError(f'padding must be integers, "valid" or "same", not {named!r}')
        if named == "same":
            if math.prod(slide.stride for slide in slides) != 1:
                raise RuntimeError('padding="same" needs a stride of 1')
            slides = tuple(
                [s._replace(before=(s.span - 1) // 2, after=s.span // 2) for s in slides]
            )
        counts_of(input.shape[-rank:], slides)
        return _run(input, weight, bias, slides, groups)

    convolve.__name__ = convolve.__qualname__ = f"conv{rank}d"
    return op(lower_precision(convolve))


def _backward(rank: int) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        _check(f"conv_transpose{rank}d", rank, input, weight, bias, groups)
        slides = slides_of(rank, weight.shape[2:], stride, padding, dilation)
        extra = per_dim(output_padding, rank, "output_padding", 0)
        if any(n >= s.stride and n >= s.dilation for n, s in zip(extra, slides)):
            raise RuntimeError("output_padding must be less than the stride or the dilation")
        lengths = [
            (count - 1) * s.stride + s.span - 2 * s.before + n
            for count, s, n in zip(input.shape[-rank:], slides, extra)
        ]
        if any(length < 1 for length in lengths):
            raise RuntimeError(f"this padding leaves an output of {lengths}")
        # With these ends, the plain convolution of the result has just the input's size.
        slides = tuple([s._replace(after=s.after - n) for s, n in zip(slides, extra)])
        return _run(input, weight, bias, slides, groups, tuple(lengths))

    convolve.__name__ = convolve.__qualname__ = f"conv_transpose{rank}d"
    return op(lower_precision(convolve))


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_backward, (1, 2, 3))
