"""A fused kernel as C: the loops that `c_schedule.py` chose, around the statements of `c_body.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

from ..ir import primitives as P
from ..ir.dtypes import INTEGER, DType, float32
from ..ir.sym import at_most, ceil_div, hint, same
from ..runtime.c_toolchain import SYMBOL, CFunction
from ..runtime.plan import Launch
from .c_body import Body, Names
from .c_scalar import combiner, constant, register
from .c_schedule import NARROWEST_VECTOR, WIDEST_VECTOR, Schedule
from .index import Axis
from .kernel import Expr, Kernel, Pass, Store, Write, reachable
from .writer import Writer

SHORT_SUM = 64  # additions in a lane, after which a float32 sum moves on into a float64 one


def generate(kernel: Kernel) -> Launch:
    schedule = Schedule(kernel)
    printer = _Printer(schedule)
    code = CFunction(printer.source())
    return Launch(
        kernel.name(), "c", code, (*schedule.sharing(), *printer.size.values, *printer.starts)
    )


class _Printer:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.kernel, self.body = schedule, schedule.kernel, Body(schedule)
        self.out, self.size = self.body.out, self.body.scalars
        self.starts: list[int] = []  # the last of the kernel's scalars

    def source(self) -> str:
        with self.out.block("for (i64 unit = begin; unit < end; unit++)"):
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
        for number, value in enumerate(self.size.values):
            if isinstance(hint(value), float):
                head(f"const f64 n{number} = as_f64(scalars[{number}]);")
            else:
                head(f"const i64 n{number} = scalars[{number}];")
        if self.schedule.kept:
            fields = (f"v{register(e.dtype)} {self.body.name(e)};" for e in self.schedule.kept)
            head(f"struct {{ {' '.join(fields)} }} *kept;")
        return (
            f'#include "functions.h"\n\n/* {self.kernel.name()} */\n'
            f"int {SYMBOL}(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {{\n"
            f"{head.text()}\n    int errors = 0;\n{self.out.text()}\n    return errors;\n}}"
        )

    # Loops

    def _unit(self) -> None:
        out, size, schedule, task = self.out, self.size, self.schedule, "unit"
        for axis, block in schedule.blocks.items():
            count = size(ceil_div(axis.extent, block))
            out(f"const i64 {axis.name}_first = {task} % {count} * {block};")
            out(
                f"const i64 {axis.name}_last = least({axis.name}_first + {block}, {size(axis.extent)});"
            )
            task = f"{task} / {count}"
        with ExitStack() as loops:
            if self.kernel.chunk:
                out(f"const i64 chunk = {task};")
                self._column_loops(self._clear_partials)
                rows, task = self.kernel.chunk.extent, "row"
                end = f"least(chunk * {rows} + {rows}, {size(schedule.outer_count)})"
                loops.enter_context(
                    out.block(f"for (i64 row = chunk * {rows}; row < {end}; row++)")
                )
            for place, axis in enumerate(schedule.outer):
                stride = math.prod(a.extent for a in schedule.outer[place + 1 :])
                text = task if same(stride, 1) else f"{task} / {size(stride)}"
                out(f"const i64 {axis.name} = {text}{f' % {size(axis.extent)}' if place else ''};")
            if schedule.tile_axis is not None:
                self._transpose_tiles(schedule.tile_axis)
                loops.enter_context(out.block(self._loop(schedule.tile_axis)))
            if schedule.across:
                self._vector_loop(self._row)
            else:
                self._row()

    def _bounds(self, axis: Axis) -> tuple[str, str]:
        if axis in self.schedule.blocks:
            return f"{axis.name}_first", f"{axis.name}_last"
        return "0", self.size(axis.extent)

    def _loop(self, axis: Axis) -> str:
        first, last = self._bounds(axis)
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

    def _vector_loop(self, body: Callable[[], None], align_to: Store | None = None) -> None:
        """Whole vectors, and then the lanes that are left."""
        out, axis = self.out, self.schedule.vector
        j, (first, last) = axis.name, self._bounds(axis)
        whole = isinstance(axis.extent, int) and axis.extent % WIDEST_VECTOR == 0
        with out.block(""):
            out(f"i64 {j} = {first};")
            if align_to is not None and not whole:  # only aligned vectors can stream
                with out.block(""):
                    out(
                        f"const int n = least(lanes_to_boundary({self.body.destination(align_to, {})}), {last} - {j});"
                    )
                    with out.block("if (n)"):
                        body()
                    out(f"{j} += n;")
            with out.block(f"for (; {j} + W <= {last}; {j} += W)"):
                out("const int n = W;")
                body()
            if not whole:
                with out.block(f"if ({j} < {last})"):
                    out(f"const int n = {last} - {j};")
                    body()

    def _column_loops(self, body: Callable[[], None], align_to: Store | None = None) -> None:
        with ExitStack() as loops:
            for axis in self.kernel.columns:
                if axis is self.schedule.vector:
                    return self._vector_loop(body, align_to)
                if self.schedule.across and at_most(self.kernel.column_count, NARROWEST_VECTOR):
                    self.out(
                        f"#pragma GCC unroll {NARROWEST_VECTOR}"
                    )  # passes then share their loads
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
        varies = self.schedule.varies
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
        out, schedule, name = self.out, self.schedule, self.body.name
        kept = [expr for expr in inside if expr in schedule.kept]
        long = not at_most(schedule.steps_in_a_row(), SHORT_SUM)
        long_sums = [r for r in sweep.reductions if long and r.op is P.Sum and r.dtype is float32]
        for r in sweep.reductions:
            start = self._neutral(r.op, r.dtype)
            out(f"v{register(r.dtype)} {name(r)} = {start}, {name(r)}_other = {start};")
        for r in long_sums:
            out(f"vf64 {name(r)}_wide = {{0}};")
        if long_sums:
            out(f"int steps{long_sums[0].depth} = 0;")
        if kept:
            out("kept = (void *)scratch;")

        def body() -> None:
            for load, step in schedule.prefetched() if sweep is schedule.longest_pass else ():
                out(f"__builtin_prefetch({self.body.source_of(load)} + {self.size(step)}, 0, 2);")
            names = outside | {e: f"kept->{name(e)}" for e in kept if e in saved}
            self.body.define(inside, names)
            for expr in kept:
                if expr not in saved:
                    out(f"kept->{name(expr)} = {names[expr]};")
            for r in sweep.reductions:
                self._accumulate(r, names[r.args[0]])
            for store in sweep.stores:
                self.body.store(store, names)
            if long_sums:
                with out.block(f"if (++steps{long_sums[0].depth} % {SHORT_SUM} == 0)"):
                    for total in map(name, long_sums):
                        out(f"{total}_wide += CONVERT({total} + {total}_other, vf64);")
                        out(f"{total} = {total}_other = splat_f32(0);")
            if kept:
                out("kept++;")

        # Aligning shifts the lanes, which kept values and reproducible sums cannot bear.
        streamed = (
            [] if kept or sweep.reductions else list(filter(schedule.can_stream, sweep.stores))
        )
        self._column_loops(body, streamed[0] if streamed else None)
        for r in sweep.reductions:
            self._finish(r, r in long_sums)
            outside[r] = name(r)

    def _accumulate(self, reduction: Expr, value: str) -> None:
        """Two accumulators take turns, so that a step need not wait for the last."""
        total, (op, dtype) = self.body.name(reduction), (reduction.op, reduction.dtype)
        kind = register(dtype)
        if not self.schedule.across:
            value = f"n == W ? {value} : select_{kind}(first_lanes(n), {value}, {self._neutral(op, dtype)})"
        self.out(f"const v{kind} {total}_next = {combiner(op, dtype)}({total}_other, {value});")
        self.out(f"{total}_other = {total}, {total} = {total}_next;")

    def _finish(self, reduction: Expr, has_wide_part: bool) -> None:
        total, dtype = self.body.name(reduction), reduction.dtype
        combine = combiner(reduction.op, dtype)
        self.out(f"{total} = {combine}({total}, {total}_other);")
        if has_wide_part:
            self.out(f"{total} = CONVERT({total}_wide + CONVERT({total}, vf64), vf32);")
        if not self.schedule.across:
            self.out(f"ACROSS_LANES({combine}, {total});")
        if dtype.kind == INTEGER and dtype.itemsize < 4:
            self.out(f"{total} = fit_{dtype.short}({total});")
