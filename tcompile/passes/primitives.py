"""The primitives that exist only inside the compiler: passes make them, and lowering removes them."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NoReturn

from ..ir import primitives as P
from ..ir.dtypes import DType, float32, uint8
from ..ir.graph import Builder, Node, strided
from ..ir.layout import Shape, inverse, permuted
from ..ir.primitives import Kind, Primitive
from ..ir.routines import Convolution
from ..ir.sym import ceil_div


def count_chunks(total: int, rows: int, period: int | None) -> int:
    return ceil_div(total, rows) if period is None else total // period * ceil_div(period, rows)


def _partial_shape(
    types: list[P.Type], reduction: Primitive, dims: int, rows: int, period: int | None = None
) -> tuple[Shape, DType]:
    shape = types[0].shape
    return (count_chunks(math.prod(shape[:dims]), rows, period), *shape[dims:]), types[0].dtype


def _split_shape(types: list[P.Type], pieces: int) -> tuple[Shape, DType]:
    return (pieces, *types[0].shape[:-1], types[1].shape[-1]), float32


def _convolution_shape(
    types: list[P.Type], routine: Convolution, shape: Shape, pieces: int
) -> tuple[Shape, DType]:
    return (pieces, *permuted(shape, routine.order)), types[0].dtype


def only_in_kernels(*args: object) -> NoReturn:
    raise AssertionError("this primitive exists only between the passes and lowering")


# A value that must have a buffer of its own. A `tag` tells equal copies apart, and keeps the
# value's readers out of its kernel.
Realize = Primitive("realize", Kind.POINTWISE, P.Copy.infer, only_in_kernels, ("tag",), cost=0)
# `a * b + c` in float32, rounded once.
MultiplyAdd = Primitive("fma", Kind.POINTWISE, P.Add.infer, only_in_kernels)
# Reduces the first `row_dims` dimensions, taken as rows, in chunks: one row for each chunk.
# On a GPU there may be a `period`: no chunk then crosses a multiple of that many rows.
Partial = Primitive(
    "partial",
    Kind.OTHER,
    _partial_shape,
    only_in_kernels,
    ("reduction", "row_dims", "chunk_rows", "period"),
)
# A matmul's product for each of so many pieces of its inner size, along a new first dimension.
SplitMatmul = Primitive("split_matmul", Kind.OTHER, _split_shape, only_in_kernels, ("pieces",))
# The CPU's kernel for a `routines.Convolution`, with its result's shape. The result is in memory's
# order, as so many pieces to be added, along a new first dimension.
DirectConvolution = Primitive(
    "convolution", Kind.OTHER, _convolution_shape, only_in_kernels, ("routine", "shape", "pieces")
)
# A generated launch whose outputs are `Result`s. It runs an `attention.body.Body`.
Attention = Primitive(
    "attention", Kind.OTHER, lambda types, body: ((), uint8), only_in_kernels, ("body",)
)
MATMULS = (P.Matmul, P.GroupedMatmul)  # they take epilogues


def is_template(node: Node) -> bool:
    """Whether it is a launch of its own, which reads its operands from memory."""
    return node.op in (
        *MATMULS,
        SplitMatmul,
        DirectConvolution,
        *P.ORDERS,
        Attention,
        P.Extern,
        P.Result,
    )


def before_widening(build: Builder, x: Node) -> Node:
    """The same view of the half value, if `x` shows one that was cast to float32."""
    if x.op.kind is Kind.VIEW:
        return build(x.op, [before_widening(build, x.inputs[0])], *x.params)
    is_exact = x.op is P.Cast and x.inputs[0].dtype.is_half and x.dtype is float32
    return before_widening(build, x.inputs[0]) if is_exact else x


def before_views(build: Builder, view: Node, place: Node) -> Node | None:
    """The view of `place` that is to it as the viewed value is to `view`, if there is one."""
    while view.op.kind is Kind.VIEW:
        if view.op is P.Permute:
            place = build(P.Permute, [place], inverse(view.order))
        elif view.op is P.Reshape:
            place = build(P.Reshape, [place], view.inputs[0].shape)
        else:
            return None
        (view,) = view.inputs
    return place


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
    if strided(view) is not None:
        return view
    if view.op is P.Reshape:  # so that one copy serves every shape
        return build(P.Reshape, [build(Realize, view.inputs)], view.shape)
    return build(Realize, [view])
