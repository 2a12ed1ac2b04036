"""The modes that change what an operator does. All are local to a thread, but for those in `shared`."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakSet

import numpy as np

from ..ir.dtypes import DType, float32
from ..ir.layout import CPU, Device, Level
from ..machine.settings import Settings

if TYPE_CHECKING:
    from ..autograd._internal import BackwardPass, BackwardRequest, Tangents
    from ..autograd.function import Function, FunctionCtx
    from ..capture.eager_gpu import GpuWork
    from ..ir.primitives import Primitive
    from ..ops.random import Generator
    from .tensor import Tensor
    from .tracing import TracingContext


class Autocast(NamedTuple):
    """Autocast's dtype for each kind of device. Where it is off for both, the mode is None."""

    cpu: DType | None
    cuda: DType | None


class Transforms(NamedTuple):
    """The transforms that are running, outermost first. With none, the mode is None."""

    mapped: tuple[Level, ...] = ()
    dual: tuple[Level, ...] = ()  # those whose tangents are being carried forward
    depth: int = 0  # how many in all, with those of `func.grad` and `func.vjp`
    # If given, it collects the primitives that run.
    applied: set[Primitive | Callable[..., Tensor]] | None = None


class Recorder(Protocol):
    """The interface of `state.tape`: all that packages other than `capture` may ask of a tape."""

    def record(
        self, operator: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Note a call of an operator, and give its result, whose tensors have no values yet."""

    def interrupt(self, reason: str) -> None:
        """A graph break: run what has been recorded."""

    def side_effect(self, reason: str) -> None:
        """The call does something that its graph would not repeat."""

    def constant(self, tensor: Tensor) -> Tensor:
        """Take in a tensor that was made from Python data."""

    def draw(self, generator: Generator) -> Tensor:
        """Give the generator's next key, and have each later call draw its own."""

    def before_grad_changes(self, tensor: Tensor) -> None:
        """The tensor's `.grad` is about to be set."""

    def differentiate(self, request: BackwardRequest) -> list[Tensor | None] | None:
        """Record a backward pass. None, after a graph break, if it has to run for real."""

    def record_in_context(self, operator: Callable[..., Any], *args: object) -> Any:
        """As `record`, for an operator whose result depends on how its arguments were computed."""

    def new_level(self) -> Level | None:
        """A level for a transform, numbered alike in every call. None while recording is paused."""

    def attach_function(
        self,
        cls: type[Function],
        ctx: FunctionCtx,
        args: Sequence[object],
        outputs: Sequence[object],
        /,
    ) -> tuple[Any, ...] | None:
        """A Function's outputs, with its traced backward as their history. None after a break."""


SavedHooks = tuple[Callable[["Tensor"], object], Callable[[Any], "Tensor"]]  # pack, unpack


class Shared:
    """The modes that all threads have in common."""

    dtype: DType = float32
    settings = Settings()
    anomaly = False
    check_nan = True


shared = Shared()


class _State(threading.local):
    """The modes of one thread. Its only instance is `state`."""

    def __init__(self) -> None:
        self.grad_enabled = True
        self.inference = False
        self.autocast: Autocast | None = None
        self.tape: Recorder | None = None  # while set, operators are recorded and not run
        # While set, primitives build a graph on fake tensors.
        self.tracer: TracingContext | None = None
        # While set, it intercepts each operator, to run scalar code on whole tensors: see
        # `ops/each_score.py`.
        self.lifter: Callable[..., Any] | None = None
        self.transforms: Transforms | None = None
        # For each running `vmap`, its size and its `randomness`. Operators may not read this.
        self.vmaps: dict[Level, tuple[int, str]] = {}
        # The tangents of all real tensors, to clear when a level ends.
        self.tangents: WeakSet[Tangents] = WeakSet()
        self.shared = shared  # under torch.compile, a thread has its own copy for a while
        self.operator: str | None = None  # the outermost one that is running, which names nodes
        self.saved_hooks: SavedHooks | None = None
        self.saved_hooks_refusal: str | None = None  # the error for trying to set them
        self.backward_pass: BackwardPass | None = None  # the innermost one that is running
        self.device: Device = CPU  # where new tensors go by default
        self.gpu = 0  # the index that "cuda" means
        # Set while a report plans for a GPU without using one. Every tensor then claims to be on a
        # GPU, and "cuda" means this device.
        self.imagined_gpu: Device | None = None
        # What the running operator has asked of a GPU, and not yet submitted.
        self.gpu_work: GpuWork | None = None
        # NumPy keeps its error handling in a context, which is far quicker to enter than errstate.
        self.quiet_numpy = contextvars.Context()
        self.quiet_numpy.run(np.seterr, all="ignore")


state = _State()


def modes() -> tuple[object, ...]:
    """A key of all the modes that an operator's result depends on."""
    own = state.__dict__  # each `state.x` would look up the thread
    return (
        own["grad_enabled"],
        own["inference"],
        own["autocast"],
        own["device"],
        own["imagined_gpu"] or own["gpu"],
        own["shared"].dtype,
        own["shared"].settings,
    )


def defaults() -> tuple[object, ...]:
    """The modes that do not change in the middle of a graph."""
    return modes()[3:]


def running_backward() -> BackwardPass:
    """The innermost backward pass, for code that only the engine calls, such as a node or a hook."""
    assert state.backward_pass is not None
    return state.backward_pass


@contextmanager
def changed_modes(**changes: object) -> Iterator[None]:
    """Sets some of the thread's modes for a block. All of its modes are put back afterwards."""
    before = dict(vars(state))
    assert changes.keys() <= before.keys()
    vars(state).update(changes)
    try:
        yield
    finally:
        vars(state).update(before)


@contextmanager
def recording_on(tape: Recorder | None) -> Iterator[None]:
    """Sets the tape for a block of the user's code, whose own changes to the modes must last."""
    before, state.tape = state.tape, tape
    try:
        yield
    finally:
        state.tape = before


def change_settings(**changes: Any) -> None:
    """Change settings that kernels depend on, for all threads."""
    settings = shared.settings._replace(**changes)
    if settings != shared.settings:
        graph_break("a setting that kernels depend on changes")
        shared.settings = settings


class NeedsValue(Exception):
    """An operator asked a fake tensor for its values, so it cannot be part of a graph."""


def graph_break(reason: str) -> None:
    """Under `compile`, run what has been recorded: the caller needs the real state of things."""
    if state.tape is not None:
        state.tape.interrupt(reason)
    elif state.tracer is not None:
        raise NeedsValue(reason)


def note_side_effect(reason: str) -> None:
    """Under `compile`, say that this call's Python must not be skipped next time."""
    if state.tape is not None:
        state.tape.side_effect(reason)
