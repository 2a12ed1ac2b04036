"""A launch of the packed matmul in `runtime/cpu/c/matmul.c`."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from ...ir.dtypes import DType, float32
from ...ir.graph import Node, operand_bytes, strided
from ...ir.sym import ceil_div, hint, same
from ...machine.chips import Chip
from ...machine.costs import Work
from ...machine.processor import Processor
from ...runtime.cpu.toolchain import CFunction, bundled
from ...runtime.plan import Launch

WIDEST_PANEL = 32  # columns; a range of them begins at a multiple
PARALLEL_PRODUCTS = 1 << 18  # fewer multiplications than this are not worth a second thread


@cache
def tile_library(file: str, dtype: DType, processor: Processor, *flags: str) -> CFunction:
    """One of the bundled files that include `tiles.h`."""
    kind = f"-DT={'float' if dtype is float32 else 'double'}"
    # On ARM, GCC would move a tile's loads so early that its sums no longer fit the registers.
    flags = kind, "-ffp-contract=fast", "-fno-schedule-insns", *processor.flags, *flags
    return CFunction(bundled(file), flags, alone=True)


def library(dtype: DType, processor: Processor) -> CFunction:
    return tile_library("matmul.c", dtype, processor, f"-DBLOCK_BYTES={processor.block_bytes}")


class Shares(NamedTuple):
    """How threads share a product. One side is cut into strips, of which each thread takes a run.
    With many threads the other side is cut too, into a few parts."""

    by_columns: bool  # whether the strips are of columns, or of rows
    strip: int
    strips: int
    parts: int
    part: int  # its length

    @property
    def units(self) -> int:
        """The number of units of work for each matrix."""
        return self.parts * self.strips


def share_out(
    matrices: int, rows: int, columns: int, row_strip: int, packs_rows: bool, chip: Chip
) -> Shares:
    """Divide a matmul among the threads.

    Each thread packs its columns of B. It reads its rows of A, which is cheaper unless it
    `packs_rows` too. A range of rows begins at a multiple of `row_strip`.
    """
    m = hint(rows)
    n = hint(columns)
    column_cost = 1 if packs_rows else 4
    by_columns = n * column_cost >= m and n > WIDEST_PANEL
    length, other = (columns, rows) if by_columns else (rows, columns)
    strip, step = (WIDEST_PANEL, row_strip) if by_columns else (row_strip, WIDEST_PANEL)
    strips = ceil_div(length, strip)

    def part_length(parts: int, size: int) -> int:
        return ceil_div(size, parts * step) * step

    def cost(parts: int) -> float:
        """The busiest thread's multiplications for each step of the inner size."""
        taken = ceil_div(hint(matrices) * parts * hint(strips), chip.units)
        runs, wide = ceil_div(taken, hint(strips)), part_length(parts, hint(other))
        along, across = taken * strip, runs * wide
        read_rows, packed_columns = (across, along) if by_columns else (along, across)
        return along * wide + chip.processor.lanes * (read_rows / column_cost + packed_columns)

    parts = min(range(1, min(chip.units, ceil_div(hint(other), step)) + 1), key=cost)
    return Shares(by_columns, strip, strips, parts, part_length(parts, other))


def generate(node: Node, chip: Chip) -> Launch:
    *batch, m, n = node.shape
    depth, processor = node.inputs[0].shape[-1], chip.processor
    a, b = map(strided, node.inputs)
    assert a is not None and b is not None
    shares = share_out(math.prod(batch), m, n, processor.tile_rows, not same(a[0][-1], 1), chip)
    units, products = math.prod(batch) * shares.units, node.numel * depth
    grain = units if isinstance(products, int) and products < PARALLEL_PRODUCTS else 0
    scratch = processor.block_bytes * 257 // 256  # panels are padded by a row
    scalars = [units, grain, scratch, m, n, depth]
    scalars += [int(shares.by_columns), shares.strip, shares.parts, shares.part]
    scalars += [a[1], *a[0][-2:], b[1], *b[0][-2:], len(batch)]
    scalars += [number for dim in zip(batch, a[0], b[0]) for number in dim]
    work = Work(operand_bytes(node), hint(node.nbytes), 2 * hint(products), node.dtype)
    return Launch("matmul", "library", library(node.dtype, processor), tuple(scalars), work)
