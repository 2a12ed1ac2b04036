"""Tells listeners, such as `tcompile trace`, what the compiler does and how long it takes.

| kind | is | facts |
| --- | --- | --- |
| "compile" | a forward graph is compiled | `function`, `cause` (None the first time), `region` |
| "backward" | a backward of the region `forward` is | `forward`, `region`, `variant` |
| "break" | a call is split | `function`, `reason`, `file`, `line` |
| "python" | a call runs its Python | `function`, `capture` |
| "run" | what that Python recorded is run | |
| "eager" | a recording runs op by op | `function`, `reason` |
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple


class CompilerEvent(NamedTuple):
    """One thing that the compiler has done. The table above lists the kinds and their facts."""

    kind: str
    facts: dict[str, Any]
    start: float  # by `time.perf_counter`
    seconds: float


listeners: list[Callable[[CompilerEvent], None]] = []


def emit(kind: str, **facts: Any) -> None:
    for listener in listeners:
        listener(CompilerEvent(kind, facts, time.perf_counter(), 0.0))


def span(kind: str, **facts: Any) -> AbstractContextManager[dict[str, Any]]:
    """An event that lasts for a `with` block, which may add to the facts that it is given."""
    return _timed(kind, facts) if listeners else nullcontext(facts)


@contextmanager
def _timed(kind: str, facts: dict[str, Any]) -> Iterator[dict[str, Any]]:
    start = time.perf_counter()
    try:
        yield facts
    finally:
        event = CompilerEvent(kind, facts, start, time.perf_counter() - start)
        for listener in listeners:
            listener(event)


@contextmanager
def listening(listener: Callable[[CompilerEvent], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
