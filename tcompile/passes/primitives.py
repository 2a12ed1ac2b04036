"""The primitives that exist only between preparation and lowering."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

from ..ir import primitives as P
from ..ir.dtypes import DType, float32, uint8
from ..ir.graph import Builder, Node, strided
from ..ir.layout import Shape
from ..ir.primitives import Kind, Primitive
from ..ir.sym import ceil_div


def _partial_shape(
    types: list[Any], reduction: Primitive, dims: int, rows: int
) -> tuple[Shape, DType]:
    shape = types[0].shape
    return (ceil_div(math.prod(shape[:dims]), rows), *shape[dims:]), types[0].dtype


def only_in_kernels(*args: Any) -> Any:
    raise AssertionError("this primitive exists only between preparation and lowering")


# A value that must have a buffer of its own. Parameters, if any, tell equal copies apart, and keep
# its readers out of its kernel.
Realize = Primitive("realize", Kind.POINTWISE, P.Copy.infer, only_in_kernels, cost=0)
# Reduces the first `dims` dimensions, taken as rows, in chunks of `rows`: one row for each chunk.
Partial = Primitive("partial", Kind.OTHER, _partial_shape, only_in_kernels)
# A generated launch whose outputs are `Result`s. Its parameter is an `attention.body.Body`.
Attention = Primitive("attention", Kind.OTHER, lambda types, body: ((), uint8), only_in_kernels)


def before_widening(build: Builder, x: Node) -> Node:
    """The same view of the half value, if `x` shows one that was cast to float32."""
    if x.op.kind is Kind.VIEW:
        return build(x.op, [before_widening(build, x.inputs[0])], *x.params)
    is_exact = x.op is P.Cast and x.inputs[0].dtype.is_half and x.dtype is float32
    return before_widening(build, x.inputs[0]) if is_exact else x


def half_operands(build: Builder, matmul: Node, dtypes: Container[DType]) -> list[Node] | None:
    """For a float32 matmul of values that were widened from one of these half types: those values."""
    a, b = (before_widening(build, x) for x in matmul.inputs)
    is_half = matmul.dtype is float32 and a.dtype.is_half and a.dtype is b.dtype
    return [a, b] if is_half and a.dtype in dtypes else None


def addressable(build: Builder, x: Node) -> Node:
    """`x` with strides: a view that has none is copied, and the views of it then have some."""
    if x.op.kind is not Kind.VIEW:
        return x
    view = build(x.op, [addressable(build, x.inputs[0])], *x.params)
    return view if strided(view) is not None else build(Realize, [view])
