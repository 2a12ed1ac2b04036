"""A run of launches as one CUDA graph.

The graph owns no memory. Each run takes its buffers from the allocator as usual, and the nodes
whose addresses have changed are updated. So no input is copied, and no result is overwritten.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, count
from operator import ne
from typing import Any, Protocol

from . import driver as cu
from .device import Gpu

MOST_GRAPHS = 4  # for one run of launches
MOST_NODES = 1 << 16  # in all of a GPU's graphs: each takes memory there that no tensor can have
_FEW = 4  # a graph is near if no more than one in this many of its nodes need an update


class Launches(Protocol):
    """What a graph's nodes are made from. Each launch is known by its number."""

    def slots_of(self, number: int) -> Sequence[int]: ...

    def kernel_node(self, number: int, pointers: list[int]) -> cu.KernelNode | None:
        """A launch as a node of a CUDA graph. None for a library's call, whose launches are captured."""

    def enqueue(self, number: int, pointers: list[int], stream: int) -> None: ...


class CudaGraph:
    """Use it with the GPU's context current."""

    def __init__(
        self, gpu: Gpu, launches: Launches, numbers: Sequence[int], pointers: list[int]
    ) -> None:
        self._gpu, self._call = gpu, gpu.driver.call
        self.pointers = list(pointers)  # the plan's slots, as the nodes have them
        self._nodes: dict[int, int] = {}
        self._users: defaultdict[int, list[int]] = defaultdict(list)  # of each slot
        graph, last = gpu.get("cuGraphCreate", 0), None
        gpu.destroy_with(self, "cuGraphDestroy", graph)  # updates name its nodes
        for number in numbers:
            with self._node(launches, number, pointers) as (is_kernel, node):
                add = "cuGraphAddKernelNode_v2" if is_kernel else "cuGraphAddChildGraphNode"
                self._nodes[number] = gpu.driver.get(add, graph, last, last is not None, node)
            last = (ctypes.c_void_p * 1)(self._nodes[number])
            for slot in launches.slots_of(number):
                self._users[slot].append(number)
        self._executable = gpu.memory.with_room("cuGraphInstantiateWithFlags", graph, 0)
        gpu.destroy_with(self, "cuGraphExecDestroy", self._executable)
        gpu.graph_nodes[self] = len(numbers)

    @contextmanager
    def _node(
        self, launches: Launches, number: int, pointers: list[int]
    ) -> Iterator[tuple[bool, Any]]:
        """Whether it is a kernel, and what the driver makes a node from. It takes a copy."""
        if (kernel := launches.kernel_node(number, pointers)) is not None:
            yield True, ctypes.byref(kernel)
            return
        stream, child = self._gpu.capturing_stream(), ctypes.c_void_p()
        with self._gpu.capturing_lock:
            try:
                self._call("cuStreamBeginCapture_v2", stream, cu.CU_STREAM_CAPTURE_MODE_RELAXED)
                launches.enqueue(number, pointers, stream)
            finally:
                self._call("cuStreamEndCapture", stream, ctypes.byref(child))
        try:
            yield False, child
        finally:
            self._call("cuGraphDestroy", child)

    def stale(self, pointers: list[int]) -> set[int]:
        """The launches whose nodes have other addresses than these."""
        changed = compress(count(), map(ne, pointers, self.pointers))
        return {number for slot in changed for number in self._users.get(slot, ())}

    def update(self, launches: Launches, numbers: set[int], pointers: list[int]) -> None:
        """Give these launches' nodes their new addresses.

        Launches that are already on a stream keep their arguments.
        """
        for number in numbers:
            with self._node(launches, number, pointers) as (is_kernel, node):
                name = "KernelNodeSetParams_v2" if is_kernel else "ChildGraphNodeSetParams"
                self._call(f"cuGraphExec{name}", self._executable, self._nodes[number], node)
        self.pointers = list(pointers)

    def launch(self, stream: int) -> None:
        self._call("cuGraphLaunch", self._executable, stream)


class Graphs:
    """A few graphs of the same launches. A loop that holds its last results, or its next batch,
    goes back and forth between sets of addresses, and each set keeps its graph."""

    def __init__(self, gpu: Gpu, numbers: Sequence[int]) -> None:
        self._gpu, self.numbers = gpu, numbers
        self._graphs: list[CudaGraph] = []  # the one that ran last is first
        self._missed: deque[list[int]] = deque(maxlen=2 * MOST_GRAPHS)  # the latest with no graph

    def at(self, launches: Launches, pointers: list[int]) -> CudaGraph | None:
        """A CUDA graph whose nodes have these addresses. None if it is quicker to launch them one by
        one.
        """
        graphs = self._graphs
        for place, graph in enumerate(graphs):
            if graph.pointers == pointers:
                graphs.insert(0, graphs.pop(place))
                return graph
        stale = [graph.stale(pointers) for graph in graphs]
        place = min(range(len(graphs)), key=lambda n: len(stale[n]), default=-1)
        few, missed = len(self.numbers) // _FEW, list(self._missed)
        is_near = bool(graphs) and len(stale[place]) <= few
        is_far = bool(graphs) and len(stale[place]) >= len(self.numbers) - few
        deserves_its_own = not is_near or pointers in missed
        self._missed.append(list(pointers))
        if deserves_its_own and self._has_room():
            graph = CudaGraph(self._gpu, launches, self.numbers, pointers)
        elif not graphs or (is_far and all(sum(map(ne, pointers, x)) > few for x in missed)):
            return None  # an update of nearly all nodes pays only if such addresses come again
        else:
            place = -1 if deserves_its_own else place
            graph = graphs.pop(place)  # so that one whose update is cut short is gone
            graph.update(launches, stale[place], pointers)
        graphs.insert(0, graph)
        return graph

    def _has_room(self) -> bool:
        return len(self._graphs) < MOST_GRAPHS and sum(self._gpu.graph_nodes.values()) < MOST_NODES
