"""Inverses, determinants and Cholesky factors. NumPy computes them on the host, so each breaks a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autograd._internal import stacked_samples, with_derivative
from ..core.batching import batch_sizes, hide
from ..core.dispatch import op
from ..core.state import state
from ..core.tensor import Tensor
from .arguments import cast, checked_tensor
from .autocast import full_precision
from .convert import values, wrap
from .layouts import gives_column_major

__all__ = ["det", "inverse", "logdet", "slogdet"]


class LinAlgError(RuntimeError):
    """A matrix is singular, or is not positive definite."""


class SignAndLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _square(x: Tensor, name: str) -> Tensor:
    if checked_tensor(x).ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise RuntimeError(f"{name} needs square matrices, not {list(x.shape)}")
    if not x.is_floating_point():
        raise RuntimeError(f"{name} needs a floating-point tensor, not {x.dtype}")
    return x


def _by_numpy(function: Callable[..., Any], *operands: Tensor) -> Tensor:
    if levels := sorted(batch_sizes(operands).items()):  # NumPy's functions take stacks of matrices
        (level, size), rank = levels[0], max(x.ndim for x in operands)
        stacks = [stacked_samples(x[(None,) * (rank - x.ndim)], level, size) for x in operands]
        return hide(_by_numpy(function, *stacks), level)
    why = "inverses, determinants and factors are computed by NumPy"
    arrays, like = [values(cast(x.detach(), x.dtype.wide), why) for x in operands], operands[0]
    try:
        result = state.quiet_numpy.run(function, *arrays)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"linalg.{function.__name__}: {str(error).lower()}") from None
    return wrap(np.array(result, order="C")).to(like)


@with_derivative(lambda g, out: -out.mT @ g @ out.mT)
def _inverse(x: Tensor) -> Tensor:
    return _by_numpy(np.linalg.inv, x)


@op
@gives_column_major
@full_precision
def inverse(input: Tensor) -> Tensor:
    return _inverse(_square(input, "an inverse"))


@with_derivative(lambda g, a, out: _solve(a.mT, -g) @ out.mT, lambda g, a: _solve(a.mT, g))
def _solve(a: Tensor, b: Tensor) -> Tensor:
    return _by_numpy(np.linalg.solve, a, b)


@op
@full_precision
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X with `A @ X == B`, or if not `left`, with `X @ A == B`."""
    if left and (B.ndim == 1 or B.shape == _square(A, "solve").shape[:-1]):  # B holds vectors
        return _solve_matrices(A, B.unsqueeze(-1), left).squeeze(-1)
    result = _solve_matrices(A, B, left)
    return result.mT.contiguous().mT if left else result.contiguous()


def _solve_matrices(a: Tensor, b: Tensor, left: bool) -> Tensor:
    size = _square(a, "solve").shape[-1]
    if b.ndim < 2 or b.shape[-2 if left else -1] != size or b.dtype is not a.dtype:
        raise RuntimeError(f"a system of {a._meta} cannot be solved for {b._meta}")
    return _solve(a, b) if left else _solve(a.mT, b.mT).mT


@op
@gives_column_major
@full_precision
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Reads only one triangle, and if `unitriangular` takes its diagonal to be ones."""
    triangle = input.triu(int(unitriangular)) if upper else input.tril(-unitriangular)
    if unitriangular:
        triangle = triangle + input.new_ones(input.shape[-1]).diag()
    return _solve_matrices(triangle, B, left)


def _cholesky_backward(g: Tensor, out: Tensor) -> Tensor:
    """The gradient of `cholesky` among symmetric matrices, as in PyTorch."""
    lower = (out.mT @ g).tril()
    return _solve(out.mT, _solve(out.mT, (lower + lower.tril(-1).mT) / 2).mT)


@with_derivative(_cholesky_backward)
def _cholesky(x: Tensor) -> Tensor:
    return _by_numpy(np.linalg.cholesky, x)


@op
@gives_column_major
@full_precision
def cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    x = _square(input, "cholesky")
    return _cholesky(x.mT).mT if upper else _cholesky(x)


def _log_determinant_backward(g: Tensor, a: Tensor) -> Tensor:
    return g[..., None, None] * _inverse(a).mT


@with_derivative(lambda g, a, out: _log_determinant_backward(g * out, a))
def _determinant(x: Tensor) -> Tensor:
    return _by_numpy(np.linalg.det, x)


@with_derivative(_log_determinant_backward)
def _log_determinant(x: Tensor) -> Tensor:
    return _by_numpy(lambda array: np.linalg.slogdet(array)[1], x)


@with_derivative(lambda g, a_shape: g.new_zeros(a_shape))
def _determinant_sign(x: Tensor) -> Tensor:
    return _by_numpy(lambda array: np.linalg.slogdet(array)[0], x)


@op
def det(input: Tensor) -> Tensor:
    return _determinant(_square(input, "det"))


@op
def slogdet(input: Tensor) -> SignAndLogarithm:
    return SignAndLogarithm(_determinant_sign(_square(input, "slogdet")), _log_determinant(input))


def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return logarithm.masked_fill(sign < 0, np.nan)
