"""The statements of a kernel's body as C: loads, arithmetic and stores.

Every value is a vector. One that does not vary along the vector axis has equal lanes. The loop
around a statement gives it `n`, the number of lanes in use.
"""

from __future__ import annotations

from ..ir import primitives as P
from ..ir.dtypes import FLOAT
from ..ir.graph import Node
from ..ir.primitives import Kind
from ..ir.sym import same
from ..runtime.plan import BAD_DIVISOR, BAD_INDEX
from .c_scalar import apply, constant, register
from .c_schedule import Schedule
from .index import Axis, Digit, Index, Lookup
from .kernel import Expr, Store, reachable
from .target import Scalars, buffer_names
from .writer import Writer

Names = dict[Expr, str]


class Body:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.vector = schedule, schedule.vector
        self.out, self.scalars = Writer(braces=True), Scalars()
        self.buffers = buffer_names(schedule.kernel)
        # Where a buffer's accesses start is an argument, so the steps of a loop share one kernel.
        self.starts: dict[Node, int] = {}
        for buffer, index in schedule.kernel.accesses():
            offset = index.offset if isinstance(index.offset, int) else 0
            self.starts[buffer] = min(self.starts.get(buffer, offset), offset)
        self._numbers = {expr: number for number, expr in enumerate(schedule.kernel.exprs)}

    def name(self, expr: Expr) -> str:
        return f"v{self._numbers[expr]}"

    def address(self, index: Index, names: Names, each_lane: bool = False) -> str:
        """Of the first lane, or of lane `l`."""

        def text(atom: Axis | Digit | Lookup) -> str | None:
            moves = each_lane and atom.axes & self.vector.axes
            if isinstance(atom, Lookup):
                return f"{names[atom.value]}[{'l' if moves else 0}]"
            if isinstance(atom, Digit):
                whole = self.address(atom.index, names, each_lane)
                divided = "" if same(atom.divisor, 1) else f" / {self.scalars(atom.divisor)}"
                return f"(({whole}){divided} % {self.scalars(atom.extent)})"
            if same(atom.extent, 1):
                return None
            return f"({atom.name} + l)" if moves else atom.name

        return index.text(text, self.scalars)

    def _place(self, buffer: Node, index: Index, names: Names, each_lane: bool = False) -> str:
        return self.address(
            Index(index.terms, index.offset - self.starts[buffer]), names, each_lane
        )

    def source_of(self, load: Expr) -> str:
        """A pointer to the first lane of a load that looks nothing up."""
        assert load.index is not None
        return f"{self.buffers[load.params[0]]} + {self._place(load.params[0], load.index, {})}"

    def destination(self, store: Store, names: Names, each_lane: bool = False) -> str:
        return f"{self.buffers[store.buffer]} + {self._place(store.buffer, store.address, names, each_lane)}"

    def define(self, exprs: list[Expr], names: Names) -> None:
        for expr in reachable(exprs, names.__contains__):
            if expr not in names:
                assert expr.op.kind is not Kind.REDUCE
                value = self._value(expr, names)
                names[expr] = self.name(expr)
                self.out(f"const v{register(expr.dtype)} {names[expr]} = {value};")

    def _value(self, expr: Expr, names: Names) -> str:
        if expr.op is P.Full:
            return constant(expr.params[0], expr.dtype, self.scalars)
        if expr.index is not None:
            return (self._iota if expr.op is P.Iota else self._load)(expr, expr.index, names)
        args, kind = [names[arg] for arg in expr.args], register(expr.dtype)
        if expr.op is P.CheckIndex:
            size, wrap, error = expr.params
            x, zero, end = args[0], "splat_i64(0)", f"splat_i64({self.scalars(size)})"
            if wrap:
                x = f"select_i64(less_i64({x}, {zero}), {x} + {end}, {x})"
            bad = f"{self.name(expr)}_bad"
            self.out(f"const vi32 {bad} = less_i64({x}, {zero}) | less_equal_i64({end}, {x});")
            self._report(bad, expr, BAD_INDEX[error])
            return f"select_i64({bad}, {zero}, {x})"
        if expr.op in (P.Quotient, P.Fmod) and expr.dtype.kind != FLOAT:
            self._report(f"equal_{kind}({args[1]}, splat_{kind}(0))", expr, BAD_DIVISOR)
        return apply(expr.op, expr.dtype, args, expr.args[-1].dtype)

    def _report(self, mask: str, expr: Expr, error: int) -> None:
        lanes = "n" if expr.axes & self.vector.axes else "1"
        self.out(f"if (any({mask} & first_lanes({lanes}))) errors |= {error};")

    def _iota(self, expr: Expr, index: Index, names: Names) -> str:
        stride, dtype = index.stride(self.vector), expr.dtype.short
        if stride is None:
            return f"(v{dtype})EACH_LANE(n, {self.address(index, names, each_lane=True)})"
        first = f"splat_{dtype}({self.address(index, names)})"
        return (
            first
            if same(stride, 0)
            else f"{first} + (v{dtype})LANE_NUMBERS * ({dtype}){self.scalars(stride)}"
        )

    def _load(self, expr: Expr, index: Index, names: Names) -> str:
        stride, dtype, buffer = (
            index.stride(self.vector),
            expr.dtype.short,
            self.buffers[expr.params[0]],
        )
        first, wide = self._place(expr.params[0], index, names), expr.dtype.itemsize >= 4
        if (across := self.schedule.tile_axis) and expr in self.schedule.transposed:
            row, column = (f"{axis.name} - {axis.name}_first" for axis in (across, self.vector))
            return f"load_{dtype}(&{self.name(expr)}_tile[{row}][{column}], n)"
        if same(stride, 1):
            return f"load_{dtype}({buffer} + {first}, n)"
        if same(stride, 0):
            element = f"{buffer}[{first}]" if wide else f"load_{dtype}({buffer} + {first}, 1)[0]"
            return f"splat_{register(expr.dtype)}({element})"
        lanes = (
            f"EACH_LANE(n, {buffer}[{self._place(expr.params[0], index, names, each_lane=True)}])"
        )
        return f"(v{dtype}){lanes}" if wide else f"load_{dtype}(({dtype}[W]){lanes}, W)"

    def store(self, store: Store, names: Names) -> None:
        dtype, value = store.buffer.dtype, names[store.value]
        verb = "stream" if self.schedule.can_stream(store) else "store"

        def write(pointer: str, value: str, count: str) -> str:
            if store.reduction is not None:
                old = f"load_{dtype.short}({pointer}, {count})"
                value = apply(P.COMBINE[store.reduction], dtype, [old, value], dtype)
            return f"{verb}_{dtype.short}({pointer}, {value}, {count});"

        if store.per_row and not self.schedule.across:
            self.out(write(self.destination(store, names), value, "1"))
        elif same(store.address.stride(self.vector), 1):
            self.out(write(self.destination(store, names), value, "n"))
        else:
            lane = f"splat_{register(dtype)}({value}[l])"
            self.out(
                f"UNROLLED_LANES(n) {write(self.destination(store, names, each_lane=True), lane, '1')}"
            )
