"""Attention as C. A thread holds the scores of a block of whole rows, which stay in its cache.

So no softmax is done online, and one launch serves a whole backward.
"""

from __future__ import annotations

import math
from contextlib import ExitStack

from ...machine.chips import Chip
from ...runtime.plan import Launch
from ...schedule.kernel import Store, Write
from ...schedule.tiled import Contraction, Tiled
from .body import Names
from .matmul import WIDEST_PANEL
from .tiled import TilePrinter, padded

HEIGHT = 48


def generate(tiled: Tiled, chip: Chip) -> Launch:
    for contraction in tiled.contractions:  # stored last, it can take the place of a product
        contraction.store.write = Write.IN_PLACE
    return _Printer(tiled, chip).launch()


class _Printer(TilePrinter):
    """Prints one launch of an attention. A unit of work is a thread's share of a matrix's rows."""

    def launch(self) -> Launch:
        tiled, out = self.tiled, self.out
        assert tiled.part is not None
        self.columns = tiled.column.extent
        self.pitch = padded(self.columns) + 16  # or the rows would share their cache sets
        self._reserve_tiles()
        self.matrices = [store for store in tiled.stores if not store.per_row]
        summed = [a for a in tiled.batch if any(a not in s.address.terms for s in self.matrices)]
        shared_out = [*(axis for axis in tiled.batch if axis not in summed), tiled.part]
        with out.block("for (i64 unit = begin; unit < end; unit++)"), ExitStack() as loops:
            self.name_axes(shared_out, "unit")
            for axis in summed:
                loops.enter_context(out.block(self._loop(axis)))
            self._pack()
            step = HEIGHT * tiled.part.extent
            rows = self.size(tiled.height)
            with out.block(f"for (i64 top = part * {HEIGHT}; top < {rows}; top += {step})"):
                out(f"const i64 height = least({HEIGHT}, {rows} - top);")
                self._block()
        return self.finish(math.prod(axis.extent for axis in shared_out), 1)

    def _reserve_tiles(self) -> None:
        tiled, names, count = self.tiled, self.body.buffers, HEIGHT * self.pitch
        self.tiles = {f"scores{n}": p.load.dtype for n, p in enumerate(tiled.products)}
        names |= {p.load.buffer: name for p, name in zip(tiled.products, self.tiles)}
        free = dict(self.tiles)
        for store in dict.fromkeys(contraction.store for contraction in tiled.contractions):
            fitting = (name for name, dtype in free.items() if dtype is store.buffer.dtype)
            name = names[store.buffer] = next(fitting, f"scores{len(self.tiles)}")
            free.pop(name, None)
            self.tiles[name] = store.buffer.dtype
        for name, dtype in self.tiles.items():
            self.reserve(f"{name}_tile", dtype, count)

    def _pack(self) -> None:
        """Print the packing of the operands that all blocks of rows share.

        It also clears the results that those blocks add to.
        """
        for number, product in enumerate(self.tiled.products):
            dtype, shape = product.load.dtype, (product.depth, self.columns)
            packed = self.reserve_packed(f"keys{number}", dtype, *shape)
            self.call(dtype, "pack", packed, self.at(product.right), *product.right.strides, *shape)
        for number, each in enumerate(self.tiled.contractions):
            dtype = each.store.buffer.dtype
            depth = HEIGHT if each.down else self.columns
            packed = self.reserve_packed(f"values{number}", dtype, depth, each.width)
            if each.down:
                self._clear(
                    self.at(each.result), self.size(self.columns * each.width * dtype.itemsize)
                )
            else:
                operand = self.at(each.operand), *each.operand.strides
                self.call(dtype, "pack", packed, *operand, depth, each.width)

    def _clear(self, pointer: str, nbytes: str) -> None:
        self.out(f"__builtin_memset({pointer}, 0, {nbytes});")

    def _each_row(self) -> str:
        row = self.kernel.rows[-1].name
        return f"for (i64 {row} = top; {row} < top + height; {row}++)"

    def _block(self) -> None:
        tiled, out, first = self.tiled, self.out, self.first
        self._live_columns()
        for number, product in enumerate(tiled.products):
            tile = f"{self.body.buffers[product.load.buffer]}_tile + {first}"
            keys = f"PANEL(keys{number}, {first}, {self.size(product.depth)})", product.depth
            queries = self.at(product.left, "top"), *product.left.strides
            sizes = "height", "live", product.depth
            self.call(product.load.dtype, "multiply", tile, self.pitch, *queries, *keys, *sizes, 0)
        with out.block(self._each_row()):
            for name, dtype in self.tiles.items():
                offset = f"({self.kernel.rows[-1].name} - top) * {self.size(self.pitch)}"
                out(f"{dtype.short} *{name} = {name}_tile + {offset};")
            for store in self.matrices:
                self._clear_row(store)
            self._row()
        for number, contraction in enumerate(tiled.contractions):
            self._contract(contraction, f"values{number}")

    def _live_columns(self) -> None:
        out, first, last = self.out, self.first, self.last
        tiled, columns = self.tiled, self.size(self.columns)
        if not tiled.skips:
            out(f"const i64 {first} = 0, {last} = {columns};")
        else:
            out(f"i64 {first} = {columns}, {last} = 0;")
            if tiled.band is not None:
                low, high = tiled.band
                out(f"{first} = {0 if low is None else f'-least(0, {-low} - top)'};")
                out(f"{last} = {columns if high is None else f'top + height + {high}'};")
            else:
                with out.block(self._each_row()):
                    names: Names = {}
                    self.body.define(tiled.live, names)
                    begin, end = (f"{names[x]}[0]" for x in tiled.live)
                    out(f"{first} = least({first}, {begin}), {last} = -least(-{last}, -{end});")
            out(f"{first} &= -{WIDEST_PANEL};  /* to the start of a panel */")
            out(
                f"{last} = least(({last} + {WIDEST_PANEL - 1}) & -{WIDEST_PANEL}, {self.size(self.columns)});"
            )
        out(f"const i64 live = {last} - {first};")

    def _clear_row(self, store: Store) -> None:
        """Print zeros into a row: before the first term of a sum, or for the columns that are
        skipped.
        """
        summed = [axis.name for axis in self.tiled.batch if axis not in store.address.terms]
        if summed or self.tiled.skips:
            with self.out.block(f"if (!({' | '.join(summed)}))" if summed else ""):
                self.out(f"const i64 {self.tiled.column.name} = 0;")
                nbytes = self.size(self.columns * store.buffer.dtype.itemsize)
                self._clear(self.body.destination(store, {}), nbytes)

    def _contract(self, each: Contraction, packed: str) -> None:
        """Print the matmul of a block of scores with its other operand.

        One that goes `down` takes the transposed block, and adds to the result of the earlier
        blocks.
        """
        dtype, first = each.store.buffer.dtype, self.first
        tile = f"{self.body.buffers[each.store.buffer]}_tile + {first}"
        if each.down:
            operand = self.at(each.operand, "top"), *each.operand.strides
            self.call(dtype, "pack", packed, *operand, "height", each.width)
            result, sizes = self.at(each.result, first), ("live", each.width, "height")
            self.call(
                dtype,
                "multiply",
                result,
                each.width,
                tile,
                1,
                self.pitch,
                packed,
                "height",
                *sizes,
                1,
            )
        else:
            values = f"{packed} + {first} * PANEL_COLUMNS({packed})", self.columns
            result, sizes = self.at(each.result, "top"), ("height", each.width, "live")
            self.call(
                dtype, "multiply", result, each.width, tile, self.pitch, 1, *values, *sizes, 0
            )
