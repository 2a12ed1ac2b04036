"""`compile`. A call is served by a guarded entry if one fits; else its Python runs, on a tape."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from ..aot.region import Compiler
from ..codegen.backends import check_backend, compile_graph, resolve_backend
from ..core.state import graph_break, modes, shared, state, user_line
from ..core.tensor import Tensor
from ..runtime.counters import log
from .capture import Capture, Segment
from .errors import Obstacle, refusal
from .guarded import MISS, GuardedEntry
from .observer import Observer
from .programs import Programs
from .snapshot import Unguardable

MAX_SIGNATURES = 256
MAX_ENTRIES = 8  # for one signature
_MODES = (None, "default", "reduce-overhead", "max-autotune")


@dataclass
class _Signature:
    """The entries for calls with these modes, and these shapes of their tensor arguments."""

    entries: list[GuardedEntry] = field(default_factory=list)
    misses: int = 0
    unsettled: int = 0  # observed calls in a row that changed outside state


def _is_due(count: int) -> bool:
    """Observing is slow, so what has not paid off is tried ever more seldom."""
    return count < MAX_ENTRIES or count & (count - 1) == 0


class Compiled:
    def __init__(
        self,
        function: Callable[..., Any],
        fullgraph: bool,
        dynamic: bool | None,
        compiler: Compiler,
    ) -> None:
        self.function, self.fullgraph = function, fullgraph
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.programs = Programs(self.name, dynamic, compiler)
        self.signatures: dict[tuple[Any, ...], _Signature] = {}
        self.replays = 0  # calls in a row whose Python could not be skipped at all

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if state.tape is not None or state.tracer is not None or shared.anomaly:
            return self.function(*args, **kwargs)
        key = (
            *modes(),
            *[x._meta for x in args if isinstance(x, Tensor)],
        )
        signature = self.signatures.get(key)
        if signature is None:
            if len(self.signatures) >= MAX_SIGNATURES:
                self.signatures.pop(next(iter(self.signatures)), None)
            signature = self.signatures[key] = _Signature()
        if sys.gettrace() is not None:  # a debugger wants to see the lines run
            return self._run(signature, args, kwargs, observe=False)
        for entry in signature.entries:
            found = entry.guard(self.function, args, kwargs)
            if type(found) is tuple and (result := entry.run(found)) is not MISS:
                return result
        if signature.entries and type(found) is int:
            log("guards", lambda: f"{self.name}: no longer true: {entry.descriptions[found]}")
        signature.misses += 1
        return self._run(
            signature, args, kwargs, _is_due(signature.misses) and _is_due(self.replays * 4)
        )

    def _run(
        self, signature: _Signature, args: tuple[Any, ...], kwargs: dict[str, Any], observe: bool
    ) -> Any:
        capture, before = Capture(self.name, self.programs, self.fullgraph), modes()
        observer = Observer(capture.cannot_be_skipped) if observe else None
        if observer is not None:
            capture.notes_origins, capture.fears_numpy = True, False
            try:
                observer.snapshot.add_roots(function=self.function, args=args, kwargs=kwargs)
            except Unguardable as reason:
                capture.effect(str(reason))
        state.tape = capture
        try:
            with observer if observer is not None and capture.obstacle is None else nullcontext():
                result = self.function(*args, **kwargs)
            if modes() != before:
                capture.effect("it leaves a mode, such as grad mode, changed")
        finally:
            state.tape = None
            segment = capture.flush(describe=observe)
        if observer is not None and capture.obstacle is None:
            self._add_entry(signature, observer, capture, segment, (args, kwargs), result)
        self.replays = self.replays + 1 if capture.obstacle or (self.replays and not observe) else 0
        if observer is not None and capture.obstacle is not None:
            log("guards", lambda: f"{self.name} runs its Python on every call: {capture.obstacle}")
            if self.fullgraph and (segment.program is not None or not segment.outputs):
                self.replays = signature.misses = 0
                raise refusal(self.name, capture.obstacle)
        return result

    def _add_entry(
        self,
        signature: _Signature,
        observer: Observer,
        capture: Capture,
        segment: Segment,
        given: Any,
        result: Any,
    ) -> None:
        try:
            entry = GuardedEntry(observer.snapshot, capture, segment, result)
        except Unguardable as reason:
            return capture.effect(str(reason))
        # Changes to `.grad` are ones that the entry repeats, so they are set aside for this check.
        new_grads = [(tensor, tensor._grad) for tensor, _ in capture.old_grads.values()]
        for tensor, old in capture.old_grads.values():
            tensor._grad = old
        found = entry.guard(self.function, *given)
        for tensor, new in new_grads:
            tensor._grad = new
        if type(found) is tuple:
            signature.entries, signature.unsettled = (
                [entry, *signature.entries[: MAX_ENTRIES - 1]],
                0,
            )
            log("guards", lambda: "\n  ".join([f"{self.name} is guarded by", *entry.descriptions]))
            return
        signature.unsettled += 1
        if signature.unsettled > 1:  # once is state that settles, as in an optimizer's first step
            change = f"each call changes outside state: it undoes `{entry.descriptions[found]}`"
            capture.cannot_be_skipped(Obstacle(change, *user_line()))


def check_options(dynamic: Any, backend: Any, mode: Any, memory_budget: Any) -> str:
    """The back end's own name."""
    if dynamic not in (None, True, False):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(map(repr, _MODES))}")
    if memory_budget is not None:
        raise NotImplementedError("memory_budget is not supported yet")
    return check_backend(backend)


def compile(
    fn_or_module: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "auto",
    mode: str | None = None,
    memory_budget: int | float | None = None,
    disable: bool = False,
) -> Any:
    """A function or module that does the same as this one, in fused kernels. Also a decorator.

    `fullgraph`: raise `CaptureError` where the call cannot be one graph, or its Python could never
    be skipped. `dynamic`: sizes become symbolic once they change (None), at once, or never.
    `backend`: "auto", "c", "triton" or "numpy". `mode` concerns GPUs only.
    """
    name = check_options(dynamic, backend, mode, memory_budget)
    again = functools.partial(
        compile, fullgraph=fullgraph, dynamic=dynamic, backend=backend, mode=mode, disable=disable
    )
    if fn_or_module is None:
        return again
    if not callable(fn_or_module):
        raise TypeError(f"compile takes a function or a module, not {type(fn_or_module).__name__}")
    if disable:
        return fn_or_module
    compiled = Compiled(
        fn_or_module, fullgraph, dynamic, lambda graph: compile_graph(graph, resolve_backend(name))
    )

    @functools.wraps(fn_or_module, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.call(args, kwargs)

    wrap = getattr(fn_or_module, "_with_compiled_call", None)  # a module gives a module back
    return call if wrap is None else wrap(call, again)


def disable(function: Any = None) -> Any:
    """Decorates a function that always runs eagerly: calling it under `compile` is a graph break."""
    if function is None:
        return disable

    @functools.wraps(function)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        graph_break(
            f"{getattr(function, '__qualname__', 'a function')} is marked with compiler.disable"
        )
        tape, state.tape = state.tape, None
        try:
            return function(*args, **kwargs)
        finally:
            state.tape = tape

    return eagerly


def is_compiling() -> bool:
    return state.tape is not None
