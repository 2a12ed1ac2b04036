"""What the Triton kernels on tiles share: operands of `tl.dot`, masks, and the function's head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import DType
from ...ir.layout import CPU, Meta
from ...ir.sym import divide, same
from ...machine.options import CompileOptions
from ...runtime.plan import Launch
from ...schedule.kernel import Store
from ...schedule.tiled import Matrix, Tiled
from ..arguments import Names, Scalars, buffer_names
from . import scalar
from .tiles import exceed_int32
from .values import Scope, Values


class Side(NamedTuple):
    """One side of a block: the text of its positions, and of a mask if some may be outside."""

    positions: str
    mask: str | None


def has_tensor_cores(dtype: DType, options: CompileOptions) -> bool:
    return dtype.is_half or options.settings.matmul_tf32


def tiled_needs_int64(tiled: Tiled) -> bool:
    """Whether some offset needs 64 bits. The products have none: they are not in memory."""
    spans = [Meta(b.shape, b.strides, b.dtype, CPU).span() for b in tiled.buffers]
    numbered = [expr.bound for expr in tiled.kernel.exprs if expr.op is P.Iota]
    return exceed_int32([*spans, *numbered, tiled.kernel.row_count])


def head_of(tiled: Tiled, names: Names) -> scalar.Head:
    buffers = buffer_names(tiled, names)
    return scalar.Head(tiled.name, tiled.kernel, buffers, Scalars(), tiled_needs_int64(tiled))


class TilePrinter:
    """The base of the Triton printers for kernels with matmuls: it prints loads and dots."""

    def __init__(
        self, tiled: Tiled, head: scalar.Head, options: CompileOptions, block_m: int, block_n: int
    ) -> None:
        self.tiled, self.kernel, self.size = tiled, tiled.kernel, head.scalars
        self.precision = "tf32" if options.settings.matmul_tf32 else "ieee"
        self.widen = ".to(tl.int64)" if head.needs_int64 else ""
        self.in_rows = None if divide(tiled.height, block_m) else "in_rows"
        self.in_columns = None if divide(tiled.column.extent, block_n) else "in_columns"
        self.row_axes = sum(axis.axes for axis in self.kernel.rows if axis not in tiled.batch)
        masks = {self.in_rows: self.row_axes, self.in_columns: tiled.column.axes}
        used = {k: v for k, v in masks.items() if k}
        block_axes = self.row_axes | tiled.column.axes
        self.values = Values(self.kernel, head.buffers, head.scalars, used, block_axes)
        self.in_tile = " & ".join(self.values.masks) or None
        self.out, self.assign = self.values.out, self.values.assign

    def end(self, count: int) -> str:
        """The text for the end of a loop. Triton would take 2**31 for unsigned, and compare it as
        signed.
        """
        return f"tl.cast({self.size(count)}, tl.int64)" if self.widen else self.size(count)

    def side(self, positions: str, extent: int, block: int) -> Side:
        whole = divide(extent, block) is not None
        return Side(positions, None if whole else f"({positions} < {self.size(extent)})")

    def place(self, matrix: Matrix, sides: Sequence[Side]) -> tuple[str, str | None]:
        """The pointers to a block, and their mask."""
        start = self.values.pointer(matrix.buffer, matrix.start, {})
        steps = [
            side.positions if same(stride, 1) else f"{side.positions} * {self.size(stride)}"
            for side, stride in zip(sides, matrix.strides)
        ]
        return " + ".join([start, *steps]), " & ".join(s.mask for s in sides if s.mask) or None

    def load(self, name: str, matrix: Matrix, *sides: Side) -> str:
        pointers, mask = self.place(matrix, sides)
        block = f"tl.load({pointers}{f', {mask}, other=0' if mask else ''})"
        return self.assign(name, self.operand(block, matrix.buffer.dtype))

    def operand(self, block: str, dtype: DType) -> str:
        """A block as `tl.dot` should be given it."""
        return f"tf32({block})" if self.precision == "tf32" and not dtype.is_half else block

    def dot(self, dtype: DType, *operands: str) -> str:
        precision = "" if dtype.is_half else f', input_precision="{self.precision}"'
        return f"tl.dot({', '.join(operands)}{precision})"

    def store(self, store: Store, value: str, scope: Scope, mask: str | None) -> None:
        pointer = self.values.pointer(store.buffer, store.address, scope)
        value = scalar.to_store(value, store.buffer.dtype, store.value.dtype)
        self.values.call("tl.store", pointer, value, mask)


def launch(
    tiled: Tiled, head: scalar.Head, programs: int, choices: list[tuple[str, int, int]]
) -> Launch:
    """The launch of a tiled kernel.

    `choices` are bodies, with their warps and stages, that need ever less room.
    """
    first, *rest = (head.function(*choice) for choice in dict.fromkeys(choices))
    code = replace(first, alternatives=tuple(rest))
    return Launch(tiled.name, "triton", code, (programs, *head.scalars.values), tiled.work())
