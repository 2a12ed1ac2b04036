"""Decides which of a recording's numbers are symbolic, and how they follow from each other.

User code sees plain ints, so a size that it computed (`B * T`) arrives as just another number. It
is explained from the symbols before it where the recordings seen so far allow, and the explanation
becomes a guard. A wrong guess costs a recompile, with one more recording to go by.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..ir.sym import SMALLEST, SizeEnv, concrete, evaluate
from .recording import Hole, Structure

Row = tuple[Any, ...]


class Symbols:
    """`numbers` has the last row's numbers, some of them symbolic."""

    def __init__(
        self, sizes: SizeEnv, structure: Structure, rows: Sequence[Row], all_sizes: bool
    ) -> None:
        self._sizes = sizes
        self._sources: dict[str, tuple[int, int]] = {}  # a symbol's place in a row, and its sign
        self._columns = list(zip(*rows))
        self._known: dict[Row, Any] = {}
        self._ints: list[tuple[Row, Any]] = []  # the symbols, with their values in each row
        self._guessing = len(rows) == 1
        self.numbers: list[Any] = list(rows[-1])
        place, numbers = 0, iter(rows[-1])
        metas = [(given.meta(numbers), given.is_parameter) for given in structure.inputs]
        # A model's widths seldom change, and kernels are faster for knowing them.
        self._widths = {size for meta, fixed in metas if fixed for size in meta.shape}
        for given in structure.inputs:
            place = self._input(given.layout, place, all_sizes and not given.is_parameter)
        for later in range(place, len(self.numbers)):
            self._number(later, may_guess=all_sizes and self._guessing)
        self._pattern = f"({''.join(f'{number!r}, ' for number in self.numbers)})"

    def _input(self, layout: Any, place: int, all_sizes: bool) -> int:
        shape: list[Any] = []
        for size in layout[1][1:]:
            if size is Hole.INT:
                is_width = bool(shape) and self.numbers[place] in self._widths
                self._number(place, force=all_sizes and not is_width)
                size, place = self.numbers[place], place + 1
            shape.append(size)
        # A stride is mostly the product of the sizes that lie inside it.
        holes = [
            (dim, place + n)
            for n, dim in enumerate(d for d, s in enumerate(layout[2][1:]) if s is Hole.INT)
        ]
        products = [shape[dim] for dim, stride in enumerate(layout[2][1:]) if stride == 1]
        for dim, at in sorted(holes, key=lambda hole: self._columns[hole[1]][-1]):
            fitting = [p for p in products if self._values(p) == self._columns[at]]
            if fitting:
                self.numbers[at] = fitting[-1]
            else:
                self._number(at, force=all_sizes)
            products.append(self.numbers[at] * shape[dim])
        return place + len(holes)

    def _values(self, expression: Any) -> Row:
        return tuple(
            concrete(
                expression,
                {name: sign * self._columns[at][row] for name, (at, sign) in self._sources.items()},
            )
            for row in range(len(self._columns[0]))
        )

    def _number(self, place: int, force: bool = False, may_guess: bool = False) -> None:
        column = self._columns[place]
        varies = len(set(column)) > 1
        if not (varies or force or may_guess):
            return
        key = (type(column[0]), *column)
        if key not in self._known:
            found = (
                next(self._explanations(column, varies), None)
                if isinstance(column[0], int)
                else None
            )
            if found is None and not (varies or force):
                return
            self._known[key] = (
                self._new_symbol(place) if found is None or (force and not varies) else found
            )
        self.numbers[place] = self._known[key]

    def _new_symbol(self, place: int) -> Any:
        column = self._columns[place]
        sign = -1 if isinstance(column[-1], int) and column[-1] < 0 else 1
        symbol = self._sizes.symbol(sign * column[-1])
        self._sources[repr(symbol)] = place, sign
        if isinstance(column[-1], float):
            return symbol
        self._ints.append((tuple(sign * value for value in column), symbol))
        return sign * symbol

    def _explanations(self, column: Row, varies: bool) -> Iterator[Any]:
        recent = self._ints[:8]
        for degree in (1, 2, 3):
            for factors in itertools.combinations_with_replacement(recent, degree):
                values = tuple(math.prod(row) for row in zip(*(known for known, _ in factors)))
                scale = column[-1] // values[-1]
                if (varies or scale == 1) and all(v * scale == c for v, c in zip(values, column)):
                    yield math.prod((symbol for _, symbol in factors), start=scale)
        for values, symbol in recent if varies else ():
            if len({c - v for c, v in zip(column, values)}) == 1:
                yield symbol + (column[-1] - values[-1])

    def _symbols(self, row: Row) -> dict[str, Any]:
        return {name: sign * row[place] for name, (place, sign) in self._sources.items()}

    def bind(self, row: Row) -> dict[str, Any] | None:
        """The symbols' values for these numbers, or None if the numbers do not fit the pattern."""
        symbols = self._symbols(row)
        if any(type(value) is int and not SMALLEST <= value < 2**63 for value in symbols.values()):
            return None
        return symbols if evaluate(self._pattern, symbols) == row else None

    def misfit(self, row: Row) -> int | None:
        """The place of the first number that does not fit the pattern."""
        expected = evaluate(self._pattern, self._symbols(row))
        return next((place for place, n in enumerate(row) if n != expected[place]), None)

    def failed_guard(self, row: Row) -> str:
        symbols = self._symbols(row)
        failed = [guard for guard in self._sizes.guards if not evaluate(guard, symbols)]
        values = ", ".join(f"{name} = {value}" for name, value in symbols.items())
        return f"`{failed[0]}` fails for {values}" if failed else f"it is out of range: {values}"
