"""The tape: under `compile`, operators are recorded here and give tensors that have no values yet."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..aot.node import BufferRef, copy_of
from ..aot.recording import (
    Hole,
    InputSpec,
    RecordedCall,
    Recording,
    Structure,
    Unrecordable,
    decode,
    encode_call,
    tensors_in,
)
from ..autograd._internal import (
    BackwardRequest,
    Grads,
    check_history_may_change,
    is_level_taken,
    is_recorded,
)
from ..core.state import NeedsValue, Recorder, defaults, recording_on, shared, state
from ..core.storage import Storage
from ..core.tensor import Tensor
from ..ir.graph import Origin
from ..ir.layout import Level, may_overlap
from ..ir.lines import user_line
from ..runtime.counters import counts
from ..runtime.devices import copy, host_bytes
from .aliasing import allocation, overlap
from .effects import Effect, PendingNode, effect_after, effect_of

if TYPE_CHECKING:
    from .checkpoints import Checkpoint
    from .differentiate import BackwardAssumption
    from .functions import FunctionCall

MAX_OPERATORS = 200_000
_ONE_TENSOR = Hole.TENSOR  # a member of an enum is slow to look up


class Position(NamedTuple):
    """How many of each there were at some point of a tape."""

    calls: int
    tensors: int
    writes: int


@dataclass(slots=True)
class TapeSlot:
    """Where a tensor is on a tape, while it waits for its values."""

    tape: Tape
    slot: int
    root: int | None  # the input whose memory it shows, if any


def tape_slot(pending: Tensor) -> TapeSlot:
    assert pending._pending is not None
    return pending._pending


class Tape(Recorder):
    """Records calls of operators. A subclass says what happens at a graph break.

    Each tensor has a slot: input `i` has slot `~i`, and the calls' results count from 0.
    """

    def __init__(self) -> None:
        self.notes_origins = False  # whether each call keeps the line of the user's that made it
        self.numpy_may_run = False  # whether NumPy code may run before the tape does
        self.prefers_breaks = False  # break where one graph's histories would not be eager's
        self.functions: list[FunctionCall] = []  # the calls of custom Functions
        self.assumptions: list[BackwardAssumption] = []  # of the backward passes that are recorded
        self.reads_grads = False  # whether one of those adds to `.grad`
        self.checkpoints: list[Checkpoint] = []  # those that are open, and all inside them
        self.eager_checkpoints: set[Origin] = set()  # the lines of those that could not be traced
        # A graph cannot take or give a batched tensor, or a tangent. So a transform that was
        # running at a graph break goes on eagerly to its end.
        self.runs_transform_eagerly = True
        self._levels = map(Level, itertools.count())
        self.clear()

    def is_paused(self) -> bool:
        """Whether operators run at once, inside a transform that has met a graph break."""
        return state.transforms is not None and self.runs_transform_eagerly

    def new_level(self) -> Level | None:
        if self.is_paused():
            return None
        self.runs_transform_eagerly = False
        return next(level for level in self._levels if not is_level_taken(level))

    def clear(self) -> None:
        self.inputs: list[Tensor] = []
        self.calls: list[RecordedCall] = []
        self.written: set[int] = set()  # the numbers of the inputs that are changed in place
        self.snapshots: dict[int, BufferRef] = {}  # of inputs that NumPy code could change
        # Real tensors that will require grad once the tape has run.
        self.will_require_grad: list[Tensor] = []
        self._givens: list[InputSpec] = []
        self._input_numbers: list[float] = []  # the inputs' sizes and strides
        self._numbers: list[float] = []  # the calls' arguments
        self._origins: list[Origin | None] = []
        self._made: list[weakref.ref[Tensor] | None] = []  # by slot
        self._overwritten: list[Storage] = []  # by each write
        self._input_of: dict[int, int] = {}  # each input's number, by its id
        self._by_allocation: dict[int, list[int]] = defaultdict(list)

    def flush(self) -> object:
        """Run what has been recorded. Unlike `interrupt`, it counts no graph break."""
        raise NotImplementedError

    def break_for_numpy(self, reason: str) -> None:
        self.interrupt(reason)

    def before_grad_changes(self, tensor: Tensor) -> None:
        self.interrupt("it sets a .grad")

    def differentiate(self, request: BackwardRequest) -> Grads | None:
        self.interrupt("it runs autograd itself")
        return None

    def recording(self, outputs: Iterable[int]) -> Recording:
        """The calls so far, with the tensors in these slots as their outputs."""
        structure = Structure(tuple(self._givens), tuple(self.calls), tuple(outputs), defaults())
        return Recording(structure, (*self._input_numbers, *self._numbers), self._origins)

    def set_origins(self, start: int, origin: Origin | None) -> None:
        """Give this line to the calls from number `start` on that have none."""
        self._origins[start:] = [known or origin for known in self._origins[start:]]

    def alive(self, start: int = 0, stop: int | None = None) -> list[Tensor]:
        """The pending tensors in these slots that anything still refers to, oldest first."""
        refs = self._made[start:stop]
        return [tensor for ref in refs if ref is not None and (tensor := ref()) is not None]

    def position(self) -> Position:
        return Position(len(self.calls), len(self._made), len(self._overwritten))

    def has_written_to_older(self, since: Position) -> bool:
        """Whether a later call has changed a tensor that was there before."""
        written = set(self._overwritten[since.writes :])
        older = self.inputs + self.alive(0, since.tensors) if written else ()
        return any(x._storage in written for x in older)

    def detach_in_place(self, tensor: Tensor) -> None:
        """A pending tensor moves to the slot of its `detach()`."""
        detached = tensor.detach()
        self._made[tape_slot(tensor).slot] = None
        self._made[tape_slot(detached).slot] = weakref.ref(tensor)
        tensor._pending, tensor._requires_grad = detached._pending, False
        tensor._view = tensor._grad_fn = None

    def slot(self, tensor: Tensor) -> int:
        """The tensor's slot. A real one becomes an input on its first use."""
        if tensor._pending is not None:
            if tensor._pending.tape is self:
                return tensor._pending.slot
            tensor._pending.tape.interrupt("another thread needs a tensor's values")
        number = self._input_of.get(id(tensor))
        if number is None:
            numbers: list[Any] = []
            given = InputSpec.describe(tensor, numbers)
            number = self._input_of[id(tensor)] = len(self.inputs)
            # Python handles Ctrl-C at calls, so with `+=` these lists cannot get out of step.
            self.inputs += [tensor]
            self._givens += [given]
            self._input_numbers += numbers
            self._by_allocation[allocation(tensor._storage)].append(number)
            if self.numpy_may_run and tensor._storage.is_exposed():
                self.snapshots[number] = copy_of(tensor._address(), tensor._meta)
        return ~number

    def record(
        self,
        operator: Callable[..., Any],
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        effect: Effect | None = None,
    ) -> Any:
        """Note a call of an operator, and give its result, whose tensors have no values yet.

        A call that cannot be recorded is a graph break, and then runs eagerly.
        """
        transforms = state.transforms
        # Anomaly mode checks each operator on its own.
        if shared.anomaly or (transforms is not None and self.runs_transform_eagerly):
            counts["fallbacks"] += 1
            return self._run_now(operator, args, kwargs)
        if len(self.calls) >= MAX_OPERATORS:
            self.interrupt(f"a graph has at most {MAX_OPERATORS:,} operators")
            return self.record(operator, args, kwargs, effect)
        tensors: list[Tensor] = []
        numbers: list[float] = []
        try:
            template = encode_call(args, kwargs, tensors, numbers)
            effect = effect or effect_of(operator, template, tensors, numbers)
        except (Unrecordable, NeedsValue) as reason:
            self.interrupt(str(reason))
            return self._run_now(operator, args, kwargs)
        changes_arguments = effect.written or effect.rebased or effect.switched
        may_break = changes_arguments or self.written or self.snapshots
        if may_break and self._breaks_for(tensors, effect):
            return self._run_now(operator, args, kwargs)

        slots = tuple(map(self.slot, tensors))
        self._numbers += numbers
        self._origins.append(user_line() if self.notes_origins else None)
        self.calls.append(  # last, so that Ctrl-C leaves no call without its numbers
            RecordedCall(
                operator,
                template,
                slots,
                state.grad_enabled,
                state.inference,
                state.autocast,
                transforms,
            )
        )
        if changes_arguments:
            self._change(tensors, effect)

        count = len(tensors)  # the results follow the arguments, since they may be views of them
        for spec in effect.tensors:
            if isinstance(spec, int):
                tensors.append(tensors[spec])
                self._made.append(None)
                continue
            tensor = spec.make(tensors)
            root = None if spec.shares is None else self.root(tensors[spec.shares])
            tensor._pending = TapeSlot(self, len(self._made), root)
            tensors.append(tensor)
            self._made.append(weakref.ref(tensor))
        if effect.result is _ONE_TENSOR:
            return tensors[count]
        return decode(effect.result, iter(tensors[count:]), iter(effect.numbers))

    def _breaks_for(self, tensors: Sequence[Tensor], effect: Effect) -> bool:
        """Break the graph if in-place changes keep it from holding this call. Whether it did."""
        if effect.switched and tensors[effect.switched[0]]._pending is None:
            return True  # `requires_grad_` has made its break
        involves_writes = effect.written or self.written or self.snapshots
        if involves_writes and self.break_on_hazard(tensors, effect.written):
            return True
        if state.grad_enabled:
            for place in {*effect.written, *effect.rebased}:
                if place in effect.rebased or is_recorded(tensors[place]):
                    check_history_may_change(tensors[place])
        rebased = [tensors[place] for place in effect.rebased]
        if self.prefers_breaks and any(map(self._shows_outside_view, rebased)):
            self.interrupt("a view from outside gets a new history, which its base must share")
            return True
        return False

    def record_in_context(self, operator: Callable[..., Any], *args: object) -> Any:
        """As `record`, for an operator whose result depends on how its arguments were computed."""
        tensors, effect = tensors_in(args), None
        if not (shared.anomaly or self.is_paused() or self.break_on_hazard(tensors)):
            slots = tuple(map(self.slot, tensors))
            try:
                effect = effect_after(self.recording(()), operator, args, slots)
            except NeedsValue as obstacle:
                self.interrupt(str(obstacle))
        return self.record(operator, args, {}, effect)

    def break_on_hazard(self, tensors: Sequence[Tensor], written: tuple[int, ...] = ()) -> bool:
        """Break the graph if it could not use these tensors, and write to some. Whether it did."""
        if hazard := self._numpy_hazard(tensors, written):
            self.break_for_numpy(hazard)
        elif hazard := self._memory_hazard(tensors, written):
            self.interrupt(hazard)
        return hazard is not None

    def _run_now(
        self, operator: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Any:
        with recording_on(None):
            return operator(*args, **kwargs)

    def root(self, tensor: Tensor) -> int | None:
        """The input whose memory the tensor shows."""
        return (
            tensor._pending.root if tensor._pending is not None else self._input_of.get(id(tensor))
        )

    def _change(self, tensors: Sequence[Tensor], effect: Effect) -> None:
        """Make the call's in-place changes to the metadata of its arguments."""
        for place in {*effect.written, *effect.rebased}:
            root = self.root(tensors[place])
            if root is not None and place in effect.written:
                self.written.add(root)
            if root is not None and _follows_its_base(self.inputs[root]):
                given = self._givens[root]
                self._givens[root] = given._replace(is_written_view=not given.is_leaf)
        self._overwritten += [tensors[place]._storage for place in effect.written]
        for place in effect.switched:
            leaf = tensors[place]
            leaf._requires_grad, leaf._view = not leaf._requires_grad, None
        for place in effect.rebased:
            tensor, history = tensors[place], PendingNode()
            view = tensor._view
            for each in (tensor,) if view is None else (tensor, view.base):
                if each._pending is None and each._requires_grad:
                    continue  # its real history is wanted when the tape runs
                if each._pending is None:
                    self.will_require_grad.append(each)
                each._requires_grad, each._grad_fn = True, history
            if view is not None:
                tensor._view = view._replace(history=view.base._grad_fn)

    def _outside(self, tensor: Tensor) -> Tensor | None:
        """The real tensor whose memory it shows."""
        if tensor._pending is None:
            return tensor
        root = tensor._pending.root if tensor._pending.tape is self else None
        return None if root is None else self.inputs[root]

    def _shows_outside_view(self, tensor: Tensor) -> bool:
        real = self._outside(tensor)
        return real is not None and real._view is not None

    def _numpy_hazard(self, tensors: Sequence[Tensor], written: tuple[int, ...]) -> str | None:
        """Why NumPy code could tell that the call has been put off, if it could."""
        if self.snapshots:
            for tensor in tensors:
                root = self.root(tensor)
                if root in self.snapshots and not _same_bytes(
                    self.inputs[root], self.snapshots[root]
                ):
                    return "NumPy code changed a tensor that the graph reads"
        if self.numpy_may_run:
            for place in written:
                real = self._outside(tensors[place])
                if real is not None and real._storage.is_exposed():
                    return "a tensor that shares memory with a NumPy array is changed in place"
        return None

    def _memory_hazard(self, tensors: Sequence[Tensor], written: tuple[int, ...]) -> str | None:
        """Why a graph, which takes its inputs to be separate memory, would be wrong, if it would."""
        for place, tensor in enumerate(tensors):
            if place in written:
                real = self._outside(tensor)
                if real is None:
                    continue
                if may_overlap(real._meta.shape, real._meta.strides):
                    return "a tensor from outside is changed in place, and its elements may share memory"
                if not real._storage.is_writable():
                    return "a read-only tensor is changed in place"
                numbers = self._by_allocation.get(allocation(real._storage), ())
                others = [self.inputs[n] for n in numbers]
                others += [x for x in tensors if x._pending is None]
            elif tensor._pending is None and id(tensor) not in self._input_of:
                real, numbers = tensor, self._by_allocation.get(allocation(tensor._storage), ())
                others = [self.inputs[n] for n in numbers if n in self.written]
            else:
                continue
            for other in others:
                if other is not real and overlap(real, other):
                    return "tensors from outside share memory, and one is changed in place"
        return None


def _follows_its_base(tensor: Tensor) -> bool:
    return tensor._view is not None and tensor._view.tracked and not tensor._view.locked


def put_back(tensor: Tensor, snapshot: BufferRef) -> None:
    copy(tensor.device, tensor._address(), tensor.device, snapshot[1], tensor._meta.span_bytes())


def _same_bytes(tensor: Tensor, snapshot: BufferRef) -> bool:
    places = tensor._address(), snapshot[1]
    return np.array_equal(
        *(host_bytes(tensor.device, at, tensor._meta.span_bytes()) for at in places)
    )
