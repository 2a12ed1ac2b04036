"""Decides which of a recording's numbers are symbolic, and how they follow from each other.

User code sees plain ints, so a size that it computed (`B * T`) arrives as just another number. It
is explained from the symbols before it where the recordings seen so far allow, and the explanation
becomes a guard. A wrong guess costs a recompile, with one more recording to go by.

A size that the function cuts into equal parts is a multiple of a symbol. Only then can the code
generator prove that the parts are equal, and fuse them as it does at fixed sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.sym import SMALLEST, SizeEnv, SymInt, concrete, evaluate, hint, same
from .recording import Hole, Structure

Row = tuple[Any, ...]
Factors = dict[Row, int]  # for a size's values in each row, the parts into which it is cut

MOST_SLICES = 8
SHORTEST_SLICE = 8  # a shorter one of fixed length is only by chance an equal part


class BetterSymbols(Exception):
    """Asks for the recording to be traced again, with these factors."""

    def __init__(self, factors: Factors) -> None:
        self.factors = factors


class Symbols:
    """`numbers` has the last row's numbers, some of them symbolic."""

    def __init__(
        self,
        sizes: SizeEnv,
        structure: Structure,
        rows: Sequence[Row],
        all_sizes: bool,
        factors: Factors | None = None,
    ) -> None:
        self._sizes, self._factors = sizes, factors or {}
        self.sources: dict[str, tuple[int, int]] = {}  # where in a row a symbol is, times what
        self._rows, self._columns = rows, list(zip(*rows))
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
        return tuple(concrete(expression, self._symbols(row)) for row in self._rows)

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
        if isinstance(column[-1], float):
            symbol = self._sizes.symbol(column[-1])
            self.sources[repr(symbol)] = place, 1
            return symbol
        scale = -1 if column[-1] < 0 else self._factors.get(column, 1)
        values = tuple(value // scale for value in column)
        symbol = self._known.get((int, *values)) if scale > 1 else None
        if symbol is None:
            symbol = self._sizes.symbol(values[-1])
            self.sources[repr(symbol)] = place, scale
            if scale < 2 or not self._guessing:  # small factors explain too much by chance
                self._ints.append((values, symbol))
        if scale > 1:
            self._known[int, *values] = symbol
            self._ints.append((column, scale * symbol))
        return scale * symbol

    def factors(self, nodes: Iterable[Node]) -> Factors:
        """For the symbols that these views cut into equal parts, in every row."""
        factors: Factors = {}
        for node in nodes if self._ints else ():
            for size, parts in self._cuts(node):
                values = self._values(size)
                parts = math.lcm(parts, factors.get(values, 1))
                if parts > 1 and all(v % parts == 0 and v >= SMALLEST * parts for v in values):
                    factors[values] = parts
        return factors

    def _is_symbol(self, size: Any) -> bool:
        return isinstance(size, SymInt) and repr(size) in self.sources

    def _cuts(self, node: Node) -> Iterator[tuple[Any, int]]:
        if node.op is P.Slice and self._is_symbol(size := node.inputs[0].shape[node.params[0]]):
            _, start, length, step = node.params
            if isinstance(length, SymInt) or length >= SHORTEST_SLICE:
                parts, lengths = hint(size) // max(hint(length), 1), self._values(length)
                in_step = not same(step, 1) or hint(start) % max(lengths[-1], 1) == 0
                is_part = self._values(size) == tuple(parts * each for each in lengths)
                # `x[2:]` is a half of 4 only by chance.
                if is_part and in_step and parts <= MOST_SLICES and not _is_trimmed(size, length):
                    yield size, parts
        elif node.op is P.Reshape and not same(node.numel, node.inputs[0].numel):
            before, after = ([n for n in x.shape if not same(n, 1)] for x in (*node.inputs, node))
            for order in (1, -1):  # the first dimension that changes, from either end
                pairs = zip(before[::order], after[::order])
                old, new = next((pair for pair in pairs if not same(*pair)), (1, 1))
                if self._is_symbol(old) and isinstance(new, int):
                    yield old, new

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
        return {
            name: row[place] if scale == 1 else row[place] // scale
            for name, (place, scale) in self.sources.items()
        }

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


def _is_trimmed(size: Any, length: Any) -> bool:
    return isinstance(cut := size - length, int) and cut < SHORTEST_SLICE
