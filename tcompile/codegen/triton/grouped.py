"""Grouped matmuls of one left operand, and their epilogue, as Triton. See `schedule/grouped.py`."""

from __future__ import annotations

from ...ir.sym import ceil_div
from ...machine.options import CompileOptions
from ...machine.tiling import Tiling
from ...runtime.plan import Launch
from ...schedule.grouped import Grouped
from ..arguments import Names
from . import scalar
from .matmul import GROUP, Form, MatmulPrinter, forms_from
from .tiled import Side, head_of, launch


def generate(tiled: Grouped, options: CompileOptions, names: Names = None) -> Launch:
    tiling, head = _tiling(tiled, options), head_of(tiled, names)
    choices = [
        (_Printer(tiled, head, options, tiling, form).program(), form.tile.warps, form.tile.stages)
        for form in forms_from(tiled, tiling, Form(tiling.best))
    ]
    programs = tiled.tiles_down(tiling.best.block_m) * ceil_div(
        tiled.column.extent, tiling.best.block_n
    )
    return launch(tiled, head, programs, choices)


def _tiling(tiled: Grouped, options: CompileOptions) -> Tiling:
    """The tiling for a batch of groups of the average size. Their masks rule the largest tiles out."""
    groups, first = tiled.group.extent, tiled.products[0]
    return Tiling(
        options.chip,
        first.left.buffer.dtype,
        options.settings.matmul_tf32,
        groups,
        ceil_div(tiled.height, groups) if tiled.cuts_rows else tiled.height,
        tiled.depths[0],
        tiled.column.extent,
        len(tiled.products),
        is_crowded=True,
    )


class _Printer(MatmulPrinter):
    """Prints one program of a grouped matmul, which first finds the group that its tile is in."""

    tiled: Grouped

    def __init__(
        self, tiled: Grouped, head: scalar.Head, options: CompileOptions, tiling: Tiling, form: Form
    ) -> None:
        super().__init__(tiled, head, options, tiling, form)
        self.ends = head.buffers[tiled.ends]
        if tiled.cuts_rows:  # a group may end anywhere
            self.in_rows, self.values.masks["in_rows"] = "in_rows", self.row_axes
            self.in_tile = " & ".join(self.values.masks)

    def program(self) -> str:
        tiled, size = self.tiled, self.size
        self._number_tile()
        if tiled.cuts_rows:
            self._find_rows()
            totals = self._multiply_range("0", "depth")
        else:
            self._find_range()
            totals = self._multiply_range("first", "last")
            self.out(f"row += group * {size(tiled.height)}")
        if len(self.kernel.rows) > 1:
            self.values.name_axes(self.kernel.rows, "row")
        if self.form.halved:
            self._in_halves(totals)
        else:
            self._epilogue(totals)
        return self.out.text()

    def _number_tile(self) -> None:
        """Names the tile's `column`s, and its number `down` all the groups."""
        out, size, tiled = self.out, self.size, self.tiled
        band = size(GROUP * ceil_div(tiled.column.extent, self.block_n))
        out(f"tile = tl.program_id(0){self.widen}")
        out(f"down = tile // {band} * {GROUP}  # of a band that shares the L2 cache")
        out(f"height = tl.minimum({size(tiled.tiles_down(self.block_m))} - down, {GROUP})")
        out(f"tile %= {band}")
        out("down += tile % height")
        self._columns(f"tile // height * {self.block_n}")

    def _find_rows(self) -> None:
        out, size, block_m, ends = self.out, self.size, self.block_m, self.ends
        groups, rows = size(self.tiled.group.extent), size(self.tiled.height)
        out(f"group = find_group({ends}, {groups}, down, {block_m})")
        out(f"first = tl.load({ends} + group - 1, group > 0, other=0){self.widen}")
        out(f"last = tl.load({ends} + group, group < {groups}, other=0){self.widen}")
        out(f"last = tl.where(group < {groups}, last, {rows})")
        out(f"top = first % {block_m} + (down - group) * {block_m}")
        with out.block("if top >= last"):
            out("return")
        out(f"row = top + tl.arange(0, {block_m})[:, None]")
        self.assign("in_rows", "row < last")
        out(f"depth = tl.where(group < {groups}, {self.end(self.tiled.products[0].depth)}, 0)")

    def _find_range(self) -> None:
        out, size, block_m, height = self.out, self.size, self.block_m, self.tiled.height
        each = size(ceil_div(height, block_m))
        out(f"group = down // {each}")
        out(f"first = tl.load({self.ends} + group - 1, group > 0, other=0){self.widen}")
        out(f"last = tl.load({self.ends} + group){self.widen}")
        out(f"row = down % {each} * {block_m} + tl.arange(0, {block_m})[:, None]")
        if self.in_rows:
            self.assign(self.in_rows, f"row < {size(height)}")

    def _multiply_range(self, begin: str, end: str) -> list[str]:
        products, block_k = self.tiled.products, self.block_k
        totals = self._zeros()
        with self.out.block(f"for start in range({begin}, {end}, {block_k})"):
            self.assign("k", f"start + tl.arange(0, {block_k}){self.widen}")
            across, down = (
                self.side(k, products[0].depth, block_k)
                if self.tiled.cuts_rows
                else Side(k, f"({k} < last)")
                for k in ("k[None, :]", "k[:, None]")
            )
            self.load("left", products[0].left, Side("row", self.in_rows), across)
            for each, total in zip(products, totals):
                self.load("right", each.right, down, Side("column", self.in_columns))
                self.assign(total, self.dot(each.left.buffer.dtype, "left", "right", total))
        return totals
