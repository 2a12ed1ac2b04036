"""What the C kernels on tiles share: scratch memory, calls of the matmul, and a row's passes."""

from __future__ import annotations

from ...ir.dtypes import DType
from ...ir.sym import ceil_div, same
from ...machine.chips import Chip
from ...runtime.cpu.toolchain import CFunction
from ...runtime.plan import Launch
from ...schedule.index import Index
from ...schedule.kernel import Expr, Kernel
from ...schedule.tiled import Matrix, Tiled
from ..arguments import buffer_names
from ..writer import Writer
from .kernel import Printer
from .matmul import PARALLEL_PRODUCTS, WIDEST_PANEL, library
from .schedule import Schedule


class _TileSchedule(Schedule):
    """The schedule of a kernel on tiles. Vectors run along the range of columns at hand."""

    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        super().__init__(kernel, chip)
        self.streams = self.leaves_the_core = False
        self.blocks = {self.vector: WIDEST_PANEL}

    def _goes_across(self) -> bool:
        return False

    def _choose_tile(self) -> tuple[None, list[Expr]]:
        return None, []


class TilePrinter(Printer):
    """The base of the C printers whose kernels call the matmul, a block at a time."""

    def __init__(self, tiled: Tiled, chip: Chip) -> None:
        for each in tiled.products:  # each row has a pointer to its part of a tile
            each.load.index = Index({tiled.column: 1})
        super().__init__(_TileSchedule(tiled.kernel, chip))
        self.tiled, self.chip, self.names = tiled, chip, buffer_names(tiled)
        self.body.buffers |= self.names
        self.body.starts = dict.fromkeys([*self.body.starts, *self.names], 0)
        self.first, self.last = self._bounds(tiled.column)
        self._scratch = Writer(braces=True)
        self._scratch_bytes = self.schedule.sharing()[2]
        self._libraries: list[DType] = []

    def finish(self, units: int, grain: int) -> Launch:
        tiled, head = self.tiled, Writer(braces=True)
        for number, (buffer, name) in enumerate(self.names.items()):
            const = "" if buffer in tiled.written else "const "
            head(f"{const}{buffer.dtype.short} *{name} = buffers[{number}];")
        self._declare(head)
        for number, dtype in enumerate(self._libraries, len(self.size.values)):
            head(f"const Blocks {dtype.short}_blocks = blocks_of(scalars[{number}]);")
        function = self._function(tiled.name, f"{head.text()}\n{self._scratch.text()}")
        source = f'#include "blocks.h"\n{function}'
        work = tiled.kernel.row_count * tiled.kernel.column_count * sum(tiled.depths)
        grain = units if isinstance(work, int) and work < PARALLEL_PRODUCTS else grain
        scalars = units, grain, self._scratch_bytes, *self.size.values
        called = [library(dtype, self.chip.processor) for dtype in self._libraries]
        code = CFunction(source, self.chip.processor.flags)
        return Launch(tiled.name, "c", code, (*scalars, *called), tiled.work())

    def reserve(self, name: str, dtype: DType, count: int) -> str:
        self._scratch(
            f"{dtype.short} *{name} = (void *)(scratch + {self.size(self._scratch_bytes)});"
        )
        self._scratch_bytes += ceil_div(count * dtype.itemsize, 64) * 64
        return name

    def reserve_packed(self, name: str, dtype: DType, depth: int, columns: int) -> str:
        return self.reserve(name, dtype, (depth + 1) * padded(columns))

    def at(self, matrix: Matrix, row: str | None = None, column: str | None = None) -> str:
        """A pointer to an element."""
        start = self.body.address(matrix.start, {})
        steps = [
            name if same(stride, 1) else f"{name} * {self.size(stride)}"
            for name, stride in zip((row, column), matrix.strides)
            if name
        ]
        offsets = steps if start == "0" else [start, *steps]
        return " + ".join([self.names[matrix.buffer], *offsets])

    def call(self, dtype: DType, function: str, *arguments: int | str) -> None:
        if dtype not in self._libraries:
            self._libraries.append(dtype)
        texts = (x if isinstance(x, str) else self.size(x) for x in arguments)
        self.out(f"{dtype.short}_blocks.{function}({', '.join(texts)});")


def padded(columns: int) -> int:
    return ceil_div(columns, WIDEST_PANEL) * WIDEST_PANEL
