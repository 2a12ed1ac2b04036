"""What the targets share of a fused kernel: its loops, a scalar body, and its stores."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..ir import primitives as P
from ..ir.dtypes import DType
from ..ir.graph import Node, Origin
from ..ir.primitives import Kind, Primitive
from ..ir.sym import hint, same
from ..machine.costs import Work
from .index import Axis, Chunk, Digit, Index, Lookup

if TYPE_CHECKING:
    from ..codegen.triton.kernel import Subkernel


class Expr:
    """A scalar in a kernel's body. Its `op` is pointwise, a reduction or scan of a row, or one of:

        Input  a load from `buffer`, at `index`
        Full   the constant `value`
        Iota   the value of `index`, which is below `bound`

    The `args` of a load or an iota are the values that its index looks up.

    Only a load or a cast has a half dtype, and only a cast to float32 or a store takes one. A store
    to a half buffer may also take a float32 that needs no rounding.
    """

    __slots__ = ("op", "dtype", "args", "params", "index", "axes", "depth", "age", "origin")

    def __init__(
        self,
        op: Primitive,
        dtype: DType,
        args: tuple[Expr, ...],
        params: tuple[Any, ...],
        index: Index | None,
        age: int,
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.params = params
        self.index = index
        self.age = age
        self.origin: Origin | None = None  # of the first node that it is an element of
        self.axes: int = index.axes if index is not None else 0  # the loops that it varies with
        # How many reductions must finish, one after another, before it is known.
        self.depth: int = 1 if op.kind is Kind.REDUCE else 0
        for arg in args:
            self.axes |= arg.axes
        self.depth += max((arg.depth for arg in args), default=0)

    @property
    def inputs(self) -> tuple[Expr, ...]:
        """`args` under a node's name for them, for the matchers that serve both."""
        return self.args

    @property
    def buffer(self) -> Node:
        assert self.op is P.Input
        return self.params[0]

    @property
    def value(self) -> Any:
        """A number, perhaps a symbolic one."""
        assert self.op is P.Full
        return self.params[0]

    @property
    def bound(self) -> int:
        assert self.op in (P.Iota, P.CheckIndex)
        return self.params[0]

    @property
    def reduction(self) -> Primitive:
        """How a scan combines its terms."""
        assert self.op in P.SCANS
        return self.params[0] if self.op is P.Scan else P.Sum

    @property
    def reverse(self) -> bool:
        assert self.op in P.SCANS
        return self.params[-1]

    @property
    def shortcut(self) -> P.Shortcut | None:
        return next((x for x in self.params if isinstance(x, P.Shortcut)), None)

    def converts_half(self) -> bool:
        """Whether it rounds to a half type, or widens one."""
        return self.op is P.Cast and (self.dtype.is_half or self.args[0].dtype.is_half)

    def can_fail(self) -> bool:
        """Whether it checks an index, or divides by an integer that may be zero."""
        if self.op not in (P.Quotient, P.Fmod) or self.dtype.is_floating_point:
            return self.op is P.CheckIndex
        divisor = self.args[1].value if self.args[1].op is P.Full else None
        is_safe = isinstance(divisor, int) and self.dtype.itemsize >= 4 and 0 < abs(divisor) < 2**31
        return not is_safe


class Write(enum.Enum):
    """What a store writes to."""

    PLAIN = "a fresh buffer"
    IN_PLACE = "an input, which this kernel may also read at the same place"
    PARTIAL = "a reduction over each chunk of rows"
    SCATTER = "a place that was looked up"


@dataclass(eq=False)
class Store:
    """A kernel's write of `value` to `buffer` at `address`: for each point, or once `per_row`."""

    buffer: Node
    address: Index
    value: Expr
    write: Write
    per_row: bool = False
    reduction: Primitive | None = None  # how a PARTIAL or a SCATTER meets what is there
    reuses: Node | None = None  # an IN_PLACE store's buffer may be given this one's memory

    def needs(self) -> list[Expr]:
        return [self.value, *lookups(self.address)]


def lookups(index: Index) -> tuple[Expr, ...]:
    return tuple(atom.value for atom in index.atoms() if isinstance(atom, Lookup))


def reachable(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda e: False) -> list[Expr]:
    """The roots and what they are computed from, in order, not looking inside those to stop at."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        expr = stack.pop()
        if not stop(expr):
            stack += [arg for arg in expr.args if arg not in seen]
            seen.update(dict.fromkeys(expr.args))
    return sorted(seen, key=lambda expr: expr.age)


@dataclass(eq=False)
class Pass:
    """One sweep over a row's columns."""

    reductions: list[Expr]
    stores: list[Store]

    def needs(self) -> list[Expr]:
        return [r.args[0] for r in self.reductions] + [e for s in self.stores for e in s.needs()]


class Kernel:
    """A fused kernel: two nested loops around a scalar body.

    For each point of `rows` it makes some passes over `columns`, with work for the row between them.
    """

    def __init__(
        self,
        rows: list[Axis],
        columns: list[Axis],
        stores: list[Store],
        chunk: Chunk | None,
        loops: list[Axis] | None = None,
    ) -> None:
        """`loops` are in the order in which the roots count their points, if columns are not last."""
        self.stores = stores
        self.chunk = chunk
        self.exprs = reachable(e for store in stores for e in store.needs())
        self.loads = [e for e in self.exprs if e.op is P.Input]
        self.reductions = [e for e in self.exprs if e.op.kind is Kind.REDUCE]
        self.scans = [e for e in self.exprs if e.op in P.SCANS]
        self.is_reversed = any(scan.reverse for scan in self.scans)  # its passes run backwards
        self.has_whole_rows = bool(self.reductions or self.scans)  # so none can be shared out
        self.rows, self.columns = self._coalesce(rows), self._coalesce(columns)
        self.loops = [axis for axis in loops or rows + columns if axis in self.rows + self.columns]
        if not columns:  # pointwise: the innermost loop that fills a vector serves as the columns
            self.columns = [self._take_vector_axis()]
        self.column_axes = sum(axis.axes for axis in self.columns)
        self.row_count = math.prod(axis.extent for axis in self.rows)
        self.column_count = math.prod(axis.extent for axis in self.columns)
        self.written = list(dict.fromkeys(store.buffer for store in stores))
        read = dict.fromkeys(load.buffer for load in self.loads)
        self.buffers: list[Node] = [b for b in read if b not in self.written] + self.written
        self.subkernel: Subkernel | None = None  # `as_subkernel` keeps its result here

    def _take_vector_axis(self) -> Axis:
        """Remove the innermost of the rows' axes and give it, or the next if that one is very short."""
        rows = self.rows
        if not rows:
            return Axis(1, 0, "j0")
        is_short = len(rows) > 1 and hint(rows[-1].extent) < min(4, hint(rows[-2].extent))
        return rows.pop(-2 if is_short else -1)

    def _indices(self) -> Iterator[Index]:
        for index in [e.index for e in self.exprs] + [store.address for store in self.stores]:
            if index is not None:
                yield index
                yield from (atom.index for atom in index.atoms() if isinstance(atom, Digit))

    def _coalesce(self, axes: list[Axis]) -> list[Axis]:
        """Let an axis run on through the one outside it, wherever every index allows that."""
        indices, kept = list(self._indices()), axes[-1:]
        for outer in reversed(axes[:-1]):
            inner = kept[0]
            if all(
                same(i.terms.get(outer, 0), i.terms.get(inner, 0) * inner.extent) for i in indices
            ):
                inner.extent, outer.extent = inner.extent * outer.extent, 1
            else:
                kept.insert(0, outer)
        return kept

    def passes(self) -> list[Pass]:
        """The sweeps over a row. A reduction that needs another's result comes in a later one."""
        depth = {s: max(e.depth for e in s.needs()) for s in self.stores if not s.per_row}
        last = max([*depth.values(), *(r.depth - 1 for r in self.reductions)], default=-1)
        # An input is overwritten only once every pass has read it.
        depth |= {store: last for store in depth if store.write is Write.IN_PLACE}
        return [
            Pass(
                [r for r in self.reductions if r.depth == n + 1],
                [s for s in depth if depth[s] == n],
            )
            for n in range(last + 1)
        ]

    def accesses(self) -> list[tuple[Node, Index]]:
        loads = [(load.buffer, load.index) for load in self.loads if load.index is not None]
        return loads + [(store.buffer, store.address) for store in self.stores]

    def contiguous_bytes(self, axis: Axis) -> int:
        """The traffic that runs along this axis one element at a time."""
        return sum(self.bytes_at(b, i) for b, i in self.accesses() if same(i.stride(axis), 1))

    def bytes_at(self, buffer: Node, index: Index) -> int:
        if self.chunk in index.terms:
            return hint(buffer.nbytes)
        moving = [hint(a.extent) for a in (*self.rows, *self.columns) if a.axes & index.axes]
        return math.prod(moving) * buffer.dtype.itemsize

    def work(self) -> Work:
        """Its traffic and its FLOPs. Each region of a buffer counts once."""

        def total(accesses: list[tuple[Node, Index]]) -> int:
            touched: dict[Node, int] = {}
            for buffer, index in accesses:
                touched[buffer] = touched.get(buffer, 0) + self.bytes_at(buffer, index)
            return sum(min(nbytes, hint(buffer.nbytes)) for buffer, nbytes in touched.items())

        accesses = self.accesses()
        read, written = accesses[: len(self.loads)], accesses[len(self.loads) :]
        return Work(total(read), total(written), self.flops())

    def checks(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.can_fail()]

    def can_fail(self) -> bool:
        return bool(self.checks())

    def _arithmetic(self) -> list[Expr]:
        return [e for e in self.exprs if e.op.kind is not Kind.SOURCE and not e.converts_half()]

    def flops(self) -> int:
        arithmetic = self._arithmetic()
        full = sum(bool(e.axes & self.column_axes) or e.op.kind is Kind.REDUCE for e in arithmetic)
        return hint(self.row_count) * (full * hint(self.column_count) + len(arithmetic) - full)

    def name(self) -> str:
        telling = sorted(
            {e.op for e in self._arithmetic() if not (self.scans and e.op in (P.Cast, *P.SCANS))},
            key=lambda op: (op.kind is not Kind.REDUCE, -op.cost, op.name),
        )
        words = [op.name for op in telling[:3]]
        if any(store.write is Write.SCATTER for store in self.stores):
            return "_".join(["scatter", *words])
        if self.scans:
            return "_".join(["scan", *words])
        words = words or ["sum" if self.chunk else "copy"]
        if self.reductions:
            return "_".join(["rows", *words])
        return "_".join(["columns" if self.chunk else "pointwise", *words])
