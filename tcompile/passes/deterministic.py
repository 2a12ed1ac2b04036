"""Makes a GPU's scatters repeat bit for bit, under `use_deterministic_algorithms(True)`.

Updates that collide arrive in no fixed order, and float addition depends on the order. Integer
addition and maximum do not. So the updates of one element are added in fixed point, scaled by the
largest of them. They all then store the same finished value, and which comes last does not matter.
"""

from __future__ import annotations

import math

from ..ir import primitives as P
from ..ir.dtypes import FLOAT, float32, float64, int64
from ..ir.graph import Builder, Graph, Node
from ..ir.layout import inverse, permuted
from ..ir.sym import same
from ..machine.options import CompileOptions
from .simplify import scatter_one_per_row

MOST_UPDATES = 1 << 36  # that a symbolic count is taken to stay below
SPARE_BITS = 12  # that a sum keeps beyond its dtype's


def order_scatters(graph: Graph, options: CompileOptions) -> Graph:
    """The CPU's kernels keep the updates' order by themselves."""
    if not options.settings.deterministic or options.chip.vendor == "cpu":
        return graph
    return graph.mapped(
        lambda build, _, copy: _ordered(build, copy) if _depends_on_order(build, copy) else copy
    )


def _depends_on_order(build: Builder, node: Node) -> bool:
    if node.op is not P.Scatter or any(same(x.numel, 0) for x in node.inputs):
        return False
    reduction = node.reduction
    is_inexact = reduction in (P.Sum, P.Prod) and node.dtype.kind == FLOAT
    return (reduction is None or is_inexact) and scatter_one_per_row(build, node) is None


def _ordered(build: Builder, scatter: Node) -> Node:
    (base, values, *indices), (axes, reduction) = scatter.inputs, scatter.params
    groups = _Groups(build, scatter)
    rows = groups.as_rows(values)
    if reduction is None:  # the last update wins, as on the CPU
        finished = groups.as_values(groups.of_leader(rows))
    else:
        combined = _sums(groups, rows) if reduction is P.Sum else _products(groups, rows)
        before = build.cast(build(P.Gather, [base, *indices], axes, values.shape), float64)
        after = build(P.COMBINE[reduction], [before, groups.as_values(combined)])
        finished = build.cast(after, base.dtype)
    return build(P.Scatter, [base, finished, *indices], axes, None)


class _Groups:
    """A scatter's updates as rows, such as those of an embedding, grouped by where they go.

    The last row of each group leads it, and holds what the group has in common. So no buffer has
    the size of the base, which may be far larger.
    """

    def __init__(self, build: Builder, scatter: Node) -> None:
        (base, values, *indices), axes = scatter.inputs, scatter.axes
        self.build, self._shape = build, values.shape
        rank = len(values.shape)
        padded = [(1,) * (rank - len(index.shape)) + index.shape for index in indices]
        whole = [d for d in range(rank) if d in axes and all(same(x[d], 1) for x in padded)]
        self._order = (*[d for d in range(rank) if d not in whole], *whole)
        shape = tuple([1 if d in whole else size for d, size in enumerate(values.shape)])
        self.count = math.prod(shape)
        self._rows = self.count, math.prod([values.shape[d] for d in whole])

        places = tuple([1 if axis in whole else size for axis, size in zip(axes, base.shape)])
        blank, numbers = build(P.Full, (), places, int64, 0), build(P.Iota, (), shape)
        last = build(P.Scatter, [blank, numbers, *indices], axes, P.Max)
        leaders = build(P.Gather, [last, *indices], axes, shape)
        self._leaders = build(P.Reshape, [leaders], (self.count, 1))

    def as_rows(self, values: Node) -> Node:
        return self.build(P.Reshape, [self.build(P.Permute, [values], self._order)], self._rows)

    def as_values(self, rows: Node) -> Node:
        moved = self.build(P.Reshape, [rows], permuted(self._shape, self._order))
        return self.build(P.Permute, [moved], inverse(self._order))

    def of_leader(self, rows: Node) -> Node:
        return self.build(P.Gather, [rows, self._leaders], (None, 1), self._rows)

    def reduced(self, rows: Node, reduction: P.Primitive) -> Node:
        """For each row, the reduction of its group."""
        blank = self.build(P.Full, (), self._rows, rows.dtype, P.identity(reduction, rows.dtype))
        operands = [blank, rows, self._leaders]
        return self.of_leader(self.build(P.Scatter, operands, (None, 1), reduction))

    def apply(self, op: P.Primitive, *operands: Node | float) -> Node:
        """A pointwise primitive. A number takes the dtype of the last node."""
        dtype = [x for x in operands if isinstance(x, Node)][-1].dtype
        nodes = [x if isinstance(x, Node) else self.build.constant(x, dtype) for x in operands]
        return self.build(op, nodes)


def _sums(groups: _Groups, rows: Node) -> Node:
    """For each row, the sum of its group, in float64.

    Infinities and NaNs are added apart, and give the same in any order.
    """
    apply, cast = groups.apply, groups.build.cast
    x = cast(rows, float64)
    is_finite = apply(P.Less, apply(P.Abs, x), math.inf)
    rest = apply(P.Where, is_finite, x, 0.0)
    others = groups.reduced(cast(apply(P.Where, is_finite, 0.0, x), float32), P.Sum)

    exponent = apply(P.Floor, apply(P.Div, apply(P.Log, apply(P.Abs, rest)), math.log(2)))
    exponent = apply(P.Minimum, apply(P.Maximum, exponent, -1022.0), 1023.0)
    unit = apply(P.Pow, 2.0, cast(groups.reduced(cast(exponent, int64), P.Max), float64))
    rest = apply(P.Div, rest, unit)  # below 4, even if the logarithm has rounded down

    most = groups.count if isinstance(groups.count, int) else MOST_UPDATES
    bits = 60 - most.bit_length()
    wanted = (53 if rows.dtype is float64 else 24) + SPARE_BITS
    total = None
    for number in range(1, math.ceil(wanted / bits) + 1):  # each round takes the next `bits` bits
        rest = apply(P.Mul, rest, 2.0**bits)
        digits = apply(P.Round, rest)
        rest = apply(P.Sub, rest, digits)
        summed = cast(groups.reduced(cast(digits, int64), P.Sum), float64)
        part = apply(P.Mul, summed, 2.0 ** (-bits * number))
        total = part if total is None else apply(P.Add, total, part)
    assert total is not None
    return apply(P.Add, apply(P.Mul, total, unit), cast(others, float64))


def _products(groups: _Groups, rows: Node) -> Node:
    """For each row, the product of its group, from a sum of logarithms.

    Signs, zeros, infinities and NaNs multiply exactly, in any order.
    """
    apply, cast = groups.apply, groups.build.cast
    x = cast(rows, float64)
    logarithm = apply(P.Log, apply(P.Abs, x))
    is_ordinary = apply(P.Less, apply(P.Abs, logarithm), math.inf)
    signs = apply(P.Where, is_ordinary, apply(P.Div, x, apply(P.Abs, x)), x)
    sizes = apply(P.Exp, _sums(groups, apply(P.Where, is_ordinary, logarithm, 0.0)))
    signs = groups.reduced(signs, P.Prod)
    return apply(
        P.Where, apply(P.Equal, apply(P.Abs, signs), 1.0), apply(P.Mul, signs, sizes), signs
    )
