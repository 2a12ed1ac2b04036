"""How a generated matmul is shared out on a GPU: its tile, and the pieces of its inner size.

A large tile loads least for each FLOP, and a small one leaves the fewest units idle. The cost model
weighs the two. Nothing is timed here, so the choice repeats.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from ..ir.dtypes import DType, float32
from ..ir.sym import ceil_div, hint
from .chips import Chip

SMALLEST_SIDE = 16  # of a `tl.dot`
SIDES = (256, 128, 64, 32, SMALLEST_SIDE)
SMALLEST_TILE = 32 * 32  # unless the matrix is smaller: a smaller one leaves threads with no work
LINE_BYTES = 128  # of a cache. A step along the inner size reads whole lines.
FEWEST_STAGES = 3  # unless the chip wants fewer: two steps are on their way while one is multiplied
LARGE_SIDE = 8192  # stands for a symbolic size, which may be far larger in the next call
SHORTEST_PIECE = 512
PIECE_STEP = 64  # A piece is a whole number of these, so its bounds are the same for every tile.
MOST_PARTIAL_BYTES = 32 << 20  # as much as cuBLAS gets for its workspace
SHORTEST_DESCRIBED = 10  # in launches
# Estimates are rough, so what is more common, or needs less memory, stays unless it is beaten by:
TILE_MARGIN, SPLIT_MARGIN = 1.03, 1.1


class MatmulTile(NamedTuple):
    """The block of a matmul's result that one program computes, and how it steps through it."""

    block_m: int  # rows of the result
    block_n: int  # its columns
    block_k: int  # a step along the inner size
    warps: int
    stages: int  # how many steps' operands are in shared memory at once


@dataclass(frozen=True)
class Tiling:
    """The choices for `batch` matmuls of `[rows, depth] @ [depth, columns]`, on one chip."""

    chip: Chip
    dtype: DType  # of the operands
    tf32: bool
    batch: int
    rows: int
    depth: int
    columns: int
    products: int = 1  # that share the left operand, and the tile
    pieces: int = 1  # of the inner size. Each has programs, and a float32 result, of its own.
    fewest_rows: int = 1  # of a tile
    is_crowded: bool = False  # whether an epilogue or odd operands need many of the registers

    @property
    def piece_depth(self) -> int:
        """The inner size of one piece. The last may be shorter, or empty."""
        if self.pieces == 1:
            return self.depth
        return ceil_div(self.depth, self.pieces * PIECE_STEP) * PIECE_STEP

    @property
    def best(self) -> MatmulTile:
        return self.ranked[0]

    @cached_property
    def ranked(self) -> list[MatmulTile]:
        """The tiles that fit the chip, the best first."""
        batch, rows, columns = (
            n if isinstance(n, int) else max(hint(n), LARGE_SIDE)
            for n in (self.batch, self.rows, self.columns)
        )
        large = replace(self, batch=batch, rows=rows, columns=columns)
        seconds = {tile: large._busy_seconds(tile) for tile in self._tiles()}
        good_enough = min(seconds.values()) * TILE_MARGIN
        return sorted(seconds, key=lambda tile: max(seconds[tile], good_enough))

    def count(self, tile: MatmulTile) -> int:
        """How many such tiles there are. It is as symbolic as the sizes."""
        tiles = ceil_div(self.rows, tile.block_m) * ceil_div(self.columns, tile.block_n)
        return self.pieces * self.batch * tiles

    def seconds(self) -> float:
        """The matmul's time with the best tile, including the launch that adds the pieces up."""
        costs, (batch, rows, depth, columns) = self.chip.costs, self._sizes
        operands = batch * depth * (rows + columns * self.products) * self.dtype.itemsize
        results = self.pieces * batch * rows * columns * self._result_bytes
        multiplying = max(self._busy_seconds(self.best), costs.traffic(operands + results))
        return multiplying + (costs.launch_seconds + costs.traffic(results)) * (self.pieces > 1)

    def waste(self) -> float:
        """How many times as long the best tile multiplies as a large matmul would for these FLOPs."""
        tile, (batch, rows, _, columns) = self.best, self._sizes
        covered = self._places(tile) * tile.block_m * tile.block_n / self.pieces
        return covered / (batch * rows * columns) * self._slowness(tile)

    def best_pieces(self) -> int:
        """Into how many pieces to split the inner size: 1, unless the tiles are too few for the chip."""
        if self._is_symbolic or hint(self.depth) < 2 * SHORTEST_PIECE:
            return 1
        return _best_pieces(replace(self, depth=hint(self.depth)))

    def tile(self, block_m: int, block_n: int) -> MatmulTile:
        """A tile with these sides, and the step, the warps and the stages that suit them."""
        block_k = LINE_BYTES // self.dtype.itemsize if self._has_tensor_cores else SMALLEST_SIDE
        if 2 * block_m * block_n * self.products <= self._largest // (
            4 if self._has_tensor_cores else 1
        ):
            block_k *= 2  # or a small tile would have too few bytes on their way
        block_k = fitted(self.depth, min(block_k, PIECE_STEP) if self.pieces > 1 else block_k)
        warps = 8 if block_m * block_n * self.products > 64 * 128 else 4
        tile = MatmulTile(block_m, block_n, block_k, warps, self.chip.tiles.stages)
        # One stage fewer is better where it lets a unit run two programs.
        while tile.stages > FEWEST_STAGES and 2 * self._shared(tile) > self.chip.shared_bytes:
            tile = tile._replace(stages=tile.stages - 1)
        return tile

    def repays_descriptors(self, tile: MatmulTile) -> bool:
        """Whether tensor descriptors would make the matmul quicker.

        They come with one program for each unit, which makes its own. So the tile must keep a unit
        busy alone, and the matmul must take far longer than making them does.
        """
        if not (self.chip.tiles.has_descriptors and self.dtype.is_half and tile.warps > 4):
            return False
        is_long = self._busy_seconds(tile) >= SHORTEST_DESCRIBED * self.chip.costs.launch_seconds
        return is_long and hint(self.piece_depth) >= tile.stages * tile.block_k

    def is_largest(self, tile: MatmulTile) -> bool:
        """Whether its sums take half of a unit's registers, so that little else fits beside them."""
        return (
            self.dtype.is_half and 2 * tile.block_m * tile.block_n * self.products > self._largest
        )

    @property
    def _has_tensor_cores(self) -> bool:
        return self.dtype.is_half or self.tf32

    @property
    def _is_symbolic(self) -> bool:
        return not all(isinstance(size, int) for size in (self.batch, self.rows, self.columns))

    @cached_property
    def _sizes(self) -> tuple[int, int, int, int]:
        return hint(self.batch), hint(self.rows), hint(self.depth), hint(self.columns)

    @property
    def _result_bytes(self) -> int:
        return (float32 if self.pieces > 1 else self.dtype).itemsize * self.products

    @property
    def _largest(self) -> int:
        """The most sums that a program can hold. TF32's operands are rounded in registers."""
        if not self._has_tensor_cores:
            return self.chip.tiles.largest_without_tensor_cores
        return self.chip.tiles.largest // (1 if self.dtype.is_half else 2)

    def _shared(self, tile: MatmulTile) -> int:
        step = (tile.block_m + tile.block_n * self.products) * tile.block_k * self.dtype.itemsize
        return tile.stages * step

    def _tiles(self) -> Iterator[MatmulTile]:
        """The tiles to choose from, the largest first. There is always one."""
        tallest = max(fitted(self.rows, SIDES[0]), self.fewest_rows)
        widest = fitted(self.columns, SIDES[0])
        full_speed = self.chip.tiles.fewest_rows if self._has_tensor_cores else 1
        lowest = max(min(full_speed, tallest), self.fewest_rows, SMALLEST_SIDE)
        narrowest = min(max(SMALLEST_TILE // lowest, SMALLEST_SIDE), widest, 32)
        wary = self.is_crowded or self._is_symbolic
        for block_m, block_n in sorted(itertools.product(SIDES, SIDES), key=_by_size):
            if not (lowest <= block_m <= tallest and narrowest <= block_n <= widest):
                continue
            tile = self.tile(block_m, block_n)
            fits = block_m * block_n * self.products <= self._largest
            fits = fits and self._shared(tile) <= self.chip.shared_bytes
            is_small = block_m * block_n < min(SMALLEST_TILE, tallest * widest)
            if fits and not is_small and not (wary and self.is_largest(tile)):
                yield tile
        yield self.tile(lowest, max(narrowest, min(SMALLEST_TILE // lowest, widest)))

    def _busy_seconds(self, tile: MatmulTile) -> float:
        """The matmul's time with this tile: each program fills its stages, multiplies, and stores."""
        costs = self.chip.costs
        depth = (ceil_div(hint(self.piece_depth), tile.block_k) + 1) * tile.block_k
        flops = 2 * tile.block_m * tile.block_n * self.products * depth * self._slowness(tile)
        multiplying = flops / costs.matmul_rate(self.dtype, tf32=self.tf32, in_library=False)
        storing = costs.traffic(tile.block_m * tile.block_n * self._result_bytes)
        return self._places(tile) * (multiplying + storing)

    def _places(self, tile: MatmulTile) -> int:
        """The number of programs, rounded up to whole waves."""
        return ceil_div(hint(self.count(tile)), self.chip.units) * self.chip.units

    def _slowness(self, tile: MatmulTile) -> float:
        """How many times as long a FLOP takes as with the largest square tile.

        That one is taken to reach the chip's `generated_efficiency`.
        """
        side, block_n = self._largest**0.5, tile.block_n * self.products
        return self._seconds_for_a_flop(tile.block_m, block_n) / self._seconds_for_a_flop(
            side, side
        )

    def _seconds_for_a_flop(self, block_m: float, block_n: float) -> float:
        """At the chip's peak rates, if loads and arithmetic took turns."""
        costs = self.chip.costs
        peak = costs.matmul_rate(self.dtype, tf32=self.tf32, in_library=False)
        peak /= costs.generated_efficiency
        loaded = (block_m + block_n) * self.dtype.itemsize / (2 * block_m * block_n)
        return 1 / peak + loaded / self.chip.tiles.operand_bytes_per_second


@lru_cache(1024)  # equal layers ask the same
def _best_pieces(whole: Tiling) -> int:
    partial_bytes = whole.batch * whole.rows * whole.columns * float32.itemsize
    most = min(whole.depth // SHORTEST_PIECE, MOST_PARTIAL_BYTES // partial_bytes)
    # Beyond a few, only the counts matter that just fill one wave.
    filling = {whole.chip.units // whole.count(tile) for tile in whole.ranked}
    best, least = 1, whole.seconds()
    for pieces in sorted(n for n in {*range(2, 9), *filling, most} if 2 <= n <= most):
        seconds = replace(whole, pieces=pieces).seconds()
        if seconds * SPLIT_MARGIN < least:
            best, least = pieces, seconds
    return best


def _by_size(sides: tuple[int, int]) -> tuple[int, ...]:
    """Large before small, square before oblong, and wide before tall."""
    block_m, block_n = sides
    return -block_m * block_n, block_m + block_n, block_m


def fitted(size: int, most: int) -> int:
    """The side of a block for this many elements."""
    if not isinstance(size, int):
        return most
    return min(max(1 << max(size - 1, 0).bit_length(), SMALLEST_SIDE), most)
