"""Runs plans on a GPU. A plan runs on one device; values that live elsewhere are copied."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...ir.graph import Graph, Node
from ...ir.layout import CPU, Device, Meta
from ...ir.sym import concrete
from .. import devices
from ..plan import Plan, Symbols, scalars_for
from .device import Gpu, Kernel
from .graph import CudaGraph
from .tuning import fastest

_PACKED = 256  # host inputs of up to this many bytes, such as random keys, share one upload


def _span_bytes(x: Node) -> int:
    return Meta(x.shape, x.strides, x.dtype, CPU).span() * x.dtype.itemsize


@dataclass(eq=False)
class _Prepared:
    """One binding's launches: their scalars, and what was learned by running them."""

    scalars: list[tuple[Any, ...]]
    sizes: Sequence[int]  # of each slot
    kernels: dict[int, Kernel] = field(default_factory=dict)  # for slots that are all aligned
    graphs: dict[tuple[int, int], CudaGraph | None] = field(default_factory=dict)
    submitted: int = 0  # how far the present run has got
    due: int = 0  # how far the plan has asked it to go
    errors: int = 0


class CudaExecutor:
    """It needs `with gpu:`, and waits only for kernels that can report an error."""

    backend = "triton"

    def __init__(self, plan: Plan, graph: Graph, gpu: Gpu, mode: str | None = None) -> None:
        launches = plan.launches
        self._sizes = (*(_span_bytes(x) for x in graph.inputs), *plan.sizes)
        for launch in launches:
            if launch.kind != "triton":
                raise NotImplementedError(f"there is no GPU kernel for this {launch.name}")
        self._launches, self._gpu = launches, gpu
        self._can_fail = [launch.code.can_fail for launch in launches]
        self._replays, self._tunes = mode == "reduce-overhead", mode == "max-autotune"

    def prepare(self, symbols: Symbols) -> _Prepared:
        return _Prepared(scalars_for(self._launches, symbols), concrete(self._sizes, symbols))

    def holds_back(self) -> bool:
        """Not in lent memory, which its library may free as soon as the plan lets go."""
        return self._replays and self._gpu.current.lender is None

    def run(self, prepared: _Prepared, pointers: list[int], begin: int, end: int) -> int:
        if not self.holds_back():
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

        if begin == 0:
            prepared.submitted = prepared.errors = 0
        prepared.due, self._gpu.memory.before_freeing = end, submit
        if end == len(self._launches):
            submit()
        return prepared.errors

    def _submit(self, prepared: _Prepared, pointers: list[int], begin: int, end: int) -> int:
        while begin < end:
            if self._can_fail[begin]:
                if errors := self._checked(prepared, pointers, begin):
                    return errors
                begin += 1
                continue
            stop = next((n for n in range(begin, end) if self._can_fail[n]), end)
            self._unchecked(prepared, pointers, begin, stop)
            begin = stop
        return 0

    def _unchecked(self, prepared: _Prepared, pointers: list[int], begin: int, end: int) -> None:
        stream, graphs, span = self._gpu.current.stream, prepared.graphs, (begin, end)
        graph = graphs.get(span)
        if graph is not None and graph.pointers == pointers:
            return graph.launch(stream)
        calls = self._calls(prepared, pointers, begin, end)
        if span in graphs and len(calls) > 1:  # sizes that come only once are not worth a graph
            graph = graphs[span] = graph or CudaGraph(self._gpu, calls)
            graph.update(calls, pointers)
            return graph.launch(stream)
        if self._replays:
            graphs[span] = None
        for kernel, programs, arguments in calls:
            kernel.launch(stream, programs, arguments)

    def _checked(self, prepared: _Prepared, pointers: list[int], number: int) -> int:
        gpu, errors = self._gpu, ctypes.c_int32()
        word = gpu.error_word()
        for kernel, *call in self._calls(prepared, pointers, number, number + 1, word):
            gpu.fill(word, 0, 4)
            kernel.launch(gpu.current.stream, *call)
            gpu.download(ctypes.addressof(errors), word, 4)
        return errors.value

    def _calls(
        self, prepared: _Prepared, pointers: list[int], begin: int, end: int, word: int = 0
    ) -> Any:
        """Each launch's kernel, programs and arguments. Timing needs the earlier ones launched."""
        calls = self._each_call(prepared, pointers, begin, end, word)
        return calls if self._tunes else list(calls)

    def _each_call(
        self, prepared: _Prepared, pointers: list[int], begin: int, end: int, word: int
    ) -> Any:
        for number in range(begin, end):
            launch, (programs, *scalars) = self._launches[number], prepared.scalars[number]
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
            yield kernel, programs, arguments


class PlacedPlan:
    """A plan for `device`, which takes its inputs from anywhere and sends its outputs home."""

    def __init__(self, plan: Any, graph: Graph, device: Device) -> None:
        assert graph.placement is not None
        self.plan, self.device = plan, device
        self.homes = [(n, home) for n, home in enumerate(graph.placement.outputs) if home != device]
        self.written = set(graph.writes)
        self.input_bytes = [_span_bytes(x) for x in graph.inputs]
        self.output_bytes = [x.nbytes for x in graph.outputs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plan, name)

    def bind(self, symbols: Symbols) -> _Placed:
        return (_Placed if self.device is CPU else _OnGpu)(self, symbols)


class _Placed:
    def __init__(self, placed: PlacedPlan, symbols: Symbols) -> None:
        self._placed, self._bound = placed, placed.plan.bind(symbols)
        self._output_bytes = concrete(tuple(placed.output_bytes), symbols)
        self._input_bytes = concrete(tuple(placed.input_bytes), symbols)

    def run(self, pointers: list[int], owners: list[Any]) -> list[Any]:
        away = [n for n, x in enumerate(owners) if devices.home_of(x) is not self._placed.device]
        return self._run_with_copies(away, pointers, owners)

    def _run_with_copies(
        self, away: list[int], pointers: list[int], owners: list[Any]
    ) -> list[Any]:
        placed, sizes, device = self._placed, self._input_bytes, self._placed.device
        returning, small = [], []
        for slot in away:
            home, owner, address = devices.home_of(owners[slot]), owners[slot], pointers[slot]
            if home is CPU and sizes[slot] <= _PACKED and slot not in placed.written:
                small.append(slot)
                continue
            block = owners[slot] = devices.copied(device, home, address, sizes[slot], owner)
            pointers[slot] = block.address
            if slot in placed.written:
                returning.append((home, address, owner, block, sizes[slot]))
        if small:
            self._upload_together(small, pointers, owners)
        outputs = self._bound.run(pointers, owners)
        for home, address, _, block, nbytes in returning:
            devices.copy(home, address, device, block.address, nbytes)
        for n, home in placed.homes:
            outputs[n] = devices.copied(home, device, outputs[n].address, self._output_bytes[n])
        return outputs

    def _upload_together(self, slots: list[int], pointers: list[int], owners: list[Any]) -> None:
        packed = ctypes.create_string_buffer(_PACKED * len(slots))
        start = ctypes.addressof(packed)
        for place, slot in enumerate(slots):
            ctypes.memmove(start + place * _PACKED, pointers[slot], self._input_bytes[slot])
        block = devices.allocate(self._placed.device, len(packed))
        block.gpu.start_upload(block.address, start, len(packed))
        for place, slot in enumerate(slots):
            pointers[slot], owners[slot] = block.address + place * _PACKED, block


class _OnGpu(_Placed):
    def __init__(self, placed: PlacedPlan, symbols: Symbols) -> None:
        super().__init__(placed, symbols)
        self._gpu = devices.gpu_of(placed.device)

    def run(self, pointers: list[int], owners: list[Any]) -> list[Any]:
        gpu = self._gpu
        stream, away, kept = gpu.current.stream, [], []
        pools = gpu.memory.pools[stream]
        for slot, owner in enumerate(owners):
            if getattr(owner, "pools", None) is not pools:
                if getattr(owner, "gpu", None) is gpu:
                    owner.use_on(stream)
                    # Its release is not in this stream's order if launches are held back.
                    kept += [owner] * self._placed.plan.executor.holds_back()
                else:
                    away.append(slot)
        owner = None
        with gpu:
            try:
                if away or self._placed.homes:
                    return self._run_with_copies(away, pointers, owners)
                return self._bound.run(pointers, owners)
            finally:
                gpu.memory.before_freeing = None
