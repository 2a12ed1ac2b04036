"""The programs of one compiled function, found by a recording's structure and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..aot.node import BoundRegion
from ..aot.program import Program, compile_program
from ..aot.recording import (
    InputSpec,
    NeedsFixedSize,
    Opened,
    RecordedCall,
    Recording,
    Structure,
    count_numbers,
)
from ..aot.symbols import Advice, BetterSymbols, Freedom, Row
from ..core.state import NeedsValue
from ..ir.sym import SMALLEST
from ..machine.options import CompileOptions
from ..runtime import events
from ..runtime.bounded import BoundedDict
from ..runtime.collector import collector_paused
from ..runtime.counters import log
from ..runtime.locks import COMPILING
from .config import config
from .errors import warn

REMEMBERED_ROWS = 512
REMEMBERED_FAMILIES = 64  # of those that have no program of their own
Found = tuple[Program, BoundRegion]


@dataclass(eq=False)
class _Family:
    """The programs for recordings that differ only in their numbers.

    Families with the same opened structure are relatives. They learn from each other's rows, and
    share the programs that are made for that structure.
    """

    structure: Structure
    programs: list[Program] = field(default_factory=list)
    shared: list[Program] | None = None  # None until it has met a relative
    rows: list[Row] = field(default_factory=list)  # that made a program necessary
    untraceable: str | None = None  # why no graph can express them
    why_fixed: str | None = None  # why their sizes could not become symbols
    bound: dict[Row, Found] = field(default_factory=lambda: BoundedDict(REMEMBERED_ROWS))

    @cached_property
    def opened(self) -> Opened:
        return Opened.of(self.structure)

    def bind(self, row: Row) -> Found | None:
        return _bind(self.programs, row) or (
            _bind(self.shared, self.opened.row(row)) if self.shared else None
        )


def _bind(programs: Sequence[Program], row: Row) -> Found | None:
    for program in reversed(programs):
        if (bound := program.bind(row)) is not None:
            return program, bound
    return None


class Programs:
    """Finds the program for a recording, and compiles one where none fits."""

    def __init__(
        self, name: str, dynamic: bool | None, options: CompileOptions, fullgraph: bool = False
    ) -> None:
        self._name, self._dynamic, self._options = name, dynamic, options
        self._families: dict[Structure, _Family] = {}
        self._count = 0
        self._warned = fullgraph  # which gives an error in place of the warning
        self.failed_guard: str | None = None  # that made the current call run its Python

    def expect(self, recording: Recording) -> None:
        """Let the next program of this structure serve these numbers too."""
        self._family(recording.structure).rows.append(recording.numbers)

    def find(self, recording: Recording, has_functions: bool) -> Found | None:
        """A program, bound to the recording's numbers.

        None if it has to run eagerly: past the limit, or where no graph can express it.
        """
        row = recording.numbers
        with COMPILING:
            family = self._family(recording.structure)
            found = family.bound.get(row)
            if found is not None or family.untraceable:
                return found
            if (found := family.bind(row)) is None:
                with collector_paused():
                    found = self._compile(family, recording, has_functions)
            if found is not None:
                family.bound[row] = found
            return found

    def _family(self, structure: Structure) -> _Family:
        family = self._families.get(structure)
        if family is None:
            idle = [each for each in self._families.values() if not each.rows]
            if len(idle) >= REMEMBERED_FAMILIES:
                del self._families[idle[0].structure]
            family = _Family(structure)
            if (relatives := self._relatives(family)) and family.opened.is_exact:
                shared = next((x.shared for x in relatives if x.shared is not None), [])
                for each in (*relatives, family):
                    each.shared = shared if each.opened.is_exact else None
            self._families[structure] = family
        return family

    def _relatives(self, family: _Family) -> list[_Family]:
        """The other families with the same opened structure that have compiled something.

        With `dynamic=True`, those whose inputs have other layouts are left out: a first graph
        already makes every size a symbol.
        """
        own = family.structure
        return [
            other
            for other in self._families.values()
            if other.rows
            and other is not family
            and len(other.structure.calls) == len(own.calls)
            and not (self._dynamic and other.structure.inputs != own.inputs)
            and other.opened.structure == family.opened.structure
        ]

    def why_not_found(self, recording: Recording) -> str:
        """The reason, after `find` has given None."""
        with COMPILING:
            family = self._family(recording.structure)
            return family.untraceable or (
                f"it has reached tcompile.config.recompile_limit ({config.recompile_limit} graphs), "
                f"and this call fits none of them: {self._why(family, recording)}"
            )

    def _compile(self, family: _Family, recording: Recording, has_functions: bool) -> Found | None:
        """Compile a new program for the recording, which also serves earlier rows where it can.

        Gives None past the recompile limit, or where no graph can express it.
        """
        row = recording.numbers
        if self._count >= config.recompile_limit:
            events.emit("eager", function=self._name, reason="it has reached the recompile limit")
            self._warn_once(recording)
            return None
        if self._count:
            log("recompiles", lambda: f"{self._name}: {self._why(family, recording)}")
        cause = self._why(family, recording) if self._count and events.listeners else None
        programs, rows, traced = family.programs, [*family.rows, row], recording
        relatives = self._relatives(family) if family.shared is not None else []
        if relatives and family.shared is not None:
            programs, opened = family.shared, family.opened
            rows = [x.opened.row(r) for x in relatives for r in x.rows] + [*map(opened.row, rows)]
            traced = recording._replace(structure=opened.structure, numbers=rows[-1])
        earlier = sum(len(x.programs) for x in (family, *relatives)) + len(family.shared or ())
        try:
            with events.span("compile", function=self._name, cause=cause) as facts:
                program = self._trace(family, traced, rows, earlier, has_functions)
                facts["region"] = program.region
        except NeedsValue as reason:
            family.untraceable = why = str(reason)
            self._warn_once(recording)
            events.emit("eager", function=self._name, reason=why)
            return None
        bound = program.bind(traced.numbers)
        assert bound is not None
        self._count += 1
        programs.append(program)
        family.rows.append(row)
        return program, bound

    def _warn_once(self, recording: Recording) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{self._name} runs eagerly, since {self.why_not_found(recording)}")

    def _trace(
        self,
        family: _Family,
        recording: Recording,
        rows: list[Row],
        earlier: int,
        has_functions: bool,
    ) -> Program:
        """Compile a program in which the numbers that differ between `rows` are symbols.

        `earlier` programs have been made for the rows before the last. If an operator needs a fixed
        number, it tries again with fewer symbols, and at last with none.
        """
        row = recording.numbers
        if self._dynamic is False:  # sizes stay fixed, but floats may still become arguments
            rows = [r for r in rows if all(a == b or isinstance(b, float) for a, b in zip(r, row))]
        freedom = Freedom.NONE if self._dynamic is False else _freedom(recording, rows, earlier)
        advice, arguments = Advice(freedom), (bool(self._dynamic), self._options, has_functions)
        while len(rows) > 1 or self._dynamic:
            try:
                return compile_program(recording, rows, *arguments, advice)
            except BetterSymbols as better:
                advice = better.advice
            except NeedsFixedSize as reason:
                if advice.freedom is not Freedom.NONE:
                    advice = Advice(Freedom(advice.freedom - 1))
                    continue
                family.why_fixed = f"its sizes stay fixed, since {reason}"
                log("recompiles", lambda: f"{self._name}: {family.why_fixed}")
                break
        return compile_program(recording, [row], False, self._options, has_functions)

    def _why(self, family: _Family, recording: Recording) -> str:
        """What tells the recording from the latest one that was compiled."""
        structure, row, programs = recording.structure, recording.numbers, family.programs
        if family.shared:
            structure, row, programs = (
                family.opened.structure,
                family.opened.row(row),
                family.shared,
            )
        if not programs:
            compiled = [x.structure for x in self._families.values() if x.rows or x.untraceable]
            why = _difference(compiled[-1] if compiled else structure, structure)
        elif (place := (symbols := programs[-1].symbols).misfit(row)) is None:
            why = symbols.failed_guard(row)
        else:
            why = f"{_owners(structure)[place]} was {symbols.numbers[place]}, and is {row[place]}"
        if family.why_fixed:
            why += f"; {family.why_fixed}"
        return f"`{self.failed_guard}` is no longer true; {why}" if self.failed_guard else why


def _freedom(recording: Recording, rows: Sequence[Row], earlier: int) -> Freedom:
    """How little to assume of operators' numbers. The more recompiles they have cost, the less."""
    if not earlier:
        return Freedom.NONE
    start = sum(count_numbers(given.layout) for given in recording.structure.inputs)
    columns = [column for column in list(zip(*rows))[start:] if len(set(column)) > 1]
    if earlier >= 3 and any(len(set(column[:-1])) == 1 for column in columns):
        return Freedom.ALL  # yet another has begun to change, so the rest may follow one by one
    ints = [column for column in columns if type(column[-1]) is int]
    is_no_size = any(min(column) < SMALLEST or float in map(type, column) for column in ints)
    return Freedom.CHANGING if earlier >= 2 or is_no_size else Freedom.NONE


def _difference(old: Structure, new: Structure) -> str:
    for number, (a, b) in enumerate(zip(old.inputs, new.inputs)):
        for what, was, now in zip(InputSpec._fields, a, b):
            if was != now and what == "layout":
                return f"input {number} has another rank, order of strides, or size of 0 or 1"
            if was != now:
                return f"input {number} had {what}={was}, and has {what}={now}"
    for number, (before, call) in enumerate(zip(old.calls, new.calls)):
        if before.operator is not call.operator:
            return f"operator {number} was {_name(before)}, and is {_name(call)}"
        if before != call:
            return f"operator {number}, {_name(call)}, has other arguments or modes"
    return "the number of its operators or outputs is new"


def _name(call: RecordedCall) -> str:
    return call.operator.__name__.lstrip("_")


def _owners(structure: Structure) -> list[str]:
    """What each number in a row is."""
    parts = [(f"a size or stride of input {n}", x.layout) for n, x in enumerate(structure.inputs)]
    parts += [(f"an argument of {_name(call)}", call.arguments) for call in structure.calls]
    return [what for what, template in parts for _ in range(count_numbers(template))]
