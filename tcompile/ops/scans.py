"""Operators that run along a dimension. Each is one sweep, and so is its derivative."""

from __future__ import annotations

from ..autograd._internal import derivative, with_derivative
from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Tensor, wrap_dim
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.primitives import Primitive
from .arguments import cast, widened
from .creation import places_along
from .layouts import gives_contiguous
from .order import orderable
from .pointwise import where
from .reduction import ValuesAndIndices, accumulated

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"]


def _scan(x: Tensor, reduction: Primitive, dim: int, reverse: bool = False) -> Tensor:
    if x.ndim == 0:
        return _scan(x.view(1), reduction, dim).view(())
    return apply(P.Scan, (x,), reduction, wrap_dim(dim, x.ndim), reverse)


def _previous(x: Tensor, dim: int, reverse: bool, first: float) -> Tensor:
    """What a scan meets just before each element. Unlike a cat, a gather needs no copy."""
    places = places_along(x, dim)[(None,) * dim]
    is_first = places == (x.shape[dim] - 1 if reverse else 0)
    earlier = where(is_first, places, places + (1 if reverse else -1))
    axes = tuple(None if each == dim else each for each in range(x.ndim))
    return apply(P.Gather, (x, earlier), axes, x._meta.shape).masked_fill(is_first, first)


def _running_sum_backward(g: Tensor, reduction: Primitive, dim: int, reverse: bool) -> Tensor:
    assert reduction is P.Sum, "other scans bring their own derivative"
    return _scan(g, P.Sum, dim, not reverse)


def _recurrence_backward(g: Tensor, b: Tensor, dim: int, reverse: bool) -> Tensor:
    return apply(P.Recurrence, (g, _previous(b, dim, reverse, 0)), dim, not reverse)


def _factors_backward(g: Tensor, b: Tensor, out: Tensor, dim: int, reverse: bool) -> Tensor:
    return out * _previous(_recurrence_backward(g, b, dim, reverse), dim, not reverse, 0)


def _decayed_sum_backward(g: Tensor, b: Tensor, dim: int, reverse: bool) -> Tensor:
    return apply(P.DecayedSum, (g, -b), dim, not reverse)


derivative(P.Scan, _running_sum_backward)
derivative(P.Recurrence, _recurrence_backward, _factors_backward)
derivative(
    P.DecayedSum,
    _decayed_sum_backward,
    lambda g, a, b, out, dim, reverse: a * _decayed_sum_backward(g, b, dim, reverse) - g * out,
)


@op
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.DType | None = None) -> Tensor:
    return accumulated(input, dtype, lambda x: _scan(x, P.Sum, dim))


def _cumprod_backward(g: Tensor, a: Tensor, out: Tensor, dim: int) -> Tensor:
    """The gradient of `cumprod`.

    As PyTorch does, it divides each factor out again. A zero gets the product of those before it,
    times the sum of the later gradients, each with the factors on the way to it.
    """
    if a.ndim == 0 or a.numel() == 0:
        return g
    dim, zero = wrap_dim(dim, a.ndim), a == 0
    if state.grad_enabled:  # as in PyTorch, a second derivative does not pass the result's hooks
        out = _cumprod(a, dim)
    before, after = _previous(out, dim, False, 1), apply(P.Recurrence, (g, a), dim, True)
    at_zeros = before * after.where((before != 0) | after.isfinite(), 0)
    return where(zero, at_zeros, _scan(g * out, P.Sum, dim, True) / a.masked_fill(zero, 1))


@with_derivative(_cumprod_backward)
def _cumprod(x: Tensor, dim: int) -> Tensor:
    return _scan(x, P.Prod, dim)


@op
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.DType | None = None) -> Tensor:
    return accumulated(input, dtype, lambda x: _cumprod(x, dim))


def _running_extreme(reduction: Primitive, x: Tensor, dim: int) -> ValuesAndIndices:
    dim = wrap_dim(dim, x.ndim)
    if x.ndim == 0:
        return ValuesAndIndices(x.clone(), x.new_zeros((), dtype=dtypes.int64))
    keys = cast(orderable(x), orderable(x).dtype.wide)
    record = (keys == _scan(keys, reduction, dim)) | keys.isnan()
    places = _scan(where(record, places_along(x, dim), 0), P.Max, dim)
    return ValuesAndIndices(x.gather(dim, places), places)


@op
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme(P.Max, input, dim)


@op
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _running_extreme(P.Min, input, dim)


def _logcumsumexp_backward(g: Tensor, a: Tensor, out: Tensor, dim: int) -> Tensor:
    return (a - out).exp() * _decayed_sum_backward(g, out, dim, False)


@with_derivative(_logcumsumexp_backward)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Sums are relative to the peak so far. One shift for the whole row would lose small prefixes."""
    peak = _scan(x, P.Max, dim)
    terms = (x - peak).masked_fill(x == peak, 0).exp()  # equal infinities have no difference
    total = apply(P.DecayedSum, (cast(terms, dtypes.float64), peak), dim, False)
    return peak + cast(total - 1, x.dtype).log1p()


@op
@gives_contiguous
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    x, dim = widened(input, "logcumsumexp"), wrap_dim(dim, input.ndim)
    return cast(_logcumsumexp(x, dim) if x.ndim else x.clone(), input.dtype)
