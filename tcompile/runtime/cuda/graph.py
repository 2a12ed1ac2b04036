"""A run of launches as one CUDA graph.

The graph owns no memory. Each run takes its buffers from the allocator as usual, and the nodes
whose addresses have changed are updated. So no input is copied, and no result is overwritten.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from .device import Gpu, Kernel

Call = tuple[Kernel, int, Sequence[Any]]  # with its programs and its arguments


class CudaGraph:
    """It needs `with gpu:`."""

    def __init__(self, gpu: Gpu, calls: list[Call]) -> None:
        self._call, self._calls = gpu.driver.call, calls
        self.pointers: list[int] = []  # the plan's slots, as the nodes have them
        self._nodes: list[int] = []
        graph = gpu.get("cuGraphCreate", 0)
        gpu.destroy_with(self, "cuGraphDestroy", graph)  # updates name its nodes
        for kernel, programs, arguments in calls:
            before = (ctypes.c_void_p * 1)(self._nodes[-1]) if self._nodes else None
            node = ctypes.byref(kernel.node(programs, arguments))
            self._nodes.append(
                gpu.driver.get("cuGraphAddKernelNode_v2", graph, before, bool(self._nodes), node)
            )
        self._executable = gpu.memory.with_room("cuGraphInstantiateWithFlags", graph, 0)
        gpu.destroy_with(self, "cuGraphExecDestroy", self._executable)

    def update(self, calls: list[Call], pointers: list[int]) -> None:
        """Launches that are already on a stream keep their arguments."""
        self.pointers = []
        for number, call in enumerate(calls):
            if call != self._calls[number]:
                node, handle = ctypes.byref(call[0].node(*call[1:])), self._nodes[number]
                self._call("cuGraphExecKernelNodeSetParams_v2", self._executable, handle, node)
                self._calls[number] = call
        self.pointers = list(pointers)

    def launch(self, stream: int) -> None:
        self._call("cuGraphLaunch", self._executable, stream)
