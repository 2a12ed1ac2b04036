"""One run of a compiled function's Python: a tape that is compiled and run at each graph break."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..aot.node import BoundRegion, BufferRef, GeneralPath, copy_of
from ..aot.program import BadValues, Program
from ..aot.recording import Recording, Replay, Steps
from ..autograd._internal import BackwardRequest, Grads
from ..autograd.function import Function, FunctionCtx
from ..core.dispatch import mark_up_to_date
from ..core.state import recording_on, state
from ..core.tensor import Tensor
from ..ir.layout import META
from ..ir.lines import user_line
from ..ops.random import Generator
from ..runtime import events
from ..runtime.counters import counts, log
from ..runtime.devices import opened_gpus
from .checkpoints import eager_steps
from .differentiate import differentiate
from .effects import ResultSpec, unobserved
from .errors import Obstacle, Unguardable, refusal
from .functions import FunctionCall, attach_function
from .guards.observer import Observer
from .programs import Programs
from .tape import Tape, put_back, tape_slot


class Flushed(NamedTuple):
    """What one flush ran, from which a guarded entry can repeat it."""

    program: Program | None
    bound: BoundRegion | None
    general: GeneralPath | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    specs: list[ResultSpec]
    functions: list[FunctionCall]


class _GradChange(NamedTuple):
    """An assignment to `.grad`, which is taken back if an earlier call turns out to fail."""

    calls: int  # that came before it
    tensor: Tensor
    before: Tensor | int | None  # a pending one by its slot, so that it need not be an output


class Capture(Tape):
    """The tape of one call. At each graph break, and at the end, `flush` compiles and runs it."""

    def __init__(self, name: str, programs: Programs, fullgraph: bool) -> None:
        super().__init__()
        self.name, self.programs, self.fullgraph = name, programs, fullgraph
        self.numpy_may_run, self.prefers_breaks = True, not fullgraph
        # A GPU reports a bad index later, when only the graph can say which line it was on.
        self.notes_origins = bool(events.listeners or opened_gpus())
        self.obstacle: Obstacle | None = None  # the first reason why the Python cannot be skipped
        self.sources: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}  # inputs made in the call
        self.old_grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._grad_changes: list[_GradChange] = []  # since the last flush
        self.generators: list[Generator] = []  # for each key that was drawn
        self.ran_eagerly = False
        self.is_abandoned = False  # after an error: what is recorded still runs, but eagerly

    def observer(
        self,
        function: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        keeps_watching: bool = False,
    ) -> Observer:
        """An observer for this call. It reports any NumPy code that could reach a tensor's memory."""
        self.notes_origins, self.numpy_may_run = True, False
        observer = Observer(self.cannot_be_skipped, keeps_watching=keeps_watching)
        observer.snapshot.origin = user_line()
        try:
            observer.snapshot.add_roots(function=function, args=args, kwargs=kwargs)
        except Unguardable as reason:
            self.side_effect(str(reason))
        return observer

    def side_effect(self, reason: str) -> None:
        self.cannot_be_skipped(Obstacle(reason, *user_line()))

    def cannot_be_skipped(self, obstacle: Obstacle) -> None:
        """Note that later calls must run the Python too. From here on, nothing is observed."""
        if self.obstacle is None:
            self.obstacle = obstacle
        if not self.numpy_may_run:
            self.numpy_may_run = True
            if any(x._storage.is_exposed() for x in self.inputs):
                self.break_for_numpy("NumPy code may run while the graph shares an array")

    def break_for_numpy(self, reason: str) -> None:
        """A graph break that is no error under `fullgraph`, since an observed call would not need it."""
        self.note_break(reason)
        self.flush()

    def note_break(self, reason: str) -> Obstacle:
        """Count and log a graph break."""
        obstacle = Obstacle(reason, *user_line())
        counts["graph_breaks"] += 1
        log("breaks", lambda: f"{self.name}: {obstacle}")
        if events.listeners:
            events.emit("break", function=self.name, **obstacle._asdict())
        return obstacle

    def interrupt(self, reason: str) -> None:
        obstacle = self.note_break(reason)
        if self.fullgraph:
            raise refusal(self.name, obstacle)
        self.flush()
        self.cannot_be_skipped(obstacle)

    def constant(self, tensor: Tensor) -> Tensor:
        """Take in a tensor made from Python data. The user never holds it, so later calls reuse it."""
        self.sources[id(tensor)] = tensor, lambda: tensor
        return tensor

    def draw(self, generator: Generator) -> Tensor:
        key = generator._next_key()
        self.sources[id(key)] = key, generator._next_key
        self.generators.append(generator)
        self.slot(key)  # inputs are fetched in order, so later calls draw in this order too
        return key

    def before_grad_changes(self, tensor: Tensor) -> None:
        self.old_grads.setdefault(id(tensor), (tensor, tensor._grad))
        old = tensor._grad
        before = old._pending.slot if old is not None and old._pending else old
        self._grad_changes.append(_GradChange(len(self.calls), tensor, before))

    def differentiate(self, request: BackwardRequest) -> Grads | None:
        return None if self.is_paused() else differentiate(self, request)

    def attach_function(
        self,
        cls: type[Function],
        ctx: FunctionCtx,
        args: Sequence[object],
        outputs: Sequence[object],
    ) -> tuple[Any, ...] | None:
        return None if self.is_paused() else attach_function(self, cls, ctx, args, outputs)

    def flush(self, describe: bool = False) -> Flushed:
        """Run what has been recorded, and start a new tape. `describe` asks for the outputs' specs."""
        inputs, outputs = self.inputs, self.alive()
        functions, snapshots = self.functions, self.snapshots
        recording = self.recording([tape_slot(tensor).slot for tensor in outputs])
        steps = eager_steps(self) if self.checkpoints else None
        self.runs_transform_eagerly = True
        if state.transforms is not None or any([x._meta.batch for x in inputs + outputs]):
            steps = steps or ()
        specs, earlier = [], list(inputs)
        if describe:
            for tensor in outputs:
                specs.append(ResultSpec.describe(tensor, earlier, tape_slot(tensor).root))
                earlier.append(tensor)
        for tensor in outputs:
            tensor._pending = None
        for tensor in self.will_require_grad:
            tensor._requires_grad, tensor._grad_fn = False, None
            if tensor._view is not None:
                tensor._view = tensor._view._replace(history=None)
        self.clear()
        self.functions = []
        if not recording.structure.calls:
            self._grad_changes = []
            return Flushed(None, None, None, inputs, [], [], [])
        try:
            with recording_on(None), unobserved(), events.span("run"):
                program, bound, general = self._run(
                    recording, inputs, outputs, functions, snapshots, steps
                )
            return Flushed(program, bound, general, inputs, outputs, specs, functions)
        except BaseException:
            for tensor, old in self.old_grads.values():
                if tensor._grad is not None and tensor._grad._storage.owner is None:
                    tensor._grad = old  # the new one never got its values
            raise
        finally:
            self._grad_changes = []

    def _run(
        self,
        recording: Recording,
        inputs: list[Tensor],
        outputs: list[Tensor],
        functions: list[FunctionCall],
        snapshots: dict[int, BufferRef],
        steps: Steps | None,
    ) -> tuple[Program | None, BoundRegion | None, GeneralPath | None]:
        """Find or compile a program, and run it.

        Inside a checkpoint or a transform `steps` is not None, and the tape is run eagerly.
        """
        on_meta = any(tensor.device is META for tensor in inputs + outputs)
        try:
            is_wanted = steps is None and not (on_meta or self.is_abandoned)
            found = self.programs.find(recording, bool(functions)) if is_wanted else None
        except KeyboardInterrupt:  # tensors that the call has stored must still get their values
            self.is_abandoned = True
            self._run(recording, inputs, outputs, functions, snapshots, steps)
            raise
        if found is None:
            counts["fallbacks"] += 0 if on_meta else len(recording.structure.calls)
            self._run_eagerly(recording, inputs, outputs, snapshots, steps or ())
            if is_wanted and self.fullgraph:  # only now, so that stored tensors have their values
                reason = self.programs.why_not_found(recording)
                raise refusal(self.name, Obstacle(reason, *user_line()))
            return None, None, None
        program, bound = found
        general = None
        if functions:
            general = program.general_path(
                recording, lambda: not all(f.still_holds() for f in functions)
            )
        try:
            program.run(bound, inputs, outputs, general, snapshots)
            return program, bound, general
        except BadValues as bad:
            error = bad.error
        # Eager makes the changes that come before the error, and then raises it.
        self._run_eagerly(recording, inputs, outputs, snapshots)
        raise error

    def _run_eagerly(
        self,
        recording: Recording,
        inputs: list[Tensor],
        outputs: list[Tensor],
        snapshots: dict[int, BufferRef],
        steps: Steps = (),
    ) -> None:
        self.ran_eagerly, replay = True, Replay.of(recording, inputs)
        try:
            with _as_recorded(inputs, snapshots), _outside_transforms():
                run_eagerly(recording, replay, outputs, steps)
        except Exception:
            for calls, tensor, before in reversed(self._grad_changes):
                if calls <= replay.done:  # eager gets this far
                    break
                if not isinstance(before, int):
                    tensor._grad = before
                elif before < len(replay.made):
                    tensor._grad = replay(before)
            raise


@contextmanager
def _outside_transforms() -> Iterator[None]:
    """Switch transforms off, since each recorded call has its own.

    `changed_modes` would also take back what the replay must keep, such as a checkpoint's hooks.
    """
    before, state.transforms = state.transforms, None
    try:
        yield
    finally:
        state.transforms = before


@contextmanager
def _as_recorded(inputs: list[Tensor], snapshots: dict[int, BufferRef]) -> Iterator[None]:
    """A block in which inputs that NumPy code may have changed have the values that the tape saw."""
    writable = [n for n in snapshots if inputs[n]._storage.is_writable()]
    latest = {n: copy_of(inputs[n]._address(), inputs[n]._meta) for n in writable}

    def restore(copies: dict[int, BufferRef]) -> None:
        for number in writable:
            put_back(inputs[number], copies[number])

    restore(snapshots)
    try:
        yield
    finally:
        restore(latest)


def run_eagerly(
    recording: Recording, replay: Replay, outputs: list[Tensor], steps: Steps = ()
) -> None:
    """Give the outputs their values and histories, operator by operator, as far as the calls get."""
    calls, slots = recording.structure.calls, recording.structure.outputs
    try:
        for number, step in steps:
            step(replay.run(calls[replay.done : number]))
        replay.run(calls[replay.done :])
    finally:
        _take_over([(x, replay(n)) for x, n in zip(outputs, slots) if n < len(replay.made)])


def _take_over(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Give each pending tensor the memory and the history of its real one."""
    for tensor, real in pairs:
        tensor._storage, tensor._counter = real._storage, real._counter
        tensor._dual = real._dual
        tensor._grad_fn, tensor._output_nr = real.grad_fn, real._output_nr
        if real._accumulator is not None and (node := real._accumulator()) is not None:
            tensor._accumulator, node.variable = real._accumulator, tensor
        mark_up_to_date(tensor)
