"""Products of vectors and matrices."""

from __future__ import annotations

from collections.abc import Callable

from ..autograd._internal import matmul_like, with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Number, Tensor
from ..ir import primitives as P
from ..ir.dtypes import BOOL, bool_, float32
from ..ir.layout import META, Shape, broadcast_shapes
from ..ir.sym import hint, same
from .arguments import as_number, cast, checked_tensor
from .autocast import common_precision, full_precision, lower_precision
from .layouts import gives_contiguous
from .rounding import rounds_once

__all__ = [
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "cross", "dot", "ger", "kron", "matmul",
    "matrix_power", "mm", "mv", "outer", "trace", "vdot",
]  # fmt: skip


def _checked_factors(input: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    a, b = checked_tensor(input), checked_tensor(other)
    if a.is_meta != b.is_meta:  # PyTorch allows it, and the product can have no values
        a, b = a.to(META), b.to(META)
    if a.ndim == 0 or b.ndim == 0:
        raise RuntimeError("matmul needs operands with at least one dimension")
    if a.dtype is not b.dtype or a.dtype.kind == BOOL:
        raise RuntimeError(f"matmul needs numbers of one dtype, not {a.dtype} and {b.dtype}")
    if a.shape[-1] != b.shape[0 if b.ndim == 1 else -2]:
        raise RuntimeError(f"matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    return a, b


def _is_costly_to_repeat(matrix: Tensor, vectors: int) -> bool:
    """Whether a gradient of it for each item of a batch, which has so many vectors, would be far
    larger than those vectors and their products."""
    rows, columns = map(hint, matrix.shape[-2:])
    return matrix.requires_grad and rows * columns > 4 * hint(vectors) * (rows + columns)


@op
@lower_precision
def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = _checked_factors(input, other)
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if b.ndim == 2 and a.ndim > 2:  # one tall product, whose gradient for b needs no sum
        return apply(P.Matmul, (a.flatten(0, -2), b)).view(*a.shape[:-1], b.shape[1])
    if b.ndim == a.ndim == 3 and same(b.shape[0], 1) and _is_costly_to_repeat(b, a.shape[1]):
        return matmul(a, b.squeeze(0))
    if b.ndim > 2 and a.ndim == 2 and _is_costly_to_repeat(a, b.shape[-1]):
        return matmul(b.mT, a.mT).mT.contiguous()
    batch = broadcast_shapes(a._meta.shape[:-2], b._meta.shape[:-2])
    return apply(
        P.Matmul, [x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (a, b)]
    )


def _of_rank(name: str, rank: int, a: Tensor, b: Tensor) -> None:
    if a.ndim != rank or b.ndim != rank or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(
            f"{name} needs two tensors of {rank} dimensions, not {list(a.shape)} and {list(b.shape)}"
        )


@op
@common_precision
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _of_rank("dot", 1, input, tensor)
    return matmul(input, tensor)


@op
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _of_rank("mm", 2, input, mat2)
    return matmul(input, mat2)


@op
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _of_rank("bmm", 3, input, mat2)
    return matmul(input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _of_rank("outer", 1, input, vec2)
    return input.unsqueeze(1) * vec2


@op
@common_precision
def mv(input: Tensor, vec: Tensor) -> Tensor:
    if input.ndim != 2 or vec.ndim != 1:
        raise RuntimeError(
            f"mv needs a matrix and a vector, not {list(input.shape)} and {list(vec.shape)}"
        )
    return matmul(input, vec)


ger, vdot = outer, dot


Product = Callable[[Tensor, Tensor], Tensor]


def _scaled(x: Tensor, factor: Number) -> Tensor:
    return x if factor == 1 else x * as_number(factor, x.dtype)


def _gradient_like(left: Tensor, g: Tensor, strides: Shape) -> Tensor:
    """`left @ g`. As in `matmul_like`, it is transposed for a transposed operand."""
    g = cast(g, left.dtype)
    return (g.mT @ left.mT).mT if strides[-2] == 1 and strides[-1] != 1 else left @ g


@with_derivative(
    lambda g, b, factor: _scaled(cast(g, b.dtype) @ b.mT, factor),
    lambda g, a, b_strides, factor: _scaled(_gradient_like(a.mT, g, b_strides), factor),
)
def wide_product(a: Tensor, b: Tensor, factor: Number) -> Tensor:
    """`factor * (a @ b)`, which for half types is not rounded. Its derivatives are half matmuls.

    So is this, to the compiler, which looks through the casts.
    """
    return _scaled(cast(a, a.dtype.wide) @ cast(b, b.dtype.wide), factor)


@with_derivative(
    lambda g, a_shape: g.sum_to_size(a_shape),  # first, so that its partial sums go early
    lambda g, c, b_strides, b_batch: matmul_like(g, c.mT, b_strides, b_batch),
    lambda g, b, c_strides, c_batch: matmul_like(b.mT, g, c_strides, c_batch),
)
def _rounded_sum(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a + b @ c` for a half type, rounded once. The compiler knows it as a `rounded_product`."""
    return cast(apply(P.Matmul, (b, c), float32) + cast(a, float32), a.dtype)


def _plus(
    input: Tensor, multiply: Product, a: Tensor, b: Tensor, beta: Number, alpha: Number
) -> Tensor:
    """`beta * input + alpha * multiply(a, b)`.

    With a beta of 0, the input's NaNs are left out too.
    """
    is_half = a.dtype.is_half and b.dtype is a.dtype
    if is_half and multiply in (mm, bmm):
        _of_rank(multiply.__name__, 2 if multiply is mm else 3, a, b)
        if alpha == beta == 1 and input.dtype is a.dtype:
            a, b = _checked_factors(a, b)
            input.expand(*a.shape[:-1], b.shape[-1])  # an error, unless it broadcasts to this
            return _rounded_sum(input, a, b)
    if not is_half or (alpha == 1 and beta == 0 and multiply in (mm, bmm)):
        product = multiply(a, b)
        dtype, product = product.dtype, _scaled(product, alpha)
    elif multiply in (mm, bmm):  # the product may fit only once it is scaled
        dtype, product = a.dtype, wide_product(a, b, alpha)
    else:
        dtype, product = a.dtype, _scaled(multiply(cast(a, float32), cast(b, float32)), alpha)
    if input.dtype is not dtype:
        raise RuntimeError(f"a {input.dtype} tensor cannot be added to this {dtype} product")
    start = input.expand(product.shape)
    if beta == 0:
        start = start.masked_fill(start.new_ones((), dtype=bool_), 0)
    elif beta != 1:
        start = cast(start, dtype.wide) * as_number(beta, dtype)
    return cast(start + product, dtype)


@op
@gives_contiguous
@lower_precision
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return _plus(input, mm, mat1, mat2, beta, alpha)


@op
@common_precision
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return _plus(input, mv, mat, vec, beta, alpha)


@op
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return _plus(input, outer, vec1, vec2, beta, alpha)


@op
@gives_contiguous
@lower_precision
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return _plus(input, bmm, batch1, batch2, beta, alpha)


@op
@gives_contiguous
@lower_precision
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return _plus(input, lambda a, b: bmm(a, b).sum(0, dtype=a.dtype), batch1, batch2, beta, alpha)


@op
@lower_precision
@rounds_once
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


@op
@full_precision
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise RuntimeError(f"trace needs a matrix, not {input.ndim} dimensions")
    return input.diagonal().sum()


@op
@rounds_once
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        raise RuntimeError(
            f"cross needs a size of 3 in dimension {dim} of {list(input.shape)} and {list(other.shape)}"
        )
    return (input * other.roll(-1, dim) - input.roll(-1, dim) * other).roll(-1, dim)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"cross needs a dimension of size 3; got {list(input.shape)}")
    return linalg_cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@op
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    outside, inside = ((1,) * (rank - x.ndim) + x._meta.shape for x in (input, other))
    a = input.reshape([n for size in outside for n in (size, 1)])
    b = other.reshape([n for size in inside for n in (1, size)])
    return (a * b).reshape([m * n for m, n in zip(outside, inside)])


@op
def matrix_power(input: Tensor, n: int) -> Tensor:
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"matrix_power needs square matrices, not {list(input.shape)}")
    if n < 0:
        return matrix_power(input.inverse(), -n)
    if n == 0:  # which has a gradient of zeros
        identity = input.new_ones(input.shape[:-1]).diag_embed()
        return identity.where(input.new_ones((), dtype=bool_), input)
    if n == 1:
        return input.clone()
    half = matrix_power(input, int(n) // 2)
    return half @ half @ input if n % 2 else half @ half
