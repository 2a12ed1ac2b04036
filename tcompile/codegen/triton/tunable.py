"""A fused kernel whose tile is `tl.constexpr` arguments, for `export`.

The tile's sides are symbols, so the usual printer assumes nothing of them without a guard. Those
guards are what a tuner must respect.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from ...ir.sym import SizeEnv, SymInt, source
from ...schedule.kernel import Kernel, Write
from ...schedule.step import Job
from ..arguments import Scalars, buffer_names
from . import scalar
from .kernel import Printer
from .tiles import needs_int64, tiles

SIDES = {"block_m": "BLOCK_ROWS", "block_n": "BLOCK_COLUMNS"}
_TYPES = {"i32": "tl.int32", "i64": "tl.int64", "fp32": "tl.float32", "fp64": "tl.float64"}


class Tunable(NamedTuple):
    """A kernel's source with its tile's sides as parameters, and what a tuner must know of them."""

    definition: str
    tile: dict[str, int]  # the sides that were chosen
    scalars: tuple[Any, ...]  # as a launch's, in terms of the sizes and the sides
    conditions: list[str]  # on the sides
    held: int | None  # the length of a row, if the tile must be as wide as that


class _Scalars(Scalars):
    """A kernel's scalars. One that depends only on the tile's sides stays a constant expression."""

    def __call__(self, value: Any) -> str:
        names = set(re.findall(r"[A-Za-z]\w*", source(value)))
        if isinstance(value, SymInt) and names <= set(SIDES.values()):
            return source(value) if source(value) in names else f"({source(value)})"
        return super().__call__(value)


def is_tunable(job: Job | None) -> TypeGuard[Kernel]:
    """Whether its tile may be any size. In a scatter's, two threads could add the same element."""
    return isinstance(job, Kernel) and all(x.write is not Write.SCATTER for x in job.stores)


def tunable(
    kernel: Kernel,
    choice: int,
    pointers: Sequence[str],
    sizes: SizeEnv,
    spell: Callable[[Any], str],
) -> Tunable:
    """The kernel's alternative number `choice`, with its tile's sides as parameters.

    `spell` gives the sizes their names.
    """
    with sizes.resumed(list(sizes.values.values())):
        tile, buffers = list(tiles(kernel))[choice], buffer_names(kernel, pointers)
        head = scalar.Head(kernel.name(), kernel, buffers, _Scalars(), needs_int64(kernel))
        # A side of 1 is printed in another way, with scalars for blocks.
        sides = {side: SIDES[side] for side in SIDES if getattr(tile, side) > 1}
        chosen = {own: getattr(tile, side) for side, own in sides.items()}
        sizes.values |= chosen
        symbols: Any = {side: SymInt(sizes, {(own,): 1}) for side, own in sides.items()}
        printer = Printer(head, replace(tile, **symbols))
        body = printer.program("tl.program_id(0)")
        conditions = [guard for guard in sizes.guards if any(own in guard for own in chosen)]
        parameters = [*annotated(head.signature()), *(f"{own}: tl.constexpr" for own in chosen)]
    by_type: dict[str, list[str]] = {}
    for buffer, name in buffers.items():
        shape = ", ".join(map(spell, buffer.shape))
        by_type.setdefault(f"{buffer.dtype.short}[{shape}]", []).append(name)
    legend = "".join(f"    # {', '.join(names)}: {kind}\n" for kind, names in by_type.items())
    holds_rows = kernel.has_whole_rows and not tile.looped and "block_n" in sides
    return Tunable(
        f"def {head.name}({', '.join(parameters)}):\n{legend}{body}",
        chosen,
        (printer.programs, *head.scalars.values),
        conditions,
        kernel.column_count if holds_rows else None,
    )


def annotated(signature: Sequence[tuple[str, str]]) -> list[str]:
    """The parameters with their types, without which Triton would pass a Python float as float32."""
    return [f"{name}: {_TYPES[kind]}" if kind in _TYPES else name for name, kind in signature]
