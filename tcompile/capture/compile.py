"""`compile`. A call is served by a guarded entry if one fits; else its Python runs, on a tape."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from ..autograd._internal import running_transforms
from ..core.state import graph_break, modes, recording_on, shared, state
from ..core.tensor import Tensor
from ..ir.graph import Origin
from ..machine.options import CompileOptions, checked_options
from ..runtime import events
from ..runtime.bounded import BoundedDict
from ..runtime.counters import log
from .capture import Capture, Flushed
from .differentiate import forget_probes
from .effects import forget_effects
from .errors import CaptureError, Obstacle, Unguardable, refusal, warn
from .functions import forget_traces
from .guards.entry import FAILED, MISS, GuardedEntry, make_entry
from .guards.snapshot import Snapshot
from .programs import Programs

MAX_SIGNATURES = 256
MAX_ENTRIES = 8  # for one signature
_HITS_PER_MISS = 8  # that make an observation worth its time
_ALL: weakref.WeakSet[Compiled] = weakref.WeakSet()


@dataclass(slots=True)
class _Signature:
    """The entries for calls with these modes, and these shapes of their tensor arguments."""

    entries: list[GuardedEntry] = field(default_factory=list)
    hits: int = 0  # since the last miss
    misses: int = 0  # misses that hits have not made up for
    unsettled: list[frozenset[int]] = field(default_factory=list)  # see `_never_settles`


def _is_due(count: int) -> bool:
    """Whether to observe again after this many failures. It is slow, so the tries back off."""
    return count <= MAX_ENTRIES or count.bit_count() == 1 or count % 1024 == 0


def _never_settles(unsettled: list[frozenset[int]]) -> bool:
    """Whether every call will change outside state, given the objects that the latest ones reached.

    An object may change in its first call, as an optimizer does. If it does so again, it always will.
    """
    return unsettled[-1] in unsettled[:-1] or len(unsettled) > 3


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _call(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


class Compiled:
    """One compiled function: its programs, and the guarded entries that skip its Python."""

    def __init__(
        self,
        function: Callable[..., Any],
        fullgraph: bool,
        dynamic: bool | None,
        options: CompileOptions,
    ) -> None:
        self.function, self.fullgraph = function, fullgraph
        self.name = name_of(function)
        self._options = dynamic, options
        self._around: Compiled | None = None
        self._has_warned = False
        self.reset()
        _ALL.add(self)

    def reset(self) -> None:
        self.programs = Programs(self.name, *self._options, self.fullgraph)
        self.signatures = BoundedDict[tuple[object, ...], _Signature](MAX_SIGNATURES)
        self.eager_checkpoints: set[Origin] = set()
        # Calls since an observation found that the Python cannot be skipped; else 0.
        self.unskippable_calls = 0
        self.written: list[weakref.ref[Tensor]] = []  # inputs that the last observed call wrote to

    def call(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        """Run the first entry whose guard passes, or else the function's Python."""
        own = state.__dict__
        if own["tape"] is not None or own["tracer"] is not None or shared.anomaly:
            return self.function(*args, **kwargs)
        if own["transforms"] is not None:
            return self._call_in_transform(args, kwargs)
        key = modes()
        for x in args:
            if isinstance(x, Tensor):
                key += (x._meta,)
        signature = self.signatures.get(key)
        if signature is None:
            signature = self.signatures[key] = _Signature()
        if sys.gettrace() is not None:  # a debugger wants to see the lines run
            return self._run(signature, args, kwargs, observe=False)
        failed = None
        for entry in signature.entries:
            found = entry.guard(self.function, args, kwargs)
            if type(found) is not tuple:
                failed = failed or entry.descriptions[found]
            elif (result := entry.run(found)) is FAILED:
                return self.function(*args, **kwargs)  # to do all that comes before the error
            elif result is not MISS:
                signature.hits += 1
                return result
        self.programs.failed_guard = failed
        if failed:
            log("guards", lambda: f"{self.name}: no longer true: {failed}")
        return self._run(signature, args, kwargs, self._observer_is_due(signature))

    def around(self, transformed: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Calls a transform of something that calls this function, compiled with the same options."""
        if self._around is None:
            self._around = Compiled(_call, False, *self._options)
            self._around.name = f"a transform of {self.name}"
        return self._around.call((transformed, *args), kwargs)

    def _call_in_transform(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        transforms = running_transforms()
        if transforms.mapped or transforms.dual:  # the tape below only counts the fallbacks
            if not self._has_warned:
                self._has_warned = True
                warn(f"{self.name} runs eagerly inside vmap or a dual level; compile around those")
            with recording_on(Capture(self.name, self.programs, False)):
                return self.function(*args, **kwargs)
        state.transforms = None  # `func.grad` needs only the autograd node of any call
        try:
            return self.call(args, kwargs)
        finally:
            state.transforms = transforms

    def _observer_is_due(self, signature: _Signature) -> bool:
        """Count a miss, and say whether this call should be observed, to make a new entry."""
        signature.misses = max(signature.misses - signature.hits // _HITS_PER_MISS, 0) + 1
        signature.hits = 0
        if signature.misses == 2 * MAX_ENTRIES:  # something changes on every call, such as a float
            signature.entries = [entry for entry in signature.entries if entry.was_used]
        is_first_call = signature.misses == 1 and not signature.entries
        if is_first_call and len(self.signatures) > MAX_ENTRIES:
            return False  # one shape of many, which may never come again
        # An obstacle seldom goes away, so its count backs off four times as soon.
        return _is_due(signature.misses) and _is_due(self.unskippable_calls * 4)

    def _run(
        self,
        signature: _Signature,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        observe: bool,
    ) -> Any:
        """Run the function's Python on a tape. With `observe`, try to make an entry of the call."""
        capture, before = Capture(self.name, self.programs, self.fullgraph), modes()
        capture.eager_checkpoints = self.eager_checkpoints
        watch = observe or (sys.gettrace() is None and self._writes_where_numpy_sees())
        observer = capture.observer(self.function, args, kwargs) if watch else None
        try:
            state.tape = capture
            with (
                events.span("python", function=self.name, capture=capture),
                observer if observer is not None and capture.obstacle is None else nullcontext(),
            ):
                result = self.function(*args, **kwargs)
            if modes() != before:
                capture.side_effect("it leaves a mode, such as grad mode, changed")
        except (KeyboardInterrupt, CaptureError):
            capture.is_abandoned = True
            raise
        finally:
            state.tape = None
            flushed = capture.flush(describe=observe)
        if observer is None or not observe:
            if self.unskippable_calls:
                self.unskippable_calls += 1
            return result
        if capture.obstacle is None and not capture.ran_eagerly:
            self._add_entry(signature, observer.snapshot, capture, flushed, (args, kwargs), result)
        written = flushed.program.written if flushed.program and not capture.obstacle else ()
        self.written = [weakref.ref(flushed.inputs[place]) for place in written]
        self.unskippable_calls = (
            self.unskippable_calls + 1 if capture.obstacle or capture.ran_eagerly else 0
        )
        if capture.obstacle is not None:
            log("guards", lambda: f"{self.name} runs its Python on every call: {capture.obstacle}")
            if self.fullgraph:
                self.unskippable_calls = signature.misses = 0
                raise refusal(self.name, capture.obstacle)
        return result

    def _writes_where_numpy_sees(self) -> bool:
        """Whether the last call wrote to memory that NumPy code holds.

        Each such write is a graph break, unless an observer shows that no array is read.
        """
        tensors = [tensor for ref in self.written if (tensor := ref()) is not None]
        return any([x._storage.is_shared and x._storage.is_exposed() for x in tensors])

    def _add_entry(
        self,
        signature: _Signature,
        snapshot: Snapshot,
        capture: Capture,
        flushed: Flushed,
        given: tuple[tuple[object, ...], dict[str, object]],
        result: object,
    ) -> None:
        """Keep an entry for the observed call, unless that has changed what its own guard checks."""
        try:
            entry = make_entry(snapshot, capture, flushed, result)
        except Unguardable as reason:
            return capture.side_effect(str(reason))
        # Changes to `.grad` are ones that the entry repeats, so they are set aside for this check.
        new_grads = [(tensor, tensor._grad) for tensor, _ in capture.old_grads.values()]
        for tensor, old in capture.old_grads.values():
            tensor._grad = old
        change = snapshot.first_change(entry.guard, self.function, *given)
        for tensor, new in new_grads:
            tensor._grad = new
        if change is None:
            signature.entries = [entry, *signature.entries[: MAX_ENTRIES - 1]]
            signature.unsettled = []
            log("guards", lambda: "\n  ".join([f"{self.name} is guarded by", *entry.descriptions]))
            return
        signature.unsettled = [*signature.unsettled[-3:], snapshot.instances()]
        if _never_settles(signature.unsettled):
            reason_text = f"each call changes outside state: {change.reason}"
            capture.cannot_be_skipped(Obstacle(reason_text, change.file, change.line))


def check_options(
    dynamic: bool | None,
    backend: str,
    mode: str | None,
    memory_budget: float | None,
    lazy_outputs: bool = False,
) -> CompileOptions:
    if dynamic not in (None, True, False):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    return checked_options(backend, mode, memory_budget, lazy_outputs)


def compile(
    fn_or_module: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "auto",
    mode: str | None = None,
    memory_budget: int | float | None = None,
    lazy_outputs: bool = False,
    disable: bool = False,
) -> Any:
    """A function or module that does the same as this one, in fused kernels. Also a decorator.

    `fullgraph`: raise `CaptureError` where the call cannot be one graph, or its Python could never
    be skipped. `dynamic`: sizes become symbolic once they change (None), at once, or never.
    `backend`: "auto", "c", "triton" or "numpy". `mode` concerns GPUs only. `lazy_outputs`: a large
    result is computed only if something reads it.
    """
    options = check_options(dynamic, backend, mode, memory_budget, lazy_outputs)
    rewrap = functools.partial(
        compile,
        fullgraph=fullgraph,
        dynamic=dynamic,
        backend=backend,
        mode=mode,
        memory_budget=memory_budget,
        lazy_outputs=lazy_outputs,
        disable=disable,
    )
    if fn_or_module is None:
        return rewrap
    if not callable(fn_or_module):
        raise TypeError(f"compile takes a function or a module, not {type(fn_or_module).__name__}")
    if disable:
        return fn_or_module
    compiled = Compiled(fn_or_module, fullgraph, dynamic, options)

    @functools.wraps(fn_or_module, updated=())
    def call(*args: object, **kwargs: object) -> Any:
        return compiled.call(args, kwargs)

    vars(call)["_compile_around"] = compiled.around  # for `func`'s transforms
    return _like(fn_or_module, call, rewrap)


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Decorates a function that always runs eagerly: calling it under `compile` is a graph break."""
    if not recursive:
        raise NotImplementedError("compiler.disable(recursive=False) is not supported")
    rewrap = functools.partial(disable, reason=reason)
    if fn is None:
        return rewrap
    why = f"{name_of(fn)} is marked with compiler.disable"

    @functools.wraps(fn, updated=())
    def eagerly(*args: object, **kwargs: object) -> Any:
        graph_break(f"{why} ({reason})" if reason else why)
        with recording_on(None):
            return fn(*args, **kwargs)

    return _like(fn, eagerly, rewrap)


class CompiledCallable(functools.partial[Any]):
    """A compiled method or object. Its deep copy compiles the copy of that, with that one's state."""

    __wrapped__: Callable[..., Any]
    _rewrap: Callable[..., Any]

    def __new__(cls, call: Any, rewrap: Callable[..., Any]) -> CompiledCallable:
        self = super().__new__(cls, call)
        functools.update_wrapper(self, call.__wrapped__, updated=())
        self._rewrap = rewrap
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._rewrap, (self.__wrapped__,)


def _like(original: Any, call: Callable[..., Any], rewrap: Callable[..., Any]) -> Any:
    """Wrap `call` so that it is copied, and bound to an instance, as the original would be."""
    if hasattr(type(original), "_with_compiled_call"):
        return original._with_compiled_call(call, rewrap)
    is_function = hasattr(type(original), "__get__") or isinstance(original, type)
    if is_function and not isinstance(original, types.MethodType | functools.partial):
        return call
    return CompiledCallable(call, rewrap)


def reset() -> None:
    """Forget the graphs and guards of every compiled function. Kernels stay in the disk cache."""
    for compiled in list(_ALL):
        compiled.reset()
    forget_effects()
    forget_probes()
    forget_traces()


def is_compiling() -> bool:
    """Whether the caller is being recorded by `compile`."""
    return state.tape is not None
