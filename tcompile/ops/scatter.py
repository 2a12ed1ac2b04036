"""Writing by index with a reduction, and the indexing operators composed from gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..autograd._internal import in_float32, with_derivative
from ..core.batching import clone_to_hold
from ..core.dispatch import apply, op
from ..core.tensor import Operand, Tensor, wrap_dim
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL, FLOAT
from ..ir.layout import broadcast_shapes
from ..ir.primitives import Primitive
from .arguments import cast, checked_tensor, constant, fitting
from .autocast import common_precision
from .indexing import Spare, checked_index, covered, gather, nonzero, pick, put_by_key, scatter_with
from .layouts import gives_contiguous, keeps_layout
from .pointwise import where as select_where
from .rounding import rounds_once
from .shape import cat

__all__ = [
    "argwhere", "diagonal_scatter", "index_add", "index_copy", "index_fill", "index_put",
    "index_reduce", "masked_scatter", "masked_select", "put",
    "scatter", "scatter_add", "scatter_reduce", "select_scatter", "slice_scatter", "take",
    "take_along_dim", "unravel_index", "where",
]  # fmt: skip

_REDUCTIONS = {"sum": P.Sum, "mean": P.Sum, "prod": P.Prod, "amax": P.Max, "amin": P.Min}


def _share_of_ties(g: Tensor, a: Tensor, b: Tensor, c: Tensor, out: Tensor, dim: int) -> Tensor:
    tied = cast(b == gather(out, dim, c), g.dtype)
    return g / scatter_with(cast(a == out, g.dtype), dim, c, tied, P.Sum)


@in_float32
def _source_share(g: Tensor, a: Tensor, b: Tensor, c: Tensor, out: Tensor, dim: int) -> Tensor:
    return (b == gather(out, dim, c)) * gather(_share_of_ties(g, a, b, c, out, dim), dim, c)


@with_derivative(
    in_float32(lambda g, a, b, c, out, dim: (a == out) * _share_of_ties(g, a, b, c, out, dim)),
    _source_share,
    None,
)
def _scatter_extreme(
    x: Tensor, source: Tensor, index: Tensor, dim: int, reduction: Primitive
) -> Tensor:
    return scatter_with(x, dim, index, source, reduction)


@with_derivative(lambda g, a, b, out, dim: (g * out).gather(dim, b) / a, None)
def _products(source: Tensor, index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """The product of the factors that are scattered to each place. None may be zero."""
    return scatter_with(source.new_ones(shape), dim, index, source, P.Prod)


@rounds_once
def _scatter_product(x: Tensor, source: Tensor, index: Tensor, dim: int) -> Tensor:
    """The zeros' product is written in their sums, so that it has first and second derivatives."""
    zero, nothing = source == 0, x.new_zeros(x.shape)
    count = index.new_zeros(x.shape).scatter_add(dim, index, cast(zero, index.dtype))
    zeros = source.where(zero, 0)
    total, squares = (nothing.scatter_add(dim, index, each) for each in (zeros, zeros * zeros))
    of_zeros = total.where(count == 1, ((total * total - squares) / 2).where(count == 2, 0))
    others = _products(source.masked_fill(zero, 1), index, dim, x.shape)
    return x * others * of_zeros.where(count > 0, 1)


@op
@gives_contiguous
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    reduction, source, x = _REDUCTIONS[reduce], covered(src, index), input
    if not include_self:
        x = scatter_with(x, dim, index, P.identity(reduction, x.dtype), None)
    if reduction in (P.Max, P.Min):
        return _scatter_extreme(x, source, index, dim, reduction)
    if reduction is P.Prod and x.dtype.kind == FLOAT and source.dtype is x.dtype:
        return _scatter_product(x, source, index, dim)
    if reduce != "mean" or source.dtype is not x.dtype:  # which is an error
        return scatter_with(x, dim, index, source, reduction)
    total = scatter_with(cast(x, x.dtype.wide), dim, index, cast(source, x.dtype.wide), P.Sum)
    count = scatter_with(
        x.new_full(x.shape, int(include_self), dtype=dtypes.int64), dim, index, 1, P.Sum
    ).clamp(min=1)
    return cast(total / count if x.dtype.kind == FLOAT else total // count, x.dtype)


@op
@gives_contiguous
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter needs src or value")
    if isinstance(value, Tensor) and value.ndim == 0:
        source = cast(value, input.dtype).expand(index.shape)
    if reduce is None:
        return scatter_with(input, dim, index, source, None)
    if reduce not in ("add", "multiply"):
        raise RuntimeError(f'reduce must be "add" or "multiply", not {reduce!r}')
    if not isinstance(source, Tensor):
        source = constant(source, input.dtype, input.device, index.shape)
    return scatter_reduce(input, dim, index, source, "sum" if reduce == "add" else "prod")


@op
@gives_contiguous
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_with(input, dim, index, src, P.Sum)


# Whole slices by index


def _places(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The checked places along `dim` that the source's slices go to."""
    if index.ndim > 1:
        raise IndexError(f"the index must have one dimension, not {index.ndim}")
    dim = wrap_dim(dim, x.ndim)
    shape = [index.numel() if d == dim else size for d, size in enumerate(x.shape or [1])]
    if list(source.shape or [1]) != shape:
        raise RuntimeError(f"the source must have the shape {shape}, not {list(source.shape)}")
    return checked_index(index.reshape(-1), x.shape[dim] if x.ndim else 1)


@op
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    scaled = source if alpha == 1 else source * constant(alpha, source.dtype.wide, source.device)
    return _put_slices(input, dim, index, cast(scaled, source.dtype), P.Sum)


@op
@common_precision
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put_slices(input, dim, index, source, None)


def _put_slices(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: Primitive | None
) -> Tensor:
    rows = x if x.ndim else x.view(1)
    key = (*[slice(None)] * wrap_dim(dim, x.ndim), _places(x, dim, index, source))
    return put_by_key(rows, key, source, reduction).view(x.shape)


@op
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Fill the slices at `index`.

    It uses a mask, so that a place that is named twice gives the value its gradient once.
    """
    if index.ndim > 1:
        raise RuntimeError(f"the index must have one dimension, not {index.ndim}")
    dim = wrap_dim(dim, input.ndim)
    if type(input) is Spare and input.ndim and not isinstance(value, Tensor):
        places = checked_index(index.reshape(-1), input.shape[dim], wrap=True)
        fill = constant(fitting(value, input.dtype), input.dtype, input.device)
        return put_by_key(input, (*[slice(None)] * dim, places), fill, None)
    unmarked = index.new_zeros(input.shape[dim] if input.ndim else 1)
    marked = (
        unmarked.scatter(0, checked_index(index.reshape(-1), unmarked.numel(), wrap=True), 1) != 0
    )
    shape = [size if d == dim else 1 for d, size in enumerate(input.shape)]
    return input.masked_fill(marked.view(shape), value)


@op
@gives_contiguous
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    places = _places(input, dim, index, source)
    places = places.view(
        [n if d == wrap_dim(dim, input.ndim) else 1 for d, n in enumerate(source.shape)]
    )
    return scatter_reduce(
        input, dim, places.expand(source.shape), source, reduce, include_self=include_self
    )


@op
@keeps_layout
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    key = tuple(slice(None) if index is None else checked_tensor(index) for index in indices)
    if accumulate:
        return put_by_key(input, key, values, P.Sum)
    # Through `data`, since the in-place form counts the write itself.
    result = input.data if type(input) is Spare else clone_to_hold(input, values, *key)
    result[key] = values
    return result


# By flat place, and by mask


@op
def take(input: Tensor, index: Tensor) -> Tensor:
    return pick(input.reshape(-1), index)


@op
@keeps_layout
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() != source.numel():
        raise IndexError(
            f"put needs a value for each of {index.numel()} places, not {source.numel()}"
        )
    flat = index_put(input.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.view(input.shape)


@op
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    if input.ndim != indices.ndim:
        raise RuntimeError(
            f"take_along_dim needs indices of {input.ndim} dimensions, not {indices.ndim}"
        )
    dim = wrap_dim(dim, input.ndim)
    rest = broadcast_shapes(*[x.shape[:dim] + x.shape[dim + 1 :] for x in (input, indices)])
    x, places = (y.expand(*rest[:dim], -1, *rest[dim:]) if y.ndim else y for y in (input, indices))
    return x.gather(dim, places.where(places >= 0, places + (x.shape[dim] if x.ndim else 1)))


def _checked_mask(mask: Tensor) -> Tensor:
    if checked_tensor(mask).dtype.kind != BOOL:
        raise RuntimeError(f"a mask must be of bools, not {mask.dtype}")
    return mask


@op
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(input.shape, _checked_mask(mask).shape)
    return input.expand(shape).reshape(-1)[mask.expand(shape).reshape(-1)]


@op
@gives_contiguous
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A running count gives each marked element its place in the source, so the graph stays whole."""
    if source.dtype is not input.dtype:
        raise RuntimeError(
            f"{source.dtype} values cannot be put into a {input.dtype} tensor; cast them first"
        )
    mask = _checked_mask(mask).expand(broadcast_shapes(input.shape, mask.shape))
    counts = mask.reshape(-1).cumsum(0).view(mask.shape)
    places = apply(P.CheckIndex, (counts,), source.numel() + 1, False, RuntimeError)
    return select_where(mask, pick(cat([source.new_zeros(1), source.reshape(-1)]), places), input)


def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)


def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    return select_where(condition, input, other)  # type: ignore[arg-type]


@op
def unravel_index(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    if indices.dtype.kind != dtypes.INTEGER:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    places, rest = [], cast(indices, dtypes.int64)
    for size in reversed(shape if isinstance(shape, tuple | list) else [shape]):
        places.append(rest % size)
        rest = rest // size
    return tuple(reversed(places))


# Through a view


def _written(part: Tensor, src: Tensor) -> None:
    if src.shape != part.shape:
        raise RuntimeError(f"src must have the shape {list(part.shape)}, not {list(src.shape)}")
    part.copy_(src)


@op
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    result = clone_to_hold(input, src)
    _written(result[(*[slice(None)] * wrap_dim(dim, input.ndim), slice(start, end, step))], src)
    return result


@op
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    result = clone_to_hold(input, src)
    _written(result.select(dim, index), src)
    return result


@op
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    result = clone_to_hold(input, src)
    _written(result.diagonal(offset, dim1, dim2), src)
    return result
