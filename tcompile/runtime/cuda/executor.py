"""Runs a plan's launches on a GPU: one by one, or as CUDA graphs."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...ir.graph import Graph
from ...ir.sym import concrete
from ...machine.options import CompileOptions
from ..memory import size_class
from ..plan import Launch, LibraryCall, Plan, Symbols, scalars_for
from .device import Gpu, Kernel
from .driver import CudaError, OutOfMemoryError
from .graph import Call, CudaGraph, KernelCall, PlannedCall
from .library_step import BoundStep, Generate, LibraryStep
from .provider import LibraryError, Refused
from .tuning import fastest


@dataclass(eq=False)
class _Prepared:
    """One binding's launches: their scalars, and what was learned by running them."""

    scalars: list[tuple[Any, ...]]
    sizes: Sequence[int]  # of each slot
    steps: dict[int, BoundStep]  # for the library calls
    kernels: dict[int, Kernel] = field(default_factory=dict)  # for slots that are all aligned
    graphs: dict[tuple[int, int], CudaGraph | None] = field(default_factory=dict)
    # Of the present run:
    holds_back: bool = False  # whether its launches wait for the last phase
    workspace: Any = None  # then the library calls share this
    submitted: int = 0  # how far it has got
    due: int = 0  # how far the plan has asked it to go
    errors: int = 0


class CudaExecutor:
    """Call it with the GPU's context current. It waits only for kernels that can report an error."""

    backend = "triton"

    def __init__(
        self, plan: Plan, graph: Graph, gpu: Gpu, options: CompileOptions, generate: Generate
    ) -> None:
        self._launches, self._gpu = plan.launches, gpu
        self._sizes = (*(x.span_bytes for x in graph.inputs), *plan.sizes)
        self._steps: dict[int, LibraryStep] = {}
        for number, launch in enumerate(plan.launches):
            if isinstance(launch.code, LibraryCall):
                self._steps[number] = LibraryStep(launch, gpu, options, generate)
            elif launch.kind != "triton":
                raise NotImplementedError(f"there is no GPU kernel for this {launch.name}")
        self._can_fail = [x.kind == "triton" and x.code.can_fail for x in plan.launches]
        self._replays = options.mode == "reduce-overhead"
        self._tunes = options.mode == "max-autotune"
        read = {slot for number in self._steps for slot, _ in plan.launches[number].buffers}
        self._library_inputs = [slot for slot in read if slot < plan.inputs]

    def prepare(self, symbols: Symbols) -> _Prepared:
        steps = {number: step.bind(symbols) for number, step in self._steps.items()}
        return _Prepared(
            scalars_for(self._launches, symbols), concrete(self._sizes, symbols), steps
        )

    def may_hold_back(self) -> bool:
        """Not in lent memory, which its library may free as soon as the plan lets go."""
        return self._replays and self._gpu.current.lender is None

    def run(self, prepared: _Prepared, pointers: list[int], begin: int, end: int) -> int:
        if begin == 0 and self._replays:
            self._start(prepared, pointers)
        if not prepared.holds_back:
            return self._submit(prepared, pointers, begin, end)

        # Launches are held back until the last phase, when all their addresses are known.
        def submit() -> None:
            first, prepared.submitted = prepared.submitted, prepared.due
            if first < prepared.due and not prepared.errors:
                self._gpu.memory.spared = pointers  # loading a kernel may empty the cache
                try:
                    prepared.errors = self._submit(prepared, pointers, first, prepared.due)
                finally:
                    self._gpu.memory.spared = ()

        prepared.due, self._gpu.memory.before_freeing = end, submit
        if end == len(self._launches):
            submit()
            prepared.workspace = None
        return prepared.errors

    def _start(self, prepared: _Prepared, pointers: list[int]) -> None:
        """A held-back launch must take no memory, since the allocator has moved on by then. So
        each library call must have run before, in a way that a graph can hold."""
        sizes = [step.workspace_in_a_graph() for step in prepared.steps.values()]
        is_aligned = not any(pointers[slot] & 15 for slot in self._library_inputs)
        prepared.holds_back = self.may_hold_back() and is_aligned and None not in sizes
        prepared.submitted = prepared.errors = 0
        most = max(filter(None, sizes), default=0) if prepared.holds_back else 0
        prepared.workspace = self._gpu.allocate(size_class(most)) if most else None

    def _submit(self, prepared: _Prepared, pointers: list[int], begin: int, end: int) -> int:
        """Graphs reach from one launch that they cannot hold to the next."""
        start = begin
        for number in range(begin, end):
            is_unready = number in prepared.steps and not prepared.holds_back
            if not (self._can_fail[number] or is_unready):
                continue
            self._unchecked(prepared, pointers, start, number)
            start = number + 1
            if is_unready:
                prepared.steps[number].run(_addresses(self._launches[number], pointers))
            elif errors := self._checked(prepared, pointers, number):
                return errors
        self._unchecked(prepared, pointers, start, end)
        return 0

    def _unchecked(self, prepared: _Prepared, pointers: list[int], begin: int, end: int) -> None:
        if begin == end:
            return
        stream, graphs, span = self._gpu.current.stream, prepared.graphs, (begin, end)
        graph = graphs.get(span)
        if self._replays:
            pointers = [*pointers, prepared.workspace.address if prepared.workspace else 0]
        # Sizes that come only once are not worth a graph, and another's capture cannot hold one.
        wants_graph = span in graphs and not self._gpu.is_capturing()
        if wants_graph and graph is not None and graph.pointers == pointers:
            return graph.launch(stream)
        calls: Iterable[Call] = self._calls(prepared, pointers, begin, end)
        if wants_graph:
            calls = list(calls)
            graph = graphs[span] = self._graph_of(calls, pointers, graph)
            if graph is not None:
                return graph.launch(stream)
        elif self._replays:
            graphs.setdefault(span, None)
        # Timing a kernel needs the earlier ones launched.
        for call in calls if self._tunes else list(calls):
            call.launch(stream)

    def _graph_of(
        self, calls: list[Call], pointers: list[int], graph: CudaGraph | None
    ) -> CudaGraph | None:
        """The graph so far, brought up to date, or else a new one. None if there should be none."""
        if len(calls) < 2:
            return None
        try:
            graph = graph or CudaGraph(self._gpu, calls)
            graph.update(calls, pointers)
        except (CudaError, LibraryError, Refused) as error:
            # No library promises that what it launches can be captured, or updated in a graph.
            planned = [call.planned for call in calls if isinstance(call, PlannedCall)]
            if not planned or isinstance(error, OutOfMemoryError):
                raise
            for each in planned:
                each.can_be_captured = False
            message = f"a CUDA graph cannot hold these library calls ({error}), so they run outside"
            warnings.warn(message, stacklevel=1)
            return None
        return graph

    def _checked(self, prepared: _Prepared, pointers: list[int], number: int) -> int:
        gpu, errors = self._gpu, ctypes.c_int32()
        word = gpu.error_word()
        for call in self._calls(prepared, pointers, number, number + 1, word):
            gpu.fill(word, 0, 4)
            call.launch(gpu.current.stream)
            gpu.download(ctypes.addressof(errors), word, 4)
        return errors.value

    def _calls(
        self, prepared: _Prepared, pointers: list[int], begin: int, end: int, word: int = 0
    ) -> Iterator[Call]:
        for number in range(begin, end):
            launch = self._launches[number]
            if number in prepared.steps:
                yield prepared.steps[number].call(_addresses(launch, pointers), pointers[-1])
                continue
            programs, *scalars = prepared.scalars[number]
            if not programs:
                continue
            arguments, low_bits = [], 0
            for slot, offset in launch.buffers:
                arguments.append(pointers[slot] + offset)
                low_bits |= pointers[slot]
            arguments += [word, *scalars] if word else scalars
            is_usual = not low_bits & 15
            kernel = prepared.kernels.get(number) if is_usual else None
            if kernel is None:
                function = launch.code.promised(arguments)
                if self._tunes:
                    regions = {pointers[slot]: prepared.sizes[slot] for slot, _ in launch.buffers}
                    bases = [pointers[slot] for slot, _ in launch.buffers]
                    function = fastest(self._gpu, function, programs, arguments, bases, regions)
                kernel = self._gpu.kernel(function)
                if is_usual:
                    prepared.kernels[number] = kernel
            yield KernelCall(kernel, programs, arguments)


def _addresses(launch: Launch, pointers: list[int]) -> list[int]:
    return [pointers[slot] + offset for slot, offset in launch.buffers]
