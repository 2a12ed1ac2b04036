"""Lowers roots that share their loops to a kernel: views become indices, and values scalars."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

from ..ir import primitives as P
from ..ir.dtypes import DType, int32
from ..ir.graph import Node
from ..ir.layout import inverse, is_contiguous, permuted
from ..ir.primitives import Kind, Primitive
from ..ir.sym import same, source
from ..passes.primitives import Realize
from .index import ZERO, Axis, Index, Lookup, SplitAxis, combine, flatten, position, unflatten
from .kernel import Expr, Kernel, Store, Write, lookups
from .roots import Role, Root

Coordinates = tuple[Index, ...]
_COMPARISONS = (P.Less, P.LessEqual, P.Equal, P.NotEqual)


def lower(
    roots: Sequence[Root], count: int, columns: Any, realized: set[Node], stored: Container[Node]
) -> Kernel:
    """One kernel for `roots`, over `count` points in rows of `columns` (None: no rows).

    Values in `realized` are loaded, unless a root here computes them. Those in `stored` are stored.
    """
    extents = [[count], []] if columns is None else [[count // columns], [columns]]
    while True:
        body = Lowering(extents, realized)
        try:
            return body.kernel(roots, count, stored)
        except SplitAxis as split:
            extents = [
                [
                    extent
                    for a in axes
                    for extent in (
                        [a.extent // split.inner, split.inner] if a is split.axis else [a.extent]
                    )
                ]
                for axes in (body.rows, body.columns)
            ]


class Lowering:
    def __init__(self, extents: list[list[int]], realized: set[Node]) -> None:
        rows, columns = ([n for n in group if not same(n, 1)] for group in extents)
        self.rows = [Axis(n, 1 << i, f"i{i}") for i, n in enumerate(rows)]
        self.columns = [Axis(n, 1 << (len(rows) + i), f"j{i}") for i, n in enumerate(columns)]
        self.chunk: Axis | None = None
        self.realized = realized
        self.computed: dict[Node, Expr] = {}  # fusion has shown that these are wanted right here
        self._exprs: dict[Any, Expr] = {}
        self._elements: dict[tuple[Node, Coordinates], Expr] = {}
        self._lookups: dict[tuple[Expr, str], Lookup] = {}

    def kernel(self, roots: Sequence[Root], count: int, stored: Container[Node]) -> Kernel:
        per_row = [not same(root.count, count) for root in roots]
        places = []
        for root, row_only in zip(roots, per_row):
            point = position(self.rows if row_only else self.rows + self.columns)
            at = unflatten(point, permuted(root.value.shape, root.order))
            places.append(permuted(at, inverse(root.order)))
        stores = [self._store(*each) for each in zip(roots, places, per_row)]
        for node, expr in self.computed.items():
            expr.origin = expr.origin or node.origin
        return Kernel(
            self.rows, self.columns, [s for s in stores if s.buffer in stored], self.chunk
        )

    def _store(self, root: Root, at: Coordinates, per_row: bool) -> Store:
        buffer = root.buffer
        if root.role is Role.DEFINE:
            value = self.computed[buffer] = self._compute(buffer, at)
            return Store(buffer, flatten(at, buffer.shape), value, Write.PLAIN, per_row)
        value = self.element(root.value, at)
        if root.role is Role.REDUCE:
            value = self.computed[buffer] = self._expr(buffer.op, buffer.dtype, (value,))
            value.axes &= ~position(self.columns).axes
            return Store(buffer, position(self.rows), value, Write.PLAIN, per_row=True)
        if root.role is Role.PARTIAL:
            reduction, _, rows = buffer.params
            self.chunk = self.chunk or Axis(rows, 0, "chunk")
            address = combine([Index({self.chunk: 1}), position(self.columns)], [root.columns, 1])
            return Store(buffer, address, value, Write.PARTIAL, reduction=reduction)
        if root.role is Role.SCATTER:
            axes, reduction = buffer.params
            address = flatten(self._looked_up(buffer, buffer.inputs[2:], axes, at), buffer.shape)
            return Store(buffer, address, value, Write.SCATTER, reduction=reduction)
        write = Write.IN_PLACE if root.role is Role.OVERWRITE else Write.PLAIN
        return Store(buffer, combine(at, buffer.strides, root.offset), value, write, per_row)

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
        return self._expr(P.Input, buffer.dtype, params=(buffer,), index=address)

    def element(self, node: Node, at: Coordinates) -> Expr:
        while node.op.kind is Kind.VIEW and node.viewed() not in self.computed:
            base = node.inputs[0]
            if (
                node.op is P.Reshape
                and base in self.realized
                and is_contiguous(base.shape, base.strides)
            ):
                return self._load(base, flatten(at, node.shape))
            node, at = base, _viewed(node, at)
        if node.viewed() in self.computed:
            return self.computed[node.viewed()]
        if node in self.realized:
            return self._load(node, combine(at, node.strides))
        if (node, at) not in self._elements:
            expr = self._elements[node, at] = self._compute(node, at)
            expr.origin = expr.origin or node.origin
        return self._elements[node, at]

    def _broadcast(self, node: Node, at: Coordinates) -> Expr:
        return self.element(node, _narrowed(at, node))

    def _compute(self, node: Node, at: Coordinates) -> Expr:
        if node.op is P.Full:
            return self._expr(P.Full, node.dtype, params=node.params[2:])
        if node.op is P.Iota:
            return self._expr(
                P.Iota, node.dtype, params=(node.numel,), index=flatten(at, node.shape)
            )
        if node.op is P.Gather:
            x, *indices = node.inputs
            return self.element(x, self._looked_up(x, indices, node.params[0], at))
        args = tuple([self._broadcast(x, at) for x in node.inputs])
        if node.op in _COMPARISONS and all(map(_is_small_index, args)):
            args = tuple(map(self._as_int32, args))
        if node.op is P.Div and (reciprocal := self._reciprocal(node, *args)):
            return self._expr(P.Mul, node.dtype, (args[0], reciprocal))
        if node.op is P.Cast and node.dtype is int32 and _is_small_index(args[0]):
            return self._as_int32(args[0])
        return args[0] if node.op is Realize else self._expr(node.op, node.dtype, args, node.params)

    def _reciprocal(self, node: Node, dividend: Expr, divisor: Expr) -> Expr | None:
        """What to multiply by instead of dividing. For a power of two, the result is the same."""
        number = moderate_constant(divisor)
        if number is None or abs(math.frexp(number)[0]) != 0.5:
            return None
        return self._expr(P.Full, divisor.dtype, params=(1 / number,))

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
    value = expr.params[0] if expr.op is P.Full else None
    return value if isinstance(value, int | float) and 2**-14 <= abs(value) <= 2**14 else None


def _is_small_index(expr: Expr) -> bool:
    """Masks and one-hot rows compare these for each element, and 32 bits do that twice as fast."""
    return expr.op in (P.Iota, P.CheckIndex) and expr.params[0] < 2**31


def _narrowed(at: Coordinates, operand: Node) -> Coordinates:
    """The place in an operand that broadcasts."""
    own = at[len(at) - len(operand.shape) :]
    return tuple([ZERO if same(size, 1) else index for index, size in zip(own, operand.shape)])


def _viewed(view: Node, at: Coordinates) -> Coordinates:
    """The place in a view's operand of the view's element."""
    (x,), op = view.inputs, view.op
    if op is P.Permute:
        return permuted(at, inverse(view.params[0]))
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
        for dim in view.params[0]:
            moved[dim] = combine([at[dim]], [-1], x.shape[dim] - 1)
    return tuple(moved)
