"""Records a call without running it, and compiles the recording without building it."""

from __future__ import annotations

import copy
import gc
import math
import numbers
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..aot.backwards import Backwards, Request, Variant
from ..aot.program import Program
from ..aot.recording import Recording, Replay
from ..aot.region import Region
from ..autograd import enable_grad
from ..capture.capture import Capture, run_eagerly
from ..capture.compile import check_options, name_of
from ..capture.errors import Obstacle
from ..capture.functions import FunctionCall
from ..capture.guards.undo import Undo
from ..capture.programs import Programs
from ..core.state import recording_on
from ..core.tensor import Tensor
from ..ir.layout import META
from ..ir.lines import user_line
from ..machine.chips import CHIPS
from ..ops.convert import wrap


class _Stopped(BaseException):
    """Ends a dry run where the function needs a tensor's values, since none have been computed."""


class RecordedPart(NamedTuple):
    """What a dry run has recorded for one graph, with the tensors that it reads and makes."""

    recording: Recording
    inputs: list[Tensor]
    outputs: list[Tensor]
    functions: list[FunctionCall]


class DryRun(Capture):
    """Calls the function, up to the first place where it needs a tensor's values."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool = False) -> None:
        super().__init__(name_of(function), None, fullgraph)  # type: ignore[arg-type]
        self.breaks: list[Obstacle] = []
        self.parts: list[RecordedPart] = []
        self.guards: list[str] = []
        self.keys: set[int] = set()  # the ids of the inputs that are random keys
        self.result: Any = None  # held, so that its tensors count as outputs
        self.notes_origins, self.numpy_may_run = True, False
        self._function, self._undo = function, Undo()
        self._changed: set[int] = set()
        self._checks_before_obstacle: int | None = None

    def call(
        self, args: Sequence[Any], observe: bool = True, kwargs: dict[str, Any] | None = None
    ) -> None:
        watch: Any = nullcontext()
        kwargs = kwargs or {}
        if observe:
            watch = self.observer(self._function, tuple(args), kwargs, keeps_watching=True)
            self.guards, self._undo = watch.snapshot.descriptions, watch.snapshot.undo
        try:
            with recording_on(self), suppress(_Stopped), watch:
                self.result = self._function(*args, **kwargs)
        finally:
            self.flush()
            for tensor, old in self.old_grads.values():
                tensor._grad = old
        self.guards = self.guards[: self._checks_before_obstacle]

    def take_back(self) -> None:
        """Undo what the call's Python changed, and let go of its tensors.

        One that is kept where no observer sees, as in an `lru_cache`, is computed after all.
        """
        self._undo.run()
        self.result = None
        made = [[weakref.ref(x) for x in part.outputs] for part in self.parts]
        self.old_grads.clear()
        for part in self.parts:
            part.outputs.clear()
        if any(_is_owed_values(ref()) for refs in made for ref in refs):
            gc.collect()
        for part, refs in zip(self.parts, made):
            slots = zip(part.recording.structure.outputs, (ref() for ref in refs))
            if kept := {slot: x for slot, x in slots if x is not None and _is_owed_values(x)}:
                self._compute(part, kept)

    def _compute(self, part: RecordedPart, kept: dict[int, Tensor]) -> None:
        structure = part.recording.structure._replace(outputs=tuple(kept))
        with suppress(Exception), enable_grad():  # then using one of them is the error
            inputs = [x.clone() if self.changes(x) else x for x in part.inputs]
            recording = part.recording._replace(structure=structure)
            run_eagerly(recording, Replay.of(recording, inputs), [*kept.values()])

    def changes(self, tensor: Tensor) -> bool:
        """Whether the call writes to a tensor from outside."""
        return id(tensor) in self._changed

    def flush(self, describe: bool = False) -> Any:
        self._changed.update(id(self.inputs[number]) for number in self.written)
        return super().flush(describe)

    def cannot_be_skipped(self, obstacle: Obstacle) -> None:
        if self.obstacle is None:
            self.obstacle, self._checks_before_obstacle = obstacle, len(self.guards)

    def interrupt(self, reason: str) -> None:
        if self.fullgraph:
            super().interrupt(reason)
        self.breaks.append(Obstacle(reason, *user_line()))
        self.flush()
        raise _Stopped

    def draw(self, generator: Any) -> Any:
        key = self.constant(wrap(np.zeros((), np.int64)))  # the user's stream does not move
        self.keys.add(id(key))
        return key

    def _run(
        self,
        recording: Recording,
        inputs: Any,
        outputs: Any,
        functions: Any,
        snapshots: Any,
        steps: Any,
    ) -> tuple[Any, Any, Any]:
        self.parts.append(RecordedPart(recording, inputs, outputs, functions))
        return None, None, None


def _is_owed_values(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.device is not META


class Options:
    """The checked options of a report: its target, those of `compile`, and what else takes memory."""

    def __init__(
        self,
        target: str,
        *,
        fullgraph: bool = False,
        dynamic: bool | None = None,
        backend: str = "auto",
        mode: str | None = None,
        memory_budget: float | None = None,
        lazy_outputs: bool = False,
        disable: bool = False,
        optimizer_states: float = 2,
        device_memory: float | None = None,
        split_backward: bool | Sequence[str] = False,
    ) -> None:
        if target not in CHIPS:
            raise ValueError(f"target is {target!r}; expected one of {', '.join(CHIPS)}")
        checked = check_options(dynamic, backend, mode, memory_budget, lazy_outputs)
        if checked.backend not in ("auto", "c" if target == "cpu" else "triton"):
            raise ValueError(f"backend={backend!r} does not build for the target {target}")
        if disable:
            raise ValueError("with disable=True nothing is compiled, so there is nothing to show")
        self.target, self.fullgraph, self.dynamic = target, fullgraph, dynamic
        self.checked = replace(checked, target=target)
        self.given: dict[str, Any] = {
            "backend": backend,
            "mode": mode,
            "memory_budget": memory_budget,
        }
        self.given["lazy_outputs"] = lazy_outputs
        names = split_backward if isinstance(split_backward, list | tuple) else [None]
        if not (isinstance(split_backward, bool) or all(isinstance(x, str) for x in names)):
            raise TypeError("split_backward is True, False, or a list of the weights' names")
        self.split_backward = split_backward
        self.optimizer_states = _amount("optimizer_states", optimizer_states)
        self.device_memory = CHIPS[target].memory_bytes
        if device_memory is not None:
            self.device_memory = int(_amount("device_memory", device_memory))

    def with_budget(self, budget: float) -> Options:
        other = copy.copy(self)
        other.checked = replace(self.checked, memory_budget=budget)
        return other

    def compile(self, part: RecordedPart, like: Sequence[Recording] = ()) -> Program | None:
        """The program for a part of the call, with no kernel built.

        Numbers that are others in the recordings `like` it become symbols.
        """
        programs = Programs("the function", self.dynamic, self.checked)
        for recording in like:
            programs.expect(recording)
        found = programs.find(part.recording, bool(part.functions))
        return None if found is None else found[0]


def _amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, and is {value}")
    return float(value)


def backward_of(
    region: Region, arrived: tuple[bool, ...] | None = None
) -> tuple[Variant | None, list[str]]:
    """The backward that the cut has planned for, if there is one, and the guards that it adds."""
    arrived = region.expected if arrived is None else arrived
    targets = tuple(place for place, edge in enumerate(region.edges) if edge is not None)
    backwards = Backwards(region)
    request = Request(backwards.states.initial, arrived, targets)
    if not (any(arrived) and backwards.has_backward(request)):
        return None, []
    variant = backwards.new_variant(request, region.context.sizes.values)
    return variant, variant.guards
