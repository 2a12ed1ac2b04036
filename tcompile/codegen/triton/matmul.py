"""Batched matmuls of one left operand, and their epilogue, as Triton."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import float32
from ...ir.routines import is_aligned
from ...ir.sym import ceil_div, divide, hint, same
from ...machine.options import CompileOptions
from ...machine.tiling import SMALLEST_SIDE, MatmulTile, Tiling
from ...runtime.plan import Launch, Rival
from ...runtime.triton.function import TritonFunction
from ...schedule.kernel import Store, Write
from ...schedule.tiled import Matrix, Tiled
from ..arguments import Names
from . import descriptors, scalar
from .tiled import Side, TilePrinter, head_of
from .values import Scope

GROUP = 8  # tiles of rows that run together, so that they meet the same columns in the L2 cache
MOST_RIVALS = 5  # other tiles, for tuning


class Form(NamedTuple):
    """One way to print a matmul."""

    tile: MatmulTile
    halved: bool = False  # whether the epilogue takes half of the tile at a time
    looped: bool = False  # whether a program takes many tiles, so that any grid will do
    described: bool = False  # whether it loads through tensor descriptors. It is looped too.


def generate(tiled: Tiled, options: CompileOptions, names: Names = None) -> Launch:
    tiling = _tiling(tiled, options)

    def form_for(tile: MatmulTile) -> Form:
        described = tiling.repays_descriptors(tile) and descriptors.can_describe(tiled)
        return Form(tile, looped=described, described=described)

    first = form_for(tiling.best)
    chosen = _launch(tiled, options, names, tiling, first)
    if options.tunes:
        # It also tries the tiles that may spill. Timing shows whether they do.
        tiles = [x for x in replace(tiling, is_crowded=False).ranked if x != first.tile]
        forms = dict.fromkeys([first, Form(first.tile), *map(form_for, tiles[:MOST_RIVALS])])
        others = (_launch(tiled, options, None, tiling, form) for form in [*forms][1:])
        chosen.rivals = [
            Rival(x.code_as(TritonFunction), x.scalars, range(len(tiled.buffers))) for x in others
        ]
    return chosen


def _launch(
    tiled: Tiled, options: CompileOptions, names: Names, tiling: Tiling, first: Form
) -> Launch:
    head, forms = head_of(tiled, names), dict.fromkeys(forms_from(tiled, tiling, first))
    bodies = {form: MatmulPrinter(tiled, head, options, tiling, form).program() for form in forms}
    functions = []
    for form, body in bodies.items():
        function = head.function(body, form.tile.warps, form.tile.stages)
        functions.append(
            descriptors.with_needs(function, tiled, head) if form.described else function
        )
    code = replace(functions[0], alternatives=tuple(functions[1:]))
    programs = tiling.count(first.tile)
    if first.looped:
        programs = (
            min(programs, options.chip.units) if isinstance(programs, int) else options.chip.units
        )
    return Launch(tiled.name, "triton", code, (programs, *head.scalars.values), tiled.work())


def _tiling(tiled: Tiled, options: CompileOptions) -> Tiling:
    first, kernel = tiled.products[0], tiled.kernel
    operands = [x for each in tiled.products for x in (each.left, each.right)]
    # A bias is one row. Other operands of the epilogue take as many registers as the product.
    has_tiles = any(load.axes & ~kernel.column_axes for load in tiled.loads())
    has_work = len(tiled.stores) > len(tiled.products) or kernel.chunk is not None
    return Tiling(
        options.chip,
        first.left.buffer.dtype,
        options.settings.matmul_tf32,
        math.prod(axis.extent for axis in tiled.batch if axis is not tiled.piece),
        tiled.height,
        first.depth,
        tiled.column.extent,
        len(tiled.products),
        tiled.pieces,
        kernel.chunk.extent if kernel.chunk else 1,
        is_crowded=has_tiles or has_work or not all(map(_has_aligned_lines, operands)),
    )


def _has_aligned_lines(matrix: Matrix) -> bool:
    """Whether its rows, or else its columns, can be copied 16 bytes at a time, in this call."""
    along, across = sorted(map(hint, matrix.strides))
    starts = across, matrix.start.offset, *matrix.start.terms.values()
    return along == 1 and all(is_aligned(hint(n), matrix.buffer.dtype) for n in starts)


def forms_from(tiled: Tiled, tiling: Tiling, first: Form) -> Iterator[Form]:
    """The forms to try in turn: `first`, and then others for the same grid.

    Each needs fewer registers or less shared memory than the one before.
    """
    tile = first.tile
    # An epilogue's operands need registers, and beside descriptors' stages it needs shared memory.
    halves = tile.block_n > SMALLEST_SIDE and (len(tiled.kernel.loads) > 1 or first.described)
    halvings = (False, True) if halves else (False,)
    if tiling.is_largest(tile):
        yield from (first._replace(halved=halved) for halved in halvings)
        tile = next(each for each in tiling.ranked if not tiling.is_largest(each))
        first = first._replace(tile=tile, looped=True)
    if first.described:
        yield from (first._replace(halved=halved) for halved in halvings)
        first = first._replace(described=False)
    # Operands that cannot be copied 16 bytes at a time pass through registers, and may not fit.
    shallower = tile._replace(block_k=max(tile.block_k // 2, SMALLEST_SIDE))
    for each in (tile, shallower, tile._replace(block_k=SMALLEST_SIDE, warps=8)):
        yield from (first._replace(tile=each, halved=halved) for halved in halvings)


class MatmulPrinter(TilePrinter):
    """Prints one program of a matmul in one `Form`: a tile's products, and their epilogue."""

    def __init__(
        self, tiled: Tiled, head: scalar.Head, options: CompileOptions, tiling: Tiling, form: Form
    ) -> None:
        self.block_m, self.block_n, self.block_k, *_ = form.tile
        super().__init__(tiled, head, options, self.block_m, self.block_n)
        self.tiling, self.form = tiling, form
        self.is_batched = not same(math.prod(axis.extent for axis in tiled.batch), 1)

    def program(self) -> str:
        first = f"tl.program_id(0){self.widen}"
        if not self.form.looped:
            self._one_tile(first)
            return self.out.text()
        numbers = f"{first}, {self.end(self.tiling.count(self.form.tile))}, tl.num_programs(0)"
        if self.form.described:
            self._described_tiles(numbers)
        else:
            with self.out.block(f"for number in range({numbers})"):
                self._one_tile("number")
        return self.out.text()

    def _one_tile(self, number: str) -> None:
        self._choose_tile(number)
        self._positions()
        self._finish(self._multiply())

    def _described_tiles(self, numbers: str) -> None:
        """Print the loop over a program's tiles, which loads through tensor descriptors.

        Flattened, the two loops are one pipeline: the next tile loads during an epilogue.
        """
        out, block_k, piece = self.out, self.block_k, self.tiled.piece
        blocks = descriptors.make(self.tiled, self.values, self.form.tile)
        out("# A second counter: Triton cannot pipeline a value that loads and epilogue share.")
        out("finished = tl.program_id(0) - tl.num_programs(0)")
        with out.block(f"for number in tl.range({numbers}, flatten=True)"):
            self._choose_tile("number")
            totals, each = self._zeros(), self.size(self.tiling.piece_depth)
            start = f"{piece.name} * {each} + start" if piece else "start"
            with out.block(f"for start in range(0, {each}, {block_k})"):
                self.assign("left", blocks[0].load("top", start))
                for right, total in zip(blocks[1:], totals):
                    self.assign("right", right.load(start, f"tile // height * {self.block_n}"))
                    self.assign(total, self.dot(self.tiling.dtype, "left", "right", total))
            out("finished += tl.num_programs(0)")
            self._choose_tile("finished")
            self._positions()
            self._finish(totals)

    def _finish(self, totals: list[str]) -> None:
        if self.is_batched:
            self.out(f"row += batch * {self.size(self.tiled.height)}")
        if len(self.kernel.rows) > 1:
            self.values.name_axes(self.kernel.rows, "row")
        if self.form.halved:
            self._in_halves(totals)
        else:
            self._epilogue(totals)

    def _in_halves(self, totals: list[str]) -> None:
        whole, self.block_n = self.block_n, self.block_n // 2
        for total in totals:
            pairs = f"tl.reshape({total}, ({self.block_m}, 2, {self.block_n}))"
            self.assign(f"{total}_halves", f"tl.split(tl.permute({pairs}, (0, 2, 1)))")
        with self.out.block("for half in tl.static_range(2)"):
            self._columns(f"tile // height * {whole} + half * {self.block_n}")
            self._epilogue([f"{total}_halves[half]" for total in totals])

    def _epilogue(self, totals: list[str]) -> None:
        products, stores = self.tiled.products, self.tiled.stores
        scope: Scope = {
            p.load: scalar.to_store(total, p.load.dtype, float32)
            for p, total in zip(products, totals)
        }
        self.values.define([expr for store in stores for expr in store.needs()], scope)
        if any(store.write is Write.IN_PLACE for store in stores):
            self.out("tl.debug_barrier()  # another thread may be the one that reads an element")
        for store in stores:
            if store.write is Write.PARTIAL:
                self._store_partial(store, scope)
            else:
                self.store(store, scope[store.value], scope, self.in_tile)

    def _choose_tile(self, number: str) -> None:
        out, size, tiled = self.out, self.size, self.tiled
        down = ceil_div(tiled.height, self.block_m)
        across = ceil_div(tiled.column.extent, self.block_n)
        out(f"tile = {number}")
        if self.is_batched:
            out(f"batch, tile = tile // {size(down * across)}, tile % {size(down * across)}")
            self.values.name_axes(tiled.batch, "batch")
        out(
            f"top = tile // {size(GROUP * across)} * {GROUP}  # of a group that shares the L2 cache"
        )
        out(f"height = tl.minimum({size(down)} - top, {GROUP})")
        out(f"tile %= {size(GROUP * across)}")
        out(f"top = (top + tile % height) * {self.block_m}")

    def _positions(self) -> None:
        self.out(f"row = top + tl.arange(0, {self.block_m})[:, None]")
        if self.in_rows:
            self.assign(self.in_rows, f"row < {self.size(self.tiled.height)}")
        self._columns(f"tile // height * {self.block_n}")

    def _columns(self, first: str) -> None:
        self.out(f"column = {first} + tl.arange(0, {self.block_n})[None, :]")
        if self.in_columns:
            self.assign(self.in_columns, f"column < {self.size(self.tiled.column.extent)}")

    def _zeros(self) -> list[str]:
        zeros = f"tl.zeros(({self.block_m}, {self.block_n}), tl.float32)"
        return [self.assign(f"product{n}", zeros) for n in range(len(self.tiled.products))]

    def _multiply(self) -> list[str]:
        products, block_k = self.tiled.products, self.block_k
        first, totals = products[0], self._zeros()
        with self.out.block(f"for start in range({self._inner_range(first.depth)}, {block_k})"):
            self.assign("k", f"start + tl.arange(0, {block_k}){self.widen}")
            across, down = (
                self.side(k, first.depth, block_k) for k in ("k[None, :]", "k[:, None]")
            )
            self.load("left", first.left, Side("row", self.in_rows), across)
            for each, total in zip(products, totals):
                self.load("right", each.right, down, Side("column", self.in_columns))
                self.assign(total, self.dot(each.left.buffer.dtype, "left", "right", total))
        return totals

    def _inner_range(self, depth: int) -> str:
        piece, each = self.tiled.piece, self.tiling.piece_depth
        if piece is None:
            return f"0, {self.end(depth)}"
        self.assign("first", f"{piece.name} * {self.size(each)}")
        if same(each * piece.extent, depth):
            return f"first, first + {self.size(each)}"
        return f"first, tl.minimum(first + {self.size(each)}, {self.size(depth)})"

    def _store_partial(self, store: Store, scope: Scope) -> None:
        """Print the store of a column reduction. The tile has a whole number of chunks of rows."""
        assert self.kernel.chunk is not None and store.reduction is not None
        rows, dtype, term = self.kernel.chunk.extent, store.buffer.dtype, scope[store.value]
        chunks = self.block_m // rows
        if self.in_rows:
            neutral = scalar.constant(P.identity(store.reduction, dtype), dtype, self.size)
            term = f"tl.where(in_rows, {term}, {neutral})"
        term = f"tl.broadcast_to({term}, ({self.block_m}, {self.block_n}))"
        by_chunk = self.assign(
            "by_chunk", f"tl.reshape({term}, ({chunks}, {rows}, {self.block_n}))"
        )
        self.assign("chunk", f"top // {rows} + tl.arange(0, {chunks})[:, None]")
        masks = [self.in_columns]
        if chunks > 1 and divide(self.tiled.height, self.block_m) is None:
            masks.append(f"(chunk * {rows} < {self.size(self.tiled.height)})")
        total = scalar.reduce(store.reduction, dtype, by_chunk, 1)
        self.store(store, f"({total})", scope, " & ".join(filter(None, masks)) or None)
