"""A fused kernel as Triton.

A program works on a tile of rows by columns. In a tile of one row, blocks have one dimension and
the row's own values are scalars. A row that fits in registers is read once; a longer one is swept
once for each pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, DType
from ...ir.sym import ceil_div, divide, same
from ...machine.options import CompileOptions
from ...passes.primitives import count_chunks
from ...passes.softmax import is_peak_of, shifted_exp
from ...runtime.plan import Launch
from ...schedule.index import Axis
from ...schedule.kernel import Expr, Kernel, Pass, Store, Write, reachable
from ..arguments import Names, Scalars, buffer_names
from . import scalar
from .scans import Scans
from .tiles import Tile, aligned_odd_rows, needs_int64, ragged_rows, tiles
from .values import ALL_AXES, Scope, Values


def _head_of(kernel: Kernel, names: Names) -> scalar.Head:
    buffers = buffer_names(kernel, names)
    return scalar.Head(kernel.name(), kernel, buffers, Scalars(), needs_int64(kernel))


def generate(kernel: Kernel, options: CompileOptions, names: Names = None) -> Launch:
    """The kernel's launch. Its code has an alternative for each further tile."""
    head = _head_of(kernel, names)
    choices = list(tiles(kernel))
    bodies: dict[int, str] = {}  # tiles of one width differ only in their warps
    for tile in choices:
        if tile.block_n not in bodies:
            printer = Printer(head, tile)
            bodies[tile.block_n] = printer.program("tl.program_id(0)")
    first, *rest = (head.function(bodies[tile.block_n], tile.warps) for tile in choices)
    code = replace(first, alternatives=tuple(rest))
    scalars = printer.programs, *head.scalars.values
    return Launch(head.name, "triton", code, scalars, kernel.work())


class Subkernel(NamedTuple):
    """A kernel as a function that another calls, with the number of its program as `place`."""

    head: scalar.Head
    body: str
    programs: int
    warps: int


def as_subkernel(kernel: Kernel) -> Subkernel:
    if kernel.subkernel is None:
        head, tile = _head_of(kernel, None), next(tiles(kernel))
        printer = Printer(head, tile)
        kernel.subkernel = Subkernel(head, printer.program("place"), printer.programs, tile.warps)
    return kernel.subkernel


def _softmax_sums(kernel: Kernel) -> dict[Expr, Expr]:
    """Each `max(x)` of a row, with its `sum(exp(x - max(x)))`: one sweep can find both."""
    found = {}
    for total in kernel.reductions:
        parts = shifted_exp(total.args[0])
        if total.op is P.Sum and parts is not None and is_peak_of(*parts):
            found[parts[1]] = total
    return found


class Printer:
    """Prints the body of one program of a kernel, for one tile."""

    def __init__(self, head: scalar.Head, tile: Tile) -> None:
        kernel = self.kernel = head.kernel
        self.tile, self.size, self.needs_int64 = tile, head.scalars, head.needs_int64
        self.flat = tile.block_m == 1
        self.shape = f"({tile.block_n},)" if self.flat else f"({tile.block_m}, {tile.block_n})"
        whole_rows = kernel.has_whole_rows or tile.looped
        self.strips = 1 if whole_rows else ceil_div(kernel.column_count, tile.block_n)
        self.height = kernel.chunk.extent if kernel.chunk else tile.block_m
        self.period = kernel.chunk.period if kernel.chunk else None
        self.programs = count_chunks(kernel.row_count, self.height, self.period) * self.strips
        masks = {}
        heights = kernel.row_count if self.period is None else self.period, self.height
        if any(divide(n, tile.block_m) is None for n in heights):
            masks["in_rows"] = sum(axis.axes for axis in kernel.rows)
        if divide(kernel.column_count, tile.block_n) is None:
            masks["in_columns"] = kernel.column_axes
        self.in_rows = "in_rows" if "in_rows" in masks else None
        self.in_columns = "in_columns" if "in_columns" in masks else None
        self.in_tile = " & ".join(masks) or None
        ragged = ragged_rows(kernel) if self.flat else []
        self.ragged = ragged if ragged and tile.block_n >= 32 else []
        block_axes = kernel.column_axes if self.flat else ALL_AXES
        self.values = Values(kernel, head.buffers, head.scalars, masks, block_axes)
        if self.in_columns and not self.ragged:
            self.values.in_two = aligned_odd_rows(kernel)
        self.scans = self.values.scan = Scans(self.values, tile, self.in_columns)
        self.out, self.assign = self.values.out, self.values.assign

    # Loops

    def program(self, number: str) -> str:
        """The body's text. `number` is the expression for the program's number."""
        kernel = self.kernel
        task = number + (".to(tl.int64)" if self.needs_int64 else "")
        start = None
        if not same(self.strips, 1) and kernel.rows:
            self.assign("program", task)
            strips = self.size(self.strips)
            task, start = f"program // {strips}", f"program % {strips} * {self.tile.block_n}"
        elif not same(self.strips, 1):
            task, start = "0", f"{task} * {self.tile.block_n}"
        if not self.tile.looped:
            self._columns(start)
        if kernel.chunk:
            self._chunk(task)
        else:
            if kernel.rows:
                top = task if self.flat else f"{task} * {self.tile.block_m}"
                self._rows(top, self.size(kernel.row_count))
            self._passes()
        return self.out.text()

    def _chunk(self, number: str) -> None:
        """Print the loop over a chunk's rows. Column reductions build up in registers, unless rows
        are looped.
        """
        kernel, block_m = self.kernel, self.tile.block_m
        held = [s for s in kernel.stores if s.write is Write.PARTIAL and not self.tile.looped]
        self.assign("chunk", number)
        first, last = f"chunk * {self.height}", f"first + {self.height}"
        if self.period is not None:
            period, each = self.size(self.period), self.size(ceil_div(self.period, self.height))
            self.assign("period_start", f"chunk // {each} * {period}")
            first = f"period_start + chunk % {each} * {self.height}"
            last = f"tl.minimum({last}, period_start + {period})"
        elif divide(kernel.row_count, self.height) is None:
            last = f"tl.minimum({last}, {self.size(kernel.row_count)})"
        self.assign("first", first)
        self.assign("last", last)
        for store in held:
            self._start(self._gathered(store), store.reduction, store.buffer.dtype)
        loop = "row in range(first, last)" if self.flat else f"top in range(first, last, {block_m})"
        with self.out.block(f"for {loop}"):
            self._rows("row" if self.flat else "top", "last")
            self._passes()
            if self.tile.looped:
                self.out("tl.debug_barrier()  # the next row reads these sums back")
        scope: Scope = {}
        for store in held:
            self._store_partial(store, self._down(store, self._gathered(store)), scope)

    def _rows(self, top: str, end: str) -> None:
        if top != "row":
            lanes = "" if self.flat else f" + tl.arange(0, {self.tile.block_m})[:, None]"
            self.assign("row", top + lanes)
        if self.in_rows:
            self.assign("in_rows", f"row < {end}")
        self._name_axes(self.kernel.rows, "row")

    def _columns(self, start: str | None) -> None:
        lanes = f"tl.arange(0, {self.tile.block_n}){'' if self.flat else '[None, :]'}"
        lanes += ".to(tl.int64)" if self.needs_int64 else ""
        self.assign("column", f"{start} + {lanes}" if start else lanes)
        if self.in_columns:
            self.assign("in_columns", f"column < {self.size(self.kernel.column_count)}")
        if self.values.in_two:
            self.assign("in_body", f"column < {self.kernel.column_count // 16 * 16}")
            self.assign("in_tail", "in_columns & ~in_body")
        self._name_axes(self.kernel.columns, "column")

    def _name_axes(self, axes: list[Axis], whole: str) -> None:
        if len(axes) > 1:  # a single axis goes by the name of the whole
            self.values.name_axes(axes, whole)

    def _passes(self) -> None:
        scope: Scope = {}
        late = []  # inputs are overwritten only when all has been read
        if self.tile.looped:
            online = _softmax_sums(self.kernel)
            for sweep in self.kernel.passes():
                sweep.reductions = [r for r in sweep.reductions if r not in scope]
                if sweep.reductions or sweep.stores:
                    self._looped_pass(sweep, online, scope)
        else:
            self.values.define(self.values.early_loads(), scope)
            for sweep in self.kernel.passes():
                for r in sweep.reductions:
                    self.values.define(list(r.args), scope)
                    self._finish(r, self._terms(r, scope), scope)
                late += sweep.stores
        late += [store for store in self.kernel.stores if store.per_row]
        self.values.define([e for store in late for e in store.needs()], scope)
        self._store_all(late, scope)

    def _looped_pass(self, sweep: Pass, online: dict[Expr, Expr], outside: Scope) -> None:
        """Print one pass as a loop over a long row, and add its reductions' results to `outside`.

        `online` has, for a softmax's maximum, the sum of exps that the same loop finds.
        """

        def is_outside(expr: Expr) -> bool:
            return not expr.axes & self.kernel.column_axes

        def lanes(reduction: Expr) -> str:
            return f"{self.values.name(reduction)}_lanes"

        needs = sweep.needs()
        self.values.define([e for e in reachable(needs, is_outside) if is_outside(e)], outside)
        for r in [*sweep.reductions, *(online[r] for r in sweep.reductions if r in online)]:
            self._start(lanes(r), r.op, r.dtype)
        self.scans.start(reachable(needs, is_outside))
        for scope in self._sweep(needs, sweep.stores, outside):
            self.values.define(needs, scope)
            for r in sweep.reductions:
                if r in online:
                    both = f"{lanes(r)}, {lanes(online[r])}"
                    self.assign(both, f"add_exp({both}, {self._terms(r, scope)})")
                else:
                    self._gather(lanes(r), r.op, r.dtype, self._terms(r, scope))
            self._store_all(sweep.stores, scope)
        for r in sweep.reductions:
            self._finish(r, lanes(r), outside)
            if r in online:
                rescaled = f"{lanes(online[r])} * libdevice.exp({lanes(r)} - {outside[r]})"
                self._finish(online[r], rescaled, outside)

    def _sweep(self, needs: list[Expr], stores: list[Store], outside: Scope) -> Iterator[Scope]:
        """Opens each piece of code that covers some of a row's columns, and gives its scope."""
        count, block_n = self.size(self.kernel.column_count), self.tile.block_n
        used = {e.index for e in reachable(needs, outside.__contains__) if e.op is P.Input}
        ragged = [index for index in self.ragged if index in used | {s.address for s in stores}]
        if not ragged:
            # Triton would take 2**31 for unsigned, and then compare it as signed.
            end = f"tl.cast({count}, tl.int64)" if self.needs_int64 else count
            with self.out.block(f"for start in range(0, {end}, {block_n})"):
                if self.kernel.is_reversed:
                    last = self.size((self.kernel.column_count - 1) // block_n)
                    self.out(f"start = {last} * {block_n} - start  # from the row's end")
                self._columns("start")
                yield dict(outside)
            return
        lanes = f"tl.arange(0, {block_n})"
        self.out(f"aligned = (row * {count} + 15) // 16 * 16  # from here on, accesses are wide")
        self.assign("head", f"aligned - row * {count}")
        self.assign("body", f"tl.maximum({count} - head, 0) // 16 * 16")
        with self.out.block(f"for start in range(0, body, {block_n})"):
            self.assign("column", f"head + start + {lanes}")
            self.assign("in_columns", f"start + {lanes} < body")
            yield outside | dict.fromkeys(ragged, self.assign("at", f"aligned + start + {lanes}"))
        with self.out.block("if body < " + count):  # the row's two ends
            self.assign("column", f"tl.where({lanes} < head, 0, body) + {lanes}")
            self.assign("in_columns", f"column < {count}")
            yield dict(outside)

    # Reductions

    def _masked(self, text: str, mask: str | None, op: P.Primitive | None, dtype: DType) -> str:
        assert op is not None
        neutral = P.identity(op, dtype)
        other = scalar.literal(neutral, dtype) or scalar.constant(neutral, dtype, self.size)
        return f"tl.where({mask}, {text}, {other})" if mask else text

    def _terms(self, reduction: Expr, scope: Scope) -> str:
        """What a reduction combines, with a lane for each column."""
        (term,) = reduction.args
        if not self.in_columns and not term.axes & self.kernel.column_axes:
            return f"tl.broadcast_to({scope[term]}, {self.shape})"
        return self._masked(scope[term], self.in_columns, reduction.op, term.dtype)

    def _start(self, name: str, op: P.Primitive | None, dtype: DType) -> None:
        assert op is not None
        self.assign(name, scalar.constant(P.identity(op, dtype), dtype, self.size, self.shape))

    def _combined(self, op: P.Primitive | None, dtype: DType, a: str, b: str) -> str:
        assert op is not None
        return scalar.apply(P.COMBINE[op], dtype, [f"({a})", f"({b})"], dtype)

    def _gather(self, name: str, op: P.Primitive | None, dtype: DType, term: str) -> None:
        if op is P.Sum and dtype.itemsize >= 4:
            self.out(f"{name} += {scalar.tidy(term)}")
        else:
            self.assign(name, self._combined(op, dtype, name, term))

    def _finish(self, reduction: Expr, lanes: str, scope: Scope) -> None:
        self.values.quote(reduction)
        text = scalar.reduce(reduction.op, reduction.dtype, lanes, 0 if self.flat else 1)
        if not self.flat:
            text = f"({text})[:, None]"
        scope[reduction] = self.assign(self.values.name(reduction), text)

    def _gathered(self, store: Store) -> str:
        return f"{self.values.buffers[store.buffer].removesuffix('_ptr')}_lanes"

    def _down(self, store: Store, block: str) -> str:
        """A block of the tile's shape, reduced over its rows."""
        assert store.reduction is not None
        if self.flat:
            return block
        return f"({scalar.reduce(store.reduction, store.buffer.dtype, block, 0)})[None, :]"

    # Stores

    def _store_all(self, stores: list[Store], scope: Scope) -> None:
        if any(store.write is Write.IN_PLACE for store in stores):
            self.out("tl.debug_barrier()  # another thread may be the one that reads an element")
        for store in stores:
            if store.write is Write.PARTIAL:
                self._add_to_partial(store, scope)
            elif store.write is Write.SCATTER:
                self._scatter(store, scope)
            else:
                self._store(store, scope)

    def _store(self, store: Store, scope: Scope) -> None:
        values = self.values
        pointer = values.pointer(store.buffer, store.address, scope)
        value = scalar.to_store(scope[store.value], store.buffer.dtype, store.value.dtype)
        if store.address not in values.in_two:
            mask = self.in_rows if store.per_row else self.in_tile
            return values.call("tl.store", pointer, value, mask)
        if not value.isidentifier():
            value = self.assign(values.name(store, "stored"), value)
        for mask in values.body_and_tail(-1):
            values.call("tl.store", pointer, value, mask)

    def _add_to_partial(self, store: Store, scope: Scope) -> None:
        dtype = store.buffer.dtype
        term = self._masked(scope[store.value], self.in_rows, store.reduction, dtype)
        if not self.tile.looped:
            return self._gather(self._gathered(store), store.reduction, dtype, term)
        pointer = self.values.pointer(store.buffer, store.address, scope)
        before = scalar.loaded(f"tl.load({pointer}, {self.in_columns})", dtype)
        before = self._masked(
            before, f"{'row' if self.flat else 'top'} > first", store.reduction, dtype
        )
        name = self.assign(self.values.name(store, "before"), before)
        term = self._down(store, term if self.flat else f"tl.broadcast_to({term}, {self.shape})")
        self._store_partial(store, self._combined(store.reduction, dtype, name, term), scope)

    def _store_partial(self, store: Store, value: str, scope: Scope) -> None:
        pointer = self.values.pointer(store.buffer, store.address, scope)
        value = scalar.to_store(f"({value})", store.buffer.dtype, store.value.dtype)
        self.values.call("tl.store", pointer, value, self.in_columns)

    def _scatter(self, store: Store, scope: Scope) -> None:
        values, dtype, op = self.values, store.buffer.dtype, store.reduction
        buffer, mask = values.buffers[store.buffer], self.in_tile
        offset = values.offset(store.address, scope)
        at = self.assign("target", f"tl.broadcast_to({offset}, {self.shape})")
        value = scalar.to_store(scope[store.value], dtype, store.value.dtype)
        value = self.assign("update", f"tl.broadcast_to({value}, {self.shape})")
        if op is None:
            values.call("tl.store", f"{buffer} + {at}", value, mask)
        elif op is P.Sum or (op is not P.Prod and dtype.kind != FLOAT):
            atomic = f"tl.atomic_{'add' if op is P.Sum else op.name}"
            values.call(atomic, f"{buffer} + {at}", value, mask, 'sem="relaxed"')
        else:  # no instruction multiplies, and those for the extremes of floats drop NaNs
            live = f"tl.broadcast_to({mask}, {self.shape})" if mask else f"{at} >= 0"
            combine = {P.Prod: "multiply", P.Max: "larger", P.Min: "smaller"}[op]
            bits = f"tl.int{8 * dtype.itemsize}"
            values.call("atomic_combine", buffer, at, value, live, combine, bits)
