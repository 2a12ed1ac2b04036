"""The programs of one compiled function, found by a recording's structure and numbers."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..aot.node import BoundRegion
from ..aot.program import Program
from ..aot.recording import Call, Given, NeedsFixedSize, Recording, Structure, count_numbers
from ..aot.region import LOCK
from ..aot.symbols import BetterSymbols, Row
from ..core.state import NeedsValue
from ..machine.options import CompileOptions
from ..runtime import events
from ..runtime.collector import collector_paused
from ..runtime.counters import log
from .config import config
from .errors import warn

REMEMBERED_ROWS = 512


@dataclass
class _Family:
    """The programs for recordings that differ only in their numbers."""

    programs: list[Program] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # that each was compiled for
    untraceable: str | None = None  # why no graph can express them
    why_fixed: str | None = None  # why their sizes could not become symbols
    bound: dict[Row, tuple[Program, BoundRegion]] = field(default_factory=dict)


class Programs:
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
        self._families.setdefault(recording.structure, _Family()).rows.append(recording.numbers)

    def find(self, recording: Recording, has_functions: bool) -> tuple[Program, BoundRegion] | None:
        """None if it has to run eagerly: past the limit, or where no graph can express it."""
        row = recording.numbers
        with LOCK:
            family = self._families.get(recording.structure) or _Family()
            found = family.bound.get(row)
            if found is not None or family.untraceable:
                return found
            fitting = ((p, bound) for p in reversed(family.programs) if (bound := p.bind(row)))
            if (found := next(fitting, None)) is None:
                with collector_paused():
                    found = self._compile(family, recording, has_functions)
            if found is not None:
                if len(family.bound) >= REMEMBERED_ROWS:
                    del family.bound[next(iter(family.bound))]
                family.bound[row] = found
            return found

    def why_not_found(self, recording: Recording) -> str:
        """The reason, after `find` has given None."""
        with LOCK:
            family = self._families.get(recording.structure) or _Family()
            return family.untraceable or (
                f"it has reached tcompile.config.recompile_limit ({config.recompile_limit} graphs), "
                f"and this call fits none of them: {self._why(family, recording)}"
            )

    def _compile(
        self, family: _Family, recording: Recording, has_functions: bool
    ) -> tuple[Program, BoundRegion] | None:
        row = recording.numbers
        if self._count >= config.recompile_limit:
            events.emit("eager", function=self._name, reason="it has reached the recompile limit")
            self._warn_once(recording)
            return None
        if self._count:
            log("recompiles", lambda: f"{self._name}: {self._why(family, recording)}")
        cause = self._why(family, recording) if self._count and events.listeners else None
        self._families[recording.structure] = family
        try:
            with events.span("compile", function=self._name, cause=cause) as facts:
                program = self._trace(family, recording, has_functions)
                facts["region"] = program.region
        except NeedsValue as obstacle:
            family.untraceable = why = str(obstacle)
            self._warn_once(recording)
            events.emit("eager", function=self._name, reason=why)
            return None
        bound = program.bind(row)
        assert bound is not None
        self._count += 1
        family.programs.append(program)
        family.rows.append(row)
        return program, bound

    def _warn_once(self, recording: Recording) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{self._name} runs eagerly, since {self.why_not_found(recording)}")

    def _trace(self, family: _Family, recording: Recording, has_functions: bool) -> Program:
        row = recording.numbers
        rows = [*family.rows, row]
        if self._dynamic is False:  # sizes stay fixed, but floats may still become arguments
            rows = [r for r in rows if all(a == b or isinstance(a, float) for a, b in zip(r, row))]
        if len(rows) > 1 or self._dynamic:
            arguments = bool(self._dynamic), self._options, has_functions
            try:
                try:
                    return Program(recording, rows, *arguments)
                except BetterSymbols as better:
                    return Program(recording, rows, *arguments, better.factors)
            except NeedsFixedSize as reason:
                family.why_fixed = f"its sizes stay fixed, since {reason}"
                log("recompiles", lambda: f"{self._name}: {family.why_fixed}")
        return Program(recording, [row], False, self._options, has_functions)

    def _why(self, family: _Family, recording: Recording) -> str:
        """What tells the recording from the latest one that was compiled."""
        structure, row = recording.structure, recording.numbers
        if not family.programs:
            why = _difference(next(reversed(self._families), structure), structure)
        elif (place := (symbols := family.programs[-1].symbols).misfit(row)) is None:
            why = symbols.failed_guard(row)
        else:
            why = f"{_owners(structure)[place]} was {symbols.numbers[place]}, and is {row[place]}"
        if family.why_fixed:
            why += f"; {family.why_fixed}"
        return f"`{self.failed_guard}` is no longer true; {why}" if self.failed_guard else why


def _difference(old: Structure, new: Structure) -> str:
    for number, (a, b) in enumerate(zip(old.inputs, new.inputs)):
        for what, was, now in zip(Given._fields, a, b):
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


def _name(call: Call) -> str:
    return call.operator.__name__.lstrip("_")


def _owners(structure: Structure) -> list[str]:
    """What each number in a row is."""
    parts = [(f"a size or stride of input {n}", x.layout) for n, x in enumerate(structure.inputs)]
    parts += [(f"an argument of {_name(call)}", call.arguments) for call in structure.calls]
    return [what for what, template in parts for _ in range(count_numbers(template))]
