"""Runs a graph in NumPy, one primitive at a time: the oracle for the code generators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import primitives as P
from .extern import Strided, definition
from .graph import Graph, Node
from .layout import contiguous_strides
from .sym import concrete


def interpret(graph: Graph, arrays: Sequence[Any], symbols: dict[str, Any]) -> list[Any]:
    """The values of `graph.results()`. They may be views of `arrays`."""
    nodes, results = graph.nodes(), graph.results()
    last_use = {x: node for node in nodes for x in node.inputs} | dict.fromkeys(results)
    values = dict(zip(graph.inputs, arrays))
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [values[x] for x in node.inputs]
            values[node] = _evaluate(node, operands, concrete(node.params, symbols))
            for x in node.inputs:
                if last_use[x] is node:
                    values.pop(x, None)
    return [values[node] for node in results]


def _evaluate(node: Node, operands: list[Any], params: tuple[Any, ...]) -> Any:
    if node.op is P.Result:
        return operands[0][params[2]]
    if node.op is not P.Extern:
        return node.op.evaluate(operands, params, node.dtype)
    given = zip(operands, node.inputs)
    layouts = [Strided(x.shape, contiguous_strides(x.shape), own.dtype) for x, own in given]
    results = [Strided(*result) for result in params[1]]
    return interpret(definition(params[0], layouts, results), operands, {})
