"""Batched matmuls of one left operand, and their epilogue, as Triton."""

from __future__ import annotations

import math

from ...ir import primitives as P
from ...ir.dtypes import float32
from ...ir.sym import ceil_div, divide, same
from ...machine.options import CompileOptions
from ...runtime.plan import Launch
from ...schedule.kernel import Store, Write
from ...schedule.tiled import Tiled
from ..arguments import Names
from . import scalar
from .tiled import (
    SMALLEST_SIDE,
    Side,
    TilePrinter,
    fitted,
    has_tensor_cores,
    head_of,
    launch,
)
from .values import Scope

GROUP = 8  # tiles of rows that run together, so that they meet the same columns in the L2 cache


def generate(tiled: Tiled, options: CompileOptions, names: Names = None) -> Launch:
    (first, *others), chunk = tiled.products, tiled.kernel.chunk
    tall, wide, deep = (64, 64, 16)
    if has_tensor_cores(first.left.buffer.dtype, options):
        tall, wide, deep = 128, 128, 128 // first.left.buffer.dtype.itemsize
    wide //= 2 if others else 1
    sizes = tiled.height, tiled.column.extent, first.depth
    tall, wide, deep = map(fitted, sizes, (tall, wide, deep))
    if chunk and chunk.extent > tall:
        tall, wide = chunk.extent, max(tall * wide // chunk.extent, SMALLEST_SIDE)
    head = head_of(tiled, names)
    warps = 8 if tall * wide * len(tiled.products) > 64 * 128 else 4
    # Operands that cannot be copied 16 bytes at a time pass through registers, and may not fit.
    steps = [(deep, warps), (max(deep // 2, SMALLEST_SIDE), warps), (SMALLEST_SIDE, 8)]
    # So may an epilogue with many operands, unless it takes half of the tile at a time.
    halvings = (False, True) if len(tiled.kernel.loads) > 1 else (False,)
    bodies = {
        (step, halved): _Printer(tiled, head, options, tall, wide).program(step, halved)
        for step in dict(steps)
        for halved in halvings
    }
    choices = [(bodies[step, halved], n, 3) for step, n in steps for halved in halvings]
    tiles = ceil_div(tiled.height, tall) * ceil_div(tiled.column.extent, wide)
    programs = math.prod(axis.extent for axis in tiled.batch) * tiles
    return launch(tiled, head, programs, choices)


class _Printer(TilePrinter):
    def __init__(
        self, tiled: Tiled, head: scalar.Head, options: CompileOptions, tall: int, wide: int
    ) -> None:
        super().__init__(tiled, head, options, tall, wide)
        self.tall, self.wide = tall, wide
        self.is_batched = not same(math.prod(axis.extent for axis in tiled.batch), 1)

    def program(self, deep: int, halved: bool) -> str:
        self._choose_tile()
        totals = self._multiply(deep)
        if self.is_batched:
            self.out(f"row += batch * {self.size(self.tiled.height)}")
        if len(self.kernel.rows) > 1:
            self.values.name_axes(self.kernel.rows, "row")
        if halved:
            self._in_halves(totals)
        else:
            self._epilogue(totals)
        return self.out.text()

    def _in_halves(self, totals: list[str]) -> None:
        whole, self.wide = self.wide, self.wide // 2
        for total in totals:
            pairs = f"tl.reshape({total}, ({self.tall}, 2, {self.wide}))"
            self.assign(f"{total}_halves", f"tl.split(tl.permute({pairs}, (0, 2, 1)))")
        with self.out.block("for half in tl.static_range(2)"):
            self._columns(f"tile // height * {whole} + half * {self.wide}")
            self._epilogue([f"{total}_halves[half]" for total in totals])

    def _epilogue(self, totals: list[str]) -> None:
        products, stores = self.tiled.products, self.tiled.stores
        scope = {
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

    def _choose_tile(self) -> None:
        out, size, tiled = self.out, self.size, self.tiled
        down, across = ceil_div(tiled.height, self.tall), ceil_div(tiled.column.extent, self.wide)
        out(f"tile = tl.program_id(0){self.widen}")
        if self.is_batched:
            out(f"batch, tile = tile // {size(down * across)}, tile % {size(down * across)}")
            self.values.name_axes(tiled.batch, "batch")
        out(
            f"top = tile // {size(GROUP * across)} * {GROUP}  # of a group that shares the L2 cache"
        )
        out(f"height = tl.minimum({size(down)} - top, {GROUP})")
        out(f"tile %= {size(GROUP * across)}")
        out(f"top = (top + tile % height) * {self.tall}")
        out(f"row = top + tl.arange(0, {self.tall})[:, None]")
        if self.in_rows:
            self.assign(self.in_rows, f"row < {size(tiled.height)}")
        self._columns(f"tile // height * {self.wide}")

    def _columns(self, first: str) -> None:
        self.out(f"column = {first} + tl.arange(0, {self.wide})[None, :]")
        if self.in_columns:
            self.assign(self.in_columns, f"column < {self.size(self.tiled.column.extent)}")

    def _multiply(self, deep: int) -> list[str]:
        products = self.tiled.products
        first, totals = products[0], [f"product{number}" for number in range(len(products))]
        for total in totals:
            self.assign(total, f"tl.zeros(({self.tall}, {self.wide}), tl.float32)")
        with self.out.block(f"for start in range(0, {self.end(first.depth)}, {deep})"):
            self.assign("k", f"start + tl.arange(0, {deep}){self.widen}")
            across, down = (self.side(k, first.depth, deep) for k in ("k[None, :]", "k[:, None]"))
            self.load("left", first.left, Side("row", self.in_rows), across)
            for each, total in zip(products, totals):
                self.load("right", each.right, down, Side("column", self.in_columns))
                self.assign(total, self.dot(each.left.buffer.dtype, "left", "right", total))
        return totals

    def _store_partial(self, store: Store, scope: Scope) -> None:
        """The tile has a whole number of chunks of rows."""
        assert self.kernel.chunk is not None and store.reduction is not None
        rows, dtype, term = self.kernel.chunk.extent, store.buffer.dtype, scope[store.value]
        chunks = self.tall // rows
        if self.in_rows:
            neutral = scalar.constant(P.identity(store.reduction, dtype), dtype, self.size)
            term = f"tl.where(in_rows, {term}, {neutral})"
        term = f"tl.broadcast_to({term}, ({self.tall}, {self.wide}))"
        by_chunk = self.assign("by_chunk", f"tl.reshape({term}, ({chunks}, {rows}, {self.wide}))")
        self.assign("chunk", f"top // {rows} + tl.arange(0, {chunks})[:, None]")
        masks = [self.in_columns]
        if chunks > 1 and divide(self.tiled.height, self.tall) is None:
            masks.append(f"(chunk * {rows} < {self.size(self.tiled.height)})")
        total = scalar.reduce(store.reduction, dtype, by_chunk, 1)
        self.store(store, f"({total})", scope, " & ".join(filter(None, masks)) or None)
