"""Decides which of a recording's numbers are symbolic, and how they follow from each other.

User code sees plain ints, so a size that it computed (`B * T`) arrives as just another number. It
is explained from the symbols before it where the recordings seen so far allow, and the explanation
becomes a guard. A wrong guess costs a recompile, with one more recording to go by.

A size that the function cuts into equal parts is a multiple of a symbol. Only then can the code
generator prove that the parts are equal, and fuse them as it does at fixed sizes.

A number that is no size, such as a factor or a step count, gets a symbol that may have any value.
Whether it is one shows only in the graph, so a recording may be traced more than once.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..ir import primitives as P
from ..ir.graph import Node
from ..ir.sym import (
    INTEGER,
    NATURAL,
    SIZE,
    SMALLEST,
    SizeEnv,
    SymInt,
    concrete,
    evaluate,
    hint,
    same,
    symbols_in,
)
from .recording import Hole, Structure, Template

Row = tuple[Any, ...]
Factors = dict[Row, int]  # for a size's values in each row, the parts into which it is cut

_LEAST = {SIZE: SMALLEST, NATURAL: 0}
MOST_SLICES = 8
SHORTEST_SLICE = 8  # a shorter one of fixed length is only by chance an equal part
MOST_FREE = 64  # numbers that get a symbol each. A large model's kernels need its constants.


class Freedom(enum.IntEnum):
    """Which of the operators' numbers get symbols that may have any value, unless they are sizes."""

    NONE = enum.auto()
    CHANGING = enum.auto()
    ALL = enum.auto()


@dataclass(frozen=True)
class Advice:
    """What earlier attempts to trace a recording have learnt about its numbers."""

    freedom: Freedom = Freedom.NONE
    kinds: Mapping[int, str] = field(default_factory=dict)  # of some ints' symbols, by place
    factors: Factors | None = None  # None until they have been looked for


class BetterSymbols(Exception):
    """Asks for the recording to be traced again, with this advice."""

    def __init__(self, advice: Advice) -> None:
        self.advice = advice


class Symbols:
    """Chooses symbols for the numbers of a structure, from its rows: those of each recording seen.

    `numbers` has the last row's numbers, some of them symbolic.
    """

    def __init__(
        self,
        sizes: SizeEnv,
        structure: Structure,
        rows: Sequence[Row],
        all_sizes: bool,
        advice: Advice | None = None,
    ) -> None:
        self._sizes, self._advice = sizes, advice or Advice()
        self._factors = self._advice.factors or {}
        self._free: dict[int, str] = {}  # by place, the int symbols that may be below SMALLEST
        self.sources: dict[str, tuple[int, int]] = {}  # where in a row a symbol is, times what
        self._takes_ints: list[int] = []  # the places of floats for which an int may stand
        self._were_ints = [
            place
            for place, column in enumerate(zip(*rows))
            if self._advice.freedom is not Freedom.NONE and place not in self._advice.kinds
            if float in map(type, column) and type(column[-1]) is int
        ]
        rows = [_with_floats(row, self._were_ints) for row in rows]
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
        self._arguments(range(place, len(self.numbers)), may_guess=all_sizes and self._guessing)
        self._pattern = f"({''.join(f'{number!r}, ' for number in self.numbers)})"
        self._types = list(map(type, rows[-1]))
        sizes.changing.update(name for name, (at, _) in self.sources.items() if self._varies(at))

    def _varies(self, place: int) -> bool:
        return len(set(self._columns[place])) > 1

    def _input(self, layout: Template, place: int, all_sizes: bool) -> int:
        """Choose symbols for one input's sizes and strides, which start at `place` in a row.

        Gives the place after them.
        """
        shape: list[tuple[Row, Any]] = []  # each size's values in the rows, and its expression
        for size in layout[1][1:]:
            if size is Hole.INT:
                is_width = bool(shape) and self.numbers[place] in self._widths
                self._number(place, force=all_sizes and not is_width)
                shape.append((self._columns[place], self.numbers[place]))
                place += 1
            else:
                shape.append(((size,) * len(self._rows), size))
        # A stride is mostly the product of the sizes that lie inside it.
        strides = layout[2][1:]
        holes = list(enumerate((d for d, s in enumerate(strides) if s is Hole.INT), place))
        # Rows in which other strides are 0 or 1 have another layout, and tell nothing of this one.
        ones = [[min(row[at], SMALLEST) for at, _ in holes] for row in self._rows]
        alike = [n for n, each in enumerate(ones) if each == ones[-1]]
        products = [shape[dim] for dim, stride in enumerate(strides) if stride == 1]
        for at, dim in sorted(holes, key=lambda hole: (self._columns[hole[0]][-1], -hole[1])):
            column = self._columns[at]
            fitting = [p for values, p in products if all(values[n] == column[n] for n in alike)]
            if fitting and column[-1] >= SMALLEST:
                self.numbers[at] = fitting[-1]
            elif column[-1] >= SMALLEST:
                self._number(at, force=all_sizes)
            values = tuple(a * b for a, b in zip(column, shape[dim][0]))
            products.append((values, self.numbers[at] * shape[dim][1]))
        return place + len(holes)

    def _arguments(self, places: range, may_guess: bool) -> None:
        """Choose symbols for the numbers that operators are given, at these places in a row."""
        free = [place for place in places if self._is_free(place, self._advice.freedom)]
        if len(free) > MOST_FREE:
            free = [place for place in free if self._is_free(place, Freedom.CHANGING)]
        shared: dict[Any, Any] = {}
        for place in free:
            column = self._columns[place]
            key = place if len(free) <= MOST_FREE else (type(column[-1]), column)
            if key not in shared:
                shared[key] = self._sizes.symbol(column[-1], INTEGER)
                self.sources[repr(shared[key])] = place, 1
            self.numbers[place] = shared[key]
            if isinstance(column[-1], int):
                self._free[place] = repr(shared[key])
        for place in sorted({*places}.difference(free)):
            self._number(place, may_guess=may_guess)

    def _is_free(self, place: int, freedom: Freedom) -> bool:
        column = self._columns[place]
        if freedom is Freedom.NONE or self._advice.kinds.get(place, INTEGER) != INTEGER:
            return False
        if isinstance(column[-1], float) or not self._varies(place):
            return freedom is Freedom.ALL
        return next(self._explanations(column, True), None) is None  # by the inputs' sizes

    def _values(self, expression: Any) -> Row:
        try:
            return tuple(concrete(expression, self._symbols(row)) for row in self._rows)
        except ZeroDivisionError:  # in a row that this graph is not for
            return (0,) * len(self._rows)

    def _number(self, place: int, force: bool = False, may_guess: bool = False) -> None:
        """Replace the number at `place` by a formula in earlier symbols, or else by a new symbol.

        A number that is equal in all rows stays fixed, except that `force` gives it a symbol, and
        `may_guess` a formula if one fits.
        """
        column = self._columns[place]
        varies = self._varies(place)
        kind = NATURAL if self._advice.kinds.get(place) == NATURAL else SIZE
        if not (varies or force or may_guess):
            return
        if kind == SIZE and isinstance(column[-1], int) and abs(column[-1]) < SMALLEST:
            if varies and column[-1] == 1 and all(column != known for known, _ in self._ints):
                self._ints.append((column, 1))  # it stays 1, but explains products in other rows
            return
        key = (type(column[-1]), kind, *column)
        if key not in self._known:
            # Two values of a small amount, such as a padding, fit many a formula by chance.
            is_telling = kind == SIZE or len(set(column)) > 2
            is_sought = isinstance(column[-1], int) and is_telling
            found = next(self._explanations(column, varies), None) if is_sought else None
            if found is None and not (varies or force):
                return
            self._known[key] = (
                self._new_symbol(place) if found is None or (force and not varies) else found
            )
        self.numbers[place] = self._known[key]
        if repr(self._known[key])[0] == NATURAL:
            self._free[place] = symbols_in(self._known[key])[0]

    def _new_symbol(self, place: int) -> Any:
        """Make a symbol for the number at `place`, and give the number's expression in it.

        That is a multiple of the symbol for a negative int, and for a size that is cut into equal
        parts.
        """
        column = self._columns[place]
        if isinstance(column[-1], float):
            symbol = self._sizes.symbol(column[-1])
            self.sources[repr(symbol)] = place, 1
            return symbol
        if self._advice.kinds.get(place) == NATURAL:
            symbol = self._sizes.symbol(column[-1], NATURAL)
            self.sources[repr(symbol)] = place, 1
            self._ints.append((column, symbol))
            return symbol
        scale = -1 if column[-1] < 0 else self._factors.get(column, 1)
        values = tuple(value // scale for value in column)
        symbol = self._known.get((int, SIZE, *values)) if scale > 1 else None
        if symbol is None:
            symbol = self._sizes.symbol(values[-1])
            self.sources[repr(symbol)] = place, scale
            if scale < 2 or not self._guessing:  # small factors explain too much by chance
                self._ints.append((values, symbol))
        if scale > 1:
            self._known[int, SIZE, *values] = symbol
            self._ints.append((column, scale * symbol))
        return scale * symbol

    def review(self, nodes: Sequence[Node], among_floats: Container[int]) -> None:
        """Raises `BetterSymbols` if the graph that these symbols gave shows better ones.

        At the places `among_floats` all of an operator's tensors are floating. If it takes a float
        there, then by the rules of promotion an int means the float that equals it.
        """
        floats = [at for at, kind in enumerate(self._types) if kind is float]
        self._takes_ints = [at for at in floats if at in among_floats]
        exact = [at for at in self._takes_ints if abs(self._rows[-1][at]) < 2**53]
        kinds = dict.fromkeys({*self._were_ints}.difference(exact), INTEGER)
        if kinds := kinds or self._narrower_kinds(nodes):
            raise BetterSymbols(replace(self._advice, kinds={**self._advice.kinds, **kinds}))
        if self._advice.factors is None and (factors := self._find_factors(nodes)):
            raise BetterSymbols(replace(self._advice, factors=factors))

    def _narrower_kinds(self, nodes: Sequence[Node]) -> dict[int, str]:
        """By place, the kinds for free symbols that have turned out to shape a tensor.

        Kernels need to know that a size is at least SMALLEST, and a padding or an offset at least 0.
        """
        if not self._free:
            return {}
        shaping, whole = set[str](), set[str]()
        for node in nodes:
            for size in node.shape if node.op is P.Full else node.shape + node.params:
                shaping.update(symbols_in(size))
            for size in node.shape:
                if isinstance(size, SymInt) and len(size.terms) == 1:
                    whole.update(*size.terms)
        kinds = {}
        for place, name in self._free.items():
            if name in shaping:
                is_amount = self._varies(place) and min(self._columns[place]) >= 0
                kinds[place] = NATURAL if is_amount and name not in whole else SIZE
        known = self._advice.kinds
        return {at: kind for at, kind in kinds.items() if known.get(at) not in (kind, SIZE)}

    def _find_factors(self, nodes: Iterable[Node]) -> Factors:
        """The sizes that these nodes cut into equal parts in every row, each with the number of parts."""
        factors: Factors = {}
        if not self._ints:
            return factors
        for node in nodes:
            for size, parts in self._cuts(node):
                values = self._values(size)
                parts = math.lcm(parts, factors.get(values, 1))
                if parts > 1 and all(v % parts == 0 and v >= SMALLEST * parts for v in values):
                    factors[values] = parts
        return factors

    def _is_symbol(self, size: int) -> bool:
        return isinstance(size, SymInt) and repr(size) in self.sources and repr(size)[0] == SIZE

    def _cuts(self, node: Node) -> Iterator[tuple[int, int]]:
        """The symbolic sizes that a slice or a reshape cuts into equal parts, each with how many."""
        if node.op is P.Slice and self._is_symbol(size := node.inputs[0].shape[node.dim]):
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

    def _explanations(self, column: Row, varies: bool) -> Iterator[SymInt]:
        """Formulas in the symbols so far that give a number's value in every row."""
        recent = self._ints[:8]
        for degree in (1, 2, 3):
            for factors in itertools.combinations_with_replacement(recent, degree):
                values = tuple(math.prod(row) for row in zip(*(known for known, _ in factors)))
                scale = column[-1] // (values[-1] or 1)
                if (varies or scale == 1) and all(v * scale == c for v, c in zip(values, column)):
                    product = math.prod((symbol for _, symbol in factors), start=scale)
                    if isinstance(product, SymInt):  # and not a size that is 1 this time
                        yield product
        if not varies:
            return
        for values, symbol in recent:
            if isinstance(symbol, SymInt) and len({c - v for c, v in zip(column, values)}) == 1:
                yield symbol + (column[-1] - values[-1])

    def _symbols(self, row: Row) -> dict[str, Any]:
        return {
            name: row[place] if scale == 1 else row[place] // scale
            for name, (place, scale) in self.sources.items()
        }

    def _promoted(self, row: Row) -> Row:
        ints = [at for at in self._takes_ints if type(row[at]) is int and abs(row[at]) < 2**53]
        return _with_floats(row, ints) if ints else row

    def bind(self, row: Row) -> dict[str, Any] | None:
        """The symbols' values for these numbers, or None if the numbers do not fit the pattern."""
        row = self._promoted(row)
        symbols = self._symbols(row)
        if list(map(type, row)) != self._types:
            return None
        if any(name[0] in _LEAST and n < _LEAST[name[0]] for name, n in symbols.items()):
            return None
        return symbols if evaluate(self._pattern, symbols) == row else None

    def misfit(self, row: Row) -> int | None:
        """The place of the first number that does not fit the pattern."""
        row = self._promoted(row)
        expected = zip(evaluate(self._pattern, self._symbols(row)), self._types)
        return next(
            (at for at, pair in enumerate(expected) if pair != (row[at], type(row[at]))), None
        )

    def failed_guard(self, row: Row) -> str:
        symbols = self._symbols(row)
        failed = [guard for guard in self._sizes.guards if not evaluate(guard, symbols)]
        values = ", ".join(f"{name} = {value}" for name, value in symbols.items())
        return f"`{failed[0]}` fails for {values}" if failed else f"it is out of range: {values}"


def _with_floats(row: Row, places: Iterable[int]) -> Row:
    numbers = list(row)
    for place in places:
        numbers[place] = float(numbers[place])
    return tuple(numbers)


def _is_trimmed(size: int, length: int) -> bool:
    return isinstance(cut := size - length, int) and cut < SHORTEST_SLICE
