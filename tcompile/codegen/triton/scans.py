"""The scans of a fused kernel as Triton: each runs over a tile, and a carry joins a row's tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, DType, int32
from ...schedule.kernel import Expr
from . import scalar
from .tiles import Tile
from .values import Scope, Values

_COMBINERS = {P.Sum: "", P.Prod: "multiply", P.Max: "larger", P.Min: "smaller"}


class _Part(NamedTuple):
    """One of the numbers that a scan keeps for a stretch of a row. The first is the scan's value."""

    suffix: str
    dtype: DType
    neutral: float
    term: str  # for a stretch of one element, with the scan's operands as {0} and {1}


def _parts(scan: Expr) -> tuple[str, list[_Part]]:
    """The helper that joins two stretches, unless they are simply added, and the scan's parts."""
    reduction = scan.reduction
    value = _Part("", scan.dtype, P.identity(reduction, scan.dtype), "{0}")
    if scan.op is P.Recurrence:
        inner = _Part("_inner", scan.dtype, 1, "tl.full((), 1, tl.float64)")
        return "recur", [value, inner, _Part("_last", scan.dtype, 1, "{1}")]
    if scan.op is P.DecayedSum:
        return "decay", [value, _Part("_level", scan.args[1].dtype, -math.inf, "{1}")]
    if reduction is P.Prod and scan.dtype.kind == FLOAT:
        return "multiply_on", [value, _Part("_wild", int32, 0, "({0} * 0 != 0).to(tl.int32)")]
    return _COMBINERS[reduction], [value]


class Scans:
    """Prints the scans of one kernel, for one tile."""

    def __init__(self, values: Values, tile: Tile, in_columns: str | None) -> None:
        self.values, self.tile, self.in_columns = values, tile, in_columns
        self.axis = int(tile.block_m > 1)

    def _shape(self, block_n: int) -> str:
        return f"({self.tile.block_m}, {block_n})" if self.axis else f"({block_n},)"

    def _neutral(self, part: _Part, shape: str = "()") -> str:
        return scalar.constant(part.neutral, part.dtype, self.values.scalars, shape)

    def _name(self, scan: Expr, part: _Part) -> str:
        return self.values.name(scan, "running") + part.suffix

    def start(self, exprs: list[Expr]) -> None:
        """Print the carries of the scans among these, before a loop over a row."""
        for scan in exprs:
            if scan.op not in P.SCANS:
                continue
            for part in _parts(scan)[1]:
                carry = f"{self._name(scan, part)}_carry"
                self.values.assign(carry, self._neutral(part, self._shape(1)))

    def __call__(self, scan: Expr, scope: Scope) -> str:
        """Print a scan over the tile at hand, and return the name of its result."""
        assign, (combine, parts), reverse = self.values.assign, _parts(scan), scan.reverse
        names = [self._name(scan, part) for part in parts]
        for name, part in zip(names, parts):
            term = part.term.format(*[scope[arg] for arg in scan.args])
            if reverse and self.in_columns:  # the lanes past the row's end come first
                term = f"tl.where({self.in_columns}, {term}, {self._neutral(part)})"
            assign(name, f"tl.broadcast_to({term}, {self._shape(self.tile.block_n)})")
        own = ", ".join(names)
        direction = ", reverse=True" if reverse else ""
        if combine:
            assign(own, f"tl.associative_scan(({own}), {self.axis}, {combine}{direction})")
        else:
            assign(own, f"tl.cumsum({own}, {self.axis}{direction})")
        if self.tile.looped:
            carried = ", ".join(f"{name}_carry" for name in names)
            assign(own, f"{combine}({carried}, {own})" if combine else f"{carried} + {own}")
            end = "column == start" + ("" if reverse else f" + {self.tile.block_n - 1}")
            for name, part in zip(names, parts):
                bits = f"tl.int{8 * part.dtype.itemsize}"
                assign(f"{name}_carry", f"pick({name}, {end}, {self.axis}, {bits})")
        return names[0]
