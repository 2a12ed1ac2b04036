"""Runs a graph in NumPy, one primitive at a time: the oracle for the code generators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import Graph
from .sym import concrete


def interpret(graph: Graph, arrays: Sequence[Any], symbols: dict[str, Any]) -> list[Any]:
    """The values of `graph.results()`. They may be views of `arrays`."""
    nodes, results = graph.nodes(), graph.results()
    last_use = {x: node for node in nodes for x in node.inputs} | dict.fromkeys(results)
    values = dict(zip(graph.inputs, arrays))
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [values[x] for x in node.inputs]
            values[node] = node.op.evaluate(operands, concrete(node.params, symbols), node.dtype)
            for x in node.inputs:
                if last_use[x] is node:
                    values.pop(x, None)
    return [values[node] for node in results]
