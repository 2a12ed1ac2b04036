"""A fused kernel as C: the loops that `schedule.py` chose, around the statements of `body.py`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import INTEGER, DType, float32
from ...ir.sym import ceil_div, hint
from ...machine.chips import Chip
from ...runtime.cpu.toolchain import SYMBOL, CFunction
from ...runtime.plan import Launch
from ...schedule.index import Axis, coordinates
from ...schedule.kernel import Expr, Kernel, Pass, Store, Write, reachable
from ..writer import Writer
from .body import BodyPrinter, Names
from .scalar import combiner, constant, register
from .schedule import NARROWEST_VECTOR, SHORT_SUM, Schedule


class _Total(NamedTuple):
    """The variables in which a reduction builds up."""

    reduction: Expr
    parts: list[str]  # two take turns, so that a step need not wait for the last
    wide: str | None  # the float64 that a long float32 sum moves on into


def generate(kernel: Kernel, chip: Chip) -> Launch:
    """The kernel's launch, for one processor."""
    schedule = Schedule(kernel, chip)
    printer = Printer(schedule)
    code = CFunction(printer.source(), chip.processor.flags)
    scalars = *schedule.sharing(), *printer.size.values, *printer.starts
    return Launch(kernel.name(), "c", code, scalars, kernel.work())


class Printer:
    """Prints a kernel's function, which does the units of work from `begin` to `end`."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.kernel, self.body = schedule, schedule.kernel, BodyPrinter(schedule)
        self.out, self.size = self.body.out, self.body.scalars
        self.starts: list[int] = []  # the last of the kernel's scalars

    def source(self) -> str:
        shared_by_rows = self.schedule.owned is None
        loop = "for (i64 unit = begin; unit < end; unit++)" if shared_by_rows else ""
        with self.out.block(loop):
            self._unit()
        if self.schedule.streams:
            self.out("fence();")
        head = Writer(braces=True)
        shared = {b for s in self.kernel.stores if s.reuses for b in (s.buffer, s.reuses)}
        for number, (buffer, name) in enumerate(self.body.buffers.items()):
            const = "" if buffer in self.kernel.written else "const "
            kind, start = f"{const}{buffer.dtype.short} *", ""
            if self.body.starts[buffer]:
                start = f" + scalars[{len(self.size.values) + len(self.starts)}]"
                self.starts.append(self.body.starts[buffer])
            restrict = "" if buffer in shared else "restrict "
            head(f"{kind}{restrict}{name} = ({kind})buffers[{number}]{start};")
        self._declare(head)
        return self._function(self.kernel.name(), head.text())

    def _function(self, name: str, head: str) -> str:
        header = "scans.h" if self.kernel.scans else "functions.h"
        return (
            f'#include "{header}"\n\n/* {name} */\n'
            f"int {SYMBOL}(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {{\n"
            f"{head}\n    int errors = 0;\n{self.out.text()}\n    return errors;\n}}"
        )

    def _declare(self, head: Writer) -> None:
        for number, value in enumerate(self.size.values):
            if isinstance(hint(value), float):
                head(f"const f64 n{number} = as_f64(scalars[{number}]);")
            else:
                head(f"const i64 n{number} = scalars[{number}];")
        if self.schedule.kept:
            fields = (f"v{register(e.dtype)} {self.body.name(e)};" for e in self.schedule.kept)
            head(f"struct {{ {' '.join(fields)} }} *kept;")

    # Loops

    def _unit(self) -> None:
        """Print one unit of work: find its block and rows from its number, and loop over them."""
        out, size, schedule, task = self.out, self.size, self.schedule, "unit"
        for axis, block in schedule.blocks.items():
            count = size(ceil_div(axis.extent, block))
            out(f"const i64 {axis.name}_first = {task} % {count} * {block};")
            out(
                f"const i64 {axis.name}_last = least({axis.name}_first + {block}, {size(axis.extent)});"
            )
            task = f"{task} / {count}"
        with ExitStack() as loops:
            if schedule.owned is not None:
                task, end = "row", size(schedule.outer_count)
                loops.enter_context(out.block(f"for (i64 row = 0; row < {end}; row++)"))
            elif self.kernel.chunk:
                out(f"const i64 chunk = {task};")
                self._column_loops(self._clear_partials)
                rows, task = self.kernel.chunk.extent, "row"
                end = f"least(chunk * {rows} + {rows}, {size(schedule.outer_count)})"
                loops.enter_context(
                    out.block(f"for (i64 row = chunk * {rows}; row < {end}; row++)")
                )
            self.name_axes(schedule.outer, task)
            if schedule.tile_axis is not None:
                self._transpose_tiles(schedule.tile_axis)
                loops.enter_context(out.block(self._loop(schedule.tile_axis)))
            if schedule.across:
                self._vector_loop(self._row, copies=schedule.row_copies)
            else:
                self._row()

    def name_axes(self, axes: list[Axis], number: str) -> None:
        for name, text in coordinates(axes, number, "/", self.size):
            self.out(f"const i64 {name} = {text};")

    def _bounds(self, axis: Axis) -> tuple[str, str]:
        if axis in self.schedule.blocks:
            return f"{axis.name}_first", f"{axis.name}_last"
        return "0", self.size(axis.extent)

    def _runs_back(self, axis: Axis) -> bool:
        return self.kernel.is_reversed and axis in self.kernel.columns

    def _loop(self, axis: Axis) -> str:
        first, last = self._bounds(axis)
        if self._runs_back(axis):
            return f"for (i64 {axis.name} = {last} - 1; {axis.name} >= {first}; {axis.name}--)"
        return f"for (i64 {axis.name} = {first}; {axis.name} < {last}; {axis.name}++)"

    def _transpose_tiles(self, across: Axis) -> None:
        axes = self.schedule.vector, across
        for load in self.schedule.transposed:
            assert load.index is not None
            tile, stride = f"{self.body.name(load)}_tile", self.size(load.index.stride(axes[0]))
            self.out(f"_Alignas(64) {load.dtype.short} {tile}[TILE][TILE];")
            with self.out.block(""):
                self.out(f"const i64 {', '.join(f'{a.name} = {a.name}_first' for a in axes)};")
                extents = ", ".join(f"{a.name}_last - {a.name}" for a in axes)
                self.out(
                    f"transpose({tile}, {self.body.source_of(load)}, {stride}, {extents}, {load.dtype.itemsize});"
                )

    def _vector_loop(
        self, body: Callable[[], None], align_to: Store | None = None, copies: int = 1
    ) -> None:
        """Print a loop in steps of `copies` whole vectors, and then the lanes that are left."""
        out, axis = self.out, self.schedule.vector
        j, (first, last) = axis.name, self._bounds(axis)
        lengths = axis.extent, self.schedule.blocks.get(axis, 0)
        whole = all(isinstance(n, int) and n % (copies * self.schedule.lanes) == 0 for n in lengths)
        if self._runs_back(axis):
            return self._vector_loop_back(body, whole)
        with out.block(""):
            out(f"i64 {j} = {first};")
            if align_to is not None:  # only aligned vectors can stream
                whole = False
                with out.block(""):
                    out(
                        f"const int n = least(lanes_to_boundary({self.body.destination(align_to, {})}), {last} - {j});"
                    )
                    with out.block("if (n)"):
                        body()
                    out(f"{j} += n;")
            step = "W" if copies == 1 else f"{copies} * W"
            with out.block(f"for (; {j} + {step} <= {last}; {j} += {step})"):
                out("const int n = W;")
                self.body.copies = copies
                body()
                self.body.copies = 1
            if not whole and copies == 1:
                with out.block(f"if ({j} < {last})"):
                    out(f"const int n = {last} - {j};")
                    body()
            elif not whole:
                with out.block(f"for (; {j} < {last}; {j} += W)"):
                    out(f"const int n = least({last} - {j}, W);")
                    body()

    def _vector_loop_back(self, body: Callable[[], None], whole: bool) -> None:
        """Print a loop over the vectors of a whole row, from the last to the first."""
        out, axis = self.out, self.schedule.vector
        j, length = axis.name, self.size(axis.extent)
        with out.block(""):
            out(f"i64 {j} = {length} / W * W;")
            if not whole:
                with out.block(f"if ({j} < {length})"):
                    out(f"const int n = {length} - {j};")
                    body()
            with out.block(f"while (({j} -= W) >= 0)"):
                out("const int n = W;")
                body()

    def _column_loops(
        self, body: Callable[[], None], align_to: Store | None = None, copies: int = 1
    ) -> None:
        with ExitStack() as loops:
            for axis in self.kernel.columns:
                if axis is self.schedule.vector:
                    return self._vector_loop(body, align_to, copies)
                if axis in self.schedule.unrolled:
                    self.out(f"#pragma GCC unroll {NARROWEST_VECTOR}")
                loops.enter_context(self.out.block(self._loop(axis)))
            body()

    # A row

    def _neutral(self, reduction: P.Primitive, dtype: DType) -> str:
        return constant(P.identity(reduction, dtype), dtype, self.size)

    def _clear_partials(self) -> None:
        for store in self.kernel.stores:
            if store.write is Write.PARTIAL and store.reduction is not None:
                dtype, place = store.buffer.dtype, self.body.destination(store, {})
                self.out(
                    f"store_{dtype.short}({place}, {self._neutral(store.reduction, dtype)}, n);"
                )

    def _row(self) -> None:
        names: Names = {}
        saved: set[Expr] = set()
        varies, owned = self.schedule.varies, self.schedule.owned
        if owned is not None:
            self.body.define([owned.value], names)
            place = f"{names[owned.value]}[0]"
            self.out(f"if ({place} < begin || {place} >= end) continue;")
        for sweep in self.schedule.passes:
            needed = reachable(sweep.needs(), lambda e: e in saved or not varies(e))
            self.body.define([e for e in needed if not varies(e)], names)
            self._pass(sweep, [e for e in needed if varies(e)], names, saved)
            saved.update(e for e in needed if e in self.schedule.kept)
        stores = [store for store in self.kernel.stores if store.per_row]
        self.body.define([e for store in stores for e in store.needs()], names)
        for store in stores:
            self.body.store(store, names)

    def _pass(self, sweep: Pass, inside: list[Expr], outside: Names, saved: set[Expr]) -> None:
        """Print one pass over a row's columns, and add its reductions' results to `outside`.

        `inside` is what varies along the row. Of that, earlier passes have left `saved` in scratch
        memory.
        """
        out, schedule, name, each = self.out, self.schedule, self.body.name, self.body.each
        kept = [expr for expr in inside if expr in schedule.kept]
        totals = [
            self._start(r, schedule.has_long_rows and r.op is P.Sum and r.dtype is float32)
            for r in sweep.reductions
        ]
        long_sums = [total for total in totals if total.wide]
        steps = f"steps{schedule.passes.index(sweep)}"
        if long_sums:
            out(f"int {steps} = 0;")
        if kept:
            out("kept = (void *)scratch;")
        for scan in self.kernel.scans:
            if scan in inside and scan not in saved:
                self.body.start_scan(scan, schedule.passes.index(sweep))

        def body() -> None:
            """Print one step of the loop over the columns."""
            copies = self.body.copies
            slot = "kept->" if copies == 1 else "kept[u]."
            if sweep is schedule.longest_pass:
                self._prefetch()
            names = outside | {e: slot + name(e) for e in kept if e in saved}
            self.body.define(inside, names)
            for expr in kept:
                if expr not in saved:
                    each(f"{slot}{name(expr)} = {names[expr]};")
            for total in totals:
                self._accumulate(total, names[total.reduction.args[0]])
            for store in sweep.stores:
                self.body.store(store, names)
            if long_sums:
                added = 1 if schedule.across else copies
                with out.block(f"if (({steps} += {added}) % {SHORT_SUM} == 0)"):
                    for total in long_sums:
                        self._for_totals(
                            f"{total.wide} += CONVERT({' + '.join(total.parts)}, vf64);"
                        )
                        self._for_totals(f"{' = '.join(total.parts)} = splat_f32(0);")
            if kept:
                out(f"kept += {copies};")

        self._column_loops(body, schedule.aligned_to(sweep), schedule.copies_in(sweep))
        for total in totals:
            outside[total.reduction] = self._finish(total)

    def places_ahead(self) -> list[tuple[DType, str]]:
        """Pointers to what a later step will need."""
        body, schedule = self.body, self.schedule
        places = [(x, f"{body.source_of(x)} + {self.size(n)}") for x, n in schedule.prefetched()]
        places += [(x, body.row_ahead(x, rows)) for x, rows in schedule.looked_ahead()]
        return [(load.dtype, place) for load, place in places]

    def _prefetch(self) -> None:
        body, schedule = self.body, self.schedule
        for dtype, place in self.places_ahead():
            in_a_line = ceil_div(64, schedule.lanes * dtype.itemsize)
            once_a_line = f"if (u % {in_a_line} == 0) " if body.copies > 1 else ""
            body.each(f"{once_a_line}__builtin_prefetch({place}, 0, 2);")

    def _for_totals(self, statement: str) -> None:
        """Print a statement once for each set of totals.

        Vectors across rows each have totals of their own. Those along a row share them.
        """
        (self.body.each if self.schedule.across else self.out)(statement)

    def _start(self, reduction: Expr, is_long: bool) -> _Total:
        name, kind = self.body.name(reduction), f"v{register(reduction.dtype)}"
        start = self._neutral(reduction.op, reduction.dtype)
        names = [name] if self.schedule.row_copies > 1 else [name, f"{name}_other"]
        parts = [self.body.declare(kind, each, start, const=False) for each in names]
        wide = None
        if is_long:
            wide = self.body.declare("vf64", f"{name}_wide", "(vf64){0}", const=False)
        return _Total(reduction, parts, wide)

    def _accumulate(self, total: _Total, value: str) -> None:
        op, dtype = total.reduction.op, total.reduction.dtype
        kind, first, last = register(dtype), total.parts[0], total.parts[-1]
        if not self.schedule.across and self.body.copies == 1:
            value = f"n == W ? {value} : select_{kind}(first_lanes(n), {value}, {self._neutral(op, dtype)})"
        value = f"{combiner(op, dtype)}({last}, {value})"
        if first == last:
            self.body.each(f"{first} = {value};")
        else:
            self.body.each(f"{{ const v{kind} next = {value}; {last} = {first}, {first} = next; }}")

    def _finish(self, total: _Total) -> str:
        dtype, result, each = total.reduction.dtype, total.parts[0], self.body.each
        combine = combiner(total.reduction.op, dtype)
        for other in total.parts[1:]:
            each(f"{result} = {combine}({result}, {other});")
        if total.wide:
            each(f"{result} = CONVERT({total.wide} + CONVERT({result}, vf64), vf32);")
        if not self.schedule.across:
            each(f"ACROSS_LANES({combine}, {result});")
        if dtype.kind == INTEGER and dtype.itemsize < 4:
            each(f"{result} = fit_{dtype.short}({result});")
        return result
