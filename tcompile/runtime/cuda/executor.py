"""Runs a plan on a GPU: gives its buffers their memory, and sends its launches out. It never waits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...ir.graph import Graph, Origin
from ...ir.lines import check_lines, user_line
from ...ir.sym import concrete
from ...machine.options import CompileOptions
from ..bounded import BoundedDict
from ..counters import launches
from ..memory import Buffer
from ..ownership import is_spare, sole_places
from ..plan import Check, LibraryCall, Plan, Symbols, scalars_for
from .device import Gpu
from .library_step import Generate, LibraryStep
from .memory import ALIGNMENT, DeviceBlock, Heap, rounded
from .table import Binding, LaunchTable
from .workspace import (
    Donated,
    Lifetimes,
    Span,
    Workspace,
    fewest_spans,
    one_span,
    span_for_each_phase,
)

MOST_TABLES = 16  # of one binding, each for another alignment of its inputs
MOST_WORKSPACES = 8  # of one table, each for another state of the heap
_FEW_BUFFERS = 4  # a plan with no more, in one phase, asks the allocator for each


class CudaExecutor:
    """A plan on one GPU, for all the sizes that it serves. `bind` gives what runs it for one set.

    `generate` compiles a library step's plain definition, for when no library takes the call.
    """

    backend = "triton"

    def __init__(
        self, plan: Plan, graph: Graph, gpu: Gpu, options: CompileOptions, generate: Generate
    ) -> None:
        self.plan, self.gpu, self.lines = plan, gpu, check_lines(graph)
        self.sizes = (*(x.span_bytes for x in graph.inputs), *plan.sizes)
        spare = set(graph.spare)
        self.spare = [slot for slot, x in enumerate(graph.inputs) if x in spare]
        self.steps: dict[int, LibraryStep] = {}
        for number, launch in enumerate(plan.launches):
            if isinstance(launch.code, LibraryCall):
                self.steps[number] = LibraryStep(launch, gpu, options, generate)
            elif launch.kind not in ("triton", "user"):
                raise NotImplementedError(f"there is no GPU kernel for this {launch.name}")
        self.phase_of = [n for n, x in enumerate(plan.phases) for _ in range(x.begin, x.end)]
        self.replays, self.tunes = options.uses_cuda_graphs, options.tunes
        self.last_workspace: Workspace | None = None
        # Sends a range of a table's launches out. `tcompile bench` replaces it, to time each.
        self.run: Callable[[LaunchTable, list[int], int, int], object] = (
            LaunchTable.replay if self.replays else LaunchTable.launch
        )

    def bind(self, symbols: Symbols) -> BoundGpuPlan:
        return BoundGpuPlan(self, symbols)


class _LoadedTable:
    """A launch table that is ready to run, and the ways in which its buffers have been given memory."""

    def __init__(self, table: LaunchTable, executor: CudaExecutor) -> None:
        plan, self.table, self._executor = executor.plan, table, executor
        phases = list(plan.phases)
        for number, slot in table.workspaces.items():
            phase = phases[number]
            phases[number] = replace(
                phase, allocate=[*phase.allocate, slot], release=[*phase.release, slot]
            )
        sizes = list(map(rounded, table.sizes))
        self.lifetimes = Lifetimes(
            plan.inputs, sizes, phases, frozenset(plan.outputs), plan.donors, executor.spare
        )
        self.empty_slots = [0] * (len(sizes) - plan.inputs)
        self.is_small = len(phases) == 1 and len(phases[0].allocate) <= _FEW_BUFFERS
        # Programs keep such results as a loss for long, and no workspace could then be used again.
        self.apart = [s for s in set(plan.outputs) if s >= plan.inputs and sizes[s] == ALIGNMENT]
        self.workspaces: list[Workspace] = []  # the one that ran last is first

    @cached_property
    def own_spans(self) -> list[Span]:
        return span_for_each_phase(self.lifetimes)

    @cached_property
    def lent_spans(self) -> list[Span]:
        return (one_span if self._executor.replays else fewest_spans)(self.lifetimes)

    def workspace_for(self, heap: Heap, donated: Donated) -> Workspace:
        """A workspace for the next run. It reuses one if it can, so that the addresses repeat."""
        known, executor = self.workspaces, self._executor
        for workspace in known:
            if workspace.heap is heap and workspace.donated == donated and workspace.is_free():
                known.remove(workspace)
                break
        else:
            workspace = Workspace(
                heap, self.lifetimes, donated, self.apart, executor.last_workspace
            )
        known[:] = workspace, *known[: MOST_WORKSPACES - 1]
        executor.last_workspace = workspace
        return workspace


class BoundGpuPlan:
    """A plan with numbers in place of its symbols. Its inputs must be on its GPU."""

    def __init__(self, executor: CudaExecutor, symbols: Symbols) -> None:
        plan, self._executor, self._gpu = executor.plan, executor, executor.gpu
        self._outputs, self._count = plan.outputs, len(plan.launches)
        self._checks, words = _checks_of(plan, executor.lines, symbols)
        self._lacks_lines = any(check.origin is None for check in self._checks)
        self._binding = Binding(
            executor.gpu,
            plan.launches,
            scalars_for(plan.launches, symbols),
            {number: step.bind(symbols) for number, step in executor.steps.items()},
            plan.inputs,
            concrete(executor.sizes, symbols),
            self._checks,
            words,
            executor.phase_of,
            [[rival.sized(symbols) for rival in launch.rivals] for launch in plan.launches],
        )
        self._stream_slot = self._binding.stream_slot
        self._ready = BoundedDict[tuple[int, ...], _LoadedTable](MOST_TABLES)

    def run(self, pointers: list[int], owners: list[Any]) -> list[Buffer]:
        """Send the launches out, and return the outputs' buffers.

        It takes both lists over, and drops each owner after its memory's last use.
        """
        gpu = self._gpu
        stream, lender = gpu.current.stream, gpu.current.lender
        remainders = () if math.gcd(16, *pointers) == 16 else tuple([p & 15 for p in pointers])
        with gpu.lock:
            ready = self._ready.get(remainders)
            if ready is None or not ready.table.is_current:
                ready = self._prepare(remainders)
            pointers += ready.empty_slots
            pointers[self._stream_slot] = stream
            finish = self._watch(pointers) if self._checks else None
            if lender is not None:
                self._in_spans(ready, ready.lent_spans, self._lent, pointers, owners)
            elif ready.is_small or not self._in_workspace(ready, pointers, owners):
                self._in_spans(ready, ready.own_spans, gpu.memory.take, pointers, owners)
            launches["triton"] += self._count
            if finish is not None:
                finish()
        return list(map(owners.__getitem__, self._outputs))

    def _prepare(self, remainders: tuple[int, ...]) -> _LoadedTable:
        with self._gpu:
            table = LaunchTable(self._binding, remainders, self._executor.tunes)
        ready = self._ready[remainders] = _LoadedTable(table, self._executor)
        return ready

    def _watch(self, pointers: list[int]) -> Callable[[], None] | None:
        """Give the checks their error words. It may return what to call after the last launch."""
        checks, lender, slot = self._checks, self._gpu.current.lender, self._binding.errors_slot
        if self._lacks_lines:  # as an eager operator's do
            line = user_line()
            checks = tuple([Check(error, size, origin or line) for error, size, origin in checks])
        if lender is None:
            pointers[slot] = self._gpu.error_words.address_for(checks)
            return None
        pointers[slot], finish = lender.watch(checks)
        return finish

    def _lent(self, nbytes: int, stream: int) -> Buffer:
        return self._gpu.allocate(nbytes)

    def _in_spans(
        self,
        ready: _LoadedTable,
        spans: list[Span],
        allocate: Callable[[int, int], Buffer],
        pointers: list[int],
        owners: list[Any],
    ) -> None:
        """Run the launches a span at a time, and allocate and free between the spans."""
        stream = pointers[self._stream_slot]
        owners += ready.empty_slots
        for begin, end, born, scratch_bytes, temporaries, release in spans:
            for slot, nbytes, donor in born:
                if donor is not None and is_spare(owners, donor, pointers[donor], nbytes):
                    block = owners[slot] = owners[donor]
                else:
                    block = owners[slot] = allocate(nbytes, stream)
                pointers[slot] = block.address
            if temporaries:
                block = allocate(scratch_bytes, stream)
                for slot, offset in temporaries:
                    pointers[slot] = block.address + offset
            self._executor.run(ready.table, pointers, begin, end)
            block = None  # or it would outlive its span
            for slot in release:
                owners[slot] = None

    def _in_workspace(self, ready: _LoadedTable, pointers: list[int], owners: list[Any]) -> bool:
        """Run all the launches at once, at the addresses of a workspace.

        It gives False, with nothing done, if memory is so short that pages must move during the run.
        """
        memory, inputs, stream = self._gpu.memory, len(owners), pointers[self._stream_slot]
        heap = memory.heaps_of(stream).large
        memory.collect(heap)
        slots = _given_up(heap, pointers, owners)
        blocks = list(map(owners.__getitem__, slots))
        donated = Donated(slots, list(map(pointers.__getitem__, slots)), [x.nbytes for x in blocks])
        workspace = ready.workspace_for(heap, donated)
        if not workspace.claim():
            ready.workspaces.clear()
            return False
        try:
            own = slice(self._binding.errors_slot, self._stream_slot + 1)
            pointers[inputs:], pointers[own] = workspace.addresses, pointers[own]
            owners += ready.empty_slots
            for slot in ready.apart:
                owners[slot] = memory.take(ALIGNMENT, stream)
                pointers[slot] = owners[slot].address
            self._executor.run(ready.table, pointers, 0, self._count)
        except BaseException:
            workspace.abandon()
            raise
        for slot, block in zip(workspace.results, workspace.settle(blocks)):
            owners[slot] = block
        return True


def _given_up(heap: Heap, pointers: list[int], owners: list[Any]) -> list[int]:
    """The inputs that start blocks of the heap which nothing else, and no other stream, uses."""
    return [
        slot
        for slot in sole_places(owners)
        if type(block := owners[slot]) is DeviceBlock
        and block.heap is heap
        and block.streams is None
        and block.address == pointers[slot]
    ]


def _checks_of(
    plan: Plan, lines: Sequence[Origin | None], symbols: Symbols
) -> tuple[tuple[Check, ...], dict[int, int]]:
    """What each error word stands for, and each launch's first. Equal launches share theirs."""
    checks: list[Check] = []
    starts: dict[tuple[Check, ...], int] = {}
    words = {}
    for number, launch in enumerate(plan.launches):
        if launch.checks:
            own = tuple(
                Check(error, concrete(size, symbols), None if line is None else lines[line])
                for error, size, line in launch.checks
            )
            if own not in starts:
                starts[own] = len(checks)
                checks += own
            words[number] = starts[own]
    return tuple(checks), words
