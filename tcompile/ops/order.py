"""Operators that sort a dimension, or search it."""

from __future__ import annotations

from collections.abc import Callable

from ..core.dispatch import apply, op
from ..core.tensor import Operand, Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL
from ..ir.sym import hint
from .arguments import cast, constant, integer
from .indexing import pick
from .layouts import gives_contiguous, keeps_layout
from .maths import tensor_pair
from .pointwise import where
from .reduction import ValuesAndIndices

__all__ = ["argsort", "bucketize", "isin", "kthvalue", "msort", "searchsorted", "sort", "topk"]

SHORT_ROW = 64


def orderable(x: Tensor) -> Tensor:
    return cast(x.detach(), dtypes.uint8) if x.dtype.kind == BOOL else x.detach()


def _argsort(x: Tensor, dim: int, descending: bool) -> Tensor:
    if x.ndim == 0:
        return _argsort(x.view(1), dim, descending).view(())
    return apply(P.Argsort, (x.transpose(dim, -1),), descending).transpose(dim, -1).contiguous()


# Sorting


@op
@keeps_layout
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """Always stable."""
    return _argsort(orderable(input), dim, bool(descending))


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
    if input.ndim == 0:
        return ValuesAndIndices(input.clone(), argsort(input, dim))
    if 4 * hint(k) > hint(input.size(dim)) > SHORT_ROW:  # so many are quicker to sort than to pick
        order = argsort(input, dim, largest).narrow(dim, 0, k)
        order = order._copy_in_order(tuple(range(order.ndim)))
    else:
        order = apply(P.TopK, (orderable(input).transpose(dim, -1),), bool(largest), integer(k))
        order = order.transpose(dim, -1).contiguous()
    return ValuesAndIndices(input.gather(dim, order), order)


def place_of_rank(x: Tensor, dim: int, ranks: Tensor) -> Tensor:
    """The index along `dim` of the element that each rank has in rising order. Nothing is sorted."""
    rows = orderable(x).transpose(dim, -1)
    ranks = ranks.transpose(dim, -1) if ranks.ndim else ranks
    return apply(P.Kth, (rows, ranks.expand(*rows.shape[:-1], 1))).transpose(dim, -1)


def ranked(x: Tensor, dim: int, keepdim: bool, choose: Callable[[], Tensor]) -> ValuesAndIndices:
    """One element along `dim`, whose place `choose` gives."""
    if x.ndim == 0:
        return ValuesAndIndices(x.clone(), argsort(x, dim))
    if x.size(dim) == 0:
        raise IndexError(f"dimension {dim} has no elements to choose from")
    place = choose().contiguous()
    return ValuesAndIndices(
        *(y if keepdim else y.squeeze(dim) for y in (x.gather(dim, place), place))
    )


@op
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    size = input.size(dim) if input.ndim else 1
    if size != 0 and not 1 <= k <= size:
        raise RuntimeError(f"kthvalue's k must be from 1 to {size}, not {k}")
    rank = constant(integer(k) - 1, dtypes.int64, input.device)
    return ranked(input, dim, keepdim, lambda: place_of_rank(input, dim, rank))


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
