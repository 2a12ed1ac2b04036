"""Operators that run along a dimension, sort it, or search it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..autograd._derivative import with_derivative
from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Tensor, wrap_dim
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL, DType
from ..ir.primitives import Primitive
from .arguments import Operand, cast, widened
from .creation import places_along
from .indexing import pick
from .layouts import gives_contiguous, keeps_layout
from .maths import logaddexp, tensor_pair
from .pointwise import where
from .reduction import ValuesAndIndices, accumulated
from .shape import cat

__all__ = [
    "argsort", "bucketize", "cummax", "cummin", "cumprod", "cumsum", "isin", "kthvalue",
    "logcumsumexp", "msort", "searchsorted", "sort", "topk",
]  # fmt: skip


def _along_last(primitive: Primitive, x: Tensor, dim: int, *params: Any) -> Tensor:
    if x.ndim == 0:
        return _along_last(primitive, x.view(1), dim, *params).view(())
    return apply(primitive, (x.transpose(dim, -1),), *params).transpose(dim, -1).contiguous()


def _orderable(x: Tensor) -> Tensor:
    return cast(x.detach(), dtypes.uint8) if x.dtype.kind == BOOL else x.detach()


# Scans


@op
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return accumulated(input, dtype, lambda x: _along_last(P.Scan, x, dim, P.Sum))


def _cumprod_backward(g: Tensor, a: Tensor, out: Tensor, params: tuple[int]) -> Tensor:
    """Without dividing by a zero. Second derivatives see no further than two zeros."""
    dim, zero = params[0], a == 0
    seen = zero.cumsum(dim)
    if state.grad_enabled:  # as in PyTorch, a second derivative does not pass the result's hooks
        out = _cumprod(a, dim)

    def from_here_on(x: Tensor) -> Tensor:
        return x.flip(dim).cumsum(dim).flip(dim)

    result = from_here_on(g * out) / a.masked_fill(zero, 1)
    for nth in (zero & (seen == 1), zero & (seen == 2)):
        result = where(nth, from_here_on(g * _cumprod(a.masked_fill(nth, 1), dim)), result)
    return result


@with_derivative(_cumprod_backward)
def _cumprod(x: Tensor, dim: int) -> Tensor:
    return _along_last(P.Scan, x, dim, P.Prod)


@op
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return accumulated(input, dtype, lambda x: _cumprod(x, dim))


def _running_extreme(reduction: Primitive, x: Tensor, dim: int) -> ValuesAndIndices:
    dim = wrap_dim(dim, x.ndim)
    if x.ndim == 0:
        return ValuesAndIndices(x.clone(), x.new_zeros((), dtype=dtypes.int64))
    keys = cast(_orderable(x), _orderable(x).dtype.wide)
    record = (keys == _along_last(P.Scan, keys, dim, reduction)) | keys.isnan()
    places = _along_last(P.Scan, where(record, places_along(x, dim), 0), dim, P.Max)
    return ValuesAndIndices(x.gather(dim, places), places)


@op
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme(P.Max, input, dim)


@op
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme(P.Min, input, dim)


@op
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Each pass doubles the reach. One shift for the whole row would lose the small prefixes."""
    x, dim, reach = widened(input, "logcumsumexp").clone(), wrap_dim(dim, input.ndim), 1
    while x.ndim and reach < x.shape[dim]:
        earlier, later = (x.narrow(dim, start, x.shape[dim] - reach) for start in (0, reach))
        empty = earlier == -math.inf  # left out, since two of them have no gradient
        joined = later.where(empty, logaddexp(earlier.masked_fill(empty, 0), later))
        x, reach = cat([x.narrow(dim, 0, reach), joined], dim), 2 * reach
    return cast(x, input.dtype)


# Sorting


@op
@keeps_layout
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """Always stable."""
    return _along_last(P.Argsort, _orderable(input), dim, bool(descending))


@op
@keeps_layout
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    order = argsort(input, dim, descending)
    return ValuesAndIndices(input.gather(dim, order), order)


def msort(input: Tensor) -> Tensor:
    return sort(input, 0).values


@op
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Always sorted."""
    if not 0 <= k <= (input.size(dim) if input.ndim else 1):
        raise RuntimeError(
            f"topk cannot take {k} elements along dimension {dim} of {list(input.shape)}"
        )
    order = argsort(input, dim, largest)
    order = order.narrow(dim, 0, k).contiguous() if input.ndim else order
    return ValuesAndIndices(input.gather(dim, order), order)


def ranked(
    x: Tensor, dim: int, keepdim: bool, choose: Callable[[Tensor], Tensor]
) -> ValuesAndIndices:
    """One element along `dim`. `choose` takes the sorted order, and gives one place of it."""
    if x.ndim == 0:
        return ValuesAndIndices(x.clone(), argsort(x, dim))
    if x.size(dim) == 0:
        raise IndexError(f"dimension {dim} has no elements to choose from")
    place = choose(argsort(x, dim)).contiguous()
    return ValuesAndIndices(
        *(y if keepdim else y.squeeze(dim) for y in (x.gather(dim, place), place))
    )


@op
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    size = input.size(dim) if input.ndim else 1
    if size != 0 and not 1 <= k <= size:
        raise RuntimeError(f"kthvalue's k must be from 1 to {size}, not {k}")
    return ranked(input, dim, keepdim, lambda order: order.narrow(dim, k - 1, 1))


# Searching


@op
@gives_contiguous
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search, unrolled into one gather for each bit of the result."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(
            f'side must be "left" or "right", and agree with right={right}; got {side!r}'
        )
    edges, x = (y.detach() for y in tensor_pair(sorted_sequence, input))
    if edges.ndim == 0 or (edges.ndim > 1 and edges.shape[:-1] != x.shape[:-1]):
        raise RuntimeError(
            f"values of shape {list(x.shape)} cannot be sought in {list(edges.shape)}"
        )
    if sorter is not None:
        if sorter.shape != edges.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError(
                f"the sorter must be int64 of shape {list(edges.shape)}, not {sorter._meta}"
            )
        edges = edges.gather(-1, sorter)
    size, step = edges.shape[-1], 1
    while 2 * step <= size:
        step *= 2
    count = x.new_zeros(x.shape, dtype=dtypes.int64)
    while step and size != 0:
        place = (count + step).clamp(max=size) - 1
        edge = pick(edges, place) if edges.ndim == 1 else edges.gather(-1, place)
        count, step = (
            where(edge > x if right or side == "right" else edge >= x, count, place + 1),
            step // 2,
        )
    return cast(count, dtypes.int32 if out_int32 else dtypes.int64)


def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    if boundaries.ndim != 1:
        raise RuntimeError(f"the boundaries must have one dimension, not {boundaries.ndim}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@op
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """`assume_unique` is a promise that this method has no use for."""
    x, known = tensor_pair(elements, test_elements)
    if known.numel() <= 32:
        found = (x.unsqueeze(-1) == known.reshape(-1)).any(-1)
    else:
        known = sort(known.reshape(-1)).values
        place = searchsorted(
            known.masked_fill(known.isnan(), dtypes.extreme(known.dtype, highest=True)), x
        )
        found = pick(known, place.clamp(max=known.numel() - 1)) == x
    return ~found if invert else found
