"""Pooling, as reductions over windows. Each operator is made for 1, 2 and 3 dimensions."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..autograd._internal import is_differentiated, with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.layout import Shape, contiguous_strides
from ..ir.primitives import Primitive
from ..ir.sym import SymInt, ceil_div, divide, hint, same
from .arguments import cast, integer, widened
from .autocast import full_precision
from .chunks import in_chunks
from .creation import iota
from .indexing import checked_index
from .layouts import in_image_format, is_channels_last, laid_out
from .padding import padded
from .temporaries import gives_view
from .windows import (
    Sizes,
    Slide,
    along,
    check_spatial,
    counts_of,
    per_dim,
    slid,
    slides_of,
    trailing,
    windows,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]

OutputSize = int | Sequence[int | None]


def _for_each_rank(
    function: Callable[..., Any], channels_last: Shape = (1, 2)
) -> list[Callable[..., Any]]:
    """The three operators of a function whose first argument is the rank.

    Those of the ranks in `channels_last` keep a batch of that format so, as PyTorch's do.
    """

    def of_rank(rank: int) -> Callable[..., Any]:
        run = full_precision(function) if rank == 3 else function  # PyTorch's policy

        def pool(input: Tensor, *args: object, **kwargs: object) -> Any:
            check_spatial(input, rank, pool.__name__)
            if any(size == 0 for size in input.shape[-rank - 1 :]):
                raise RuntimeError(f"only the batch of {list(input.shape)} may be empty")
            return run(rank, input, *args, **kwargs)

        pool.__name__ = pool.__qualname__ = f"{function.__name__[1:]}{rank}d"
        vars(pool)["__signature__"] = inspect.signature(functools.partial(function, rank))

        def lay_out(result: Tensor, input: Tensor, *options: object) -> Tensor:
            keeps = rank in channels_last and is_channels_last(input, (rank + 2,))
            if function is _max_pool and rank == 1 and not (input.is_cuda or input.requires_grad):
                keeps = False  # PyTorch has a kernel of its own for this
            return in_image_format(result, keeps)

        operator = op(laid_out(lay_out)(pool))
        return gives_view()(operator) if rank == 1 and function is not _lp_pool else operator

    return [of_rank(rank) for rank in (1, 2, 3)]


def _slides(
    x: Tensor,
    rank: int,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Slide]:
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = size
    slides = list(slides_of(rank, size, stride, padding, dilation))
    for number, (slide, length) in enumerate(zip(slides, x.shape[-rank:])):
        if slide.before > slide.size // 2:
            raise RuntimeError(f"a padding of {padding} is more than half of a kernel of {size}")
        # With `ceil_mode`, a last, partial window counts unless it starts in the padding.
        if ceil_mode and isinstance(length, SymInt):  # the most that any length needs
            slides[number] = slide._replace(after=min(slide.before + slide.stride, slide.span) - 1)
        elif ceil_mode:
            steps = ceil_div(length + 2 * slide.before - slide.span, slide.stride)
            steps = min(steps, (length + slide.before - 1) // slide.stride)
            needed = steps * slide.stride + slide.span - length - slide.before
            if steps >= 0:
                slides[number] = slide._replace(after=max(needed, 0))
    counts_of(x.shape[-rank:], slides)
    return slides


# Maxima


def _put_back(
    values: Tensor, places: Tensor, shape: Shape, rank: int, reduction: Primitive | None
) -> Tensor:
    """Zeros of `shape`, with the values at these flat places of its last `rank` dimensions."""
    outer = shape[:-rank]
    zeros = values.new_zeros((*outer, math.prod(shape[-rank:])))
    axes = (*range(len(outer)), None)
    return apply(P.Scatter, (zeros, values, places), axes, reduction).view(shape)


@with_derivative(
    lambda g, a_shape, b, rank: _put_back(cast(g, g.dtype.wide), b, a_shape, rank, P.Sum),
    None,
)
def _max_pool_at(x: Tensor, places: Tensor, maxima: Tensor, rank: int) -> Tensor:
    """The maxima, known to be the elements of `x` at `places`."""
    return maxima.detach()


def _first_maxima(
    x: Tensor, view: Tensor, coordinates: list[tuple[Tensor, Tensor]], return_indices: bool
) -> Any:
    """`view` has the windows. Each dimension's coordinates are their starts, and offsets in them."""
    rank = len(coordinates)
    maxima = view.amax(tuple(range(x.ndim, view.ndim)))
    if not return_indices and not is_differentiated(x):
        return maxima
    find = functools.partial(_places_of, lengths=x.shape[-rank:], coordinates=coordinates)
    dim = max(range(x.ndim - rank), key=lambda dim: hint(x.shape[dim]))
    places = in_chunks(find, dim, view.numel(), [view, maxima])
    maxima = _max_pool_at(x, places, maxima, rank)
    return (maxima, places) if return_indices else maxima


def _places_of(
    view: Tensor, maxima: Tensor, lengths: Shape, coordinates: list[tuple[Tensor, Tensor]]
) -> Tensor:
    rank, inner = len(coordinates), tuple(range(maxima.ndim, view.ndim))
    chosen = view == trailing(maxima, rank)
    origin: Any = 0
    offset: Any = 0
    for dim, (starts, steps) in enumerate(coordinates):
        stride, starts = contiguous_strides(lengths)[dim], trailing(starts, rank - dim - 1)
        steps = trailing(steps, rank - dim - 1)
        place = cast(trailing(starts, rank), dtypes.int32) + cast(steps, dtypes.int32)
        chosen = chosen & (place >= 0) & (place < lengths[dim])
        origin, offset = origin + starts * stride, offset + steps * stride
    offset = cast(offset, dtypes.int32)
    # As in PyTorch, the first of equal maxima wins, but the last of several NaNs.
    first = (-offset).where(view != view, offset.where(chosen, 2**31 - 1)).amin(inner).abs()
    # A dilated window can miss every element.
    return (origin + first).clamp(max=math.prod(lengths) - 1)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    slides = _slides(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    view = windows(input.detach(), slides, dtypes.extreme(input.dtype, highest=False))
    coordinates = [
        (
            iota((count,), input.device) * s.stride - s.before,
            iota((s.size,), input.device) * s.dilation,
        )
        for count, s in zip(view.shape[-2 * rank :], slides)
    ]
    return _first_maxima(input, view, coordinates, return_indices)


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    slides = slides_of(rank, kernel_size, kernel_size if stride is None else stride, padding, 1)
    lengths = [
        (n - 1) * s.stride + s.size - 2 * s.before for n, s in zip(input.shape[-rank:], slides)
    ]
    if output_size is not None:
        wanted = per_dim(output_size[-rank:], rank, "output_size")
        if any(abs(a - b) >= s.stride for a, b, s in zip(wanted, lengths, slides)):
            raise ValueError(
                f"output_size must be within a stride of {lengths}, not {list(wanted)}"
            )
        lengths = list(wanted)
    if indices.shape != input.shape:
        raise RuntimeError(f"indices must be {list(input.shape)}, not {list(indices.shape)}")
    places = checked_index(indices, math.prod(lengths), error=RuntimeError)
    return _put_back(input, places, (*input.shape[:-rank], *lengths), rank, None)


# Averages


def _spread(g: Tensor, a_shape: Shape, slides: Sequence[Slide]) -> Tensor:
    """The gradient of sums over windows.

    Each element gathers from the windows that hold it, so that nothing is scattered.
    """
    for dim, slide in enumerate(slides, g.ndim - len(slides)):
        if same(slide.stride, 1) and hint(slide.size) > 8:  # a sum of windows again, with no table
            g = padded(g, dim, slide.size - 1 - slide.before, slide.size - 1 - slide.after)
            g = slid(g, dim, slide).sum(-1)
            continue
        place = iota((a_shape[dim], 1), g.device) + slide.before
        window = place // slide.stride - iota((ceil_div(slide.size, slide.stride),), g.device)
        holds = (
            (window >= 0) & (window < g.shape[dim]) & (place - window * slide.stride < slide.size)
        )
        found = along(g, dim, window.where(holds, 0))
        g = found.where(trailing(holds, g.ndim - dim - 1), 0).sum(dim + 1)
    return g


@with_derivative(_spread)
def _window_sum(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    return windows(x, slides).sum(tuple(range(x.ndim, x.ndim + len(slides))))


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    slides = _slides(input, rank, kernel_size, stride, padding, 1, ceil_mode)
    total = _window_sum(widened(input, "avg_pool"), slides)
    if divisor_override is not None:
        if divisor_override == 0:
            raise RuntimeError("divisor_override cannot be 0")
        return cast(total / divisor_override, input.dtype)
    divisor: Any = 1
    for dim, slide in enumerate(slides, -rank):
        margin = slide.before if count_include_pad else 0
        size: Any = slide.size
        if max(slide.before, slide.after) > margin:
            start = iota((total.shape[dim],), input.device) * slide.stride - slide.before
            size = (start + size).clamp(max=input.shape[dim] + margin) - start.clamp(min=-margin)
            size = trailing(cast(size, total.dtype), -dim - 1)
        divisor = divisor * size
    return cast(total / divisor, input.dtype)


def _lp_pool(
    rank: int,
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    if norm_type == 0:
        raise ValueError("norm_type cannot be 0")
    if abs(norm_type) == math.inf:
        sign = 1 if norm_type > 0 else -1
        return sign * _max_pool(rank, sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
    mean = _avg_pool(rank, input**norm_type, kernel_size, stride, ceil_mode=ceil_mode)
    area = math.prod(per_dim(kernel_size, rank, "kernel_size"))
    return (mean.sign() * mean.abs().relu() * area) ** (1 / norm_type)


# Adaptive pooling


def _counts(x: Tensor, rank: int, output_size: OutputSize) -> Shape:
    given = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    counts = [n if wanted is None else integer(wanted) for wanted, n in zip(given, x.shape[-rank:])]
    if len(given) != rank or any(n < 0 for n in counts):
        raise RuntimeError(f"{list(x.shape)} cannot be pooled to an output_size of {output_size}")
    return tuple(counts)


def _bins(x: Tensor, dim: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each bin starts, its size, and offsets enough for the largest."""
    length, number, count = x.shape[dim], iota((count,), x.device), max(count, 1)
    start, end = number * length // count, ((number + 1) * length + count - 1) // count
    if (widest := divide(length, count)) is None:
        widest = length // count + 2
        widest = widest if isinstance(widest, SymInt) else min(widest, length)
    return start, end - start, iota((widest,), x.device)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    counts, x = _counts(input, rank, output_size), widened(input, "adaptive_avg_pool")
    if all(count == 1 for count in counts):
        return cast(x.mean(tuple(range(-rank, 0)), keepdim=True), input.dtype)
    widths = list(map(divide, x.shape[-rank:], counts))
    if all(isinstance(width, int) for width in widths):
        return _avg_pool(rank, input, widths)
    for dim, count in enumerate(counts, x.ndim - rank):
        (start, size, steps), after = _bins(x, dim, count), x.ndim - dim - 1
        inside = steps < size[:, None]
        found = along(x, dim, (start[:, None] + steps).where(inside, 0))
        x = found.where(trailing(inside, after), 0).sum(dim + 1) / trailing(size, after)
    return cast(x, input.dtype)


def _adaptive_max_pool(
    rank: int, input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    view, coordinates = input.detach(), []
    for dim, count in enumerate(_counts(input, rank, output_size), input.ndim - rank):
        start, size, steps = _bins(input, dim, count)
        steps = steps.minimum(size[:, None] - 1)  # a short bin repeats its last element
        view = along(view, dim, start[:, None] + steps).movedim(dim + 1, -1)
        coordinates.append((start, steps.view(count, *[1] * (rank - 1), steps.shape[1])))
    return _first_maxima(input, view, coordinates, return_indices)


max_pool1d, max_pool2d, max_pool3d = _for_each_rank(_max_pool, (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = _for_each_rank(_max_unpool, (2,))
avg_pool1d, avg_pool2d, avg_pool3d = _for_each_rank(_avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = _for_each_rank(_lp_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _for_each_rank(_adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _for_each_rank(_adaptive_max_pool)
