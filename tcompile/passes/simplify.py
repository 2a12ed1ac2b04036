"""Rewrites that bring a graph into the form that fuses best, and that the targets can print."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence

from ..ir import primitives as P
from ..ir.dtypes import FLOAT, float32, int32
from ..ir.extern import Strided
from ..ir.graph import Builder, Node, is_positive_zero, strided
from ..ir.layout import Shape, contiguous_strides, inverse, is_contiguous
from ..ir.primitives import Kind
from ..ir.rewrite import Rewriter, Rules
from ..ir.sym import SMALLEST, at_most, ceil_div, hint, same, same_shape
from ..machine.backends import Traits
from .orders import lower_order, narrow_down
from .primitives import (
    Attention,
    DirectConvolution,
    Partial,
    Realize,
    addressable,
    before_widening,
    half_operands,
)
from .split import split_matmul

MAX_PIECES = 16  # beyond this, a cat stays where it is
LONG_CAT = 64  # pieces. It stays whole in another, or each part written would list all before it.
MAX_RESHAPES = 6
LONG_ROW = 1 << 14
SHORT_COLUMN = 32
SIDE_BY_SIDE = 32  # reductions that one program takes if their elements are neighbours
OFTEN = 256  # uses of each element

simplify = Rules()


@simplify.rule(P.Scatter, P.Cat, P.Matmul, P.GroupedMatmul, *P.COMBINE)
def drop_empty_operands(build: Rewriter, node: Node) -> Node | None:
    """No kernel should have to read a tensor without elements."""
    filled = [x for x in node.inputs if not same(x.numel, 0)]
    if len(filled) == len(node.inputs) or same(node.numel, 0):
        return None
    if node.op is P.Cat:
        return build(P.Cat, filled, *node.params)
    if node.op is P.Scatter:
        return node.inputs[0]
    value = P.identity(node.op, node.dtype) if node.op in P.COMBINE else 0
    return build(P.Full, (), node.shape, node.dtype, value)


@simplify.rule(Kind.POINTWISE, Kind.VIEW, Kind.REDUCE, Kind.OTHER, P.Iota)
def drop_empty_results(build: Rewriter, node: Node) -> Node | None:
    empty = same(node.numel, 0) and node.op is not Realize
    return build(P.Full, (), node.shape, node.dtype, 0) if empty else None


@simplify.rule(P.Cast)
def cast_to_what_it_was(build: Rewriter, node: Node) -> Node | None:
    """Widening is exact, so the way back gives the very same half value."""
    (x,) = node.inputs
    if node.dtype.is_half and x.viewed().op is P.Cast:
        x = before_widening(build, x)
    return x if x.dtype is node.dtype else None


# Cats move outward, until their pieces are stored straight into place and no kernel has a branch.


def _starts(build: Rewriter, cat: Node) -> list[int]:
    if cat not in build.starts:
        build.starts[cat] = [0, *itertools.accumulate(x.shape[cat.dim] for x in cat.inputs)]
    return build.starts[cat]


def _movable(build: Rewriter, node: Node) -> bool:
    return node.op is P.Cat and build.uses[node] <= 1


@simplify.rule(P.Cat)
def flatten_cats(build: Rewriter, node: Node) -> Node | None:
    """Also through slices, or writing a tensor part by part would copy it whole each time."""
    pieces = [piece for x in node.inputs for piece in _pieces_of(build, x, node.dim)]
    return None if tuple(pieces) == node.inputs else build(P.Cat, pieces, *node.params)


def _pieces_of(build: Rewriter, x: Node, dim: int) -> Sequence[Node]:
    if _movable(build, x) and x.dim == dim and len(x.inputs) < LONG_CAT:
        return x.inputs
    cat = x.inputs[0] if x.op is P.Slice and x.dim == dim and same(x.step, 1) else None
    if cat is None or cat.op is not P.Cat or cat.dim != dim:
        return [x]
    starts, begin, end = _starts(build, cat), x.start, x.start + x.length
    if not all(isinstance(bound, int) for bound in (starts[-1], begin, end)):
        return [x]
    first, last = bisect.bisect_right(starts, begin) - 1, bisect.bisect_left(starts, end) - 1
    pieces = list(cat.inputs[first : last + 1])
    pieces[-1] = build.narrow(pieces[-1], dim, 0, end - starts[last])
    pieces[0] = build.narrow(
        pieces[0], dim, begin - starts[first], pieces[0].shape[dim] - begin + starts[first]
    )
    return pieces if len(pieces) < LONG_CAT else [build(P.Cat, pieces, dim)]


@simplify.rule(P.Slice)
def slice_of_cat(build: Rewriter, node: Node) -> Node | None:
    """A slice within one piece is a slice of that piece."""
    (cat,), (dim, start, length, step) = node.inputs, node.params
    if cat.op is not P.Cat or cat.dim != dim:
        return None
    starts = _starts(build, cat)
    place = bisect.bisect_right(starts, hint(start), hi=len(cat.inputs), key=hint) - 1
    begin, end = starts[place : place + 2]
    if at_most(begin, start) and at_most(start + (length - 1) * step + 1, end):
        return build(P.Slice, [cat.inputs[place]], dim, start - begin, length, step)
    return None


@simplify.rule(P.Permute)
def permute_of_cat(build: Rewriter, node: Node) -> Node | None:
    """Only where the last dimension stays last: the pieces' stores would become transposes."""
    (cat,), order = node.inputs, node.order
    if not _movable(build, cat) or order[-1] != len(order) - 1:
        return None
    return build(P.Cat, [build(P.Permute, [x], order) for x in cat.inputs], order.index(cat.dim))


@simplify.rule(Kind.POINTWISE)
def pointwise_of_cat(build: Rewriter, node: Node) -> Node | None:
    """An op on a cat is the cat of that op on the pieces."""
    cats = [x for x in node.inputs if _movable(build, x) and same_shape(x.shape, node.shape)]
    if not cats or node.op is Realize or len(cats[0].inputs) > MAX_PIECES:
        return None
    dim = cats[0].dim
    starts = {hint(s): s for cat in cats if cat.dim == dim for s in _starts(build, cat)}
    ranges = list(itertools.pairwise(starts[key] for key in sorted(starts)))
    if len(ranges) > MAX_PIECES or not all(at_most(a + 1, b) for a, b in ranges):
        return None
    if not same(ranges[0][0], 0) or not same(ranges[-1][1], node.shape[dim]):
        return None

    def part(x: Node, begin: int, end: int) -> Node:
        own = dim - len(node.shape) + len(x.shape)
        return x if own < 0 or same(x.shape[own], 1) else build.narrow(x, own, begin, end - begin)

    pieces = [build(node.op, [part(x, *r) for x in node.inputs], *node.params) for r in ranges]
    return build(P.Cat, pieces, dim)


@simplify.rule(P.Cast)
def cast_of_reshaped_cat(build: Rewriter, node: Node) -> Node | None:
    """A cast may come before a reshape. Interleaved pairs are then stored in their final dtype."""
    (view,) = node.inputs
    if build.options.traits.works_in_cache:  # C stores half types with gaps one by one
        return None
    if view.op is not P.Reshape or build.uses[view] > 1 or not _movable(build, view.inputs[0]):
        return None
    return build(P.Reshape, [build(P.Cast, view.inputs, *node.params)], *view.params)


@simplify.rule(P.Add)
def add_zero_once(build: Rewriter, node: Node) -> Node | None:
    """Adding zero changes only -0.0, so a second time changes nothing. Padded gradients do it."""
    for x, other in (node.inputs, node.inputs[::-1]):
        settled = is_positive_zero(x) or (x.op is P.Add and any(map(is_positive_zero, x.inputs)))
        if (
            settled
            and is_positive_zero(other)
            and same_shape(x.shape, node.shape)
            and x.dtype is node.dtype
        ):
            return x
    return None


@simplify.rule(Kind.VIEW, Kind.POINTWISE, P.Gather)
def cut_chains_of_reshapes(build: Rewriter, node: Node) -> Node | None:
    """Each reshape of a view may use the index so far twice, so a long chain goes through memory."""
    depth = 0 if node.op is Realize else max(build.depths[x] for x in node.inputs)
    if node.op is P.Reshape and node.inputs[0].op.kind is Kind.VIEW:
        depth += not same_shape(*[_wide_sizes(x) for x in (node, node.inputs[0])])
    build.depths[node] = depth
    return build(Realize, [node]) if depth > MAX_RESHAPES else None


def _wide_sizes(node: Node) -> tuple[int, ...]:
    return tuple([size for size in node.shape if not same(size, 1)])


# Reductions


def reduced_dims(node: Node) -> tuple[list[int], list[int]]:
    """The operand's kept and reduced dimensions, without those of size 1."""
    wide = [dim for dim, size in enumerate(node.inputs[0].shape) if not same(size, 1)]
    return [d for d in wide if d not in node.dims], [d for d in wide if d in node.dims]


@simplify.rule(Kind.REDUCE)
def reduce_nothing(build: Rewriter, node: Node) -> Node | None:
    return None if reduced_dims(node)[1] else node.inputs[0]


@simplify.rule(P.Sum)
def sum_of_scatter(build: Rewriter, node: Node) -> Node | None:
    """Values that were added to zeros along a dimension have the same sum along it."""
    (x,), casts = node.inputs, list[Node]()
    while x.op is P.Cast and x.dtype.kind == x.inputs[0].dtype.kind == FLOAT:
        x, casts = x.inputs[0], [x, *casts]
    scatter = build.replaced.get(x, x)
    if (
        scatter.op is not P.Scatter
        or scatter.reduction is not P.Sum
        or not is_positive_zero(scatter.inputs[0])
    ):
        return None
    values, axes = scatter.inputs[1], scatter.axes
    aligned = all(
        axis == dim or (axis is None and dim in node.dims) for dim, axis in enumerate(axes)
    )
    if not aligned or len(values.shape) != len(axes):
        return None
    if casts and not all(same(values.shape[dim], 1) for dim in node.dims):
        return None  # values that meet are rounded together
    for cast in casts:
        values = build(P.Cast, [values], cast.dtype)
    return build(P.Sum, [values], *node.params)


@simplify.rule(Kind.REDUCE)
def reduce_of_cat(build: Rewriter, node: Node) -> Node | None:
    """Across the pieces, each is reduced in the kernel that computes it."""
    (cat,) = node.inputs
    if cat.op is not P.Cat or cat.dim in node.dims or len(cat.inputs) > MAX_PIECES:
        return None
    return build(P.Cat, [build(node.op, [x], *node.params) for x in cat.inputs], *cat.params)


@simplify.rule(Kind.REDUCE)
def bring_columns_together(build: Rewriter, node: Node) -> Node | None:
    """A few long reductions that lie side by side in memory would go to very few programs. With
    the reduced dimensions first they are columns, which are shared out in chunks."""
    (x,), (kept, reduced) = node.inputs, reduced_dims(node)
    if not kept or not reduced or reduced[-1] < kept[0] or hint(x.numel) <= LONG_ROW * SIDE_BY_SIDE:
        return None
    if hint(node.numel) >= SIDE_BY_SIDE * build.options.traits.parallel_rows:
        return None
    strides = likely_strides(x)
    order = sorted([*kept, *reduced], key=lambda dim: -hint(strides[dim]))
    if order[-1] in reduced or hint(x.shape[order[-1]]) < SIDE_BY_SIDE:
        return None
    first = [dim for dim in order if dim in reduced]
    moved = build(P.Permute, [x], (*first, *[d for d in range(len(x.shape)) if d not in first]))
    return build(P.Reshape, [build(node.op, [moved], tuple(range(len(first))))], node.shape)


def likely_strides(x: Node) -> Shape:
    if x.op is P.Cast:
        return likely_strides(x.inputs[0])
    if x.op is P.Permute:
        inner = likely_strides(x.inputs[0])
        return tuple([inner[dim] for dim in x.order])
    layout = strided(x)
    return contiguous_strides(x.shape) if layout is None else layout[0]


def rows_per_chunk(rows: int, traits: Traits) -> int:
    """A power of two, so that a matmul's tile has whole chunks."""
    wanted = min(max(ceil_div(rows, traits.chunks), traits.shortest_chunk), 128)
    return 1 << (wanted.bit_length() - 1)


@simplify.rule(Kind.REDUCE)
def reduce_columns_in_chunks(build: Rewriter, node: Node) -> Node | None:
    """Chunks of rows run in parallel, in the order of memory, and beside the work on each row."""
    (x,), (kept, reduced) = node.inputs, reduced_dims(node)
    if not kept or reduced[-1] > kept[0]:
        return None
    rows = hint(math.prod(x.shape[: kept[0]]))
    if x.op is Partial and rows <= 1024:
        return None
    if rows <= SHORT_COLUMN and hint(x.numel) > LONG_ROW:  # better shared out by columns
        return None
    per_chunk = rows_per_chunk(rows, build.options.traits)
    partial = build(Partial, [build.cast(x, x.dtype.wide)], node.op, kept[0], per_chunk)
    total = build.cast(build(node.op, [partial], (0,)), node.dtype)
    return build(P.Reshape, [total], node.shape)


@simplify.rule(Kind.REDUCE)
def split_long_rows(build: Rewriter, node: Node) -> Node | None:
    """With too few rows to share out, pieces of each row are reduced first."""
    (x,), (_, reduced) = node.inputs, reduced_dims(node)
    length = hint(x.numel) // hint(node.numel)
    if hint(node.numel) >= build.options.traits.parallel_rows or length <= LONG_ROW:
        return None
    for first in reversed(range(1, len(reduced))):
        piece = hint(math.prod(x.shape[dim] for dim in reduced[first:]))
        if piece >= 64:
            inner = build(node.op, [x], tuple(reduced[first:]))
            return build(node.op, [inner], tuple(reduced[:first]))
    dim, size = reduced[0], x.shape[reduced[0]]

    def in_pieces(count: int, piece: int) -> Node:
        shape = (*x.shape[:dim], count, piece, *x.shape[dim + 1 :])
        split = build(P.Reshape, [build.narrow(x, dim, 0, count * piece)], shape)
        inner = build(node.op, [split], tuple(d + 1 for d in reduced))
        return build(P.Reshape, [build(node.op, [inner], (dim,))], node.shape)

    tried = range(min(size // 2, 4096), 63, -1) if isinstance(size, int) else ()
    if piece := next((n for n in tried if size % n == 0), 0):
        return in_pieces(size // piece, piece)
    count = 4 * build.options.traits.parallel_rows
    # A rest costs two more launches. A symbolic size is worth them, as it may grow.
    if (isinstance(size, int) and length <= 4 * LONG_ROW) or hint(size) < count + SMALLEST:
        return None
    piece = (size - SMALLEST) // count  # a shorter rest would need a graph of its own
    rest = build.narrow(x, dim, count * piece, size - count * piece)
    return build(
        P.COMBINE[node.op], [in_pieces(count, piece), build(node.op, [rest], *node.params)]
    )


# Scatter, and the templates


@simplify.rule(P.Gather, P.Scatter)
def tabulate_indices(build: Rewriter, node: Node) -> Node | None:
    """Indices that come from floats, as in resampling, are slow to compute for each use."""
    first = 1 if node.op is P.Gather else 2
    uses = hint((node if node.op is P.Gather else node.inputs[1]).numel)
    indices = tuple(
        build(Realize, [x]) if uses >= OFTEN * hint(x.numel) and _comes_from_floats(x) else x
        for x in node.inputs[first:]
    )
    if indices == node.inputs[first:]:
        return None
    return build(node.op, node.inputs[:first] + indices, *node.params)


def _comes_from_floats(index: Node, depth: int = 8) -> bool:
    if index.op is Realize or index.op.kind not in (Kind.POINTWISE, Kind.VIEW) or not depth:
        return False
    if index.op is P.Cast and index.inputs[0].dtype.kind == FLOAT:
        return True
    return any(_comes_from_floats(x, depth - 1) for x in index.inputs)


@simplify.rule(*P.SCANS)
def scan_one_element(build: Rewriter, node: Node) -> Node | None:
    return node.inputs[0] if same(node.shape[node.dim], 1) else None


simplify.rule(P.TopK)(narrow_down)
simplify.rule(*P.ORDERS)(lower_order)


def scatter_one_per_row(build: Builder, node: Node) -> Node | None:
    """A scatter with one index for each row, as in a loss's backward, rewritten as a comparison."""
    (base, values, *indices), (axes, reduction) = node.inputs, node.params
    dim = axes.index(None)
    aligned = tuple(None if d == dim else d for d in range(len(values.shape)))
    if axes != aligned or not same_shape(
        values.shape, (*base.shape[:dim], 1, *base.shape[dim + 1 :])
    ):
        return None
    places = build(P.Iota, (), (base.shape[dim], *[1] * (len(axes) - dim - 1)))
    updated = values if reduction is None else build(P.COMBINE[reduction], [base, values])
    return build(P.Where, [build(P.Equal, [places, indices[0]]), updated, base])


@simplify.rule(P.Scatter)
def compare_in_place_of_scatter(build: Rewriter, node: Node) -> Node | None:
    """Not for a small change to a large input, such as a cache of keys, which is made in place."""
    base, values = node.inputs[:2]
    is_small_change = base in build.written and hint(base.numel) > hint(values.numel) + LONG_ROW
    return None if is_small_change else scatter_one_per_row(build, node)


@simplify.rule(P.Scatter)
def widen_scatter(build: Rewriter, node: Node) -> Node | None:
    """Half types are rounded once, as in eager, and GPUs have no atomics on bytes."""
    if node.reduction is None or node.dtype.itemsize >= 4:
        return None
    wide = [build(P.Cast, [x], float32 if x.dtype.is_half else int32) for x in node.inputs[:2]]
    return build(P.Cast, [build(P.Scatter, [*wide, *node.inputs[2:]], *node.params)], node.dtype)


@simplify.rule(Attention)
def keep_layouts(build: Rewriter, node: Node) -> Node | None:
    """Its body was written for its operands' strides, which other rules may have changed."""

    def as_expected(x: Node, expected: Node) -> Node:
        layout = strided(x)
        fits = layout is not None and same_shape((*layout[0], layout[1]), (*expected.strides, 0))
        return x if fits else build(Realize, [x])

    operands = tuple(map(as_expected, node.inputs, node.body.graph.inputs))
    return None if operands == node.inputs else build(Attention, operands, *node.params)


@simplify.rule(P.Extern)
def lay_out_operands(build: Rewriter, node: Node) -> Node | None:
    """An operand that the routine cannot read where it lies is copied."""

    def readable(number: int, x: Node) -> Node:
        x = addressable(build, x)
        layout = strided(x)
        assert layout is not None
        strides, offset = layout
        order = node.routine.copy_order(number, Strided(x.shape, strides, x.dtype), offset)
        if order is None:
            return x
        return build(P.Permute, [build(Realize, [build(P.Permute, [x], order)])], inverse(order))

    operands = tuple([readable(*pair) for pair in enumerate(node.inputs)])
    return None if operands == node.inputs else build(P.Extern, operands, *node.params)


@simplify.rule(DirectConvolution)
def lower_convolution(build: Rewriter, node: Node) -> Node | None:
    """Its kernel takes any strides."""
    operands = tuple(addressable(build, x) for x in node.inputs)
    return None if operands == node.inputs else build(node.op, operands, *node.params)


@simplify.rule(P.GroupedMatmul)
def lower_grouped_matmul(build: Rewriter, node: Node) -> Node | None:
    """The templates take matrices of some dtypes, with strides, and at least two rows and columns."""
    a, b, ends = node.inputs
    if same(node.numel, 0):
        return None
    if a.dtype not in build.options.traits.matmul_dtypes:
        wide = [build.cast(x, float32) for x in (a, b)]
        return build.cast(build(node.op, [*wide, ends], float32), node.dtype)
    rows, columns = (2 if same(size, 1) else size for size in node.shape[-2:])
    a = addressable(build, build(P.Expand, [a], (rows, a.shape[1])))
    b = addressable(build, build(P.Expand, [b], (*b.shape[:-1], columns)))
    layout = strided(ends)
    if layout is None or not same(layout[1], 0) or not is_contiguous(ends.shape, layout[0]):
        ends = build(Realize, [ends])
    if (a, b, ends) == node.inputs:
        return None
    result = build(node.op, [a, b, ends], *node.params)
    for dim in range(len(node.shape)):
        result = build.narrow(result, dim, 0, node.shape[dim])
    return result


@simplify.rule(P.Matmul)
def lower_matmul(build: Rewriter, node: Node) -> Node | None:
    """The templates take matrices of some dtypes, with strides. The rest is multiply and sum."""
    a, b = node.inputs
    if same(node.numel, 0):
        return None
    thin = any(same(size, 1) for size in (*node.shape[-2:], a.shape[-1]))
    if a.dtype.is_half and (thin or a.dtype not in build.options.traits.matmul_dtypes):
        wide = build(P.Matmul, [build(P.Cast, [x], float32) for x in (a, b)])
        return build.cast(wide, node.dtype)
    if thin or node.dtype not in build.options.traits.matmul_dtypes:
        left = build(P.Reshape, [a], (*a.shape, 1))
        right = build(P.Reshape, [b], (*b.shape[:-2], 1, *b.shape[-2:]))
        total = build(P.Sum, [build(P.Mul, [left, right])], (len(a.shape) - 1,))
        return build(P.Reshape, [total], node.shape)
    if narrow := half_operands(build, node, build.options.traits.matmul_dtypes):
        operands = tuple(addressable(build, x) for x in narrow)
        return None if operands == node.inputs else build(P.Matmul, operands, float32)
    operands = tuple(addressable(build, x) for x in (a, b))
    return None if operands == node.inputs else build(P.Matmul, operands, *node.params)


simplify.rule(P.Matmul)(split_matmul)
