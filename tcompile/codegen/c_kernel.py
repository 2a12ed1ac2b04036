"""A fused kernel as C.

One axis is run through a vector at a time: the innermost column, or the innermost row where that
is the one that is contiguous. Every value is a vector; one that does not vary along that axis has
equal lanes. A row's later passes find it in the cache, and costly values are kept between passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..ir import primitives as P
from ..ir.dtypes import FLOAT, float32
from ..ir.primitives import Kind
from ..ir.sym import ceil_div, hint, same
from ..runtime.c_toolchain import SYMBOL, CFunction
from ..runtime.plan import BAD_DIVISOR, BAD_INDEX, Launch
from .c_scalar import apply, combiner, constant, register
from .index import Axis, Digit, Index, Lookup
from .kernel import Expr, Kernel, Pass, Store, Write, reachable
from .target import Scalars, buffer_names
from .writer import Writer

NARROWEST_VECTOR, WIDEST_VECTOR = 4, 8  # lanes
TASK_COST = 1 << 18  # rough instructions that are worth handing to another thread
STREAMING_BYTES = 24 << 20  # a kernel that moves more than this would only flush the cache
WORTH_KEEPING = 10  # instructions that cost more to repeat than a store and a load in the cache
LONGEST_KEPT_ROW = 1 << 17
SHORT_SUM = 64  # additions in a lane, after which a float32 sum moves on into a float64 one

Names = dict[Expr, str]


def generate(kernel: Kernel) -> Launch:
    printer = _Printer(kernel)
    source = printer.source()
    scalars = (*printer.sharing(), *printer.scalars.values)
    return Launch(kernel.name(), "c", CFunction(source), scalars)


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.passes = kernel, kernel.passes()
        self.out, self.scalars, self.buffers = Writer(braces=True), Scalars(), buffer_names(kernel)
        self.numbers = {expr: number for number, expr in enumerate(kernel.exprs)}
        rows, columns = kernel.rows, kernel.columns
        self.across = bool(kernel.reductions and rows and not kernel.chunk) and (
            kernel.contiguous_bytes(rows[-1]) > kernel.contiguous_bytes(columns[-1])
            or hint(columns[-1].extent) < min(NARROWEST_VECTOR, hint(rows[-1].extent))
        )
        self.vector = rows[-1] if self.across else columns[-1]
        self.outer = rows[:-1] if self.across else rows
        self.outer_count = math.prod(axis.extent for axis in self.outer)
        self.tasks = (
            ceil_div(self.outer_count, kernel.chunk.extent) if kernel.chunk else self.outer_count
        )
        # Without reductions along it, the vector axis can be shared out too, in blocks.
        long = (
            not kernel.reductions
            and len(columns) == 1
            and not any(s.per_row for s in kernel.stores)
        )
        long = (
            long
            and hint(self.tasks) < 64
            and not (isinstance(self.vector.extent, int) and self.vector.extent <= 4096)
        )
        self.block = 32 if self.across else 4096 if long else None
        self.streams = sum(kernel.traffic()) > STREAMING_BYTES and not self.across
        self.kept = self._values_to_keep()
        self.longest_pass = max(self.passes, key=self._own_cost, default=None)

    def _varies(self, expr: Expr) -> bool:
        return bool(expr.axes & self.kernel.column_axes)

    def _cost(self, roots: list[Expr]) -> int:
        return sum(
            e.op.cost for e in reachable(roots, lambda e: not self._varies(e)) if self._varies(e)
        )

    def _own_cost(self, sweep: Pass) -> int:
        """Without the kept values of earlier passes."""
        earlier = self.passes[: self.passes.index(sweep)]
        at_hand = set(self.kept).intersection(
            reachable(e for each in earlier for e in each.needs())
        )
        computed = reachable(sweep.needs(), lambda e: e in at_hand or not self._varies(e))
        return sum(e.op.cost for e in computed if self._varies(e) and e not in at_hand)

    def _values_to_keep(self) -> list[Expr]:
        kept: dict[Expr, None] = {}
        earlier: set[Expr] = set()

        def is_at_hand(expr: Expr) -> bool:
            if self._varies(expr) and expr in earlier and self._cost([expr]) >= WORTH_KEEPING:
                kept[expr] = None
            return expr in kept or not self._varies(expr)

        if hint(self.kernel.column_count) <= LONGEST_KEPT_ROW:
            for sweep in self.passes:
                earlier.update(reachable(sweep.needs(), is_at_hand))
        return list(kept)

    def _steps_in_a_row(self) -> int:
        """At most, whichever vector width the header chooses."""
        return math.prod(
            ceil_div(a.extent, NARROWEST_VECTOR) if a is self.vector else a.extent
            for a in self.kernel.columns
        )

    def sharing(self) -> tuple[Any, Any, Any]:
        """The number of units of work, how many a thread takes at once, and its scratch bytes."""
        kernel = self.kernel
        units = self.tasks * (ceil_div(self.vector.extent, self.block) if self.block else 1)
        if any(store.write is Write.SCATTER for store in kernel.stores):
            return units, units, 0  # one thread: places may repeat, and sums keep their order
        each = sum(self._cost(sweep.needs()) + 4 * len(sweep.stores) + 2 for sweep in self.passes)
        total = hint(kernel.row_count) * hint(kernel.column_count) * (each + 3 * len(kernel.loads))
        grain = max(TASK_COST * hint(units) // max(total, 1), hint(units) // 32, 1)
        return units, grain, self._steps_in_a_row() * len(self.kept) * WIDEST_VECTOR * 8

    def source(self) -> str:
        with self.out.block("for (i64 unit = begin; unit < end; unit++)"):
            self._unit()
        if self.streams:
            self.out("fence();")
        head = Writer(braces=True)
        for number, (buffer, name) in enumerate(self.buffers.items()):
            const = "" if buffer in self.kernel.written else "const "
            head(f"{const}{buffer.dtype.short} *restrict {name} = buffers[{number}];")
        for number, value in enumerate(self.scalars.values):
            real = isinstance(hint(value), float)
            head(
                f"const f64 n{number} = as_f64(scalars[{number}]);"
                if real
                else f"const i64 n{number} = scalars[{number}];"
            )
        if self.kept:
            fields = " ".join(f"v{register(e.dtype)} v{self.numbers[e]};" for e in self.kept)
            head(f"struct {{ {fields} }} *kept;")
        return (
            f'#include "functions.h"\n\n/* {self.kernel.name()} */\n'
            f"int {SYMBOL}(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {{\n"
            f"{head.text()}\n    int errors = 0;\n{self.out.text()}\n    return errors;\n}}"
        )

    # Loops

    def _unit(self) -> None:
        out, size, task = self.out, self.scalars, "unit"
        if self.block:
            blocks = size(ceil_div(self.vector.extent, self.block))
            out(f"const i64 first = unit % {blocks} * {self.block};")
            out(f"const i64 last = least(first + {self.block}, {size(self.vector.extent)});")
            task = f"unit / {blocks}"
        with ExitStack() as loops:
            if self.kernel.chunk:
                out(f"const i64 chunk = {task};")
                self._column_loops(self._clear_partials)
                rows = self.kernel.chunk.extent
                end = f"least(chunk * {rows} + {rows}, {size(self.outer_count)})"
                loops.enter_context(
                    out.block(f"for (i64 row = chunk * {rows}; row < {end}; row++)")
                )
                task = "row"
            for place, axis in enumerate(self.outer):
                stride = math.prod(a.extent for a in self.outer[place + 1 :])
                text = task if same(stride, 1) else f"{task} / {size(stride)}"
                out(f"const i64 {axis.name} = {text}{f' % {size(axis.extent)}' if place else ''};")
            if self.across:
                self._vector_loop(self._row)
            else:
                self._row()

    def _vector_loop(self, body: Callable[[], None], align_to: Store | None = None) -> None:
        """Whole vectors, and then the lanes that are left. `body` finds its lane count in `n`."""
        out, j, extent = self.out, self.vector.name, self.vector.extent
        first, last = ("first", "last") if self.block else ("0", self.scalars(extent))
        whole = isinstance(extent, int) and extent % WIDEST_VECTOR == 0
        with out.block(""):
            out(f"i64 {j} = {first};")
            if align_to is not None and not whole:  # only aligned stores can stream
                with out.block(""):
                    start = f"(i64)({self.buffers[align_to.buffer]} + {self._address(align_to.address, {})})"
                    out(f"const int n = least(-{start} / 4 & (W - 1), {last} - {j});")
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
                if axis is self.vector:
                    return self._vector_loop(body, align_to)
                j = axis.name
                loops.enter_context(
                    self.out.block(f"for (i64 {j} = 0; {j} < {self.scalars(axis.extent)}; {j}++)")
                )
            body()

    def _clear_partials(self) -> None:
        for store in self.kernel.stores:
            if store.write is Write.PARTIAL and store.reduction is not None:
                dtype = store.buffer.dtype
                start = constant(P.identity(store.reduction, dtype), dtype, self.scalars)
                self.out(f"store_{dtype.short}({self._pointer(store, {})}, {start}, n);")

    def _row(self) -> None:
        names: Names = {}
        saved: set[Expr] = set()
        for sweep in self.passes:
            inside = reachable(sweep.needs(), lambda e: e in saved or not self._varies(e))
            self._define([e for e in inside if not self._varies(e)], names)
            self._pass(sweep, [e for e in inside if self._varies(e)], names, saved)
            saved.update(e for e in inside if e in self.kept)
        stores = [store for store in self.kernel.stores if store.per_row]
        self._define([e for store in stores for e in store.needs()], names)
        for store in stores:
            self._store(store, names)

    def _pass(self, sweep: Pass, inside: list[Expr], outside: Names, saved: set[Expr]) -> None:
        out, keeps = self.out, any(expr in self.kept for expr in inside)
        steps = self._steps_in_a_row()
        short = isinstance(steps, int) and steps <= SHORT_SUM
        long_sums = [
            r for r in sweep.reductions if r.op is P.Sum and r.dtype is float32 and not short
        ]
        # Two accumulators take turns, so that each step need not wait for the last.
        for r in sweep.reductions:
            start = constant(P.identity(r.op, r.dtype), r.dtype, self.scalars)
            out(f"v{register(r.dtype)} {self._name(r)} = {start}, {self._name(r)}_other = {start};")
        for r in long_sums:
            out(f"vf64 {self._name(r)}_wide = {{0}};")
        if long_sums:
            out(f"int steps{long_sums[0].depth} = 0;")
        if keeps:
            out("kept = (void *)scratch;")

        def body() -> None:
            names = outside | {e: f"kept->{self._name(e)}" for e in inside if e in saved}
            if sweep is self.longest_pass:
                self._prefetch_next_row()
            self._define(inside, names)
            for expr in inside:
                if expr in self.kept and expr not in saved:
                    out(f"kept->{self._name(expr)} = {names[expr]};")
            for r in sweep.reductions:
                name, value, kind = self._name(r), names[r.args[0]], register(r.dtype)
                if not self.across:
                    neutral = constant(P.identity(r.op, r.dtype), r.dtype, self.scalars)
                    value = f"n == W ? {value} : select_{kind}(first_lanes(n), {value}, {neutral})"
                out(
                    f"const v{kind} {name}_next = {combiner(r.op, r.dtype)}({name}_other, {value});"
                )
                out(f"{name}_other = {name}, {name} = {name}_next;")
            for store in sweep.stores:
                self._store(store, names)
            if long_sums:
                with out.block(f"if (++steps{long_sums[0].depth} % {SHORT_SUM} == 0)"):
                    for name in map(self._name, long_sums):
                        out(f"{name}_wide += CONVERT({name} + {name}_other, vf64);")
                        out(f"{name} = {name}_other = splat_f32(0);")
            if keeps:
                out("kept++;")

        streamed = [
            s for s in sweep.stores if self._can_stream(s) and not (keeps or sweep.reductions)
        ]
        self._column_loops(body, streamed[0] if streamed else None)
        for r in sweep.reductions:
            name, combine = self._name(r), combiner(r.op, r.dtype)
            out(f"{name} = {combine}({name}, {name}_other);")
            if r in long_sums:
                out(f"{name} = CONVERT({name}_wide + CONVERT({name}, vf64), vf32);")
            if not self.across:
                out(f"ACROSS_LANES({combine}, {name});")
            if r.dtype.itemsize < 4 and r.dtype.kind and r.op in (P.Sum, P.Prod):
                out(f"{name} = fit_{r.dtype.short}({name});")
            outside[r] = name

    def _prefetch_next_row(self) -> None:
        """Later passes find the row in the cache, so without this the memory would stand idle."""
        if not self.streams or len(self.passes) < 2 or not self.outer:
            return
        for load in self.kernel.loads:
            assert load.index is not None
            step = load.index.stride(self.outer[-1])
            if (
                not load.args
                and same(load.index.stride(self.vector), 1)
                and step is not None
                and not same(step, 0)
            ):
                place = f"{self.buffers[load.params[0]]} + {self._address(load.index, {})}"
                self.out(f"__builtin_prefetch({place} + {self.scalars(step)}, 0, 2);")

    # Values

    def _name(self, expr: Expr) -> str:
        return f"v{self.numbers[expr]}"

    def _lanes(self, axes: int) -> str:
        return "n" if axes & self.vector.axes else "1"

    def _address(self, index: Index, names: Names, lane: str = "") -> str:
        def text(atom: Axis | Digit | Lookup) -> str | None:
            if isinstance(atom, Lookup):
                return (
                    f"{names[atom.value]}[{lane if lane and atom.axes & self.vector.axes else 0}]"
                )
            if isinstance(atom, Digit):
                divided = "" if same(atom.divisor, 1) else f" / {self.scalars(atom.divisor)}"
                return f"(({self._address(atom.index, names, lane)}){divided} % {self.scalars(atom.extent)})"
            if atom is self.vector and lane:
                return f"({atom.name} + {lane})"
            return None if same(atom.extent, 1) else atom.name

        return index.text(text, self.scalars)

    def _pointer(self, store: Store, names: Names) -> str:
        return f"{self.buffers[store.buffer]} + {self._address(store.address, names)}"

    def _define(self, exprs: list[Expr], names: Names) -> None:
        for expr in reachable(exprs, names.__contains__):
            if expr not in names:
                assert expr.op.kind is not Kind.REDUCE
                value = self._value(expr, names)
                names[expr] = self._name(expr)
                self.out(f"const v{register(expr.dtype)} {names[expr]} = {value};")

    def _value(self, expr: Expr, names: Names) -> str:
        if expr.op is P.Full:
            return constant(expr.params[0], expr.dtype, self.scalars)
        if expr.index is not None:
            return self._indexed(expr, expr.index, names)
        args, kind = [names[arg] for arg in expr.args], register(expr.dtype)
        live = f"first_lanes({self._lanes(expr.axes)})"
        if expr.op is P.CheckIndex:
            size, wrap, error = expr.params
            x, zero, end = args[0], "splat_i64(0)", f"splat_i64({self.scalars(size)})"
            if wrap:
                x = f"select_i64(less_i64({x}, {zero}), {x} + {end}, {x})"
            bad = f"{self._name(expr)}_bad"
            self.out(f"const vi32 {bad} = less_i64({x}, {zero}) | less_equal_i64({end}, {x});")
            self.out(f"if (any({bad} & {live})) errors |= {BAD_INDEX[error]};")
            return f"select_i64({bad}, {zero}, {x})"
        if expr.op in (P.Quotient, P.Fmod) and expr.dtype.kind != FLOAT:
            self.out(
                f"if (any(equal_{kind}({args[1]}, splat_{kind}(0)) & {live})) errors |= {BAD_DIVISOR};"
            )
        return apply(expr.op, expr.dtype, args, expr.args[-1].dtype)

    def _indexed(self, expr: Expr, index: Index, names: Names) -> str:
        stride, dtype = index.stride(self.vector), expr.dtype.short
        first = self._address(index, names)
        if expr.op is P.Iota and stride is not None:
            steps = (
                ""
                if same(stride, 0)
                else f" + (v{dtype})LANE_NUMBERS * ({dtype}){self.scalars(stride)}"
            )
            return f"splat_{dtype}({first}){steps}"
        buffer = self.buffers[expr.params[0]] if expr.op is P.Input else None
        if same(stride, 1):
            return f"load_{dtype}({buffer} + {first}, n)"
        if same(stride, 0) and expr.dtype.itemsize >= 4:
            return f"splat_{dtype}({buffer}[{first}])"
        if same(stride, 0):
            return f"splat_{register(expr.dtype)}(load_{dtype}({buffer} + {first}, 1)[0])"
        each, lanes = self._address(index, names, "l"), f"{self._name(expr)}_lanes"
        item = each if buffer is None else f"{buffer}[{each}]"
        wide = expr.dtype.itemsize >= 4
        self.out(f"v{dtype} {lanes} = {{0}};" if wide else f"{dtype} {lanes}[W] = {{0}};")
        self.out(f"UNROLLED_LANES(n) {lanes}[l] = {item};")
        return lanes if wide else f"load_{dtype}({lanes}, W)"

    def _can_stream(self, store: Store) -> bool:
        plain = store.write is Write.PLAIN and store.buffer.dtype is float32 and not store.per_row
        return self.streams and plain and same(store.address.stride(self.vector), 1)

    def _store(self, store: Store, names: Names) -> None:
        dtype, value = store.buffer.dtype, names[store.value]
        lanes = "1" if store.per_row and not self.across else "n"

        def write(pointer: str, value: str, count: str) -> str:
            if store.reduction is not None:
                old = f"load_{dtype.short}({pointer}, {count})"
                value = apply(P.COMBINE[store.reduction], dtype, [old, value], dtype)
            return f"{'stream' if self._can_stream(store) else 'store'}_{dtype.short}({pointer}, {value}, {count});"

        if lanes == "1" or same(store.address.stride(self.vector), 1):
            self.out(write(self._pointer(store, names), value, lanes))
        else:
            pointer = f"{self.buffers[store.buffer]} + {self._address(store.address, names, 'l')}"
            self.out(
                f"UNROLLED_LANES(n) {write(pointer, f'splat_{register(dtype)}({value}[l])', '1')}"
            )
