"""Lowers roots that share their loops to a kernel: views become indices, and values scalars.

Here arithmetic on half types becomes arithmetic in float32, with a cast wherever eager rounds.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np

from ..ir import primitives as P
from ..ir.dtypes import DType, bool_, converted, float32, float64, int32
from ..ir.graph import Node, is_positive_zero
from ..ir.layout import inverse, is_contiguous, permuted
from ..ir.primitives import Kind, Primitive
from ..ir.sym import Symbolic, same, source
from ..passes.primitives import Realize
from .index import (
    ZERO,
    Axis,
    Chunk,
    Index,
    Lookup,
    SplitAxis,
    combine,
    flatten,
    position,
    unflatten,
)
from .kernel import Expr, Kernel, Store, Write, lookups
from .places import Places
from .roots import Role, Root, scan_of

Coordinates = tuple[Index, ...]
_COMPARISONS = (P.Less, P.LessEqual, P.Equal, P.NotEqual)
# Of half values, these give a half value, with no need to round.
_EXACT = (P.Neg, P.Abs, P.Where, P.Maximum, P.Minimum, P.Floor, P.Round, P.Max, P.Min)


def lower(
    roots: Sequence[Root],
    count: int,
    columns: int | None,
    realized: set[Node],
    places: Places,
    stored: Container[Node],
) -> Kernel:
    """One kernel for `roots`, over `count` points in rows of `columns` (None: no rows).

    Values in `realized` are loaded, unless a root here computes them. Those in `stored` are stored.
    """
    gap = scan_of(roots)[0]
    extents = [[count], []] if columns is None else [[count // (columns * gap)], [columns], [gap]]
    while True:
        body = Lowering(extents, realized, places)
        try:
            return body.kernel(roots, count, stored)
        except SplitAxis as split:
            extents = [_extents_after(split, axes) for axes in body.nests]


def _extents_after(split: SplitAxis, axes: Sequence[Axis]) -> list[int]:
    extents = []
    for axis in axes:
        if axis is split.axis:
            extents += [axis.extent // split.inner, split.inner]
        else:
            extents.append(axis.extent)
    return extents


class Lowering:
    """Turns nodes into the scalar expressions for one point of a kernel's loops."""

    def __init__(self, extents: list[list[int]], realized: set[Node], places: Places) -> None:
        """`extents` are those of the rows, of the columns, and perhaps of more rows, which lie
        between the elements of one, as in a scan along an outer dimension."""
        outer, columns, *inner = ([n for n in group if not same(n, 1)] for group in extents)
        rows = sum(inner, outer)
        self.rows = [Axis(n, 1 << i, f"i{i}") for i, n in enumerate(rows)]
        self.columns = [Axis(n, 1 << (len(rows) + i), f"j{i}") for i, n in enumerate(columns)]
        self.nests = self.rows[: len(outer)], self.columns, self.rows[len(outer) :]
        self.loops = [axis for nest in self.nests for axis in nest]
        self.chunk: Chunk | None = None
        self.realized, self.places = realized, places
        self.computed: dict[Node, Expr] = {}  # fusion has shown that these are wanted right here
        self._exprs: dict[Hashable, Expr] = {}
        self._elements: dict[tuple[Node, Coordinates], Expr] = {}
        self._loaded: set[Node] = set()
        self._lookups: dict[tuple[Expr, str], Lookup] = {}

    def kernel(self, roots: Sequence[Root], count: int, stored: Container[Node]) -> Kernel:
        per_row = [not same(root.count, count) for root in roots]
        places = []
        for root, row_only in zip(roots, per_row):
            point = position(self.rows if row_only else self.loops)
            at = unflatten(point, permuted(root.value.shape, root.order))
            places.append(permuted(at, inverse(root.order)))
        stores = [self._store(*each) for each in zip(roots, places, per_row)]
        for node, expr in self.computed.items():
            expr.origin = expr.origin or node.origin
        stores = [store for store in stores if store.buffer in stored]
        kernel = Kernel(self.rows, self.columns, stores, self.chunk, self.loops)
        assert not any(load.buffer in self.computed for load in kernel.loads)
        return kernel

    def _store(self, root: Root, at: Coordinates, per_row: bool) -> Store:
        buffer = root.buffer
        if root.role in (Role.DEFINE, Role.SCAN):
            value = self._define(buffer, self._compute(buffer, at))
            return Store(buffer, flatten(at, buffer.shape), value, Write.PLAIN, per_row)
        value = self.element(root.value, at)
        if root.role is Role.REDUCE:
            value = self._define(buffer, self._reduction(buffer, value))
            return Store(buffer, position(self.rows), value, Write.PLAIN, per_row=True)
        if root.role is Role.PARTIAL:
            self.chunk = self.chunk or Chunk(buffer.chunk_rows, buffer.period)
            address = combine([Index({self.chunk: 1}), position(self.columns)], [root.columns, 1])
            return Store(buffer, address, value, Write.PARTIAL, reduction=buffer.reduction)
        if root.role is Role.SCATTER:
            address = flatten(
                self._looked_up(buffer, buffer.inputs[2:], buffer.axes, at), buffer.shape
            )
            return Store(buffer, address, value, Write.SCATTER, reduction=buffer.reduction)
        address = combine(at, root.strides or buffer.strides, root.offset)
        write = Write.IN_PLACE if root.role is Role.OVERWRITE else Write.PLAIN
        return Store(buffer, address, value, write, per_row)

    def _define(self, buffer: Node, value: Expr) -> Expr:
        """Note that the kernel has the buffer's element at hand, so later roots do not load it."""
        self.computed[buffer] = value
        # An earlier root may have loaded it for an index that a broadcast then dropped. That load is
        # dead, and would read memory that is not yet written, so later roots must not share it.
        if buffer in self._loaded:
            self._elements.clear()
        return value

    def _expr(
        self,
        op: Primitive,
        dtype: DType,
        args: tuple[Expr, ...] = (),
        params: tuple[Any, ...] = (),
        index: Index | None = None,
    ) -> Expr:
        key = op, dtype, args, params if op is P.Input else source(params), index
        if key not in self._exprs:
            args = args if index is None else lookups(index)
            self._exprs[key] = Expr(op, dtype, args, params, index, len(self._exprs))
        return self._exprs[key]

    def _load(self, buffer: Node, address: Index) -> Expr:
        self._loaded.add(buffer)
        return self._expr(P.Input, buffer.dtype, params=(buffer,), index=address)

    def element(self, node: Node, at: Coordinates) -> Expr:
        """The expression for the node's element at these coordinates: a load, or else inlined."""
        while node.op.kind is Kind.VIEW and node.viewed() not in self.computed:
            base = node.inputs[0]
            if (
                node.op is P.Reshape
                and base in self.realized
                and base not in self.places
                and is_contiguous(base.shape, base.strides)
            ):
                return self._load(base, flatten(at, node.shape))
            node, at = base, _viewed(node, at)
        if node.viewed() in self.computed:
            return self.computed[node.viewed()]
        if node in self.places:
            return self.element(self.places[node], at)
        if node in self.realized:
            return self._load(node, combine(at, node.strides))
        if (node, at) not in self._elements:
            expr = self._elements[node, at] = self._compute(node, at)
            expr.origin = expr.origin or node.origin
        return self._elements[node, at]

    def _broadcast(self, node: Node, at: Coordinates) -> Expr:
        return self.element(node, _narrowed(at, node))

    def _compute(self, node: Node, at: Coordinates) -> Expr:
        """The expression that applies the node's own primitive at these coordinates."""
        if node.op is P.Full:
            return self._constant(node.fill_value, node.dtype)
        if node.op is P.Iota:
            return self._expr(
                P.Iota, node.dtype, params=(node.numel,), index=flatten(at, node.shape)
            )
        if node.op is P.Gather:
            x, *indices = node.inputs
            return self.element(x, self._looked_up(x, indices, node.axes, at))
        args = tuple([self._broadcast(x, at) for x in node.inputs])
        if node.op is Realize:
            return args[0]
        args = tuple(map(self._widened, args))
        if node.op in P.SCANS:
            return self._scan(node, *args)
        if node.op in _COMPARISONS and all(map(_is_small_index, args)):
            args = tuple(map(self._as_int32, args))
        if node.op is P.Cast:
            return self._rounded(node, self._cast(args[0], node.dtype.wide))
        if node.op is P.Div:
            return self._rounded(node, self._quotient(node, *args))
        return self._rounded(node, self._expr(node.op, node.dtype.wide, args, node.params))

    def _reduction(self, node: Node, term: Expr) -> Expr:
        total = self._expr(node.op, node.dtype.wide, (self._widened(term),))
        total.axes &= ~position(self.columns).axes
        return self._rounded(node, total)

    def _scan(self, node: Node, terms: Expr, *others: Expr) -> Expr:
        """A scan's expression.

        Floats build up in float64, as in eager, unless they are only compared.
        """
        dtype = int32 if terms.dtype.itemsize < 4 else terms.dtype
        only_compares = node.op is P.Scan and node.reduction in (P.Max, P.Min)
        if dtype.is_floating_point and not only_compares:
            dtype = float64
        if node.op is P.Recurrence:
            others = (self._cast(others[0], dtype),)
        running = self._expr(node.op, dtype, (self._cast(terms, dtype), *others), node.params)
        running.axes |= position(self.loops).axes
        running.origin = running.origin or node.origin
        return self._rounded(node, self._cast(running, node.dtype.wide))

    def _constant(self, value: float | Symbolic, dtype: DType) -> Expr:
        if not dtype.is_half:
            return self._expr(P.Full, dtype, params=(value,))
        if isinstance(value, Symbolic):
            return self._cast(self._constant(value, float32), dtype)
        with np.errstate(all="ignore"):
            return self._constant(float(converted(value, dtype)), float32)

    def _cast(self, x: Expr, dtype: DType) -> Expr:
        if dtype is int32 and _is_small_index(x):
            return self._as_int32(x)
        return x if x.dtype is dtype else self._expr(P.Cast, dtype, (x,), (dtype,))

    def _widened(self, x: Expr) -> Expr:
        return self._cast(x, x.dtype.wide) if x.dtype.is_half else x

    def _rounded(self, node: Node, wide: Expr) -> Expr:
        """The node's value, from that value before any rounding."""
        if not node.dtype.is_half:
            return wide
        wide.origin = wide.origin or node.origin
        selects = node.op in (*_EXACT, P.Cast)
        if selects and all(
            x.dtype in (node.dtype, bool_) or is_positive_zero(x) for x in node.inputs
        ):
            return wide
        return self._cast(wide, node.dtype)

    def _quotient(self, node: Node, dividend: Expr, divisor: Expr) -> Expr:
        """A division, or where the divisor is a power of two the quicker product with the same
        result.
        """
        number = moderate_constant(divisor)
        if number is None or abs(math.frexp(number)[0]) != 0.5:
            return self._expr(P.Div, divisor.dtype, (dividend, divisor), node.params)
        reciprocal = self._constant(1 / number, divisor.dtype)
        return self._expr(P.Mul, divisor.dtype, (dividend, reciprocal))

    def _as_int32(self, index: Expr) -> Expr:
        if index.op is P.Iota:
            return self._expr(P.Iota, int32, params=index.params, index=index.index)
        return self._expr(P.Cast, int32, (index,), (int32,))

    def _looked_up(
        self, table: Node, indices: Sequence[Node], axes: P.Axes, at: Coordinates
    ) -> Coordinates:
        values = (self._broadcast(index, at) for index in indices)

        def lookup(extent: int) -> Index:
            value = next(values)
            return Index(
                {self._lookups.setdefault((value, source(extent)), Lookup(value, extent)): 1}
            )

        return tuple(
            [lookup(n) if axis is None else at[axis] for axis, n in zip(axes, table.shape)]
        )


def moderate_constant(expr: Expr) -> float | None:
    """Its value, if that and its reciprocal are normal numbers in every floating dtype."""
    value = expr.value if expr.op is P.Full else None
    return value if isinstance(value, int | float) and 2**-14 <= abs(value) <= 2**14 else None


def _is_small_index(expr: Expr) -> bool:
    """Whether it is an index that fits in 32 bits.

    Masks and one-hot rows compare these for each element, and 32 bits do that twice as fast.
    """
    return expr.op in (P.Iota, P.CheckIndex) and expr.bound < 2**31


def _narrowed(at: Coordinates, operand: Node) -> Coordinates:
    """The place in an operand that broadcasts."""
    own = at[len(at) - len(operand.shape) :]
    return tuple([ZERO if same(size, 1) else index for index, size in zip(own, operand.shape)])


def _viewed(view: Node, at: Coordinates) -> Coordinates:
    """The place in a view's operand of the view's element."""
    (x,), op = view.inputs, view.op
    if op is P.Permute:
        return permuted(at, inverse(view.order))
    if op is P.Expand:
        return _narrowed(at, x)
    if op is P.Reshape:
        return unflatten(flatten(at, view.shape), x.shape)
    moved = list(at[: len(x.shape)])
    if op is P.Slice:
        dim, start, _, step = view.params
        moved[dim] = combine([at[dim]], [step], start)
    elif op is P.Window:
        dim, _, step = view.params
        moved[dim] = combine([at[dim], at[-1]], [step, 1])
    else:
        assert op is P.Flip
        for dim in view.dims:
            moved[dim] = combine([at[dim]], [-1], x.shape[dim] - 1)
    return tuple(moved)
