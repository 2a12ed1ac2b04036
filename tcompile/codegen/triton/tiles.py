"""How much of a kernel one Triton program takes on. Nothing is timed, so the choice repeats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...ir import primitives as P
from ...ir.layout import CPU, Meta
from ...ir.sym import divide, fits_a_tile, hint, same
from ...machine.backends import TRAITS
from ...schedule.index import Index
from ...schedule.kernel import Kernel, Write

TILE = 1024  # elements: 128-bit accesses for each thread of four warps, even in half precision
WIDEST_ROW = 8192  # that is held in registers
WIDEST_MIXED = TRAITS["triton"].widest_mixed  # the same, where column reductions are held too
LARGE = 1 << 20  # elements, from which speed counts for more than a short kernel
MANY_ROWS = 512  # enough programs to fill a GPU


@dataclass(frozen=True)
class Tile:
    """The block of a fused kernel's rows and columns that one program works on at a time."""

    block_m: int  # rows
    block_n: int  # columns
    warps: int
    looped: bool  # whether each pass sweeps the row, `block_n` columns at a time


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def exceed_int32(sizes: list[int]) -> bool:
    """Whether an offset up to one of these sizes needs 64 bits.

    For a symbolic size, asking makes the answer a guard. The margin is for a last tile.
    """
    return not all(size < 2**31 - 2**16 for size in sizes)


def needs_int64(kernel: Kernel) -> bool:
    """Whether some offset or count needs 64 bits."""
    sizes = [Meta(b.shape, b.strides, b.dtype, CPU).span() for b in kernel.buffers]
    for expr in kernel.exprs:
        if expr.op is P.Iota and expr.index is not None:
            reach = (abs(stride) * atom.extent for atom, stride in expr.index.terms.items())
            sizes.append(abs(expr.index.offset) + sum(reach))
    return exceed_int32([*sizes, kernel.row_count * kernel.column_count])


def ragged_rows(kernel: Kernel) -> list[Index]:
    """The accesses to long rows that lie end to end, where a row may begin at any alignment."""
    length = hint(kernel.column_count)
    if length % 16 == 0 or length <= WIDEST_ROW or kernel.chunk or kernel.scans:
        return []
    if len(kernel.rows) != 1 or len(kernel.columns) != 1:
        return []

    def without_merged_axes(index: Index) -> Index:
        return Index({a: s for a, s in index.terms.items() if not same(a.extent, 1)}, index.offset)

    dense = Index({kernel.rows[0]: kernel.column_count, kernel.columns[0]: 1})
    return [index for _, index in kernel.accesses() if without_merged_axes(index) == dense]


def aligned_odd_rows(kernel: Kernel) -> set[Index]:
    """The accesses to rows that begin aligned and end anywhere, as those of a padded matrix do.

    Under a mask with an odd bound, Triton moves single elements. So these get two masks: one for
    the whole vectors, and one for the few elements after them.
    """
    length = kernel.column_count
    if not isinstance(length, int) or len(kernel.columns) != 1 or length < TILE // 4:
        return set()
    if hint(kernel.row_count) * length < LARGE:
        return set()

    def is_one(itemsize: int, index: Index) -> bool:
        along = index.terms.get(kernel.columns[0], 0)
        others = [
            s
            for a, s in index.terms.items()
            if a is not kernel.columns[0] and not same(a.extent, 1)
        ]
        begins_aligned = all(divide(n * itemsize, 16) is not None for n in (index.offset, *others))
        return same(along, 1) and begins_aligned and length * itemsize % 16 != 0

    return {index for buffer, index in kernel.accesses() if is_one(buffer.dtype.itemsize, index)}


def tiles(kernel: Kernel) -> Iterator[Tile]:
    """The best tile, then ones that need fewer registers. All make as many programs."""
    tile = _first(kernel)
    yield tile
    # Go on while each thread has more than four elements.
    while tile.block_m * tile.block_n > 4 * 32 * tile.warps:
        if tile.warps < 8:  # beyond eight, each thread is allowed fewer registers
            tile = replace(tile, warps=2 * tile.warps)
        elif (kernel.has_whole_rows or tile.looped) and tile.block_n > 1:
            tile = Tile(tile.block_m, min(tile.block_n // 2, 2 * TILE), 8, looped=True)
        else:
            return
        yield tile


def _first(kernel: Kernel) -> Tile:
    """The tile that should be quickest, judged by the kernel's shape and its kind of work."""
    if hint(kernel.row_count) >= MANY_ROWS and ragged_rows(kernel) and not _is_transposed(kernel):
        return Tile(1, 2 * TILE, 8, looped=True)  # only a sweep can step to an aligned start

    # A symbolic size may be far larger in the next call, so it never makes a tile small.
    fixed_rows = isinstance(kernel.row_count, int)
    fixed_columns = isinstance(kernel.column_count, int)
    length = hint(kernel.column_count)
    rows = power_of_two(kernel.row_count) if fixed_rows else TILE
    columns = power_of_two(length if fixed_columns else max(length, 32, TILE // rows))
    if kernel.chunk:
        rows = min(rows, power_of_two(kernel.chunk.extent))

    if kernel.has_whole_rows and kernel.chunk:
        block_n = columns if columns <= WIDEST_MIXED else 2 * TILE
    elif _is_transposed(kernel):
        block_n = min(columns, max(32, TILE // rows))
    elif kernel.scans:  # float64 takes twice the registers, and a sweep reads nothing twice
        block_n = min(columns, TILE if _has_heavy_scans(kernel) else 2 * TILE)
    elif kernel.reductions:
        block_n = columns if columns <= (WIDEST_ROW if fixed_columns else 2 * TILE) else 2 * TILE
    elif kernel.chunk:
        block_n = min(columns, 256)
    elif not kernel.rows:
        block_n = min(columns, TILE)
    else:  # the widest that wastes little of the last strip
        block_n = min(
            columns, next((n for n in (TILE, 512, 256) if -length % n * 8 <= length), 128)
        )
    block_m = min(rows, max(TILE // block_n, 1))
    if any(store.write is Write.SCATTER for store in kernel.stores):
        # In a smaller tile, two threads of a warp would hold the same element.
        block_n = max(block_n, 64 // block_m)

    # Holding a symbolic row whole takes a guard on its length. Only column sums are worth that.
    may_hold = fixed_columns or kernel.chunk is not None
    looped = kernel.has_whole_rows and not (may_hold and fits_a_tile(kernel.column_count, block_n))
    for_each_warp = 512 if kernel.reductions and not (looped or kernel.scans) else 256
    return Tile(block_m, block_n, min(max(block_m * block_n // for_each_warp, 1), 16), looped)


def _has_heavy_scans(kernel: Kernel) -> bool:
    """Whether its scans hold several numbers for each element."""
    return len(kernel.scans) > 1 or any(
        scan.op is not P.Scan or scan.reduction is not P.Sum for scan in kernel.scans
    )


def _is_transposed(kernel: Kernel) -> bool:
    """Whether much of the traffic runs along the rows, so that a tile should be tall as well."""
    if not kernel.rows:
        return False
    down, across = (kernel.contiguous_bytes(axes[-1]) for axes in (kernel.rows, kernel.columns))
    return 4 * down > across
