"""Records a call without running it, and compiles the recording without building it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..aot.policy import Policy
from ..aot.program import Program
from ..aot.recording import Recording
from ..aot.region import LOCK, NeedsRealBackward, Region, Request, Variant
from ..capture.capture import Capture
from ..capture.compile import check_options
from ..capture.errors import Obstacle
from ..capture.programs import Programs
from ..codegen.backends import TARGETS
from ..codegen.planner import plan_kernels
from ..core.state import state, user_line
from ..core.tensor import Tensor
from ..ir.graph import Graph
from ..ops.convert import wrap
from ..runtime import triton_toolchain
from ..runtime.plan import Plan


class _Stopped(BaseException):
    """The function needs a value, and nothing has been computed."""


class Part(NamedTuple):
    """What would have been one graph."""

    recording: Recording
    inputs: list[Tensor]
    outputs: list[Tensor]
    has_functions: bool


class DryRun(Capture):
    """Calls the function, up to the first place where it needs a tensor's values."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        fullgraph: bool = False,
        observe: bool = True,
    ) -> None:
        super().__init__(name_of(function), None, fullgraph)  # type: ignore[arg-type]
        self.breaks: list[Obstacle] = []
        self.parts: list[Part] = []
        self.keys: set[int] = set()  # the ids of the inputs that are random keys
        self._changed: set[int] = set()
        self.result: Any = None  # held, so that its tensors count as outputs
        self.notes_origins, self.fears_numpy = True, False
        observer = self.observer(function, tuple(args), {}) if observe else None
        may_watch = sys.gettrace() is None and self.obstacle is None
        outer, state.tape = state.tape, self
        try:
            with suppress(_Stopped):
                with observer if observer is not None and may_watch else nullcontext():
                    self.result = function(*args)
                self.flush()
        finally:
            state.tape = outer
            for tensor, old in self.old_grads.values():
                tensor._grad = old
        self.guards: list[str] = observer.snapshot.descriptions if observer else []

    def changes(self, tensor: Tensor) -> bool:
        """Whether the call writes to a tensor from outside."""
        return id(tensor) in self._changed

    def flush(self, describe: bool = False) -> Any:
        self._changed.update(id(self.inputs[number]) for number in self.written)
        return super().flush(describe)

    def cannot_be_skipped(self, obstacle: Obstacle) -> None:
        self.obstacle = self.obstacle or obstacle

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
        self, recording: Recording, inputs: Any, outputs: Any, functions: Any, snapshots: Any
    ) -> tuple[Any, Any, Any]:
        self.parts.append(Part(recording, inputs, outputs, bool(functions)))
        return None, None, None


def name_of(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def plan_for(graph: Graph, target: str) -> Plan:
    """Always planned afresh: a plan from the disk cache does not know its lines."""
    return plan_kernels(graph, TARGETS["c" if target == "cpu" else "triton"])


class _LazyPlan:
    """Stands for a region's plan, which most reports never ask for."""

    def __init__(self, graph: Graph, target: str) -> None:
        self._arguments = graph, target

    @cached_property
    def _plan(self) -> Plan:
        return plan_for(*self._arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)


class Options:
    """A target, and the options of `compile`, checked."""

    def __init__(
        self,
        target: str,
        *,
        fullgraph: bool = False,
        dynamic: bool | None = None,
        backend: str = "auto",
        mode: str | None = None,
        memory_budget: float | None = None,
        disable: bool = False,
    ) -> None:
        if target != "cpu" and target not in triton_toolchain.TARGETS:
            known = ", ".join(triton_toolchain.TARGETS)
            raise ValueError(f"target is {target!r}; expected one of cpu, {known}")
        name = check_options(dynamic, backend, mode, memory_budget)
        if name not in ("auto", "c" if target == "cpu" else "triton"):
            raise ValueError(f"backend={backend!r} does not build for the target {target}")
        if disable:
            raise ValueError("with disable=True nothing is compiled, so there is nothing to show")
        self.target, self.fullgraph, self.dynamic = target, fullgraph, dynamic
        self.policy = Policy("c" if target == "cpu" else "triton", memory_budget)

    def compile(self, part: Part, like: Sequence[Recording] = ()) -> Program | None:
        """Numbers that are others in the recordings `like` it become symbols."""

        def compiler(graph: Graph) -> Any:
            return _LazyPlan(graph, self.target)

        programs = Programs("the function", self.dynamic, compiler, self.policy)
        for recording in like:
            programs.expect(recording)
        found = programs.find(part.recording, part.has_functions)
        return None if found is None else found[0]


def backward_of(
    region: Region, arrived: tuple[bool, ...] | None = None
) -> tuple[Variant | None, list[str]]:
    """The backward that gives every gradient, if there is one, and the guards that it adds."""
    arrived = (True,) * len(region.outputs) if arrived is None else arrived
    targets = tuple(place for place, edge in enumerate(region.edges) if edge is not None)
    sizes = region.context.sizes
    if any(arrived):
        # There is none if the function has itself run backward, which freed the graph.
        with (
            suppress(RuntimeError, NeedsRealBackward),
            LOCK,
            sizes.resumed([*sizes.values.values()]),
        ):
            variant = region._compile_variant(Request(region.stock, arrived, targets))
            return variant, list(sizes.guards)
    return None, []
