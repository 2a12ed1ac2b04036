"""A run of launches as one CUDA graph.

The graph owns no memory. Each run takes its buffers from the allocator as usual, and the nodes
whose addresses have changed are updated. So no input is copied, and no result is overwritten.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import driver as cu
from .device import Gpu, Kernel
from .provider import Planned


class KernelCall(NamedTuple):
    kernel: Kernel
    programs: int
    arguments: Sequence[Any]

    def launch(self, stream: int) -> None:
        self.kernel.launch(stream, self.programs, self.arguments)


class PlannedCall(NamedTuple):
    """A library's. It has no kernel to give a graph, so what it launches is captured."""

    planned: Planned
    addresses: Sequence[int]
    workspace: int

    def launch(self, stream: int) -> None:
        self.planned.enqueue(self.addresses, self.workspace, stream)


Call = KernelCall | PlannedCall


class CudaGraph:
    """Use it with the GPU's context current."""

    def __init__(self, gpu: Gpu, calls: list[Call]) -> None:
        self._gpu, self._call, self._calls = gpu, gpu.driver.call, calls
        self.pointers: list[int] = []  # the plan's slots, as the nodes have them
        self._nodes: list[int] = []
        graph = gpu.get("cuGraphCreate", 0)
        gpu.destroy_with(self, "cuGraphDestroy", graph)  # updates name its nodes
        for call in calls:
            before = (ctypes.c_void_p * 1)(self._nodes[-1]) if self._nodes else None
            add = (
                "cuGraphAddKernelNode_v2"
                if type(call) is KernelCall
                else "cuGraphAddChildGraphNode"
            )
            with self._node(call) as node:
                self._nodes.append(gpu.driver.get(add, graph, before, bool(self._nodes), node))
        self._executable = gpu.memory.with_room("cuGraphInstantiateWithFlags", graph, 0)
        gpu.destroy_with(self, "cuGraphExecDestroy", self._executable)

    @contextmanager
    def _node(self, call: Call) -> Iterator[Any]:
        """What the driver makes a node from. It takes a copy."""
        if isinstance(call, KernelCall):
            yield ctypes.byref(call.kernel.node(call.programs, call.arguments))
            return
        stream, child = self._gpu.capturing_stream(), ctypes.c_void_p()
        self._call("cuStreamBeginCapture_v2", stream, cu.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            call.launch(stream)
        finally:
            self._call("cuStreamEndCapture", stream, ctypes.byref(child))
        try:
            yield child
        finally:
            self._call("cuGraphDestroy", child)

    def update(self, calls: list[Call], pointers: list[int]) -> None:
        """Launches that are already on a stream keep their arguments."""
        self.pointers = []
        for number, call in enumerate(calls):
            if call != self._calls[number]:
                is_kernel = type(call) is KernelCall
                name = "KernelNodeSetParams_v2" if is_kernel else "ChildGraphNodeSetParams"
                with self._node(call) as node:
                    self._call(f"cuGraphExec{name}", self._executable, self._nodes[number], node)
                self._calls[number] = call
        self.pointers = list(pointers)

    def launch(self, stream: int) -> None:
        self._call("cuGraphLaunch", self._executable, stream)
