"""Operators that combine the elements along some dimensions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..autograd._internal import in_float32, with_derivative
from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Tensor, wrap_dim
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT, DType
from ..ir.layout import Shape
from ..ir.primitives import Primitive
from .arguments import Dims, cast, checked_dtype, dims_of, floating, integers, widened
from .autocast import full_precision
from .creation import places_along
from .layouts import gives_contiguous
from .pointwise import maximum, minimum, where

__all__ = [
    "all", "allclose", "amax", "amin", "any", "argmax", "argmin", "equal", "isclose", "log_softmax",
    "logsumexp", "max", "mean", "min", "prod", "softmax", "sum",
]  # fmt: skip


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def dropped(kept: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    return (
        kept
        if keepdim or not dims
        else kept.view([n for d, n in enumerate(kept.shape) if d not in dims])
    )


def _kept_shape(x: Tensor, dims: Shape) -> list[int]:
    """The shape of a reduction of `x` with `keepdim`."""
    return [1 if dim in dims else size for dim, size in enumerate(x.shape)]


def _reduce(primitive: Primitive, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = dims_of(x, dim)
    if primitive in (P.Max, P.Min) and builtins.any(x.shape[d] == 0 for d in dims):
        error = RuntimeError if dim is None else IndexError
        raise error(f"the {primitive} of no elements is not defined")
    return dropped(apply(primitive, (x,), dims), dims, keepdim) if dims else x.clone()


@in_float32
def _share_among_ties(g: Tensor, a: Tensor, out: Tensor, dim: Dims) -> Tensor:
    dims = dims_of(a, dim)
    kept = _kept_shape(a, dims)
    chosen = (a == out.reshape(kept)) | (a != a)
    return g.reshape(kept) / chosen.sum(dims, keepdim=True) * chosen


@with_derivative(_share_among_ties)
def extreme_or_nan(x: Tensor, primitive: Primitive, dim: Dims, keepdim: bool) -> Tensor:
    """As `amax` or `amin`, but NaNs share the gradient like other ties, and the rest get zeros."""
    return _reduce(primitive, x, dim, keepdim)


def accumulated(x: Tensor, dtype: DType | None, run: Callable[[Tensor], Tensor]) -> Tensor:
    dtype = checked_dtype(dtype, x.dtype if x.dtype.kind == FLOAT else dtypes.int64)
    return cast(run(cast(cast(x, dtype), dtype.wide)), dtype)


@op
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return accumulated(input, dtype, lambda x: _reduce(P.Sum, x, dim, keepdim))


@op
@full_precision
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return accumulated(input, dtype, lambda x: _reduce(P.Prod, x, dim, keepdim))


def _mean_backward(g: Tensor, a_shape: Shape, dims: Shape) -> Tensor:
    """Dense, as in PyTorch, so that a hook may change it in place."""
    return (g / math.prod(a_shape[d] for d in dims)).expand(a_shape).contiguous()


@with_derivative(_mean_backward)
def _mean(x: Tensor, dims: Shape) -> Tensor:
    return _reduce(P.Sum, x, dims, True) / math.prod(x.shape[d] for d in dims)


@op
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    x = cast(input, checked_dtype(dtype, input.dtype))
    dims = dims_of(x, dim)
    return cast(dropped(_mean(widened(x, "mean"), dims), dims, keepdim), x.dtype)


@op
def sum_to_size(self: Tensor, *size: int | Sequence[int]) -> Tensor:
    shape = integers(size)
    extra = self.ndim - len(shape)
    if extra < 0 or builtins.any(n != 1 and n != own for n, own in zip(shape, self.shape[extra:])):
        raise RuntimeError(f"{list(shape)} does not broadcast to {list(self.shape)}")
    dims = [d for d, own in enumerate(self.shape) if d < extra or shape[d - extra] != own]
    if dims:
        return sum(self, dims, keepdim=True).view(shape)
    return self if shape else sum(self)


@op
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce(P.Max, input, dim, keepdim)


@op
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce(P.Min, input, dim, keepdim)


def _first_place(primitive: Primitive, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or x.ndim == 0:
        place = _first_place(primitive, x.reshape(-1), dim or 0, False)
        return place.view([1] * x.ndim) if keepdim else place
    x, dim = x.detach(), wrap_dim(dim, x.ndim)
    chosen = (x == _reduce(primitive, x, dim, True)) | (x != x)
    return _reduce(P.Min, where(chosen, places_along(x, dim), x.shape[dim]), dim, keepdim)


@op
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_place(P.Max, input, dim, keepdim)


@op
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_place(P.Min, input, dim, keepdim)


def _extreme(primitive: Primitive, x: Tensor, other: Any, keepdim: bool, dim: int | None) -> Any:
    """The second argument is another tensor to compare with, or else the dimension."""
    if isinstance(other, Tensor):
        return (maximum if primitive is P.Max else minimum)(x, other)
    dim = other if dim is None else dim
    if dim is None:
        return extreme_or_nan(x, primitive, None, keepdim)
    places, dims = _first_place(primitive, x, dim, True), dims_of(x, dim)
    return ValuesAndIndices(
        *(dropped(kept, dims, keepdim) for kept in (x.gather(dim, places), places))
    )


@op
def max(
    input: Tensor,
    other: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    dim: int | None = None,
) -> Any:
    return _extreme(P.Max, input, other, keepdim, dim)


@op
def min(
    input: Tensor,
    other: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    dim: int | None = None,
) -> Any:
    return _extreme(P.Min, input, other, keepdim, dim)


def _logical(primitive: Primitive, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """`any` or `all`.

    As in PyTorch, an empty list of dimensions reduces none, and uint8 stays uint8.
    """
    truths = cast(x, dtypes.bool_)
    unreduced = isinstance(dim, tuple | list) and not dim
    result = truths.clone() if unreduced else _reduce(primitive, truths, dim, keepdim)
    return cast(result, x.dtype) if x.dtype is dtypes.uint8 else result


@op
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _logical(P.Sum, input, dim, keepdim)


@op
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _logical(P.Prod, input, dim, keepdim)


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(all(input == other))


@op
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"tolerances cannot be negative; got rtol={rtol} and atol={atol}")
    gap = (floating(input) - floating(other)).abs()
    close = (input == other) | (gap.isfinite() & (gap <= atol + rtol * floating(other).abs()))
    return close | (input.isnan() & other.isnan()) if equal_nan else close


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(all(isclose(input, other, rtol, atol, equal_nan)))


@with_derivative(lambda g, out: where(out == 0, 0, g / (2 * out)))
def root(x: Tensor) -> Tensor:
    """A square root whose slope at zero counts as zero, as for a norm."""
    return x.sqrt()


def _shifted(x: Tensor, dim: int) -> Tensor:
    return x - amax(x, dim, keepdim=True) if x.numel() != 0 else x


def softmax_backward(g: Tensor, out: Tensor, dim: int) -> Tensor:
    g, out = cast(g, g.dtype.wide), cast(out, g.dtype.wide)
    return out * (g - sum(g * out, dim, keepdim=True))


@with_derivative(softmax_backward)
def _softmax(x: Tensor, dim: int) -> Tensor:
    weights = _shifted(widened(x, "softmax"), dim).exp()
    total = sum(weights, dim, keepdim=True)
    # A half type rounds away the difference, and a GPU divides in ten instructions.
    return cast(weights * (1 / total) if x.dtype.is_half else weights / total, x.dtype)


@op
@gives_contiguous
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _softmax(cast(input, checked_dtype(dtype, input.dtype)), wrap_dim(dim, input.ndim))


def _log_softmax_backward(g: Tensor, out: Tensor, dim: int) -> Tensor:
    g = cast(g, g.dtype.wide)
    return g - cast(out, g.dtype).exp() * sum(g, dim, keepdim=True)


@with_derivative(_log_softmax_backward)
def _log_softmax(x: Tensor, dim: int) -> Tensor:
    shifted = _shifted(widened(x, "log_softmax"), dim)
    return cast(shifted - sum(shifted.exp(), dim, keepdim=True).log(), x.dtype)


@op
@gives_contiguous
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _log_softmax(cast(input, checked_dtype(dtype, input.dtype)), wrap_dim(dim, input.ndim))


def _logsumexp_backward(g: Tensor, a: Tensor, out: Tensor, dims: Shape) -> Tensor:
    shape = _kept_shape(a, dims)
    return g.reshape(shape) * (a - out.view(shape)).exp()


@with_derivative(_logsumexp_backward)
def _logsumexp(x: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    top = amax(x, dims, keepdim=True) if x.numel() != 0 else x.new_zeros(())
    top = top.masked_fill(top.isinf(), 0)
    return dropped(sum((x - top).exp(), dims, keepdim=True).log() + top, dims, keepdim)


def _rounded_logsumexp_backward(
    g: Tensor, a: Tensor, b: Tensor, out: Tensor, dims: Shape
) -> Tensor:
    if state.grad_enabled:  # as in PyTorch, a higher derivative goes through the result's hooks
        b = b + (out - out.detach()).where(out.isfinite(), 0)
    return _logsumexp_backward(g.float(), a.float(), b, dims)


@with_derivative(_rounded_logsumexp_backward, None)
def _rounded_logsumexp(x: Tensor, exact: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    """Round `exact` to the dtype of `x`.

    The derivative reads `exact` itself, since rounding it would spoil every exponent.
    """
    return cast(exact, x.dtype)


@op
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x, dims = floating(input), dims_of(input, dim)
    if not x.dtype.is_half:
        return _logsumexp(x, dims, keepdim)
    return _rounded_logsumexp(x, _logsumexp(x.detach().float(), dims, keepdim), dims, keepdim)
