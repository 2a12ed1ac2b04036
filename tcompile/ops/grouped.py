"""Matmuls of groups whose sizes are in a tensor, as those of a mixture of experts are."""

from __future__ import annotations

from ..autograd._internal import derivative
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.dtypes import DType, bfloat16, float16, float32, int32, int64
from ..ir.layout import Shape
from .arguments import cast, checked_tensor
from .pointwise import maximum

__all__ = ["grouped_mm"]


def _product(a: Tensor, b: Tensor, ends: Tensor, dtype: DType | None = None) -> Tensor:
    """The grouped product. One with a stack of matrices on the left is done transposed."""
    if a.ndim == 3:
        return _product(b.mT, a.mT, ends, dtype).mT
    return apply(P.GroupedMatmul, (a, b, ends), dtype or a.dtype)


def _product_like(left: Tensor, right: Tensor, ends: Tensor, strides: Shape) -> Tensor:
    """A transposed operand gets a transposed gradient, which its base can then take without a copy."""
    if left.ndim == right.ndim and strides[-2] == 1 and strides[-1] != 1:
        return _product(right.mT, left.mT, ends).mT
    return _product(left, right, ends)


derivative(
    P.GroupedMatmul,
    lambda g, b, c: _product(cast(g, b.dtype), b.mT, c),
    lambda g, a, c, b_strides: _product_like(a.mT, cast(g, a.dtype), c, b_strides),
)


def _checked_ends(offs: Tensor, total: int) -> Tensor:
    """A bad offset is a bad index: itself if it is too large, or else its group's negative size.

    A GPU raises that later, and meanwhile gets ends that rise and stay within `total`.
    """
    offs = cast(offs, int64)
    peak = apply(P.Scan, (offs,), P.Max, 0, False)
    wanted = offs.where(offs == peak, offs - peak)
    checked = apply(P.CheckIndex, (wanted,), total + 1, False, IndexError)
    return cast(maximum(checked, peak.clamp(0, total)), int32)


def _check(a: Tensor, b: Tensor, offs: Tensor | None, dtype: DType) -> None:
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    if a.dtype is not b.dtype or a.dtype not in (float32, bfloat16, float16):
        raise RuntimeError(
            f"grouped_mm needs float32, bfloat16 or float16 twice, not {a.dtype} and {b.dtype}"
        )
    if dtype not in (a.dtype, float32):
        raise RuntimeError(f"grouped_mm's out_dtype must be {a.dtype} or float32, not {dtype}")
    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        raise RuntimeError(f"grouped_mm needs operands with 2 or 3 dimensions, not {shapes}")
    stacks = [x for x in (a, b) if x.ndim == 3]
    if stacks and a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"grouped_mm cannot multiply shapes {shapes}")
    if (offs is None) != (len(stacks) == 2):
        raise RuntimeError("grouped_mm takes offs if, and only if, an operand has 2 dimensions")
    if offs is not None and (checked_tensor(offs).ndim != 1 or offs.dtype is not int32):
        raise RuntimeError(f"offs must be a vector of int32, not {offs.dtype}{list(offs.shape)}")
    groups = (a if offs is None else offs).shape[0]
    if any(x.shape[0] != groups for x in stacks):
        raise RuntimeError(f"grouped_mm has {groups} groups, but operands of shapes {shapes}")


@op
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """A product for each group. A 3-D operand has a matrix for each, and `offs` says where each ends
    in a 2-D one: along its outer size, or along the inner size if both are 2-D.

    What lies past the last offset counts as zero. `bias` broadcasts to the result.
    """
    a, b = checked_tensor(mat_a), checked_tensor(mat_b)
    dtype = out_dtype or a.dtype
    _check(a, b, offs, dtype)
    if offs is None:
        result = apply(P.Matmul, (cast(a, dtype), cast(b, dtype)))
    elif a.ndim == b.ndim:
        total = min(a.shape[1], b.shape[0])
        result = _product(a[:, :total], b[:total], _checked_ends(offs, total), dtype)
    else:
        total = a.shape[0] if a.ndim == 2 else b.shape[1]
        result = _product(a, b, _checked_ends(offs, total), dtype).contiguous()
    if bias is None:
        return result
    return result + cast(checked_tensor(bias), dtype).expand(result.shape)


def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """`grouped_mm` under its older name."""
    return grouped_mm(input, mat2, offs=offs, bias=bias, out_dtype=out_dtype)
