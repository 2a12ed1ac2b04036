"""A plan runs on one device. This copies the values that live elsewhere to it, and back."""

from __future__ import annotations

import ctypes
from typing import Any

from ...ir.graph import Graph
from ...ir.layout import CPU, Device
from ...ir.sym import concrete
from .. import devices
from ..memory import Buffer
from ..plan import Executable, Symbols
from .memory import DeviceBlock

_PACKED = 256  # host inputs of up to this many bytes, such as random keys, share one upload


class PlacedPlan:
    """A plan for `device`, which takes its inputs from anywhere and sends its outputs home."""

    def __init__(self, inner: Executable, graph: Graph, device: Device) -> None:
        assert graph.placement is not None
        self.inner, self.device = inner, device
        self.homes = [(n, home) for n, home in enumerate(graph.placement.outputs) if home != device]
        self.written = set(graph.writes)
        self.input_bytes = [x.span_bytes for x in graph.inputs]
        self.output_bytes = [x.nbytes for x in graph.outputs]

    def bind(self, symbols: Symbols) -> _Placed:
        return _Placed(self, symbols) if self.device is CPU else _OnGpu(self, symbols)


class _Placed:
    """A `PlacedPlan` for one set of sizes. This base serves one that runs on the CPU."""

    def __init__(self, placed: PlacedPlan, symbols: Symbols) -> None:
        self._placed, self._bound = placed, placed.inner.bind(symbols)
        self._output_bytes = concrete(tuple(placed.output_bytes), symbols)
        self._input_bytes = concrete(tuple(placed.input_bytes), symbols)

    def run(self, pointers: list[int], owners: list[Any]) -> list[Buffer]:
        away = [n for n, x in enumerate(owners) if devices.home_of(x) is not self._placed.device]
        return self._run_with_copies(away, pointers, owners)

    def _run_with_copies(
        self, away: list[int], pointers: list[int], owners: list[Any]
    ) -> list[Buffer]:
        """Copy the inputs in the slots `away` to the plan's device, run, and send the results home.

        Inputs that the plan has written to are copied back too.
        """
        placed, sizes, device = self._placed, self._input_bytes, self._placed.device
        returning, small = [], []
        for slot in away:
            home, owner, address = devices.home_of(owners[slot]), owners[slot], pointers[slot]
            if home is CPU and sizes[slot] <= _PACKED and slot not in placed.written:
                devices.wait_for_downloads(owner)
                small.append(slot)
                continue
            block = owners[slot] = devices.copied(
                device, home, address, sizes[slot], owner, non_blocking=True
            )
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
        devices.gpu_of(self._placed.device).start_upload(block.address, start, len(packed))
        for place, slot in enumerate(slots):
            pointers[slot], owners[slot] = block.address + place * _PACKED, block


class _OnGpu(_Placed):
    """A `_Placed` for a GPU. It also tells the inputs' blocks that the current stream uses them."""

    def __init__(self, placed: PlacedPlan, symbols: Symbols) -> None:
        super().__init__(placed, symbols)
        self._gpu = devices.gpu_of(placed.device)

    def run(self, pointers: list[int], owners: list[Any]) -> list[Buffer]:
        gpu = self._gpu
        stream, away = gpu.current.stream, []
        # Those of this stream's own heaps, which most are, need nothing done.
        heaps = gpu.memory.heaps.get(stream, ())
        for slot, owner in enumerate(owners):
            if type(owner) is DeviceBlock and owner.heap in heaps:
                continue
            if getattr(owner, "gpu", None) is gpu:
                owner.use_on(stream)
            else:
                away.append(slot)
        owner = None  # or the last input would seem to be in use
        if away or self._placed.homes:
            return self._run_with_copies(away, pointers, owners)
        return self._bound.run(pointers, owners)
