"""Watches one call, line by line, and has the snapshot take what each line can read before it runs."""

from __future__ import annotations

import fnmatch
import gc
import importlib.util
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from ...autograd.function import FunctionCtx
from ...runtime import alias
from ..errors import Obstacle, Unguardable
from . import allowlist
from .mentions import Mention, Mentions, mentions_of
from .snapshot import Snapshot


class Observer:
    """A context manager that watches its block through `sys.settrace`.

    `refuse` is called before the first line that cannot be guarded. That ends the watch, unless
    `keeps_watching` is set, so that the snapshot can undo later changes too.
    """

    is_observer = True

    def __init__(
        self,
        refuse: Callable[[Obstacle], None],
        banned: Sequence[str] = (),
        excusable: Sequence[str] = (),
        keeps_watching: bool = False,
    ) -> None:
        """Of the `banned` names, those that are `excusable` are only noted, for the caller to judge."""
        self.excused: Obstacle | None = None
        self._excusable = excusable
        self.snapshot = Snapshot(keeps_watching)
        self._refuse, self._banned, self._keeps_watching = refuse, banned, keeps_watching
        self._unseen: dict[tuple[types.CodeType, int], Mentions] = {}
        self._refused = self._is_importing = False

    def __enter__(self) -> None:
        self._collecting, self._before = gc.isenabled(), sys.gettrace()
        self._outermost = id(sys._getframe(1))
        if self._collecting:
            gc.disable()  # a finaliser would look like part of the call
        sys.settrace(self)

    def __exit__(self, *error: object) -> None:
        if error[0] is None and not self._refused and sys.gettrace() is not self:
            self._stop("a debugger took over the call", sys._getframe(1))
        self._stand_down()

    def _stand_down(self) -> None:
        if sys.gettrace() is self or sys.gettrace() is None:
            sys.settrace(self._before)
        if self._collecting:
            gc.enable()
            self._collecting = False  # the rest of the call may turn it off for itself

    def __call__(self, frame: types.FrameType, event: str, argument: object) -> Any:
        """Python calls this as each function starts. It returns the tracer of its lines, if any."""
        code = frame.f_code
        if self._refused or allowlist.is_unobserved(code):
            return None
        if code not in self.snapshot.codes:
            if (culprit := self._culprit(frame)) is not None:
                self._stop(f"it calls {code.co_qualname} by a way that cannot be guarded", culprit)
            is_import = code.co_name == "<module>" and "__spec__" in frame.f_globals
            return self._watch_import() if is_import and self._keeps_watching else None
        key = code, id(frame.f_globals)
        if key not in self._unseen:
            certain, conditional, offsets = mentions_of(code, code.co_filename)
            self._unseen[key] = Mentions(dict(certain), dict(conditional), offsets)
            self._report(frame, [("call", ""), *self._unseen[key].certain.pop(None, ())])
        return self._on_event if any(self._unseen[key][:2]) else None

    def _watch_import(self) -> Any:
        """Keep what an import changes, such as a registry, from being undone: it runs only once."""
        if self._is_importing:
            return None
        self._is_importing, earlier = True, self.snapshot.undo.present()

        def on_event(frame: types.FrameType, event: str, argument: object) -> Any:
            if event == "return":
                self._is_importing = False
                self.snapshot.undo.keep_changes_since(earlier)
            return on_event

        return on_event

    def _culprit(self, frame: types.FrameType) -> types.FrameType | None:
        """For code that the snapshot has not reached, the line to blame. None if it is harmless."""
        caller = frame.f_back
        if caller is not None and caller.f_code in self.snapshot.codes:
            return caller
        if allowlist.is_our_library(frame):
            return None
        # Unobserved code has called back into the user's.
        while caller is not None and id(caller) != self._outermost:
            if caller.f_code in self.snapshot.codes:
                return caller
            if allowlist.is_machinery(caller.f_code):
                return None
            caller = caller.f_back
        return frame

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if self._refused:
            return None
        certain, conditional, offsets = self._unseen[frame.f_code, id(frame.f_globals)]
        if event == "line":
            if offsets:
                waiting = offsets.get(frame.f_lineno, ())
                frame.f_trace_opcodes = not conditional.keys().isdisjoint(waiting)
            if frame.f_lineno in certain:
                self._report(frame, certain.pop(frame.f_lineno))
        elif event == "opcode" and frame.f_lasti in conditional:
            self._report(frame, conditional.pop(frame.f_lasti))
        return self._on_event

    def _report(self, frame: types.FrameType, mentions: Sequence[Mention]) -> None:
        """Have the snapshot take what these names can reach, before the line runs."""
        self.snapshot.origin = frame.f_code.co_filename, frame.f_lineno
        for use, name in mentions:
            try:
                self._mention(frame, use, name)
                if self._banned:
                    self._check_ban(frame, use, name)
            except Unguardable as reason:
                self._stop(str(reason), frame)
                if self._refused:
                    return

    def _mention(self, frame: types.FrameType, use: str, name: str) -> None:
        """Tell the snapshot of a name that is about to be used. Raises if it cannot be guarded."""
        snapshot, is_named = self.snapshot, allowlist.passes_names_on(frame.f_code)
        if is_named:
            use = {"global": "lookup", "string": "attribute"}.get(use, use)
        if use in ("global", "lookup"):
            snapshot.mention_global(frame.f_globals, frame.f_builtins, name, use == "lookup")
        elif use == "import":
            try:
                name = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
            except ImportError:
                raise Unguardable(f"it imports {name}") from None
            snapshot.mention_module(alias.meant(name, frame.f_globals))
        elif use == "call":
            snapshot.mention(frame.f_code)
        elif use == "special":
            snapshot.special_methods.add(name)
        elif use in ("cell", "string"):
            snapshot.mention((use, name))
        elif name in allowlist.ESCAPING:
            raise Unguardable(f"it uses {name}")
        else:
            if name in allowlist.WIDENING and not is_named:
                snapshot.widen()
            snapshot.mention(name)

    def _check_ban(self, frame: types.FrameType, use: str, name: str) -> None:
        """Raise if a traced backward reads one of the banned attributes."""
        if self.snapshot.is_wide:
            raise Unguardable("it reads attributes whose names are not written out")
        if use == "own attribute":  # `ctx.stride` is a plain value
            reads = type(frame.f_locals.get(frame.f_code.co_varnames[0])) is not FunctionCtx
        else:
            reads = use == "attribute" or (use == "global" and callable(frame.f_globals.get(name)))
        if reads and any(fnmatch.fnmatchcase(name, pattern) for pattern in self._banned):
            reason = f"it reads {name}, which may differ when the backward really runs"
            if name not in self._excusable:
                raise Unguardable(reason)
            self.excused = self.excused or Obstacle(
                reason, frame.f_code.co_filename, frame.f_lineno
            )

    def _stop(self, reason: str, frame: types.FrameType) -> None:
        if not self._keeps_watching:
            self._refused = True
            self._stand_down()
        self._refuse(Obstacle(reason, frame.f_code.co_filename, frame.f_lineno))
