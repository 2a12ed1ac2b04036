"""Sliding windows over the last dimensions, which convolution and pooling share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.layout import Shape, inverse
from .arguments import cast, checked_tensor, integers
from .creation import iota
from .layouts import channels_last_order, is_channels_last
from .padding import padded

__all__ = ["fold", "unfold"]

Sizes = int | Sequence[int]  # one for all spatial dimensions, or one for each


class Slide(NamedTuple):
    """How a window moves along one dimension, which is padded at both ends."""

    size: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1


def per_dim(value: Sizes, rank: int, name: str, least: int = 1) -> Shape:
    given = integers([value])
    if len(given) not in (1, rank) or any(number < least for number in given):
        raise RuntimeError(f"{name} must be 1 or {rank} integers of at least {least}, not {value}")
    return given * (rank // len(given))


def slides_of(
    rank: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> tuple[Slide, ...]:
    ends = per_dim(padding, rank, "padding", 0)
    sizes, strides = (
        per_dim(kernel_size, rank, "the kernel's size"),
        per_dim(stride, rank, "stride"),
    )
    return tuple(map(Slide, sizes, strides, ends, ends, per_dim(dilation, rank, "dilation")))


def counts_of(lengths: Sequence[int], slides: Sequence[Slide]) -> Shape:
    counts = tuple([slide.count(length) for length, slide in zip(lengths, slides)])
    if any(count < 1 for count in counts):
        raise RuntimeError(
            f"a window of {[s.span for s in slides]} does not fit an input of {list(lengths)} "
            f"with a padding of {[s.before for s in slides]}"
        )
    return counts


def check_spatial(x: Tensor, rank: int, name: str) -> None:
    if checked_tensor(x).ndim - rank not in (1, 2):
        raise RuntimeError(
            f"{name} takes {rank + 2} dimensions, or {rank + 1} without a batch, not {list(x.shape)}"
        )


def slid(x: Tensor, dim: int, slide: Slide) -> Tensor:
    """A view of what is already padded, with a new last dimension that runs through each window."""
    x = apply(P.Window, (x,), dim, slide.span, slide.stride)
    if slide.dilation == 1:
        return x
    return apply(P.Slice, (x,), x.ndim - 1, 0, slide.size, slide.dilation)


def windows(x: Tensor, slides: Sequence[Slide], value: float = 0) -> Tensor:
    """The sliding windows of `x`: from `[..., *lengths]` to `[..., *counts, *sizes]`."""
    numbered = list(enumerate(slides, x.ndim - len(slides)))
    # The padded tensor keeps the image's format, and so do the loops over its windows.
    keeps = len(slides) == x.ndim - 2 and is_channels_last(x)
    order = channels_last_order(x.ndim) if keeps else tuple(range(x.ndim))
    x = x.permute(order)
    for dim, slide in reversed(numbered):
        x = padded(x, order.index(dim), slide.before, slide.after, value)
    x = x.permute(inverse(order))
    for dim, slide in numbered:
        x = slid(x, dim, slide)
    return x


def along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x` at indices known to be in range, whose dimensions take the place of `dim`."""
    after = x.ndim - dim - 1
    axes = (*range(dim), None, *range(dim + index.ndim, dim + index.ndim + after))
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    return apply(
        P.Gather, (x, index.reshape([1] * dim + [*index.shape] + [1] * after)), axes, shape
    )


def trailing(x: Tensor, count: int) -> Tensor:
    """`x` with `count` more dimensions of size 1 at its end."""
    return x.reshape([*x.shape] + [1] * count)


@op
def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    check_spatial(input, 2, "unfold")
    slides = slides_of(2, kernel_size, stride, padding, dilation)
    counts_of(input.shape[-2:], slides)
    patches = windows(input, slides).movedim((-2, -1), (-4, -3))
    return patches._copy_in_order(tuple(range(patches.ndim))).flatten(-2).flatten(-4, -2)


@op
def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    check_spatial(input, 1, "fold")
    slides = slides_of(2, kernel_size, stride, padding, dilation)
    lengths = per_dim(output_size, 2, "output_size")
    area, count = slides[0].size * slides[1].size, math.prod(counts_of(lengths, slides))
    if input.shape[-2] % area != 0 or input.shape[-1] != count:
        raise RuntimeError(
            f"fold needs {count} columns of a multiple of {area} values, not {list(input.shape)}"
        )
    spare = math.prod(lengths)  # what falls on the padding is gathered in one more element
    places = windows(iota(lengths, input.device), slides, spare).permute(2, 3, 0, 1).flatten()
    values = (
        cast(input, input.dtype.wide).unflatten(-2, (input.shape[-2] // area, area)).flatten(-2)
    )
    sums = values.new_zeros((*values.shape[:-1], spare + 1)).index_add(-1, places, values)
    return cast(sums[..., :spare].unflatten(-1, lengths).contiguous(), input.dtype)
