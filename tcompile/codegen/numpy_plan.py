"""A plan that runs its graph in NumPy, one primitive at a time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ..ir.graph import Graph, Node
from ..ir.interpret import interpret
from ..ir.layout import CPU, Meta
from ..ir.sym import concrete
from ..runtime.counters import counts, launches
from ..runtime.memory import Block, Buffer, array_at, size_class
from ..runtime.plan import Symbols


@dataclass(frozen=True)
class NumpyPlan:
    """Runs a graph in NumPy: for the "numpy" back end, and where no C compiler works."""

    graph: Graph
    is_fallback: bool  # whether it stands in for generated code
    symbols: Symbols = field(default_factory=dict)

    def bind(self, symbols: Symbols) -> NumpyPlan:
        return replace(self, symbols=symbols)

    def _array(self, node: Node, address: int) -> np.ndarray:
        shape, strides = concrete((node.shape, node.strides), self.symbols)
        return array_at(address, Meta(shape, strides, node.dtype, CPU))

    def run(self, pointers: list[int], owners: list[object]) -> list[Buffer]:
        graph, count = self.graph, len(self.graph.nodes())
        launches["numpy"] += count
        if self.is_fallback:
            counts["fallbacks"] += count
        inputs = [self._array(node, address) for node, address in zip(graph.inputs, pointers)]
        values = interpret(graph, inputs, self.symbols)
        blocks = [Block(size_class(value.nbytes)) for value in values[: len(graph.outputs)]]
        for block, value in zip(blocks, values):
            np.ndarray(value.shape, value.dtype, np.asarray(block))[...] = value
        new = [value.copy() for value in values[len(blocks) :]]  # they may be views of the inputs
        for position, value in zip(graph.writes, new):
            inputs[position][...] = value
        return list(blocks)
