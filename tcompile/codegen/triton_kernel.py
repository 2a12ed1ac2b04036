"""A fused kernel as Triton.

A program works on a tile of rows by columns, and every value is a block of two dimensions. A row
that fits in registers is read once; a longer one is swept once for each pass.
"""

from __future__ import annotations

import math
from contextlib import ExitStack

from ..ir import primitives as P
from ..ir.dtypes import FLOAT
from ..ir.layout import CPU, Meta
from ..ir.sym import ceil_div, hint, same
from ..runtime.plan import BAD_DIVISOR, BAD_INDEX, Launch
from . import triton_scalar as scalar
from .index import Axis, Digit, Index, Lookup
from .kernel import Expr, Kernel, Pass, Store, Write, reachable
from .target import Scalars, buffer_names
from .writer import Writer

TILE = 1024  # elements: 128-bit accesses for each thread of four warps, even in half precision
WIDEST_ROW = 8192  # that is held in registers
WIDEST_MIXED = 4096  # the same, where column reductions are held there too

Names = dict[Expr, str]


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def needs_wide_offsets(sizes: list[int]) -> bool:
    """For a symbolic size, asking makes the answer a guard. The margin is for a last tile."""
    return not all(size < 2**31 - 2**16 for size in sizes)


def generate(kernel: Kernel) -> Launch:
    printer = _Printer(kernel)
    printer.program()
    pointers = {name: buffer.dtype for buffer, name in printer.buffers.items()}
    warps = min(max(printer.tall * printer.wide // (512 if printer.resident else 256), 1), 16)
    code = scalar.function(
        kernel.name(), pointers, printer.scalars, printer.long, printer.out.text(), warps=warps
    )
    return Launch(code.name, "triton", code, (printer.programs, *printer.scalars.values))


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.out, self.scalars, self.buffers = Writer(braces=False), Scalars(), buffer_names(kernel)
        self.numbers = {expr: number for number, expr in enumerate(kernel.exprs)}
        spans = [Meta(b.shape, b.strides, b.dtype, CPU).span() for b in kernel.buffers]
        self.long = needs_wide_offsets([*spans, kernel.row_count * kernel.column_count])
        self.row_axes = sum(axis.axes for axis in kernel.rows)
        self.tall, self.wide = self._tile()
        self.resident = bool(kernel.reductions) and kernel.column_count <= self.wide
        self.strips = 1 if kernel.reductions else ceil_div(kernel.column_count, self.wide)
        self.height = kernel.chunk.extent if kernel.chunk else self.tall
        self.programs = ceil_div(kernel.row_count, self.height) * self.strips

    def _tile(self) -> tuple[int, int]:
        kernel = self.kernel
        rows, columns = (power_of_two(hint(n)) for n in (kernel.row_count, kernel.column_count))
        transposed = kernel.rows and kernel.contiguous_bytes(
            kernel.rows[-1]
        ) * 4 > kernel.contiguous_bytes(kernel.columns[-1])
        if kernel.reductions and kernel.chunk:
            wide = columns
        elif transposed:
            wide = min(columns, max(32, TILE // rows))
        elif kernel.reductions:
            wide = columns if columns <= WIDEST_ROW else 2 * TILE
        elif kernel.chunk:
            wide = min(columns, 256)
        else:  # the widest that wastes little of the last strip
            fitting = (
                n
                for n in (TILE, 512, 256)
                if -hint(kernel.column_count) % n * 8 <= hint(kernel.column_count)
            )
            wide = min(columns, next(fitting, 128))
        tall = min(rows, max(TILE // wide, 1))
        return min(tall, power_of_two(kernel.chunk.extent)) if kernel.chunk else tall, wide

    # Loops

    def program(self) -> None:
        out, kernel, size = self.out, self.kernel, self.scalars
        out(f"program = tl.program_id(0){'.to(tl.int64)' if self.long else ''}")
        task, start = "program", "0"
        if not same(self.strips, 1):
            task, start = (
                f"program // {size(self.strips)}",
                f"program % {size(self.strips)} * {self.wide}",
            )
        if self.resident or not kernel.reductions:
            self._columns(start)
        partials = [store for store in kernel.stores if store.write is Write.PARTIAL]
        with ExitStack() as loop:
            limit = size(kernel.row_count)
            if kernel.chunk:
                out(f"chunk = {task}")
                for store in partials:
                    out(f"{self._total(store)} = {self._neutral(store.reduction, store.value)}")
                loop.enter_context(out.block(f"for step in range(0, {self.height}, {self.tall})"))
                out(f"row = chunk * {self.height} + step + tl.arange(0, {self.tall})[:, None]")
                limit = f"tl.minimum({limit}, (chunk + 1) * {self.height})"
            else:
                out(f"row = {task} * {self.tall} + tl.arange(0, {self.tall})[:, None]")
            out(f"in_rows = row < {limit}")
            self._name_axes(kernel.rows, "row")
            self._rows()
        for store in partials:
            assert store.reduction is not None
            dtype = store.buffer.dtype
            total = scalar.reduce(store.reduction, dtype, self._total(store), 0)
            out(
                f"tl.store({self._pointer(store, {})}, {scalar.to_store(f'({total})[None, :]', dtype)}, in_columns)"
            )

    def _columns(self, start: str) -> None:
        lanes = f"tl.arange(0, {self.wide})[None, :]{'.to(tl.int64)' if self.long else ''}"
        self.out(f"column = {lanes}" if start == "0" else f"column = {start} + {lanes}")
        self.out(f"in_columns = column < {self.scalars(self.kernel.column_count)}")
        self._name_axes(self.kernel.columns, "column")

    def _name_axes(self, axes: list[Axis], whole: str) -> None:
        for place, axis in enumerate(axes if len(axes) > 1 else []):
            stride = math.prod(a.extent for a in axes[place + 1 :])
            text = whole if same(stride, 1) else f"{whole} // {self.scalars(stride)}"
            self.out(f"{axis.name} = {text}{f' % {self.scalars(axis.extent)}' if place else ''}")

    def _rows(self) -> None:
        names: Names = {}
        late = []  # inputs are overwritten only when all has been read
        for sweep in self.kernel.passes():
            if self.resident or not self.kernel.reductions:
                self._define(sweep.needs(), names)
                for r in sweep.reductions:
                    masked = (
                        f"tl.where(in_columns, {names[r.args[0]]}, {self._neutral(r.op, r, '()')})"
                    )
                    self.out(f"{self._name(r)} = {masked}")
                late += sweep.stores
            else:
                self._looped_pass(sweep, names)
            for r in sweep.reductions:
                names[r] = self._name(r)
                self.out(f"{names[r]} = ({scalar.reduce(r.op, r.dtype, names[r], 1)})[:, None]")
        late += [store for store in self.kernel.stores if store.per_row]
        self._define([e for store in late for e in store.needs()], names)
        self._store_all(late, names)

    def _looped_pass(self, sweep: Pass, outside: Names) -> None:
        def is_outside(expr: Expr) -> bool:
            return not expr.axes & self.kernel.column_axes

        self._define([e for e in reachable(sweep.needs(), is_outside) if is_outside(e)], outside)
        for r in sweep.reductions:
            self.out(f"{self._name(r)} = {self._neutral(r.op, r)}")
        with self.out.block(
            f"for start in range(0, {self.scalars(self.kernel.column_count)}, {self.wide})"
        ):
            self._columns("start")
            names = dict(outside)
            self._define(sweep.needs(), names)
            for r in sweep.reductions:
                self._accumulate(self._name(r), r.op, r.args[0], names, "in_columns")
            self._store_all(sweep.stores, names)

    def _neutral(self, reduction: P.Primitive | None, like: Expr, shape: str = "") -> str:
        assert reduction is not None
        value = P.identity(reduction, like.dtype)
        return scalar.constant(
            value, like.dtype, self.scalars, shape or f"({self.tall}, {self.wide})"
        )

    def _accumulate(
        self, total: str, reduction: P.Primitive, value: Expr, names: Names, mask: str
    ) -> None:
        combined = scalar.apply(
            P.COMBINE[reduction], value.dtype, [total, names[value]], value.dtype
        )
        self.out(f"{total} = tl.where({mask}, {combined}, {total})")

    # Values

    def _name(self, expr: Expr) -> str:
        return f"v{self.numbers[expr]}"

    def _total(self, store: Store) -> str:
        return f"{self.buffers[store.buffer]}_total"

    def _mask(self, axes: int) -> str | None:
        masks = {"in_rows": self.row_axes, "in_columns": self.kernel.column_axes}
        return " & ".join(mask for mask, own in masks.items() if axes & own) or None

    def _address(self, index: Index, names: Names) -> str:
        def text(atom: Axis | Digit | Lookup) -> str | None:
            if isinstance(atom, Lookup):
                return names[atom.value]
            if isinstance(atom, Digit):
                divided = "" if same(atom.divisor, 1) else f" // {self.scalars(atom.divisor)}"
                return (
                    f"(({self._address(atom.index, names)}){divided} % {self.scalars(atom.extent)})"
                )
            if same(atom.extent, 1):
                return None
            return (
                "row"
                if self.kernel.rows == [atom]
                else "column"
                if self.kernel.columns == [atom]
                else atom.name
            )

        address = index.text(text, self.scalars)
        return address if index.axes else f"{address} + tl.full((1, 1), 0, tl.int32)"

    def _pointer(self, store: Store, names: Names) -> str:
        return f"{self.buffers[store.buffer]} + ({self._address(store.address, names)})"

    def _define(self, exprs: list[Expr], names: Names) -> None:
        for expr in reachable(exprs, names.__contains__):
            if expr not in names:
                self.out(f"{self._name(expr)} = {self._value(expr, names)}")
                names[expr] = self._name(expr)

    def _value(self, expr: Expr, names: Names) -> str:
        if expr.op is P.Full:
            return scalar.constant(expr.params[0], expr.dtype, self.scalars)
        if expr.index is not None:
            address, mask = self._address(expr.index, names), self._mask(expr.axes)
            if expr.op is P.Iota:
                return f"({address}).to(tl.int64)"
            masking = f", {mask}, other=0" if mask else ""
            return scalar.loaded(
                f"tl.load({self.buffers[expr.params[0]]} + ({address}){masking})", expr.dtype
            )
        args = [names[arg] for arg in expr.args]
        if expr.op is P.CheckIndex:
            size, wrap, error = expr.params
            name, end = self._name(expr), self.scalars(size)
            self.out(
                f"{name} = tl.where({args[0]} < 0, {args[0]} + {end}, {args[0]})"
                if wrap
                else f"{name} = {args[0]}"
            )
            self.out(f"{name}_bad = ({name} < 0) | ({name} >= {end})")
            self._report(f"{name}_bad", expr, BAD_INDEX[error])
            return f"tl.where({name}_bad, 0, {name})"
        if expr.op in (P.Quotient, P.Fmod) and expr.dtype.kind != FLOAT:
            self._report(f"({args[1]} == 0)", expr, BAD_DIVISOR)
        return scalar.apply(expr.op, expr.dtype, args, expr.args[-1].dtype)

    def _report(self, condition: str, expr: Expr, error: int) -> None:
        mask = self._mask(expr.axes)
        wrong = f"({condition} & {mask})" if mask else condition
        self.out(f"tl.store(errors, {error}, tl.max({wrong}.to(tl.int32)) > 0)")

    def _store_all(self, stores: list[Store], names: Names) -> None:
        if any(store.write is Write.IN_PLACE for store in stores):
            self.out("tl.debug_barrier()  # another thread may be the one that reads an element")
        for store in stores:
            if store.write is Write.PARTIAL and store.reduction is not None:
                self._accumulate(self._total(store), store.reduction, store.value, names, "in_rows")
                continue
            mask = "in_rows" if store.per_row else "in_rows & in_columns"
            pointer, value = (
                self._pointer(store, names),
                scalar.to_store(names[store.value], store.buffer.dtype),
            )
            shape = f"({self.tall}, {1 if store.per_row else self.wide})"
            if store.write is Write.SCATTER:
                pointer = f"tl.broadcast_to({pointer}, {shape})"
            if store.reduction is None:
                self.out(f"tl.store({pointer}, {value}, {mask})")
            else:
                self.out(
                    f'tl.atomic_add({pointer}, tl.broadcast_to({value}, {shape}), {mask}, sem="relaxed")'
                )
