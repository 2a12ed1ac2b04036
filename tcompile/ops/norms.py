"""Norms and distances."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..autograd._internal import with_derivative
from ..core.dispatch import op
from ..core.tensor import Tensor, wrap_dim
from ..ir import primitives as P
from ..ir.dtypes import FLOAT, DType, promote_types
from ..ir.layout import Shape, broadcast_shapes
from .arguments import Dims, cast, dims_of, widened
from .autocast import full_precision
from .chunks import in_chunks
from .layouts import gives_contiguous
from .pointwise import where
from .reduction import dropped, extreme_or_nan, root
from .rounding import rounds_once
from .temporaries import gives_view

__all__ = ["cdist", "dist", "norm", "renorm"]


def _power_norm_backward(g: Tensor, a: Tensor, out: Tensor, p: float) -> Tensor:
    """A zero element, and a zero norm, have a slope of zero."""
    flat = (a == 0) | (out == 0)
    ratio = a.abs().masked_fill(flat, 1) / out.masked_fill(out == 0, 1)
    return where(flat, 0, g * a.sign() * ratio ** (p - 1))


@with_derivative(_power_norm_backward)
def _power_norm(x: Tensor, p: float, dims: Shape) -> Tensor:
    return (x.abs() ** p).sum(dims, keepdim=True) ** (1 / p)


@op
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if dtype is not None and (dtype.kind != FLOAT or promote_types(x.dtype, dtype) is not dtype):
        raise RuntimeError(f"the norm of a {x.dtype} tensor cannot be computed in {dtype}")
    dtype, dims = dtype or x.dtype, dims_of(x, dim)
    x = widened(x, "a norm")
    x = cast(x, dtype.wide)
    if (ord < 0 or ord == math.inf) and any(x.shape[d] == 0 for d in dims):
        raise RuntimeError(f"the norm of order {ord} of no elements is not defined")
    if ord == 2:
        result = root((x * x).sum(dims, keepdim))
    elif ord in (math.inf, -math.inf):
        result = extreme_or_nan(x.abs(), P.Max if ord > 0 else P.Min, dims, keepdim)
    elif ord == 0:
        result = x.abs().sign().masked_fill(x.isnan(), 1).sum(dims, keepdim)
    elif ord == 1:
        result = x.abs().sum(dims, keepdim)
    else:
        result = dropped(_power_norm(x, ord, dims), dims, keepdim)
    return cast(result, dtype)


@op
def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if A.ndim < 2 or len(dim) != 2:
        raise RuntimeError(
            f"a matrix norm needs two dimensions; got {list(dim)} of {list(A.shape)}"
        )
    dims = dims_of(A, dim)
    if ord in ("nuc", 2, -2):
        raise NotImplementedError(
            f"the matrix norm of order {ord!r} needs singular values, which tcompile lacks"
        )
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise RuntimeError(f"there is no matrix norm of order {ord!r}")
    summed, other = dim if abs(ord) == 1 else dim[::-1]
    sums = vector_norm(A, 1, summed, True, dtype=dtype)
    if sums.shape[other] == 0 and ord > 0:
        return dropped(sums.sum(other, True), dims, keepdim)
    return dropped(sums.amax(other, True) if ord > 0 else sums.amin(other, True), dims, keepdim)


def linalg_norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if dim is None:
        dims = list(range(A.ndim))
    else:
        dims = list(dim) if isinstance(dim, tuple | list) else [dim]  # type: ignore[list-item]
    if (ord is not None or dim is not None) and len(dims) not in (1, 2):
        raise RuntimeError(f"linalg.norm takes one or two dimensions, not {len(dims)}")
    if ord is not None and (len(dims) == 2 or isinstance(ord, str)):
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if p is None or p == "fro":
        p = 2
    if isinstance(p, str):
        return matrix_norm(input, p)
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"


def _takes_matmul(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY
) -> bool:
    if compute_mode == _IF_NECESSARY:
        return p == 2 and (x1.shape[-2] > 25 or x2.shape[-2] > 25)
    return p == 2 and compute_mode == "use_mm_for_euclid_dist"


@gives_view(lambda x1, x2, *a, **k: x1.numel() * x2.numel() > 0 and _takes_matmul(x1, x2, *a, **k))
@op
@full_precision
@rounds_once
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_NECESSARY) -> Tensor:
    """The distance between each row of `x1` and each of `x2`.

    As in PyTorch, many Euclidean distances come from a matmul, which is quicker and less exact.
    """
    mode = compute_mode.replace("use_mm_for_euclid_dist", "mm")
    if mode not in ("mm", "mm_if_necessary", "donot_mm"):
        raise ValueError(f"{compute_mode!r} is no compute_mode of cdist")
    if x1.ndim < 2 or x2.ndim < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise RuntimeError(
            f"cdist cannot compare the rows of {list(x1.shape)} and {list(x2.shape)} with p={p}"
        )
    if x1.shape[-1] == 0:
        return x1 @ x2.mT
    if _takes_matmul(x1, x2, p, compute_mode):
        a, b = widened(x1, "cdist"), widened(x2, "cdist")
        squares = (a * a).sum(-1).unsqueeze(-1) + (b * b).sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
        return cast(root(squares.clamp(min=0)), x1.dtype)

    def distances(a: Tensor, b: Tensor) -> Tensor:
        return vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)

    elements = math.prod(broadcast_shapes(x1.shape[:-2], x2.shape[:-2]) + x1._meta.shape[-2:])
    return in_chunks(distances, -2, elements * x2.shape[-2], [x1], x2)


@op
@gives_contiguous
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise RuntimeError("renorm needs at least 2 dimensions, p > 0 and maxnorm >= 0")
    x, dim = widened(input, "renorm"), wrap_dim(dim, input.ndim)
    norms = vector_norm(x, p, [d for d in range(x.ndim) if d != dim], True)
    return cast(x * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1), input.dtype)
