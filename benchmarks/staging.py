"""Runs `backend="triton"` on a GPU although tensors live on the host, for tests and measurement.

Each plan's inputs are copied to the GPU, its cubins are launched there, and its results come back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from tcompile.codegen import backends
from tcompile.ir.graph import Graph
from tcompile.ir.layout import CPU, Meta
from tcompile.ir.sym import concrete
from tcompile.runtime.cuda_device import CudaExecutor, Gpu
from tcompile.runtime.memory import Block
from tcompile.runtime.plan import Plan, Symbols

# Is given a plan, and a function that runs it again on the inputs that are still on the GPU.
Watcher = Callable[[Plan, Callable[[], Any]], None]


@contextmanager
def staged_on(gpu: Gpu, watcher: Watcher | None = None) -> Iterator[None]:
    """Graphs that are compiled for Triton within the block go to this GPU, not the interpreter."""
    plan_kernels = backends.plan_kernels

    def plan_for_gpu(graph: Graph, target: Any) -> Plan:
        plan = plan_kernels(graph, target)
        if target is backends.TARGETS["triton"]:
            there = replace(plan, executor=CudaExecutor(plan.launches, gpu), allocate=gpu.allocate)
            plan.bind = lambda symbols: _Staged(gpu, graph, there, symbols, watcher)
        return plan

    with patch.object(backends, "plan_kernels", plan_for_gpu):
        yield


class _Staged:
    def __init__(
        self, gpu: Gpu, graph: Graph, plan: Plan, symbols: Symbols, watcher: Watcher | None
    ) -> None:
        self._gpu, self._plan, self._bound, self._watcher = gpu, plan, plan.bind(symbols), watcher
        self._written = list(graph.writes)
        self._sizes = [
            Meta(*concrete((x.shape, x.strides), symbols), x.dtype, CPU).span() * x.dtype.itemsize
            for x in graph.inputs
        ]

    def run(self, pointers: list[int], owners: list[Any]) -> list[Block]:
        gpu = self._gpu
        # A view that is misaligned on the host is so on the GPU, as it would be if it lived there.
        blocks = [gpu.allocate(host % 16 + n) for host, n in zip(pointers, self._sizes)]
        addresses = [block.address + host % 16 for block, host in zip(blocks, pointers)]
        for address, host, nbytes in zip(addresses, pointers, self._sizes):
            gpu.upload(address, host, nbytes)

        def run() -> list[Any]:
            return self._bound.run(list(addresses), list(blocks))

        results = run()
        for place in self._written:
            gpu.download(pointers[place], addresses[place], self._sizes[place])
        outputs = [Block(result.nbytes) for result in results]
        for output, result in zip(outputs, results):
            gpu.download(output.address, result.address, result.nbytes)
        if self._watcher:
            self._watcher(self._plan, run)
        return outputs
