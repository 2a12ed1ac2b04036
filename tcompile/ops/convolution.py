"""Convolutions. On a GPU or in a graph each is one node. Its plain definition is in `convolve.py`.

A convolution is bilinear, so it and its two gradients are each other's derivatives, to any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..autograd._internal import stacked_samples, with_derivative
from ..core.batching import batch_sizes, hide, levels_of
from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.dtypes import float32
from ..ir.layout import Shape, channels_last_order, inverse, with_size
from .arguments import cast, checked_tensor, integer
from .autocast import lower_precision
from .convolve import Role, Slides, convolve, plain_definition
from .layouts import in_order, is_channels_last
from .temporaries import gives_view
from .windows import (
    Sizes,
    Slide,
    check_spatial,
    counts_of,
    per_dim,
    slides_of,
    trailing,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]

_STILL = Slide(1, 1, 0, 0, 1)


class _Geometry(NamedTuple):
    slides: Slides
    groups: int
    channels_last: bool  # the layout of the results


@with_derivative(
    lambda g, a_shape, b, geometry: _transposed(g, b, None, geometry, a_shape[2:]),
    lambda g, a, geometry: _correlated(a, g, geometry),
    lambda g: g,
)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
    shape = x.shape[0], weight.shape[0], *counts_of(x.shape[2:], geometry.slides)
    return _compute("output", x, weight, bias, geometry, shape)


@with_derivative(
    lambda g, a_shape, b, geometry: _transposed(b, g, None, geometry, a_shape[2:]),
    lambda g, a, geometry: _convolution(a, g, None, geometry),
)
def _correlated(x: Tensor, grad: Tensor, geometry: _Geometry) -> Tensor:
    """The gradient of a convolution's weight."""
    shape = grad.shape[1], x.shape[1] // geometry.groups, *[s.size for s in geometry.slides]
    return _compute("weight", x, grad, None, geometry, shape)


@with_derivative(
    lambda g, b, geometry: _convolution(g, b, None, geometry),
    lambda g, a, geometry: _correlated(g, a, geometry),
    lambda g: g,
)
def _transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry, lengths: Shape
) -> Tensor:
    """The gradient of a convolution's input, which has `lengths`."""
    shape = x.shape[0], weight.shape[1] * geometry.groups, *lengths
    return _compute("image", x, weight, bias, geometry, shape)


def _is_for_gpu(x: Tensor) -> bool:
    return x.device.type == "cuda" or (state.tracer is not None and state.tracer.plans_for_gpu)


def _compute(
    gives: Role, a: Tensor, b: Tensor, bias: Tensor | None, geometry: _Geometry, shape: Shape
) -> Tensor:
    """A convolution or one of its gradients, as `gives` says.

    On the CPU, half types are computed in float32, and `bias` is added before the rounding.
    """
    dtype, (slides, groups, channels_last) = a.dtype, geometry
    if not _is_for_gpu(a):
        a, b = cast(a, dtype.wide), cast(b, dtype.wide)
    is_compiled = _is_for_gpu(a) or state.tracer is not None
    if a._meta.batch or b._meta.batch:
        result = _for_all_samples(gives, a, b, geometry, shape)
    elif is_compiled and a.is_floating_point() and a.numel() != 0 and b.numel() != 0:
        from ..ir.routines import Convolution  # `import tcompile` does without the graph's routines

        _, stride, before, after, dilation = (tuple(map(int, each)) for each in zip(*slides))
        routine = Convolution(
            gives, stride, before, after, dilation, int(groups), channels_last, plain_definition
        )
        result = apply(P.Convolve, (a, b), routine, shape).permute(inverse(routine.order))
    else:
        result = _laid_out(convolve(gives, a, b, slides, groups, shape), geometry)
    return cast(result if bias is None else result + cast(bias, result.dtype), dtype)


def _for_all_samples(
    gives: Role, a: Tensor, b: Tensor, geometry: _Geometry, shape: Shape
) -> Tensor:
    """`_compute` on batched tensors.

    Under `vmap`, samples that share a weight are more images, and others are more groups.
    """
    level, size = batch_sizes((a, b)).popitem()
    a, dim = stacked_samples(a, level, size), 0
    if gives != "weight" and level not in levels_of(b):
        a, wider = a.flatten(0, 1), geometry
    else:
        a, wider = a.movedim(0, 1).flatten(1, 2), geometry._replace(groups=size * geometry.groups)
        dim = int(gives != "weight")  # of the result's channels; those of `b` are the other
        b = stacked_samples(b, level, size, 1 - dim).flatten(1 - dim, 2 - dim)
    whole = _compute(gives, a, b, None, wider, with_size(shape, dim, size * shape[dim]))
    stack = whole.unflatten(dim, (size, shape[dim])).movedim(dim, 0)
    order = channels_last_order(len(shape)) if geometry.channels_last else range(len(shape))
    return hide(in_order(stack, (0, *[dim + 1 for dim in order])), level)


def _laid_out(x: Tensor, geometry: _Geometry) -> Tensor:
    return x._copy_in_order(channels_last_order(x.ndim)) if geometry.channels_last else x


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


def _gives_channels_last(x: Tensor, weight: Tensor, slides: Slides, groups: int) -> bool:
    """Whether PyTorch's result would be channels-last. In one dimension, the weight decides."""
    if len(slides) == 3 and not x.is_cuda:  # only oneDNN keeps it, on large float32 work
        is_large = x.shape[0] > 1 or x.numel() > 20480 or min(weight.shape[-2:]) > 3
        has_wide_end = any(s.before - s.after >= s.stride for s in slides)  # from `output_padding`
        if x.dtype is not float32 or has_wide_end or not (is_large or groups > 1):
            return False
    return is_channels_last(weight, ranks=(3, 4, 5)) or is_channels_last(x)


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slides: Slides,
    groups: int,
    lengths: Shape | None = None,
) -> Tensor:
    """A convolution of any rank, with or without a batch. `lengths` asks for the transposed one."""
    rank, outer = len(slides), x.shape[: -len(slides) - 1]
    x = x if outer else x.unsqueeze(0)
    channels_last = _gives_channels_last(x, weight, slides, groups)
    if rank == 1:  # as an image of one row
        x, weight, slides = x.unsqueeze(2), weight.unsqueeze(2), (_STILL, *slides)
    geometry = _Geometry(slides, groups, channels_last)
    # As in PyTorch, a half type is rounded once on the CPU, and on a GPU also before the bias.
    early = None
    if bias is not None and x.dtype.is_half and not _is_for_gpu(x):
        early, bias = trailing(bias, len(slides)), None
    if lengths is None:
        result = _convolution(x, weight, early, geometry)
    else:
        result = _transposed(x, weight, early, geometry, (1, *lengths)[-len(slides) :])
    if bias is not None:
        result = result + trailing(bias, len(slides))
    if rank == 1:
        result = result.squeeze(2)
    return result if outer else result.squeeze(0)


def _has_no_batch(input: Tensor, weight: Tensor, *others: object, **options: object) -> bool:
    return input.ndim < weight.ndim


def _forward(rank: int) -> Callable[..., Tensor]:
    def operator(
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

    operator.__name__ = operator.__qualname__ = f"conv{rank}d"
    return gives_view(_has_no_batch)(op(lower_precision(operator)))


def _backward(rank: int) -> Callable[..., Tensor]:
    def operator(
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

    operator.__name__ = operator.__qualname__ = f"conv_transpose{rank}d"
    return gives_view(_has_no_batch)(op(lower_precision(operator)))


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_backward, (1, 2, 3))
