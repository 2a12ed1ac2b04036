"""Watches one call, line by line, and has the snapshot take what each line can read before it runs."""

from __future__ import annotations

import dis
import fnmatch
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from . import allowlist
from .errors import Obstacle
from .snapshot import Snapshot, Unguardable

Mention = tuple[str, str]  # how a name is used, and the name
_USES = {
    **dict.fromkeys(("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"), "global"),
    **dict.fromkeys(("STORE_NAME", "DELETE_NAME"), "local"),  # of a class body
    "IMPORT_NAME": "import",
}


@lru_cache(maxsize=4096)
def _mentions(code: types.CodeType, file: str) -> dict[int | None, list[Mention]]:
    """The names on each line. Equal code from two files is told apart, for its line numbers."""
    lines: dict[int | None, list[Mention]] = defaultdict(list)
    for instruction in dis.get_instructions(code):
        line = instruction.positions and instruction.positions.lineno
        if instruction.opcode in dis.hasname:
            lines[line].append((_USES.get(instruction.opname, "attribute"), instruction.argval))
        elif instruction.opcode in dis.hasfree and instruction.opname not in (
            "MAKE_CELL",
            "LOAD_CLOSURE",
        ):
            lines[line].append(("cell", instruction.argval))
        elif instruction.opname == "MATCH_CLASS":
            lines[line].append(("attribute", "getattr"))
        elif instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str):
            lines[line].append(("string", instruction.argval))
    return dict(lines)


class Observer:
    """A context manager. `refuse` is called, once, before the first line that cannot be vouched for."""

    is_observer = True

    def __init__(self, refuse: Callable[[Obstacle], None], banned: Sequence[str] = ()) -> None:
        self.snapshot = Snapshot()
        self._refuse, self._banned = refuse, banned
        self._unseen: dict[tuple[types.CodeType, int], dict[int | None, list[Mention]]] = {}
        self._refused = False

    def __enter__(self) -> None:
        self._collecting = gc.isenabled()
        gc.disable()  # a finaliser would look like part of the call
        sys.settrace(self)

    def __exit__(self, *error: object) -> None:
        if sys.gettrace() is self:
            sys.settrace(None)
        elif error[0] is None and not self._refused:
            self._stop("a debugger took over the call", sys._getframe(1))
        if self._collecting:
            gc.enable()

    def __call__(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if self._refused or allowlist.is_unobserved(code):
            return None
        if code not in self.snapshot.codes:
            caller = frame.f_back
            if caller is not None and caller.f_code in self.snapshot.codes:
                self._stop(f"it calls {code.co_qualname} by a way that cannot be guarded", caller)
            return None  # else it is a library that trusted code uses
        key = code, id(frame.f_globals)
        if key not in self._unseen:
            self._unseen[key] = dict(_mentions(code, code.co_filename))
            self._report(frame, [("call", ""), *self._unseen[key].pop(None, ())])
        return self._on_line if self._unseen[key] else None

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "line" and not self._refused:
            self._report(
                frame, self._unseen[frame.f_code, id(frame.f_globals)].pop(frame.f_lineno, ())
            )
        return self._on_line

    def _report(self, frame: types.FrameType, mentions: Sequence[Mention]) -> None:
        try:
            for use, name in mentions:
                self._mention(frame, use, name)
        except Unguardable as reason:
            self._stop(str(reason), frame)

    def _mention(self, frame: types.FrameType, use: str, name: str) -> None:
        snapshot = self.snapshot
        if use in ("attribute", "global", "string") and any(
            fnmatch.fnmatchcase(name, b) for b in self._banned
        ):
            raise Unguardable(f"it reads {name}, which may differ when the backward really runs")
        if use == "attribute" and name in allowlist.ESCAPING:
            raise Unguardable(f"it uses {name}")
        if use in ("attribute", "global") and name in allowlist.WIDENING:
            snapshot.widen()
        if use == "global":
            snapshot.mention_global(frame.f_globals, frame.f_builtins, name)
        elif use == "import":
            snapshot.mention_module(name)
        elif use != "local":
            snapshot.mention(
                frame.f_code if use == "call" else name if use == "attribute" else (use, name)
            )

    def _stop(self, reason: str, frame: types.FrameType) -> None:
        self._refused = True
        self._refuse(Obstacle(reason, frame.f_code.co_filename, frame.f_lineno))
