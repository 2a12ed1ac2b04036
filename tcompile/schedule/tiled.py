"""A fused kernel with matmuls around it, so that it runs on tiles of their products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..ir import primitives as P
from ..ir.graph import Node, strided
from ..ir.sym import hint
from ..machine.costs import Work
from ..passes.attention.body import Band
from .index import Axis, Index
from .kernel import Expr, Kernel, Store


@dataclass(frozen=True)
class Matrix:
    """Where a matmul's operand or result lies in its buffer, for each matrix of the batch."""

    buffer: Node
    start: Index  # in terms of the batch's axes
    strides: tuple[int, int]


def matrix(view: Node, batch: Sequence[Axis]) -> Matrix:
    layout = strided(view)
    assert layout is not None
    (*outer, down, across), offset = layout
    terms = {a: s for a, s in zip(batch, outer) if hint(s) and hint(a.extent) > 1}
    return Matrix(view.viewed(), Index(terms, offset), (down, across))


@dataclass(eq=False)
class Product:
    """`left @ right`. In the kernel's body, `load` stands for an element of it."""

    load: Expr
    left: Matrix
    right: Matrix
    depth: int


def product(load: Expr, batch: Sequence[Axis], matmul: Node | None = None) -> Product:
    a, b = (matmul or load.buffer).inputs
    return Product(load, matrix(a, batch), matrix(b, batch), a.shape[-1])


@dataclass(eq=False)
class Contraction:
    """A matmul of a value that the kernel computes, or of its transpose if it goes `down`.

    In the kernel's body, `store` stands for that value. It never reaches memory.
    """

    store: Store
    operand: Matrix
    result: Matrix
    width: int
    down: bool
    divisor: Store | None = None  # a value of each row, which never reaches memory either


@dataclass(eq=False)
class Tiled:
    """A kernel with matmuls before it (`products`) and after it (`contractions`).

    Each matrix of the batch has `height` rows, and the kernel's one axis of columns.
    """

    name: str
    kernel: Kernel
    batch: list[Axis]
    height: int
    products: list[Product]
    contractions: list[Contraction] = field(default_factory=list)
    part: Axis | None = None  # attention only: which of the threads that share a matrix this is
    live: list[Expr] = field(default_factory=list)  # a row's first live column, and its end
    # The other ways to tell which scores are live: these three are the fields of `Live`.
    band: Band | None = None
    within_band: dict[Expr, Any] = field(default_factory=dict)
    blocks: list[Matrix] = field(default_factory=list)
    same_bits: bool = False  # whether other launches must get the very same products
    piece: Axis | None = None  # of a split matmul's inner size. It is the first axis of the batch.

    @property
    def pieces(self) -> int:
        return self.piece.extent if self.piece else 1

    @property
    def column(self) -> Axis:
        return self.kernel.columns[0]

    @property
    def skips(self) -> bool:
        return bool(self.live or self.band or self.blocks)

    @property
    def depths(self) -> list[int]:
        """For each matmul, the multiplications that an element of a tile takes part in."""
        return [p.depth for p in self.products] + [c.width for c in self.contractions]

    @property
    def stores(self) -> list[Store]:
        """The kernel's stores that reach memory."""
        held = [store for each in self.contractions for store in (each.store, each.divisor)]
        return [store for store in self.kernel.stores if store not in held]

    @property
    def written(self) -> list[Node]:
        results = [contraction.result.buffer for contraction in self.contractions]
        return list(dict.fromkeys([store.buffer for store in self.stores] + results))

    def loads(self) -> list[Expr]:
        tiles = [each.load for each in self.products]
        return [expr for expr in self.kernel.exprs if expr.op is P.Input and expr not in tiles]

    def _matrices(self) -> list[tuple[Matrix, int]]:
        """The matrices that are read, each with its number of elements."""
        columns = self.column.extent
        read = [(p.left, self.height * p.depth) for p in self.products]
        read += [(p.right, p.depth * columns) for p in self.products]
        return read + [
            (c.operand, (self.height if c.down else columns) * c.width) for c in self.contractions
        ]

    @property
    def buffers(self) -> list[Node]:
        read = [each.buffer for each, _ in self._matrices()] + [x.buffer for x in self.loads()]
        read += [each.buffer for each in self.blocks]
        written = self.written
        return [buffer for buffer in dict.fromkeys(read) if buffer not in written] + written

    def work(self) -> Work:
        """Its traffic and its FLOPs. Each matmul counts once, and every tile, though a mask may
        remove some.
        """
        kernel, read = self.kernel, dict.fromkeys(self.buffers, 0)
        regions = {(m.buffer, m.start): count for m, count in self._matrices()}
        for (buffer, start), count in regions.items():
            count *= math.prod(axis.extent for axis in start.terms)
            read[buffer] += hint(count) * buffer.dtype.itemsize
        for load in self.loads():
            assert load.index is not None
            read[load.buffer] += kernel.bytes_at(load.buffer, load.index)
        written = dict.fromkeys(self.written, 0)
        for store in self.stores:
            written[store.buffer] += kernel.bytes_at(store.buffer, store.address)
        for each in self.contractions:
            rows = self.column.extent if each.down else self.height
            count = math.prod(axis.extent for axis in each.result.start.terms) * rows * each.width
            written[each.result.buffer] += hint(count) * each.result.buffer.dtype.itemsize
        elements = hint(kernel.row_count * kernel.column_count) // self.pieces
        flops = kernel.flops() + 2 * elements * hint(sum(self.depths))
        bytes_read, bytes_written = (
            sum(min(n, hint(b.nbytes)) for b, n in side.items()) for side in (read, written)
        )
        return Work(bytes_read, bytes_written, flops, self._matrices()[0][0].buffer.dtype)
