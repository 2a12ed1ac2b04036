"""The statements of a kernel's body as C: loads, arithmetic and stores.

Every value is a vector. One that does not vary along the vector axis has equal lanes. The loop
around a statement gives it `n`, the number of lanes in use. Where a step of that loop takes several
vectors, a value is an array of them, and each statement is repeated for every `u`.
"""

from __future__ import annotations

import math

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, bfloat16, bool_, float32
from ...ir.graph import Node
from ...ir.primitives import Kind
from ...ir.sym import Symbolic, same
from ...runtime.plan import BAD_DIVISOR, BAD_INDEX
from ...schedule.index import Axis, Digit, Index, Lookup
from ...schedule.kernel import Expr, Store, reachable
from ..arguments import Scalars, buffer_names
from ..writer import Writer
from .scalar import apply, constant, register
from .schedule import Schedule, index_load

Names = dict[Expr, str]
_IN_STEP = (P.Exp, P.Tanh, P.Erf)  # `functions.h` has forms of these for several vectors


class BodyPrinter:
    """Prints a kernel's expressions and stores as C statements on vectors."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.vector = schedule, schedule.vector
        self.out, self.scalars = Writer(braces=True), Scalars()
        self.copies = 1  # the vectors in a step of the loop that is being printed
        self.buffers = buffer_names(schedule.kernel)
        # Where a buffer's accesses start is an argument, so the steps of a loop share one kernel.
        self.starts: dict[Node, int] = {}
        for buffer, index in schedule.kernel.accesses():
            offset = index.offset if isinstance(index.offset, int) else 0
            self.starts[buffer] = min(self.starts.get(buffer, offset), offset)
        self._numbers = {expr: number for number, expr in enumerate(schedule.kernel.exprs)}
        self._carries: dict[Expr, list[str]] = {}
        self._short_nans = _with_short_nans(schedule.kernel.exprs)

    def name(self, expr: Expr) -> str:
        return f"v{self._numbers[expr]}"

    def each(self, statement: str) -> None:
        self.out(statement if self.copies == 1 else f"X{self.copies}({statement})")

    def declare(self, kind: str, name: str, value: str, const: bool = True) -> str:
        """Print a variable's declaration, and return the text that refers to it."""
        if self.copies == 1:
            qualifier = "const " if const else ""
            self.out(f"{qualifier}{kind} {name} = {value};")
            return name
        self.out(f"{kind} {name}[{self.copies}]; X{self.copies}({name}[u] = {value};)")
        return f"{name}[u]"

    def _position(self, axis: Axis) -> str:
        return f"({axis.name} + u * W)" if axis is self.vector and self.copies > 1 else axis.name

    def address(self, index: Index, names: Names, each_lane: bool = False) -> str:
        """The text of an index, for the first lane or for lane `l`."""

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
            return f"({self._position(atom)} + l)" if moves else self._position(atom)

        return index.text(text, self.scalars)

    def _place(self, buffer: Node, index: Index, names: Names, each_lane: bool = False) -> str:
        return self.address(
            Index(index.terms, index.offset - self.starts[buffer]), names, each_lane
        )

    def source_of(self, load: Expr) -> str:
        """A pointer to the first lane of a load that looks nothing up."""
        assert load.index is not None
        return f"{self.buffers[load.buffer]} + {self._place(load.buffer, load.index, {})}"

    def row_ahead(self, load: Expr, rows: int) -> str:
        """A pointer to where a load of looked-up rows will be. Unchecked, so only for prefetching."""
        axis, names = self.schedule.outer[-1], {}
        for value in load.args:
            given = index_load(value)
            assert given is not None
            left = f"least({rows}, {self.scalars(axis.extent)} - 1 - {axis.name})"
            names[value] = f"({self.source_of(given)} + {left})"
        assert load.index is not None
        return f"{self.buffers[load.buffer]} + {self._place(load.buffer, load.index, names)}"

    def destination(self, store: Store, names: Names, each_lane: bool = False) -> str:
        return f"{self.buffers[store.buffer]} + {self._place(store.buffer, store.address, names, each_lane)}"

    def define(self, exprs: list[Expr], names: Names) -> None:
        for expr in reachable(exprs, names.__contains__):
            if expr in names:
                continue
            assert expr.op.kind is not Kind.REDUCE
            if self.copies > 1 and expr.op in _IN_STEP and expr.dtype is float32:
                names[expr] = self.declare("vf32", self.name(expr), names[expr.args[0]])
                self.out(f"{expr.op.name}_each({self.name(expr)}, {self.copies});")
                continue
            value = self._value(expr, names)
            if expr.converts_half() and not expr.dtype.is_half:  # its register is float32 already
                names[expr] = value
            else:
                names[expr] = self.declare(f"v{register(expr.dtype)}", self.name(expr), value)

    def _value(self, expr: Expr, names: Names) -> str:
        """The C expression that computes `expr`, whose operands are in `names` already."""
        if expr.op is P.Full:
            return constant(expr.value, expr.dtype, self.scalars)
        if expr.index is not None:
            return (self._iota if expr.op is P.Iota else self._load)(expr, expr.index, names)
        args = [names[arg] for arg in expr.args]
        kind = register(expr.dtype)
        if expr.op in P.SCANS:
            return self._scan(expr, args)
        if expr.op is P.CheckIndex:
            size, wrap, error = expr.params
            rest = f"{self.scalars(size)}, {int(wrap)}, &errors, {BAD_INDEX[error]}"
            if expr.axes & self.vector.axes:
                return f"(vi64)EACH_LANE(n, checked_index({args[0]}[l], {rest}))"
            return f"splat_i64(checked_index({args[0]}[0], {rest}))"
        if expr.op in (P.Quotient, P.Fmod) and expr.dtype.kind != FLOAT:
            self._report(f"equal_{kind}({args[1]}, splat_{kind}(0))", expr, BAD_DIVISOR)
        counter = expr.args[-1].index if expr.args[-1].op is P.Iota else None
        if expr.op is P.Random and counter is not None and same(counter.stride(self.vector), 1):
            return f"random_from({args[0]}, {self.address(counter, names)})"
        if expr.op is P.Pow and expr.dtype is float32 and _is_finite_constant(expr.args[1]):
            exponent = expr.args[1].value
            if exponent in range(-15, 16):
                return f"whole_pow_f32({args[0]}, {int(exponent)})"
        if expr.op is P.Cast and expr.dtype is bfloat16 and expr.args[0] in self._short_nans:
            return f"round_bf16({args[0]})"
        return apply(expr.op, expr.dtype, args, expr.args[-1].dtype)

    def start_scan(self, scan: Expr, sweep: int) -> None:
        """Print the variables that a scan carries from one step of a row to the next."""
        starts = {"carry": P.identity(scan.reduction, scan.dtype)}
        starts |= {"level": -math.inf} if scan.op is P.DecayedSum else {}
        kind, lane = ("v", "") if self.schedule.across else ("", "[0]")
        self._carries[scan] = [
            self.declare(
                kind + scan.dtype.short,
                f"{self.name(scan)}_{name}{sweep}",
                constant(start, scan.dtype, self.scalars) + lane,
                const=False,
            )
            for name, start in starts.items()
        ]

    def _scan(self, scan: Expr, args: list[str]) -> str:
        """A call of a function in `runtime/cpu/c/scans.h`."""
        name = (scan.reduction if scan.op is P.Scan else scan.op).name
        kind = scan.dtype.short
        given = [f"&{carry}" for carry in self._carries[scan]]
        given += [apply(P.Cast, scan.dtype, [text], x.dtype) for text, x in zip(args, scan.args)]
        if self.schedule.across:
            return f"{name}_across_{kind}({', '.join(given)})"
        return f"{name}_along_{kind}({', '.join(given)}, n, {int(scan.reverse)})"

    def _report(self, mask: str, expr: Expr, error: int) -> None:
        lanes = "n" if expr.axes & self.vector.axes else "1"
        self.each(f"if (any({mask} & first_lanes({lanes}))) errors |= {error};")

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
        stride = index.stride(self.vector)
        dtype = expr.dtype.short
        buffer = self.buffers[expr.buffer]
        first, wide = self._place(expr.buffer, index, names), expr.dtype.itemsize >= 4
        if (across := self.schedule.tile_axis) and expr in self.schedule.transposed:
            row, column = (f"{self._position(a)} - {a.name}_first" for a in (across, self.vector))
            return f"load_{dtype}(&{self.name(expr)}_tile[{row}][{column}], n)"
        if same(stride, 1):
            return f"load_{dtype}({buffer} + {first}, n)"
        if same(stride, 0):
            element = f"{buffer}[{first}]" if wide else f"load_{dtype}({buffer} + {first}, 1)[0]"
            return f"splat_{register(expr.dtype)}({element})"
        if same(stride, 2) and expr.dtype is float32:
            return f"load_alternate_f32({buffer} + {first}, n)"
        lanes = f"EACH_LANE(n, {buffer}[{self._place(expr.buffer, index, names, each_lane=True)}])"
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
            self.each(write(self.destination(store, names), value, "1"))
        elif same(store.address.stride(self.vector), 1):
            self.each(write(self.destination(store, names), value, "n"))
        else:
            pointer = self.destination(store, names, each_lane=True)
            if dtype.itemsize >= 4 and store.reduction in (None, P.Sum):
                statement = f"*({pointer}) {'+=' if store.reduction else '='} {value}[l];"
            else:
                statement = write(pointer, f"splat_{register(dtype)}({value}[l])", "1")
            self.each(f"FOR_LANES(n, {statement})")


def _with_short_nans(exprs: list[Expr]) -> set[Expr]:
    """Values whose NaNs have a low half of zeros, as bfloat16's have. They are quicker to round."""
    found: set[Expr] = set()
    for expr in exprs:
        passes_on = expr.op in (P.Add, P.Sub, P.Mul, P.Div, P.Neg, P.Abs, P.Where, P.Cast)
        if (
            expr.dtype in (bfloat16, bool_)
            or _is_finite_constant(expr)
            or (passes_on and found.issuperset(expr.args))
        ):
            found.add(expr)
    return found


def _is_finite_constant(expr: Expr) -> bool:
    is_static = expr.op is P.Full and not isinstance(expr.value, Symbolic)
    return is_static and math.isfinite(expr.value)
