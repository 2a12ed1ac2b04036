"""Matmuls with an epilogue as C: it runs on each block of products while that is in the cache."""

from __future__ import annotations

import math

from ...ir.dtypes import DType
from ...ir.graph import size_hint
from ...ir.sym import hint, same
from ...machine.chips import Chip
from ...runtime.plan import Launch
from ...schedule.kernel import Store, Write
from ...schedule.tiled import Product, Tiled
from .matmul import share_out
from .tiled import TilePrinter, padded

HEIGHT, WIDTH = 96, 256
ROWS_AHEAD = 4


def generate(tiled: Tiled, chip: Chip) -> Launch:
    return EpiloguePrinter(tiled, chip).launch()


def _homes(tiled: Tiled) -> dict[Product, Store]:
    """For each product that can have one, a store whose buffer can also hold its tile.

    The matmul's arithmetic then hides the cache misses on that buffer.
    """
    homes: dict[Product, Store] = {}
    for own in (True, False):
        for each in tiled.products:
            for store in tiled.stores:
                fits = store.address == each.load.index and store.buffer.dtype is each.load.dtype
                is_free = store.write is Write.PLAIN and store not in homes.values()
                if fits and is_free and (store.value is each.load) is own:
                    homes.setdefault(each, store)
    return homes


class EpiloguePrinter(TilePrinter):
    """Prints matmuls that share their left operand, and their epilogue, a block at a time."""

    height = HEIGHT  # the most rows of a block

    def __init__(self, tiled: Tiled, chip: Chip) -> None:
        self.homes = _homes(tiled)
        super().__init__(tiled, chip)
        there = [store for each, store in self.homes.items() if store.value is each.load]
        for sweep in self.schedule.passes:
            sweep.stores = [store for store in sweep.stores if store not in there]

    def launch(self) -> Launch:
        """Print the loops over a thread's blocks of rows and columns, and return the launch."""
        tiled, out, size, chunk = self.tiled, self.out, self.size, self.kernel.chunk
        rows, columns = tiled.height, tiled.column.extent
        # The right operands stay in the second cache, beside a block of products.
        packed = self.chip.processor.block_bytes * 3 // 4 // tiled.products[0].load.dtype.itemsize
        self.width = padded(min(packed // hint(sum(tiled.depths)), WIDTH, hint(columns)) or 1)
        matrices = math.prod(axis.extent for axis in tiled.batch)
        row_strip = chunk.extent if chunk else self.chip.processor.tile_rows
        shares = share_out(matrices, rows, columns, row_strip, False, self.chip)
        strip, strips = shares.strip, size(shares.strips)
        length, other = map(size, (columns, rows) if shares.by_columns else (rows, columns))
        with out.block("for (i64 unit = begin, count; unit < end; unit += count)"):
            matrix = f"unit / {size(shares.units)}"
            self.name_axes(tiled.batch, matrix)
            out(f"const i64 strip = unit % {strips};")
            out(f"count = least(end - unit, {strips} - strip);")
            share = f"strip * {strip}", f"least((strip + count) * {strip}, {length})"
            part = "0", other
            if shares.parts > 1:
                out(f"const i64 part = unit / {strips} % {shares.parts} * {size(shares.part)};")
                part = "part", f"least(part + {size(shares.part)}, {other})"
            (top, bottom), (left, right) = (part, share) if shares.by_columns else (share, part)
            first, last = self.first, self.last
            with out.block(
                f"for (i64 {first} = {left}; {first} < {right}; {first} += {self.width})"
            ):
                out(f"const i64 {last} = least({first} + {self.width}, {right});")
                out(f"const i64 width = {last} - {first};")
                self._pack()
                with out.block(f"for (i64 top = {top}; top < {bottom}; top += {HEIGHT})"):
                    out(f"const i64 height = least({HEIGHT}, {bottom} - top);")
                    self._block(f"{matrix} * {size(rows)}" if tiled.batch else None)
        return self.finish(matrices * shares.units, 0)

    def places_ahead(self) -> list[tuple[DType, str]]:
        """Pointers to prefetch, with those to later rows of the epilogue's large buffers.

        A block's rows are short pieces of memory, which the processor does not foresee.
        """
        body, rows, places = self.body, self.kernel.rows, super().places_ahead()
        accesses = [(x.buffer, x.index, body.source_of(x)) for x in self.kernel.loads if not x.args]
        for store in self.kernel.stores:
            if store.write is Write.PLAIN and store not in self.homes.values():
                accesses.append((store.buffer, store.address, body.destination(store, {})))
        for buffer, index, place in accesses:
            if index is None or not rows:
                continue
            step = index.stride(rows[-1])
            is_large = size_hint(buffer) > self.chip.processor.second_cache
            if (
                is_large
                and step is not None
                and hint(step)
                and same(index.stride(self.tiled.column), 1)
            ):
                places.append((buffer.dtype, f"{place} + {self.size(ROWS_AHEAD * step)}"))
        return places

    def _pack(self) -> None:
        for number, each in enumerate(self.tiled.products):
            packed = self.reserve_packed(f"packed{number}", each.load.dtype, each.depth, self.width)
            right = self.at(each.right, None, self.first), *each.right.strides
            self.call(each.load.dtype, "pack", packed, *right, each.depth, "width")

    def _multiply(self, number: int, each: Product, tile: str, pitch: int) -> None:
        left = self.at(each.left, "top"), *each.left.strides
        sizes = each.depth, "height", "width", each.depth
        self.call(each.load.dtype, "multiply", tile, pitch, *left, f"packed{number}", *sizes, 0)

    def _block(self, rows_before: str | None) -> None:
        """Print one block: each matmul into its tile, and then the epilogue, row by row.

        `rows_before` is the text for the number of rows in the batch's earlier matrices.
        """
        out, products, chunk = self.out, self.tiled.products, self.kernel.chunk
        out(f"const i64 top_row = {f'{rows_before} + ' if rows_before else ''}top;")
        lines = []
        for number, each in enumerate(products):
            tile, pitch = f"tile{number}", self.width + 16  # or the rows would share cache sets
            if each in self.homes:
                pitch, home = self.tiled.column.extent, self.names[self.homes[each].buffer]
                out(
                    f"{each.load.dtype.short} *{tile} = {home} + top_row * {self.size(pitch)} + {self.first};"
                )
            else:
                self.reserve(tile, each.load.dtype, self.height * pitch)
            lines.append(f"{tile} + line * {self.size(pitch)} - {self.first}")
            self._multiply(number, each, tile, pitch)
        with out.block("for (i64 line = 0; line < height; line++)"):
            out("const i64 row = top_row + line;")
            self.name_axes(self.kernel.rows, "row")
            for number, each in enumerate(products):
                name = self.body.buffers[each.load.buffer] = f"product{number}"
                out(f"const {each.load.dtype.short} *{name} = {lines[number]};")
            if chunk:
                out(f"const i64 chunk = row / {chunk.extent};")
                with out.block(f"if (row % {chunk.extent} == 0)"):
                    self._column_loops(self._clear_partials)
            self._row()
