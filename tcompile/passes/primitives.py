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


def half_operands(build: Builder, matmul: Node, dtypes: Container[DType]) -> list[Node] | None:
    """For a float32 matmul of values that were widened from one of these half types: those values."""

    def unwidened(x: Node) -> Node:
        if x.op.kind is Kind.VIEW:
            return build(x.op, [unwidened(x.inputs[0])], *x.params)
        return x.inputs[0]

    casts = [x.viewed() for x in matmul.inputs]
    if matmul.dtype is not float32 or any(x.op is not P.Cast for x in casts):
        return None
    first, second = (x.inputs[0].dtype for x in casts)
    is_half = first.is_half and first is second and first in dtypes
    return [unwidened(x) for x in matmul.inputs] if is_half else None


def addressable(build: Builder, x: Node) -> Node:
    """`x` with strides: a view that has none is copied, and the views of it then have some."""
    if x.op.kind is not Kind.VIEW:
        return x
    view = build(x.op, [addressable(build, x.inputs[0])], *x.params)
    return view if strided(view) is not None else build(Realize, [view])
