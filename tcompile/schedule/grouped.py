"""Grouped matmuls with an epilogue. A tile lies within one group, and finds it from their ends.

Where groups are ranges of rows, each is cut into tiles from its own first row on. Group `g` has the
tiles from number `start // block_m + g` on, which leaves it room for all that it needs. So the number
of tiles does not depend on the ends, no table is made, and a binary search finds a tile's group. A
few tiles have no rows. The rows after the last end are one more group, whose products are zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.graph import Node
from ..ir.sym import ceil_div
from .index import ZERO, Axis
from .kernel import Expr, Kernel
from .tiled import Matrix, Product, Tiled, matrix


@dataclass(eq=False, kw_only=True)
class Grouped(Tiled):
    """A `Tiled` whose matmuls are grouped.

    If groups are ranges of the inner size, each has a result, and `group` is the batch.
    """

    group: Axis
    ends: Node

    @property
    def cuts_rows(self) -> bool:
        return not self.batch

    @property
    def depths(self) -> list[int]:
        """For each matmul, the inner size of an average group."""
        return [ceil_div(n, 1 if self.cuts_rows else self.group.extent) for n in super().depths]

    def tiles_down(self, block_m: int) -> int:
        """How many tiles lie above one another, in all the groups."""
        if self.cuts_rows:
            return self.height // block_m + self.group.extent + 1
        return ceil_div(self.height, block_m) * self.group.extent

    def _matrices(self) -> list[tuple[Matrix, int]]:
        return [*super()._matrices(), (Matrix(self.ends, ZERO, (0, 1)), self.group.extent)]


def grouped(name: str, kernel: Kernel, matmuls: dict[Expr, Node]) -> Grouped:
    """The step for a kernel whose loads of `matmuls` stand for tiles of those grouped products."""
    first = next(iter(matmuls.values()))
    left, _, ends = first.inputs
    group = Axis(ends.numel, 0, "group")
    products = [
        Product(load, matrix(left, []), matrix(x.inputs[1], [group]), left.shape[1])
        for load, x in matmuls.items()
    ]
    batch = [group] if len(first.shape) == 3 else []
    return Grouped(
        f"grouped_{name}", kernel, batch, left.shape[0], products, group=group, ends=ends.viewed()
    )
