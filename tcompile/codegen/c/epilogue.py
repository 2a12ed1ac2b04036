"""Matmuls with an epilogue as C: it runs on each block of products while that is in the cache."""

from __future__ import annotations

import math

from ...ir.sym import ceil_div, hint
from ...runtime.plan import Launch
from ...schedule.kernel import Store, Write
from ...schedule.tiled import Product, Tiled
from .matmul import SHARE_COLUMNS, SHARE_ROWS
from .tiled import TilePrinter, padded

HEIGHT, WIDTH = 96, 256
PACKED = 48 << 10  # elements of the right operands that stay in the second cache beside the rest


def generate(tiled: Tiled) -> Launch:
    return EpiloguePrinter(tiled).launch()


def _homes(tiled: Tiled) -> dict[Product, Store]:
    """Results that a product can wait in. The matmul's arithmetic then hides their cache misses."""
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
    height = HEIGHT  # the most rows of a block

    def __init__(self, tiled: Tiled) -> None:
        self.homes = _homes(tiled)
        super().__init__(tiled)
        there = [store for each, store in self.homes.items() if store.value is each.load]
        for sweep in self.schedule.passes:
            sweep.stores = [store for store in sweep.stores if store not in there]

    def launch(self) -> Launch:
        tiled, out, size, chunk = self.tiled, self.out, self.size, self.kernel.chunk
        rows, columns = tiled.height, tiled.column.extent
        self.width = padded(min(PACKED // hint(sum(tiled.depths)), WIDTH, hint(columns)) or 1)
        by_columns = 4 * hint(columns) >= hint(rows) and hint(columns) > SHARE_COLUMNS
        strip = SHARE_COLUMNS if by_columns else chunk.extent if chunk else SHARE_ROWS
        length = columns if by_columns else rows
        strips = ceil_div(length, strip)
        with out.block("for (i64 unit = begin, count; unit < end; unit += count)"):
            self.name_axes(tiled.batch, f"unit / {size(strips)}")
            out(f"const i64 strip = unit % {size(strips)};")
            out(f"count = least(end - unit, {size(strips)} - strip);")
            share = f"strip * {strip}", f"least((strip + count) * {strip}, {size(length)})"
            top, bottom = ("0", size(rows)) if by_columns else share
            left, right = share if by_columns else ("0", size(columns))
            first, last = self.first, self.last
            with out.block(
                f"for (i64 {first} = {left}; {first} < {right}; {first} += {self.width})"
            ):
                out(f"const i64 {last} = least({first} + {self.width}, {right});")
                out(f"const i64 width = {last} - {first};")
                self._pack()
                with out.block(f"for (i64 top = {top}; top < {bottom}; top += {HEIGHT})"):
                    out(f"const i64 height = least({HEIGHT}, {bottom} - top);")
                    self._block(f"unit / {size(strips)} * {size(rows)}" if tiled.batch else None)
        return self.finish(math.prod(axis.extent for axis in tiled.batch) * strips, 0)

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
                name = self.body.buffers[each.load.params[0]] = f"product{number}"
                out(f"const {each.load.dtype.short} *{name} = {lines[number]};")
            if chunk:
                out(f"const i64 chunk = row / {chunk.extent};")
                with out.block(f"if (row % {chunk.extent} == 0)"):
                    self._column_loops(self._clear_partials)
            self._row()
