"""The loops of an attention's program over the side that it sweeps. They skip what a mask removes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from ...ir.dtypes import DType, bool_
from ...ir.sym import ceil_div, hint, same
from ...passes.attention.body import BLOCK, Band
from . import scalar
from .tiled import Side
from .values import Scope

if TYPE_CHECKING:
    from .attention import AttentionPrinter

SEARCH = 1024  # rows at a time, in looking for those that reach a block of columns


class Sweep:
    """A program holds `held` positions from `corner` on, and sweeps `swept` at a time from `start`."""

    def __init__(self, printer: AttentionPrinter, down: bool, held: int, swept: int) -> None:
        self._printer, self._down, self._held, self._swept = printer, down, held, swept
        self._tiled, self._assign = printer.tiled, printer.assign
        # The band, as the least and greatest swept position less the held one.
        low, high = self._tiled.band or Band(None, None)
        self._low, self._high = (high and -high, low and -low) if down else (low, high)
        self.grows = self._tiled.band is not None and self._low is None  # with `corner`

    def share_run(self) -> float:
        """The share of the tiles that run, as far as is known at compile time."""
        printer, held, swept = self._printer, self._held, self._swept
        count, corners = hint(printer.inner_count), range(0, hint(printer.outer_count), held)
        run = 0
        for corner in corners:
            first = 0 if self._low is None else max(corner + self._low, 0)
            last = count if self._high is None else min(corner + held + self._high, count)
            run += max(ceil_div(last, swept) - first // swept, 0)
        return run / (len(corners) * ceil_div(count, swept))

    # Bounds

    def find_bounds(self) -> None:
        """Print what the loops need. The sweep is from `first` to `last`."""
        self._first, self._last = "0", self._printer.end(self._printer.inner_count)
        if self._tiled.band is not None:
            self._bounds_of_band()
        elif self._tiled.blocks:
            self._bounds_of_table()
        elif self._tiled.live:
            self._bounds_of_rows()

    def _bounds_of_band(self) -> None:
        """The whole tiles from `clear_first` to `clear_last` lie inside the band."""
        count, held, swept, assign = self._last, self._held, self._swept, self._assign
        self._clear_first, end = "0", count
        if self._low is not None:
            self._first = assign("first", f"{_corner(self._low, 0)} // {swept} * {swept}")
            past = _corner(self._low + held - 1 + swept - 1, swept - 1)
            self._clear_first = assign("clear_first", f"{past} // {swept} * {swept}")
        if self._high is not None:
            self._last = assign("last", f"tl.minimum({_corner(self._high + held)}, {count})")
            end = f"tl.minimum({_corner(self._high + 1, 0)}, {count})"
        if end != count or self._printer.in_inner:
            end = f"{end} // {swept} * {swept}"
        self._clear_last = assign(
            "clear_last", end if self._low is None else f"tl.maximum({end}, clear_first)"
        )

    def _bounds_of_table(self) -> None:
        printer, (order, count) = self._printer, self._tiled.blocks
        block = [Side(self._assign("block", f"corner // {BLOCK}"), None)]
        self._assign("live_blocks", printer.place(order, block)[0])
        self._assign("live_count", f"tl.load({printer.place(count, block)[0]})")

    def _bounds_of_rows(self) -> None:
        printer, swept = self._printer, self._swept
        if self._down:
            first, last = self._rows_that_reach()
        else:
            first, last = self._live_columns((self._held, 1), printer.in_rows)
        self._first = self._assign("first", f"tl.min({first}){printer.widen} // {swept} * {swept}")
        self._last = self._assign("last", f"tl.max({last}){printer.widen}")

    def _live_columns(self, shape: tuple[int, ...], mask: str | None) -> list[str]:
        scope: Scope = {}
        self._printer.values.define(self._tiled.live, scope)
        ends = [f"tl.broadcast_to({scope[end]}, {shape})" for end in self._tiled.live]
        nothing = self._printer.size(self._tiled.column.extent), "0"
        return [
            f"tl.where({mask}, {end}, {other})" if mask else end
            for end, other in zip(ends, nothing)
        ]

    def _rows_that_reach(self) -> tuple[str, str]:
        printer, assign, height = self._printer, self._assign, self._tiled.height
        assign("highest", f"tl.zeros(({SEARCH},), {'tl.int64' if printer.widen else 'tl.int32'})")
        assign("lowest", f"highest + {printer.size(height)}")
        masks, printer.values.masks = printer.values.masks, {"in_rows": printer.row_axes}
        with printer.out.block(f"for start in range(0, {printer.end(height)}, {SEARCH})"):
            printer.positions("row", f"start + tl.arange(0, {SEARCH})", "in_rows")
            first, last = self._live_columns((SEARCH,), "in_rows")
            assign("reaches", f"({first} < corner + {self._held}) & ({last} > corner)")
            assign("lowest", "tl.where(reaches, tl.minimum(lowest, row), lowest)")
            assign("highest", "tl.where(reaches, row + 1, highest)")
        printer.values.masks = masks
        return "lowest", "highest"

    # Loops

    def whole(self) -> AbstractContextManager[None]:
        """A loop that skips nothing."""
        return self._loop("0", self._printer.end(self._printer.inner_count))

    @contextmanager
    def loop(self, outside: Scope) -> Iterator[Scope]:
        """Open the loop of one pass, and give the scope within it."""
        printer, scope = self._printer, dict(outside)
        if self._tiled.band is not None:
            printer.out(
                "# First the tiles inside the band, which need no mask, and then its edges."
            )
            with printer.out.block("for edge in tl.static_range(2)"), self._loop_over_band():
                for mask, value in self._tiled.within_band.items():
                    printer.values.define([mask], scope)
                    name = printer.values.name((mask, "edge"), "mask")
                    scope[mask] = self._assign(name, self._at_edges(scope[mask], value, mask.dtype))
                yield scope
        elif self._tiled.blocks:
            stride = self._tiled.blocks[0].strides[1]
            at = f"step // {BLOCK}" + ("" if same(stride, 1) else f" * {printer.size(stride)}")
            block = f"tl.load(live_blocks + {at})" + ("" if printer.widen else ".to(tl.int32)")
            with self._loop("0", f"live_count * {BLOCK}", f"{block} * {BLOCK} + step % {BLOCK}"):
                yield scope
        else:
            with self._loop(self._first, self._last):
                yield scope

    def _loop_over_band(self) -> AbstractContextManager[None]:
        first, last, start = self._first, self._last, None
        if self._low is None:
            first = "clear_last"
        elif self._high is None and not self._printer.in_inner:
            last = f"tl.minimum(clear_first, {last})"
        else:  # there are edges on both sides, and one loop steps over what lies between
            last = f"{last} - (clear_last - clear_first)"
            start = "tl.where(step < clear_first, step, step + clear_last - clear_first)"
            start = f"({start} if edge else step)"
        first, last = f"{first} if edge else {self._clear_first}", f"{last} if edge else clear_last"
        return self._loop(first, last, start, has_edges=True)

    def _at_edges(self, text: str, within: float = True, dtype: DType = bool_) -> str:
        return f"{text} if edge else {scalar.constant(within, dtype, self._printer.size)}"

    def inside(self, positions: str) -> str | None:
        """The mask of swept positions in a `loop`, if some may be past the end."""
        if not self._printer.in_inner:
            return None
        text = f"{positions} < {self._printer.size(self._printer.inner_count)}"
        return f"({self._at_edges(text) if self._tiled.band is not None else text})"

    @contextmanager
    def _loop(
        self, first: str, last: str, start: str | None = None, has_edges: bool = False
    ) -> Iterator[None]:
        """`start` is in terms of the `step`, where the two differ."""
        printer, swept = self._printer, self._swept
        with printer.out.block(
            f"for {'step' if start else 'start'} in range({first}, {last}, {swept})"
        ):
            if start:
                self._assign("start", f"tl.multiple_of({start}, {swept})")
            lanes = f"start + tl.arange(0, {swept})[None, :]{printer.widen}"
            printer.positions(printer.inner, lanes, None if has_edges else printer.in_inner)
            if has_edges and printer.in_inner:
                self._assign(printer.in_inner, self.inside(printer.inner) or "")
            yield


def _corner(offset: int, least: int | None = None) -> str:
    """`corner + offset`, or `least` if that is more. The corner is never negative."""
    text = f"(corner {'-' if offset < 0 else '+'} {abs(offset)})" if offset else "corner"
    return text if least is None or offset >= least else f"tl.maximum({text}, {least})"
