"""The programs of one compiled function, found by a recording's structure and numbers."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from ..aot.node import BoundRegion
from ..aot.program import Program
from ..aot.recording import Recording, Structure
from ..aot.region import LOCK, Compiler
from ..aot.symbols import Row
from ..runtime.counters import log
from .config import config

REMEMBERED_ROWS = 512


@dataclass
class _Family:
    """The programs for recordings that differ only in their numbers."""

    programs: list[Program] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # that each was compiled for
    bound: dict[Row, tuple[Program, BoundRegion]] = field(default_factory=dict)


class Programs:
    def __init__(self, name: str, dynamic: bool | None, compiler: Compiler) -> None:
        self._name, self._dynamic, self._compiler = name, dynamic, compiler
        self._families: dict[Structure, _Family] = {}
        self._count = 0
        self._warned = False

    def find(self, recording: Recording, has_functions: bool) -> tuple[Program, BoundRegion] | None:
        """None if it takes another program, and the limit has been reached."""
        row = recording.numbers
        with LOCK:
            family = self._families.get(recording.structure) or _Family()
            if row in family.bound:
                return family.bound[row]
            fitting = ((p, bound) for p in reversed(family.programs) if (bound := p.bind(row)))
            found = next(fitting, None) or self._compile(family, recording, has_functions)
            if found is not None:
                self._families[recording.structure] = family
                if len(family.bound) >= REMEMBERED_ROWS:
                    del family.bound[next(iter(family.bound))]
                family.bound[row] = found
            return found

    def _compile(
        self, family: _Family, recording: Recording, has_functions: bool
    ) -> tuple[Program, BoundRegion] | None:
        row = recording.numbers
        why = (
            family.programs[-1].symbols.why_not(row)
            if family.programs
            else "its operators, dtypes or layouts are new"
        )
        if self._count >= config.recompile_limit:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self._name} has reached tcompile.config.recompile_limit ({config.recompile_limit} "
                    f"graphs), so calls that fit none of them run eagerly. The last guard to fail: {why}",
                    stacklevel=1,
                )
            return None
        if self._count:
            log("recompiles", lambda: f"{self._name}: {why}")
        rows = [*family.rows, row]
        if self._dynamic is False:  # sizes stay fixed, but floats may still become arguments
            rows = [r for r in rows if all(a == b or isinstance(a, float) for a, b in zip(r, row))]
        try:
            program = Program(recording, rows, bool(self._dynamic), self._compiler, has_functions)
        except TypeError as error:
            if len(rows) == 1 and not self._dynamic:
                raise
            why = f"its sizes stay fixed, since an operator needs them ({error})"
            log("recompiles", lambda: f"{self._name}: {why}")
            program = Program(recording, [row], False, self._compiler, has_functions)
        bound = program.bind(row)
        assert bound is not None
        self._count += 1
        family.programs.append(program)
        family.rows.append(row)
        return program, bound
