"""Products of vectors and matrices."""

from __future__ import annotations

from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.dtypes import BOOL
from ..ir.layout import broadcast_shapes
from .arguments import checked_tensor
from .autocast import lower_precision

__all__ = ["bmm", "dot", "matmul", "mm", "outer"]


@op
@lower_precision
def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = checked_tensor(input), checked_tensor(other)
    if a.ndim == 0 or b.ndim == 0:
        raise RuntimeError("matmul needs operands with at least one dimension")
    if a.dtype is not b.dtype or a.dtype.kind == BOOL:
        raise RuntimeError(f"matmul needs numbers of one dtype, not {a.dtype} and {b.dtype}")
    if a.shape[-1] != b.shape[0 if b.ndim == 1 else -2]:
        raise RuntimeError(f"matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if b.ndim == 2 and a.ndim > 2:  # one tall product, whose gradient for b needs no sum
        return apply(P.Matmul, (a.flatten(0, -2), b)).view(*a.shape[:-1], b.shape[1])
    batch = broadcast_shapes(a._meta.shape[:-2], b._meta.shape[:-2])
    return apply(
        P.Matmul, [x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (a, b)]
    )


def _of_rank(name: str, rank: int, a: Tensor, b: Tensor) -> None:
    if a.ndim != rank or b.ndim != rank or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(
            f"{name} needs two tensors of {rank} dimensions, not {list(a.shape)} and {list(b.shape)}"
        )


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _of_rank("dot", 1, input, tensor)
    return matmul(input, tensor)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _of_rank("mm", 2, input, mat2)
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _of_rank("bmm", 3, input, mat2)
    return matmul(input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _of_rank("outer", 1, input, vec2)
    return input.unsqueeze(1) * vec2
