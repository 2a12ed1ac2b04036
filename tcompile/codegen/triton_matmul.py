"""A batched matmul on strided operands, as Triton."""

from __future__ import annotations

import math
from dataclasses import replace

from ..ir.graph import Node
from ..ir.layout import CPU, Meta
from ..ir.sym import ceil_div, divide, same
from ..runtime.plan import Launch
from ..runtime.precision import input_precision
from . import triton_scalar as scalar
from .target import Scalars, matmul_launch, strided
from .triton_tiles import needs_wide_offsets, power_of_two
from .writer import Writer

GROUP = 8  # tiles of rows that run together, so that they meet the same columns in the L2 cache


def generate(node: Node) -> Launch:
    *batch, m, n = node.shape
    # Exact float32 has no tensor cores.
    in_float32 = (128, 128, 32) if input_precision() == "tf32" else (64, 64, 16)
    limits = (128, 128, 64) if node.dtype.is_half else in_float32
    tall, wide, deep = (
        min(max(power_of_two(size), 16), most) if isinstance(size, int) else most
        for size, most in zip((m, n, node.inputs[0].shape[-1]), limits)
    )
    bases = [x.viewed() for x in node.inputs]
    long = needs_wide_offsets(
        [node.numel, *(Meta(x.shape, x.strides, x.dtype, CPU).span() for x in bases)]
    )
    size, warps = Scalars(), 8 if tall * wide > 64 * 128 else 4
    # Operands that cannot be copied 16 bytes at a time pass through registers, and may not fit.
    choices = dict.fromkeys([(deep, warps), (max(deep // 2, 16), warps), (16, 8)])
    bodies = {step: _body(node, (tall, wide, step), size, long) for step, _ in choices}
    pointers = dict.fromkeys("abc", node.dtype)
    first, *rest = (
        scalar.function("matmul", pointers, size, long, bodies[step], warps=count, stages=3)
        for step, count in choices
    )
    programs = math.prod(batch) * ceil_div(m, tall) * ceil_div(n, wide)
    code = replace(first, alternatives=tuple(rest))
    return matmul_launch(node, "triton", code, (programs, *size.values))


def _body(node: Node, tile: tuple[int, int, int], size: Scalars, long: bool) -> str:
    (*batch, m, n), depth, (tall, wide, deep) = node.shape, node.inputs[0].shape[-1], tile
    a, b = map(strided, node.inputs)
    assert a is not None and b is not None
    out, widen = Writer(braces=False), ".to(tl.int64)" if long else ""
    down, across = ceil_div(m, tall), ceil_div(n, wide)

    def times(name: str, stride: int) -> str:
        return name if same(stride, 1) else f"{name} * {size(stride)}"

    def masked(*sides: tuple[str, int, int], other: str = "") -> str:
        tests = [f"({at} < {size(end)})" for at, end, step in sides if divide(end, step) is None]
        return f", {scalar.tidy(' & '.join(tests))}{other}" if tests else ""

    out(f"tile = tl.program_id(0){widen}")
    if not same(math.prod(batch), 1):
        out(f"batch, tile = tile // {size(down * across)}, tile % {size(down * across)}")
        out(f"c += {times('batch', m * n)}")
    for name, (strides, offset) in (("a", a), ("b", b)):
        terms = [] if same(offset, 0) else [size(offset)]
        for dim, extent in enumerate(batch):
            if not same(extent, 1) and not same(strides[dim], 0):
                inner = math.prod(batch[dim + 1 :])
                place = "batch" if same(inner, 1) else f"batch // {size(inner)}"
                wrapped = "" if same(math.prod(batch[:dim]), 1) else f" % {size(extent)}"
                terms.append(times(place + wrapped, strides[dim]))
        if terms:
            out(f"{name} += {' + '.join(terms)}")
    out(f"top = tile // {size(GROUP * across)} * {GROUP}  # of a group that shares the L2 cache")
    out(f"height = tl.minimum({size(down)} - top, {GROUP})")
    out(f"tile %= {size(GROUP * across)}")
    out(f"row = (top + tile % height) * {tall} + tl.arange(0, {tall})[:, None]")
    out(f"column = tile // height * {wide} + tl.arange(0, {wide})[None, :]")
    out(f"total = tl.zeros(({tall}, {wide}), tl.float32)")
    rows, columns = ("row", m, tall), ("column", n, wide)
    end = f"tl.cast({size(depth)}, tl.int64)" if long else size(depth)
    with out.block(f"for start in range(0, {end}, {deep})"):
        out(f"k = start + tl.arange(0, {deep}){widen}")
        for name, pointer, strides, sides in (
            ("left", "a", a[0], (rows, ("k[None, :]", depth, deep))),
            ("right", "b", b[0], (("k[:, None]", depth, deep), columns)),
        ):
            at = " + ".join(times(side[0], stride) for side, stride in zip(sides, strides[-2:]))
            out(f"{name} = tl.load({pointer} + {at}{masked(*sides, other=', other=0')})")
        exact = "" if node.dtype.is_half else f', input_precision="{input_precision()}"'
        out(f"total = tl.dot(left, right, total{exact})")
    result = scalar.tidy(scalar.to_store("total", node.dtype))
    out(f"tl.store(c + {times('row', n)} + column, {result}{masked(rows, columns)})")
    return out.text()
