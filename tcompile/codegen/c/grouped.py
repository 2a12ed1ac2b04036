"""Grouped matmuls with an epilogue as C. A unit of work is a tile: see `schedule/grouped.py`."""

from __future__ import annotations

from ...ir.sym import ceil_div, hint
from ...machine.chips import Chip
from ...runtime.plan import Launch
from ...schedule.grouped import Grouped
from ...schedule.tiled import Product
from .epilogue import EpiloguePrinter
from .tiled import padded

TALL = 768  # rows that share the cost of packing the right operand
WIDE, DEEP = 192, 256  # of a packed block, which stays in the second cache


def generate(tiled: Grouped, chip: Chip) -> Launch:
    return _Printer(tiled, chip).launch()


class _Printer(EpiloguePrinter):
    """Prints grouped matmuls and their epilogue. Each tile first finds the group that it is in."""

    tiled: Grouped

    def launch(self) -> Launch:
        tiled, out, size = self.tiled, self.out, self.size
        columns = tiled.column.extent
        self.height = TALL
        self.width = padded(ceil_div(hint(columns), ceil_div(hint(columns), WIDE)))
        strips = ceil_div(columns, self.width)
        self.reserve_packed("packed", tiled.products[0].load.dtype, DEEP, self.width)
        with out.block("for (i64 unit = begin; unit < end; unit++)"):
            out(f"const i64 down = unit / {size(strips)};")
            out(f"const i64 {self.first} = unit % {size(strips)} * {self.width};")
            out(f"const i64 width = least({self.width}, {size(columns)} - {self.first});")
            out(f"const i64 {self.last} = {self.first} + width;")
            if tiled.cuts_rows:
                self._find_rows()
            else:
                self._find_range()
            self._block(None if tiled.cuts_rows else f"group * {size(tiled.height)}")
        return self.finish(tiled.tiles_down(TALL) * strips, 1)

    def _find_rows(self) -> None:
        tiled, out, size = self.tiled, self.out, self.size
        ends, groups = self.names[tiled.ends], size(tiled.group.extent)
        out(f"const i64 group = find_group({ends}, {groups}, down, {TALL});")
        out(f"const i64 top = (group ? {ends}[group - 1] : 0) % {TALL} + (down - group) * {TALL};")
        out(f"const i64 bottom = group < {groups} ? {ends}[group] : {size(tiled.height)};")
        out(f"const i64 height = least({TALL}, bottom - top);")
        out("if (height <= 0) continue;")
        out(f"const i64 first = 0, last = group < {groups} ? {size(tiled.products[0].depth)} : 0;")

    def _find_range(self) -> None:
        tiled, out, size = self.tiled, self.out, self.size
        ends, each = self.names[tiled.ends], size(ceil_div(tiled.height, TALL))
        out(f"const i64 group = down / {each}, top = down % {each} * {TALL};")
        out(f"const i64 height = least({TALL}, {size(tiled.height)} - top);")
        out(f"const i64 first = group ? {ends}[group - 1] : 0, last = {ends}[group];")

    def _multiply(self, number: int, each: Product, tile: str, pitch: int) -> None:
        out, dtype = self.out, each.load.dtype
        with out.block("for (i64 line = 0; first == last && line < height; line++)"):
            out(f"__builtin_memset({tile} + line * {self.size(pitch)}, 0, width * sizeof *{tile});")
        with out.block(f"for (i64 k = first; k < last; k += {DEEP})"):
            out(f"const i64 depth = least({DEEP}, last - k);")
            right = self.at(each.right, "k", self.first), *each.right.strides
            self.call(dtype, "pack", "packed", *right, "depth", "width")
            left = self.at(each.left, "top", "k"), *each.left.strides
            sizes = "depth", "height", "width", "depth"
            self.call(dtype, "multiply", tile, pitch, *left, "packed", *sizes, "k > first")
