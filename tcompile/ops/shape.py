"""Operators that view, join, split and repeat."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..autograd._internal import SplitBackward
from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Tensor, wrap_dim
from ..ir import primitives as P
from ..ir.dtypes import INTEGER, promote_types
from ..ir.layout import (
    Shape,
    channels_last_order,
    inverse,
    make_meta,
    permuted,
    reshaped_strides,
    with_size,
)
from ..ir.sym import ceil_div, same_shape
from .arguments import Dims, cast, checked_tensor, dims_of, integer, integers, new_shape
from .convert import contiguous
from .creation import places_along
from .layouts import gives_contiguous, is_channels_last, keeps_layout

__all__ = [
    "cat", "chunk", "concat", "flatten", "flip", "movedim", "narrow", "permute", "reshape",
    "select", "split", "squeeze", "stack", "t", "transpose", "tril", "triu", "unbind", "unflatten",
    "unsqueeze",
]  # fmt: skip


def _inferred(x: Tensor, sizes: Sequence[int | Sequence[int]]) -> Shape:
    shape = integers(sizes)
    unknown = [dim for dim, size in enumerate(shape) if size < 0]
    known = math.prod(size for dim, size in enumerate(shape) if dim not in unknown)
    if len(unknown) == 1 and shape[unknown[0]] == -1 and known != 0 and x.numel() % known == 0:
        return (*shape[: unknown[0]], x.numel() // known, *shape[unknown[0] + 1 :])
    if unknown or known != x.numel():
        raise RuntimeError(f"the shape {list(shape)} does not fit a tensor of {x.numel()} elements")
    return shape


@op
def view(self: Tensor, *shape: int | Sequence[int]) -> Tensor:
    return apply(P.Reshape, (self,), _inferred(self, shape))


@op
def reshape(
    input: Tensor, *sizes: int | Sequence[int], shape: Sequence[int] | None = None
) -> Tensor:
    target = _inferred(input, sizes if shape is None else [shape])
    if reshaped_strides(input._meta.shape, input._meta.strides, target) is None:
        input = contiguous(input)
    return apply(P.Reshape, (input,), target)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape, first, last = (
        input._meta.shape,
        wrap_dim(start_dim, input.ndim),
        wrap_dim(end_dim, input.ndim),
    )
    if first > last:
        raise RuntimeError("flatten's start_dim cannot come after its end_dim")
    return input if first == last and shape else _flatten(input, first, last)


@op
def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    shape = x._meta.shape
    return reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@op
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    shape, dim = input._meta.shape, wrap_dim(dim, input.ndim)
    return view(input, (*shape[:dim], *sizes, *shape[dim + 1 :]))


@op
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    shape, strides, dim = input._meta.shape, input._meta.strides, wrap_dim(dim, input.ndim + 1)
    stride = shape[dim] * strides[dim] if dim < len(shape) else 1
    return _with_ones(
        input, (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:])
    )


@op
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    dims = () if isinstance(dim, tuple | list) and not dim else dims_of(input, dim)
    meta = input._meta
    kept = [d for d, n in enumerate(meta.shape) if d not in dims or n != 1]
    return _with_ones(input, permuted(meta.shape, kept), permuted(meta.strides, kept))


def _with_ones(x: Tensor, shape: Shape, strides: Shape) -> Tensor:
    """A view with other dimensions of size 1. Their strides move no element, but PyTorch lays
    results out by them."""
    result = apply(P.Reshape, (x,), shape)
    if not same_shape(strides, result._meta.strides) and 0 not in shape:
        result._meta = make_meta(shape, strides, x.dtype, x.device, result._meta.batch)
    return result


@op
def permute(
    input: Tensor, *order: int | Sequence[int], dims: Sequence[int] | None = None
) -> Tensor:
    wrapped = tuple(
        [wrap_dim(dim, input.ndim) for dim in integers(order if dims is None else [dims])]
    )
    if sorted(wrapped) != list(range(input.ndim)):
        raise RuntimeError(f"{list(wrapped)} is no order of {input.ndim} dimensions")
    return apply(P.Permute, (input,), wrapped)


@op
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = wrap_dim(dim0, input.ndim), wrap_dim(dim1, input.ndim)
    order = list(range(input.ndim))
    if order:
        order[a], order[b] = b, a
    return apply(P.Permute, (input,), tuple(order))


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t() needs at most 2 dimensions, not {input.ndim}; use transpose()")
    return transpose(input, 0, -1)


@op
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    moved, places = (
        [wrap_dim(d, input.ndim) for d in integers([dims])] for dims in (source, destination)
    )
    if not len(moved) == len(set(moved)) == len(set(places)) == len(places):
        raise RuntimeError(
            f"movedim needs one place for each dimension; got {source} and {destination}"
        )
    order = [dim for dim in range(input.ndim) if dim not in moved]
    if input.ndim:
        for place, dim in sorted(zip(places, moved)):
            order.insert(place, dim)
    return permute(input, order)


@op
def expand(self: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None) -> Tensor:
    wanted = integers(sizes if size is None else [size])
    own = (None,) * (len(wanted) - self.ndim) + self._meta.shape
    shape = tuple(
        [have if want == -1 and have is not None else want for have, want in zip(own, wanted)]
    )
    if len(own) > len(wanted) or any(
        n < 0 or (h is not None and h != 1 and h != n) for h, n in zip(own, shape)
    ):
        raise RuntimeError(
            f"a tensor of shape {list(self.shape)} cannot be expanded to {list(wanted)}"
        )
    return apply(P.Expand, (self,), shape)


@op
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    if input.ndim == 0:
        raise RuntimeError("a tensor with no dimensions cannot be narrowed")
    if isinstance(start, Tensor) and (start.ndim or start.dtype.kind != INTEGER):
        raise RuntimeError(f"narrow must start at one integer, not at {start._meta}")
    size, start, length = input.size(dim), integer(start), integer(length)
    if not -size <= start <= size:
        raise IndexError(f"narrow cannot start at {start} in a dimension of size {size}")
    start = start + size if start < 0 else start
    if length < 0 or start + length > size:
        raise RuntimeError(
            f"{length} elements from {start} on do not fit a dimension of size {size}"
        )
    return apply(P.Slice, (input,), wrap_dim(dim, input.ndim), start, length, 1)


@op
def select(input: Tensor, dim: int, index: int) -> Tensor:
    size, index = input.size(dim), integer(index)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for dimension {dim} of size {size}")
    return squeeze(narrow(input, dim, index, 1), dim)


@op
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if self.ndim == 0:
        return unfold(self.view(1), dimension, size, step)[0]
    if not 0 <= size <= self.size(dimension) or step <= 0:
        raise RuntimeError(
            f"windows of {size} in steps of {step} do not fit a dimension of size {self.size(dimension)}"
        )
    return apply(P.Window, (self,), wrap_dim(dimension, self.ndim), size, step)


@op
@keeps_layout
def flip(input: Tensor, *listed: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
    chosen = integers(listed if dims is None else [dims])
    return (
        apply(P.Flip, (input,), dims_of(input, chosen)) if chosen and input.ndim else input.clone()
    )


def _pieces(x: Tensor, dim: int, sizes: Sequence[int], maker: str) -> tuple[Tensor, ...]:
    recording = state.grad_enabled and x._is_tracked
    before, state.grad_enabled = state.grad_enabled, state.grad_enabled and not recording
    try:
        starts = itertools.accumulate(sizes, initial=0)
        pieces = [apply(P.Slice, (x,), dim, start, size, 1) for start, size in zip(starts, sizes)]
        if maker == "unbind()":
            pieces = [squeeze(piece, dim) for piece in pieces]
    finally:
        state.grad_enabled = before
    if recording:
        SplitBackward(x, pieces, dim, maker)
    return tuple(pieces)


@op
def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    total = tensor.size(dim)
    if isinstance(split_size_or_sections, tuple | list):
        sizes = new_shape([split_size_or_sections])
    else:
        size = integer(split_size_or_sections)
        if size < 0 or (size == 0 and total != 0):
            raise RuntimeError(f"a dimension of size {total} cannot be split into pieces of {size}")
        whole = int(ceil_div(total, size)) - 1 if total != 0 else 0
        sizes = (*[size] * whole, total - size * whole)
    if sum(sizes) != total:
        raise RuntimeError(
            f"the sections {list(sizes)} do not add up to the dimension's size, {total}"
        )
    return _pieces(tensor, wrap_dim(dim, tensor.ndim), sizes, "split()")


def split_method(self: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """The method has its own name for the argument."""
    return split(self, split_size, dim)


@op
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if (chunks := integer(chunks)) <= 0:
        raise RuntimeError(f"chunk needs a positive number of chunks, not {chunks}")
    size = input.size(dim)
    return split(input, ceil_div(size, chunks) if size != 0 else [0] * chunks, dim)


@op
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return _pieces(input, wrap_dim(dim, input.ndim), [1] * input.size(dim), "unbind()")


@op
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"cat takes a list or tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("cat needs at least one tensor")
    dtype = checked_tensor(tensors[0]).dtype
    for x in tensors:
        dtype = promote_types(dtype, checked_tensor(x).dtype)
        if x.ndim == 0:
            raise RuntimeError("a tensor with no dimensions cannot be concatenated; use stack()")
    # As in PyTorch, a tensor of shape [0] fits anywhere, and still gets its gradient.
    first = next((x for x in tensors if x.shape != (0,)), tensors[0])
    shape, dim = first.shape, wrap_dim(dim, first.ndim)
    empty = with_size(shape, dim, 0)
    pieces = [reshape(x, empty) if x.shape == (0,) else x for x in tensors]
    for x in pieces:
        if x.ndim != len(shape) or any(
            a != b for d, (a, b) in enumerate(zip(x.shape, shape)) if d != dim
        ):
            raise RuntimeError(
                f"shapes {list(shape)} and {list(x.shape)} differ outside dimension {dim}"
            )
    pieces = [cast(x, dtype) for x in pieces]
    if not all(map(is_channels_last, tensors)):
        return apply(P.Cat, pieces, dim)
    order = channels_last_order(len(shape))
    joined = apply(P.Cat, [permute(x, order) for x in pieces], order.index(dim))
    return permute(joined, inverse(order))


concat = cat


@op
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if isinstance(tensors, Tensor):
        raise TypeError("stack takes a list or tuple of tensors, not one tensor")
    if not tensors or any(checked_tensor(x).shape != tensors[0].shape for x in tensors):
        raise RuntimeError("stack needs at least one tensor, and all of one shape")
    dim, shape = wrap_dim(dim, tensors[0].ndim + 1), tensors[0].shape
    if dim < len(shape) and all(map(is_channels_last, tensors)):
        return unflatten(cat(tensors, dim), dim, (len(tensors), shape[dim]))
    return cat([unsqueeze(x, dim) for x in tensors], dim)


@op
def repeat(
    self: Tensor, *sizes: int | Sequence[int], repeats: Sequence[int] | None = None
) -> Tensor:
    counts = new_shape(sizes if repeats is None else [repeats])
    if len(counts) < self.ndim:
        raise RuntimeError(f"repeat needs a count for each of the tensor's {self.ndim} dimensions")
    pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._meta.shape))
    spread = expand(
        reshape(self, [n for _, size in pairs for n in (1, size)]),
        [n for pair in pairs for n in pair],
    )
    return view(
        spread._copy_in_order(tuple(range(spread.ndim))), [count * size for count, size in pairs]
    )


def _distance_above_diagonal(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise RuntimeError("tril and triu need at least 2 dimensions")
    return places_along(x, x.ndim - 1) - places_along(x, x.ndim - 2)


@op
@gives_contiguous
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_distance_above_diagonal(input) > diagonal, 0)


@op
@gives_contiguous
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_distance_above_diagonal(input) < diagonal, 0)
