"""A batched matmul on strided operands, as Triton."""

from __future__ import annotations

import math

from ..ir.graph import Node
from ..ir.layout import CPU, Meta
from ..ir.sym import ceil_div, hint, same
from ..runtime.plan import Launch
from . import triton_scalar as scalar
from .target import Scalars, matmul_launch, strided
from .triton_kernel import needs_wide_offsets, power_of_two
from .writer import Writer

GROUP = 8  # tiles of rows that run together, so that they meet the same columns in the L2 cache


def generate(node: Node) -> Launch:
    *batch, m, n = node.shape
    depth, half = node.inputs[0].shape[-1], node.dtype.is_half
    a, b = map(strided, node.inputs)
    assert a is not None and b is not None
    limits = (128, 128, 64) if half else (64, 64, 16)  # float32 runs on the slower FMA units
    tall, wide, deep = (
        min(max(power_of_two(hint(s)), 16), most) for s, most in zip((m, n, depth), limits)
    )
    bases = [x.viewed() for x in node.inputs]
    long = needs_wide_offsets(
        [node.numel, *(Meta(x.shape, x.strides, x.dtype, CPU).span() for x in bases)]
    )
    out, size = Writer(braces=False), Scalars()
    down, across = ceil_div(m, tall), ceil_div(n, wide)

    def times(name: str, stride: int) -> str:
        return name if same(stride, 1) else f"{name} * {size(stride)}"

    out(f"program = tl.program_id(0){'.to(tl.int64)' if long else ''}")
    out(f"batch = program // {size(down * across)}")
    out(f"tile = program % {size(down * across)}")
    out(f"top = tile // {size(GROUP * across)} * {GROUP}")
    out(f"height = tl.minimum({size(down)} - top, {GROUP})")
    out(f"tile = tile % {size(GROUP * across)}")
    out(f"row = (top + tile % height) * {tall} + tl.arange(0, {tall})[:, None]")
    out(f"column = tile // height * {wide} + tl.arange(0, {wide})[None, :]")
    for name, (strides, offset) in (("a", a), ("b", b)):
        terms = [] if same(offset, 0) else [size(offset)]
        for dim, extent in enumerate(batch):
            if not same(extent, 1) and not same(strides[dim], 0):
                terms.append(
                    times(
                        f"batch // {size(math.prod(batch[dim + 1 :]))} % {size(extent)}",
                        strides[dim],
                    )
                )
        if terms:
            out(f"{name} += {' + '.join(terms)}")
    out(f"total = tl.full(({tall}, {wide}), 0.0, tl.float32)")
    with out.block(f"for start in range(0, {size(depth)}, {deep})"):
        out(f"k = start + tl.arange(0, {deep}){'.to(tl.int64)' if long else ''}")
        left = f"{times('row', a[0][-2])} + {times('k[None, :]', a[0][-1])}"
        right = f"{times('k[:, None]', b[0][-2])} + {times('column', b[0][-1])}"
        out(
            f"left = tl.load(a + ({left}), (row < {size(m)}) & (k[None, :] < {size(depth)}), other=0)"
        )
        out(
            f"right = tl.load(b + ({right}), (k[:, None] < {size(depth)}) & (column < {size(n)}), other=0)"
        )
        out(
            "total = tl.dot(left, right, total)"
            if half
            else 'total = tl.dot(left, right, total, input_precision="ieee")'
        )
    place = f"(batch * {size(m)} + row) * {size(n)} + column"
    out(
        f"tl.store(c + ({place}), {scalar.to_store('total', node.dtype)}, (row < {size(m)}) & (column < {size(n)}))"
    )
    pointers = dict.fromkeys("abc", node.dtype)
    warps = 8 if tall * wide > 64 * 128 else 4
    code = scalar.function("matmul", pointers, size, long, out.text(), warps=warps, stages=3)
    return matmul_launch(node, "triton", code, (math.prod(batch) * down * across, *size.values))
