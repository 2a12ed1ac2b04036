"""Spreads, quantiles, counts and distinct values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autograd._internal import in_float32, with_derivative
from ..core.dispatch import op
from ..core.tensor import Operand, Tensor, wrap_dim
from ..ir import dtypes
from ..ir.dtypes import FLOAT, INTEGER, DType
from .arguments import Dims, cast, constant, dims_of, floating, result_type, widened
from .autocast import full_precision
from .convert import values, wrap
from .creation import places_along
from .history import without_derivative
from .order import place_of_rank, ranked
from .pointwise import where
from .reduction import ValuesAndIndices, root
from .rounding import rounds_once
from .temporaries import gives_view

__all__ = [
    "aminmax", "bincount", "corrcoef", "count_nonzero", "cov", "histc", "median", "mode", "nanmean",
    "nanmedian", "nanquantile", "nansum", "quantile", "std", "std_mean", "unique",
    "unique_consecutive", "var", "var_mean",
]  # fmt: skip


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


@op
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))


@op
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return (input != 0).sum(dim)


@op
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@op
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    x = cast(input, dtype or input.dtype)
    return cast(
        nansum(widened(x, "nanmean"), dim, keepdim) / (~x.isnan()).sum(dim, keepdim), x.dtype
    )


# Spreads


def _spread(name: str, rooted: bool, with_mean: bool) -> Callable[..., Any]:
    def spread(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if correction is None:
            correction = 0 if unbiased is False else 1
        x = widened(input, name)
        count, mean = math.prod(x.shape[d] for d in dims_of(x, dim)), x.mean(dim, keepdim=True)
        centred = x - mean
        variance = (centred * centred).sum(dim, keepdim) / max(count - correction, 0)
        result = cast(root(variance) if rooted else variance, input.dtype)
        return (result, cast(mean, input.dtype).view(result.shape)) if with_mean else result

    spread.__name__ = spread.__qualname__ = name
    return op(spread)


var: Callable[..., Tensor] = _spread("var", rooted=False, with_mean=False)
std: Callable[..., Tensor] = _spread("std", rooted=True, with_mean=False)
var_mean = _spread("var_mean", rooted=False, with_mean=True)
std_mean = _spread("std_mean", rooted=True, with_mean=True)


@gives_view()
@op
@rounds_once
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    if input.ndim > 2 or input.dtype is dtypes.bool_:
        raise RuntimeError(f"cov needs numbers in at most 2 dimensions, not {input._meta}")
    x = input if input.ndim == 2 else input.reshape(1, -1)
    given = [w for w in (fweights, aweights) if w is not None]
    if any(w.ndim > 1 or w.numel() != x.shape[1] for w in given):
        raise RuntimeError(f"cov needs a vector of {x.shape[1]} weights")
    if (fweights is not None and fweights.dtype.kind != INTEGER) or (
        aweights is not None and aweights.dtype.kind != FLOAT
    ):
        raise RuntimeError("cov needs integers as fweights, and floats as aweights")
    if any((w < 0).any() for w in given):
        raise RuntimeError("cov's weights cannot be negative")
    x = floating(x if aweights is None else cast(x, result_type(x, aweights)))
    weights = math.prod((cast(w, x.dtype) for w in given), start=x.new_ones(x.shape[1]))
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).T / cast(total - lost, x.dtype).clamp(min=0)).squeeze()


@op
@rounds_once
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread.unsqueeze(1) / spread).clamp(-1, 1)


# Quantiles


def _median_along(x: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> ValuesAndIndices:
    def choose() -> Tensor:
        count = (~x.isnan()).sum(dim, keepdim=True)  # NaNs sort last
        middle = (count - 1).clamp(min=0) // 2
        rank = middle if skip_nan else middle.where(count == x.shape[dim], count)
        return place_of_rank(x, dim, rank)

    return ranked(x, dim, keepdim, choose)


@in_float32
def _shared_by_ties(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    tied = (a == out) | (a.isnan() & out.isnan())
    return g / tied.sum() * tied


@with_derivative(_shared_by_ties)
def _median(x: Tensor, skip_nan: bool) -> Tensor:
    if x.numel() == 0:
        return x.new_full((), math.nan if x.dtype.kind == FLOAT else 0)
    return _median_along(x.reshape(-1), 0, False, skip_nan).values


@op
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(input, False) if dim is None else _median_along(input, dim, keepdim, False)


@op
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(input, True) if dim is None else _median_along(input, dim, keepdim, True)


@op
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The smallest of the commonest values, at its last place."""

    def choose() -> Tensor:
        order = input.argsort(dim)
        x, places = input.gather(dim, order), places_along(input, wrap_dim(dim, input.ndim))
        run_starts = where(x != x.roll(1, dim), places, 0).cummax(dim).values
        return order.gather(dim, (places - run_starts).argmax(dim, keepdim=True))

    return ranked(input, dim, keepdim, choose)


def _quantile(
    x: Tensor, q: Operand, dim: int | None, keepdim: bool, interpolation: str, skip_nan: bool
) -> Tensor:
    if interpolation not in ("linear", "lower", "higher", "midpoint", "nearest"):
        raise RuntimeError(
            f"interpolation must be linear, lower, higher, midpoint or nearest, not {interpolation!r}"
        )
    if x.dtype.kind != FLOAT or x.numel() == 0:
        raise RuntimeError(f"a quantile needs floating-point elements; got {x._meta}")
    if not isinstance(q, Tensor):
        if not 0 <= q <= 1:
            raise RuntimeError(f"q must be from 0 to 1, not {q}")
        q = constant(q, x.dtype, x.device)
    if q.ndim > 1 or q.dtype is not x.dtype:
        raise RuntimeError(f"q must be a number, or a vector of {x.dtype}; got {q._meta}")
    dims = dims_of(x, dim)
    shape = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
    rows = (x.reshape(-1) if dim is None or x.ndim == 0 else x.movedim(dim, -1)).sort().values
    count, last = (~rows.isnan()).sum(-1, keepdim=True), rows.shape[-1] - 1
    fraction = cast(q.reshape(-1), x.dtype.wide)
    rank = (
        fraction * (count - 1).clamp(min=0)
        if skip_nan
        else where(count > last, fraction * last, last)
    )
    rank = rank.where((fraction >= 0) & (fraction <= 1), -1)  # a bad index, which kernels report
    below, above = (rows.gather(-1, place.long()) for place in (rank.floor(), rank.ceil()))
    if interpolation in ("linear", "midpoint"):
        result = below.lerp(
            above,
            0.5 if interpolation == "midpoint" else cast(rank - rank.detach().floor(), x.dtype),
        )
    elif interpolation == "nearest":
        result = rows.gather(-1, rank.round().long())
    else:
        result = below if interpolation == "lower" else above
    return result.movedim(-1, 0).reshape([*q.shape, *shape])


@op
@full_precision
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    return _quantile(input, q, dim, keepdim, interpolation, skip_nan=False)


@op
@full_precision
def nanquantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    return _quantile(input, q, dim, keepdim, interpolation, skip_nan=True)


# Counts


@op
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.ndim != 1 or input.dtype.kind != INTEGER or minlength < 0:
        raise RuntimeError(
            f"bincount needs a vector of integers and minlength >= 0; got {input._meta} and {minlength}"
        )
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError(f"bincount needs {len(input)} weights, not {list(weights.shape)}")
    array = values(input, "bincount's largest value decides a shape")
    if array.min(initial=0) < 0:
        raise RuntimeError("bincount cannot count negative values")
    if weights is None or not array.size:
        weights = input.new_ones(input.shape, dtype=dtypes.int64)
    elif weights.dtype is not dtypes.float32:
        weights = cast(weights, dtypes.float64)
    length = max(int(array.max()) + 1 if array.size else 0, minlength)
    return weights.new_zeros(length).index_add(0, input, weights)


@op
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if bins <= 0 or not -math.inf < min <= max < math.inf:
        raise RuntimeError(f"histc cannot make {bins} bins from {min} to {max}")
    x = widened(input.detach(), "histc").reshape(-1)
    low, high = (
        aminmax(x) if min == max and x.numel() != 0 else (x.new_full((), n) for n in (min, max))
    )
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    inside = (x >= low) & (x <= high)
    place = ((x - low) * bins / (high - low)).where(inside, 0).long().clamp(max=bins - 1)
    place = place.where((high - low).isfinite(), -1)  # a bad index, which kernels report
    return cast(place.new_zeros(bins).scatter_add(0, place, inside.long()), input.dtype)


def _runs(input: Tensor, dim: int | None, ordered: bool, wanted: tuple[bool, bool]) -> Any:
    """The first of each run of equal slices, and then the inverse and the counts if wanted."""
    x, along = (input.detach().reshape(-1), 0) if dim is None else (input.detach(), dim)
    size = x.size(along)
    keys = values(cast(x, x.dtype.wide), "the number of distinct values decides a shape")
    keys = np.moveaxis(keys, along, 0).reshape(size, x.numel() // max(size, 1))
    order = np.lexsort(keys.T[::-1]) if ordered and keys.size else np.arange(size)
    is_first = np.ones(size, bool)
    is_first[1:] = (keys[order[1:]] != keys[order[:-1]]).any(1)
    inverse = np.empty(size, np.int64)
    inverse[order] = is_first.cumsum() - 1
    firsts, owners, counts = (
        wrap(array).to(x.device)
        for array in (order[is_first], inverse, np.diff(np.flatnonzero(is_first), append=size))
    )
    extras = [
        y
        for y, on in zip((owners.view(input.shape) if dim is None else owners, counts), wanted)
        if on
    ]
    distinct = x.movedim(along, 0).index_select(0, firsts).movedim(0, along)
    refusal = NotImplementedError("unique has no derivative: detach() its input")
    distinct = without_derivative(distinct, input, refusal)
    return (distinct, *extras) if extras else distinct


@op
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Always sorted."""
    return _runs(input, dim, True, (return_inverse, return_counts))


@op
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _runs(input, dim, False, (return_inverse, return_counts))
