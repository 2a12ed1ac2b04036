"""Rewrites a loss to go through its logits a chunk of rows at a time, so that they are never whole.

Logits that are also a result are put together from the chunks, and nothing else of their size is
whole. The result is made of ordinary nodes, so every target can compile it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, int64
from ...ir.graph import Builder, Graph, Node, Note, ancestors
from ...ir.layout import Shape, inverse, with_size
from ...ir.primitives import Kind
from ...ir.sym import same, same_shape
from ...machine.options import CompileOptions
from ..simplify import Realize
from ..softmax import is_peak_of, shifted_exp
from .find import (
    Logits,
    Place,
    RowRange,
    adds_up,
    find_losses,
    is_by_rows,
    operand_places,
    padded,
    piece_places,
)

REWRITE = "chunked loss"


def chunk_losses(graph: Graph, options: CompileOptions) -> Graph:
    sizes, notes = options.traits.logits, list(graph.notes)
    settled: set[Node] = set()  # matmuls
    while True:
        for loss in find_losses(graph.nodes(), graph.results()):
            if loss.seed in settled:
                continue
            settled.update(loss.products)
            obstacle = loss.obstacle or loss.too_small(sizes, loss.passes - 1)
            if loss.obstacle and isinstance(loss.nbytes, int):
                obstacle = loss.too_small(sizes, 0) or obstacle
            is_told = any(n.rewrite == REWRITE and n.origin == loss.seed.origin for n in notes)
            if obstacle is None or (loss.is_worth_a_note() and not is_told):
                notes.append(Note(REWRITE, obstacle, loss.seed.origin))
            if obstacle is None:
                rewrite = _Rewrite(graph, loss, loss.chunk_count(sizes, options.lazy_outputs))
                graph = rewrite.graph()
                settled = {rewrite.new[n] for n in settled if n in rewrite.new} | rewrite.products
                break
        else:
            return replace(graph, notes=notes, logits=settled)


class _Rewrite:
    """Rebuilds a graph so that one loss's logits exist only a chunk of rows at a time."""

    def __init__(self, graph: Graph, loss: Logits, count: int) -> None:
        self.loss, self.build = loss, Builder()
        self.new = {node: node for node in graph.inputs}
        self.products: set[Node] = set()
        self._graph, self._count, self._passes_made = graph, count, 0
        self._from_chunks = {*loss.exits, *loss.returned}

    def _ranges(self, number: int) -> list[tuple[int, int]]:
        """The ranges of rows that one pass takes as its chunks.

        Each pass has other ranges. Equal nodes would be shared, and stay in memory meanwhile.
        """
        rows, count = self.loss.rows, self._count
        size = rows // count
        if isinstance(size, int) and size > 96:  # whole tiles of the matmuls
            size += -size % (128 if size >= 1024 else 24)
            count = min(count, -(-(rows - 1) // size))
        size -= number
        last = (count - 1) * size
        return [*((n * size, size) for n in range(count - 1)), (last, rows - last)]

    def graph(self) -> Graph:
        for node in self._graph.nodes():
            if node not in self.loss.made_from or node in self.loss.returned:
                self.whole(node)
        return self._graph.rebuilt(self.new.__getitem__)

    def __contains__(self, node: object) -> bool:
        return node in self.new or node in self._from_chunks

    def whole(self, wanted: Node) -> Node:
        if wanted in self.new:
            return self.new[wanted]
        origin = self.build.origin
        for node in ancestors([wanted], self):
            while node in self._from_chunks and node not in self.new:
                self._passes_made += 1
                self._make_pass(self._passes_made - 1)
            if node not in self.new:
                self.new[node] = self.build.copy(node, [self.new[x] for x in node.inputs])
        self.build.origin = origin
        return self.new[wanted]

    def _make_pass(self, number: int) -> None:
        """Goes over the chunks once, and joins the pieces of each value that this pass completes."""
        loss = self.loss
        exits = [node for node in (*loss.exits, *loss.returned) if loss.pass_of[node] == number]
        inside = {*loss.places, *(node for node in loss.per_row if loss.pass_of[node] == number)}
        nodes, stack = set(exits), list(exits)
        while stack:
            node = stack.pop()
            fed = {x for x in loss.operands(node) if x in inside and loss.feeds(x, node)} - nodes
            nodes |= fed
            stack += fed
        pieces: dict[Node, list[Node]] = {node: [] for node in exits}
        for start, length in self._ranges(number):
            chunk = _Chunk(self, start, length)
            for node in sorted(nodes, key=lambda node: node.age):
                self.build.origin = node.origin
                if node in loss.exits:
                    pieces[node].append(chunk.piece(node, *pieces[node][-1:]))
                    continue
                chunk.compute(node)
                if node in pieces:  # returned logits, which a later pass may compute again
                    pieces[node].append(chunk.values[node])
        for node in exits:
            self.build.origin = node.origin
            self.new[node] = self._joined(node, pieces[node])

    def _joined(self, node: Node, pieces: list[Node]) -> Node:
        build, x = self.build, self.loss.exits.get(node, node)
        column, part = self.loss.places[x]
        if node is not x and adds_up(node, x, column):
            return build(P.Reshape, [build.cast(pieces[-1], node.dtype)], node.shape)
        if node is not x and node.op is P.Matmul:
            return build(P.Reshape, [build(P.Cat, pieces, node.inputs.index(x))], node.shape)
        rows, width = build(P.Cat, pieces, 0), pieces[0].shape[1]
        if part is not None:
            rows = _rows_of_part(build, rows, part)
        order = _column_last(x.shape, column)
        rows = build(P.Reshape, [rows], (*(x.shape[dim] for dim in order[:-1]), width))
        rows = build(P.Permute, [rows], inverse(order))
        if node.op.kind is Kind.REDUCE and not same(rows.numel, node.numel):
            rows = build(node.op, [rows], tuple(dim for dim in node.dims if dim != column))
        return build.cast(rows, node.dtype)


def _exp(build: Builder, x: Node) -> Node:
    """The exp of a log-softmax is the softmax, whose own exps the same kernel has just added up."""
    if x.op is P.Sub and x.inputs[1].op is P.Log:
        shifted, total = x.inputs[0], x.inputs[1].inputs[0]
        exps = total.inputs[0] if total.op is P.Sum else None
        parts = shifted_exp(exps) if exps and exps.inputs[:1] == (shifted,) else None
        if exps and parts and is_peak_of(*parts):  # then the exps neither overflow nor all vanish
            return build(P.Mul, [exps, build(P.Div, [build.constant(1, x.dtype), total])])
    return build(P.Exp, [x])


def _column_last(shape: Shape, column: int) -> tuple[int, ...]:
    return (*(dim for dim in range(len(shape)) if dim != column), column)


def _rows_of_part(build: Builder, rows: Node, part: RowRange) -> Node:
    split = build(P.Reshape, [rows], (*part[:3], *rows.shape[1:]))
    return build.narrow(split, 1, part.start, part.length)


class _Chunk:
    """Some rows of each value, as a matrix. A value of some part of the rows has copies of its
    own rows in place of the others, so that all chunks line up."""

    def __init__(self, rewrite: _Rewrite, start: int, length: int) -> None:
        self.rewrite, self.loss, self.build = rewrite, rewrite.loss, rewrite.build
        self.start, self.length = start, length
        self.values: dict[Node, Node] = {}

    def compute(self, node: Node) -> None:
        if node in self.loss.places:
            self.values[node] = self._large(node, self.loss.places[node])
            return
        shape, place = (*node.shape, 1), Place(len(node.shape), self.loss.per_row[node])
        operands = [
            self._at_hand(x, node) or self._cut(self._as_column(x), shape, place)
            for x in node.inputs
        ]
        value = operands[0] if node.op is P.Reshape else self.build(node.op, operands, *node.params)
        self.values[node] = self.build(P.Expand, [value], (self.length, 1))

    def _at_hand(self, x: Node, user: Node) -> Node | None:
        return self.values[x] if x in self.values and self.loss.feeds(x, user) else None

    def _as_column(self, x: Node) -> Node:
        return self.build(P.Reshape, [self.rewrite.whole(x)], (*x.shape, 1) if x.shape else ())

    def _large(self, node: Node, place: Place) -> Node:
        build, op = self.build, node.op
        if op is P.Matmul:
            return self._product(node, place)
        operands = list(self._operands(node, place))
        if op is P.Exp:
            value = _exp(build, operands[0])
        elif op.kind is Kind.POINTWISE:
            value = build(op, operands, *node.params)
        elif op is P.Scatter:
            value = self._scatter(node, place, operands)
        elif op is P.Cat:
            value = self._cat(node, place, operands)
        elif op is P.Slice and node.dim == place.column:
            value = build(op, operands, 1, node.start, node.length, node.step)
        else:
            (value,) = operands
        return build(P.Expand, [value], (self.length, node.shape[place.column]))

    def _product(self, node: Node, place: Place) -> Node:
        rows, weight = map(self._matrix, node.inputs)
        if place.column != len(node.shape) - 1:
            rows, weight = self._transposed(weight), self._transposed(rows)
        product = self.build(P.Matmul, [self._rows(rows), weight], *node.params)
        self.rewrite.products.add(product)
        return product

    def _operands(self, node: Node, place: Place) -> Iterator[Node]:
        large, is_usual = operand_places(node, place) or {}, self.loss.lies_at(node, place)
        places = [large.get(x, place) for x in node.inputs]
        if node.op is P.Cat and node.dim != place.column:
            places = list(piece_places(node, place.column))
        whole_indices = node.op is P.Scatter and not is_by_rows(node, place.column)
        for x, own in zip(node.inputs[: 1 if whole_indices else None], places):
            if is_usual and self.loss.lies_at(x, own) and x in self.values:
                yield self.values[x]
            elif is_usual and x not in large and (value := self._at_hand(x, node)):
                yield value
            elif x in large and x.op is not P.Matmul and operand_places(x, own) is not None:
                yield self._large(x, own)  # such as one-hot labels, in their second use
            else:
                shape = x.shape if x in large or node.op is P.Cat else node.shape
                yield self._cut(self.rewrite.whole(x), shape, own)

    def _matrix(self, x: Node) -> Node:
        return self.build(P.Reshape, [self.rewrite.whole(x)], x.shape[-2:])

    def _transposed(self, x: Node) -> Node:
        return self.build(P.Permute, [x], (1, 0))

    def _rows(self, x: Node) -> Node:
        return self.build.narrow(x, 0, self.start, self.length)

    def _cut(self, x: Node, shape: Shape, place: Place) -> Node:
        """The rows of a whole value that broadcasts to `shape` in all but its columns."""
        build, column = self.build, place.column
        if not x.shape:
            return x
        width = padded(x.shape, len(shape))[column]
        if same(x.numel, width) or x.op is P.Full:
            row = x if same(x.numel, width) else build(P.Full, (), (width,), x.dtype, x.fill_value)
            return build(P.Reshape, [row], (1, width))
        x = build(P.Expand, [x], with_size(shape, column, width))
        x = build(P.Permute, [x], _column_last(shape, column))
        x = build(P.Reshape, [x], (math.prod(x.shape[:-1]), width))
        if place.part is None:
            return self._rows(x)
        return build(P.Gather, [x, self._in_part(place.part)[0]], (None, 1), (self.length, width))

    def _in_part(self, part: RowRange) -> tuple[Node, Node]:
        """For each row: the number in the part of the nearest that is in it, and if that is itself."""
        build, number = self.build, self._number
        offset = build(P.Sub, [build(P.Iota, (), (part.size, 1)), number(part.start)])
        nearest = build(P.Minimum, [build(P.Maximum, [offset, number(0)]), number(part.length - 1)])
        row = build(P.Mul, [build(P.Iota, (), (part.outer, 1, 1)), number(part.length)])
        row = build(P.Mul, [build(P.Add, [row, nearest]), number(part.inner)])
        row = build(P.Add, [row, build(P.Iota, (), (part.inner,))])
        inside = build(P.Expand, [build(P.Equal, [offset, nearest])], part[:3])
        row, inside = (
            self._rows(build(P.Reshape, [x], (self.loss.rows, 1))) for x in (row, inside)
        )
        return row, inside

    def _number(self, value: int) -> Node:
        return self.build.constant(value, int64)

    def _cat(self, node: Node, place: Place, pieces: list[Node]) -> Node:
        build = self.build
        if node.dim == place.column:
            shapes = [(self.length, x.shape[place.column]) for x in node.inputs]
            return build(P.Cat, [build(P.Expand, [x], s) for x, s in zip(pieces, shapes)], 1)
        value = pieces[0]
        for piece, (_, part) in list(zip(pieces, piece_places(node, place.column)))[1:]:
            assert part is not None
            value = build(P.Where, [self._in_part(part)[1], piece, value])
        return value

    def _looked_up(self, node: Node, place: Place) -> tuple[Node, Node, Node]:
        """For each place that the node looks up: its row in this chunk, its column, and
        whether it is in this chunk at all."""
        build = self.build
        row, column = (self._stepped if node.op is P.Slice else self._indexed)(node, place)
        row = build(P.Sub, [row, self._number(self.start)])
        nearest = build(P.Maximum, [row, self._number(0)])
        nearest = build(P.Minimum, [nearest, self._number(self.length - 1)])
        return nearest, column, build(P.Equal, [row, nearest])

    def _stepped(self, node: Node, place: Place) -> Sequence[Node]:
        build, start, step = self.build, node.start, node.step
        flat = build(P.Mul, [build(P.Iota, (), node.shape), self._number(step)])
        flat = build(P.Add, [flat, self._number(start)])
        width = self._number(self.loss.exits[node].shape[1])
        major, minor = (build(op, [flat, width]) for op in (P.Quotient, P.Fmod))
        return (major, minor) if place.column else (minor, major)

    def _indexed(self, node: Node, place: Place) -> Sequence[Node]:
        build, shape = self.build, node.inputs[0].shape
        first, found = (1, node.shape) if node.op is P.Gather else (2, node.inputs[1].shape)
        rows = build(P.Iota, (), (self.loss.rows,))
        rows = rows if place.part is None else _rows_of_part(build, rows, place.part)
        rows = build(P.Reshape, [rows], with_size(shape, place.column, 1))
        columns = build(P.Iota, (), with_size((1,) * len(shape), place.column, shape[place.column]))
        indices = list(map(self.rewrite.whole, node.inputs[first:]))
        return [
            build(P.Gather, [build(P.Expand, [table], shape), *indices], node.axes, found)
            for table in (rows, columns)
        ]

    def _scatter(self, node: Node, place: Place, operands: list[Node]) -> Node:
        build, reduction = self.build, node.reduction
        base = build(P.Expand, operands[:1], (self.length, node.shape[place.column]))
        if is_by_rows(node, place.column):
            shape = self.length, node.inputs[1].shape[place.column]
            values, index = (build(P.Expand, [x], shape) for x in operands[1:])
            return build(P.Scatter, [base, values, index], (0, None), reduction)
        row, column, here = self._looked_up(node, place)
        values = self.rewrite.whole(node.inputs[1])
        along = node.axes[place.column]
        if along is not None and same_shape(
            (values.numel, values.shape[along]), base.shape[1:] * 2
        ):
            # One value for each column: a comparison, which fuses.
            row, here, values = (build(P.Reshape, [x], base.shape[1:]) for x in (row, here, values))
            row = build(P.Where, [here, row, self._number(-1)])
            chosen = build(P.Equal, [build(P.Iota, (), (self.length, 1)), row])
            return build(P.Where, [chosen, build(P.Add, [base, values]), base])
        values = build(P.Where, [here, values, build.constant(0, node.dtype)])
        return build(P.Scatter, [base, values, row, column], (None, None), reduction)

    def piece(self, node: Node, before: Node | None = None) -> Node:
        """This chunk's rows of an exit, or all of it so far."""
        build, large = self.build, self.loss.exits[node]
        place, x = self.loss.places[large], self.values[large]
        is_total = adds_up(node, large, place.column)
        if node.op is P.Matmul:
            first = node.inputs[0] is large
            other = self._matrix(node.inputs[first])
            if is_total:
                other = build.narrow(other, int(not first), self.start, self.length)
            x = self._transposed(x) if first == is_total else x
            value = build(P.Matmul, [x, other] if first else [other, x], *node.params)
            if is_total and before is not None:
                return self._so_far(build(P.Add, [before, value]))
            return value
        if node.op.kind is Kind.REDUCE:
            value = self._reduced(node, x, place, before if is_total else None)
        elif node.op is P.Slice and not is_total:
            value = build(Realize, [build(P.Slice, [x], 1, node.start, node.length, node.step)])
        elif is_total:
            row, column, here = self._looked_up(node, place)
            value = build(P.Gather, [x, row, column], (None, None), node.shape)
            value = value if before is None else build(P.Where, [here, value, before])
            return self._so_far(value)
        else:
            value = self._gathered(node, x, place)
        if node in self.loss.per_row:
            self.values[node] = build.cast(value, node.dtype)
        return value

    def _reduced(self, node: Node, x: Node, place: Place, before: Node | None) -> Node:
        """One chunk's part of a reduction.

        Half types stay wide until all the chunks are in, so they are rounded once.
        """
        build = self.build
        x = build.cast(x, x.dtype.wide) if x.dtype.is_half else x
        if place.column in node.dims:
            return build(node.op, [x], (1,))
        if place.part is not None:
            neutral = build.constant(P.identity(node.op, x.dtype), x.dtype)
            x = build(P.Where, [self._in_part(place.part)[1], x, neutral])
        value = build(node.op, [x], (0,))
        value = value if before is None else build(P.COMBINE[node.op], [before, value])
        return self._so_far(value)

    def _so_far(self, total: Node) -> Node:
        """A running total, stored before the next chunk.

        Fused with the next chunk's step, it would have every chunk in memory at once.
        """
        return self.build(Realize, [total], "so far")

    def _gathered(self, node: Node, x: Node, place: Place) -> Node:
        build, (table, index) = self.build, node.inputs
        index = self._at_hand(index, node) or self._cut(
            self.rewrite.whole(index), table.shape, place
        )
        shape = self.length, node.shape[place.column]
        if not (self.loss.has_gradients() and same(shape[1], 1) and x.dtype.kind == FLOAT):
            return build(Realize, [build(P.Gather, [x, index], (0, None), shape)])
        # A kernel that reads its row only in order can write the gradient over it.
        chosen = build(P.Equal, [build(P.Iota, (), x.shape[1:]), index])
        return build(P.Sum, [build(P.Where, [chosen, x, build.constant(0, x.dtype)])], (1,))
