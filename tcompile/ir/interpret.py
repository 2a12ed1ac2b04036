"""Runs a graph in NumPy, one primitive at a time: the oracle for the code generators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import primitives as P
from .extern import Layouts, Strided, definition
from .graph import Graph, Node
from .layout import CPU, contiguous_strides
from .sym import concrete
from .user import UserArguments, UserRoutine


def evaluate_node(node: Node, operands: list[Any], symbols: dict[str, Any]) -> Any:
    """The node's value: an array, or for an external node a list of them."""
    if node.op is P.Result:
        return operands[0][node.number]
    if node.op is not P.Extern:
        return node.op.evaluate(operands, concrete(node.params, symbols), node.dtype)
    results = [Strided(*layout) for layout in concrete(node.layouts, symbols)]
    if isinstance(node.routine, UserRoutine):
        arguments = concrete(node.user_arguments, symbols)
        return _call_users_code(operands, node.routine, results, arguments)
    given = zip(operands, node.inputs)
    layouts = [Strided(x.shape, contiguous_strides(x.shape), own.dtype) for x, own in given]
    return interpret(definition(node.routine, layouts, results), operands, {})


def interpret(
    graph: Graph,
    arrays: Sequence[np.ndarray],
    symbols: dict[str, Any],
    evaluate: Callable[[Node, list[Any], dict[str, Any]], Any] = evaluate_node,
) -> list[np.ndarray]:
    """The values of `graph.results()`. They may be views of `arrays`.

    `tcompile bench` passes its own `evaluate`, to time each node.
    """
    nodes, results = graph.nodes(), graph.results()
    last_use = {x: node for node in nodes for x in node.inputs} | dict.fromkeys(results)
    values = dict(zip(graph.inputs, arrays))
    with np.errstate(all="ignore"):
        for node in nodes:
            values[node] = evaluate(node, [values[x] for x in node.inputs], symbols)
            for x in node.inputs:
                if last_use[x] is node:
                    values.pop(x, None)
    return [values[node] for node in results]


def _call_users_code(
    operands: list[np.ndarray], routine: UserRoutine, layouts: Layouts, arguments: UserArguments
) -> list[np.ndarray]:
    offsets, numbers = arguments
    arrays = [
        x if place in routine.with_gaps else np.ascontiguousarray(x)
        for place, x in enumerate(operands)
    ]
    results = [np.zeros(shape, dtype.numpy) for shape, _, dtype in layouts]
    for result, start in zip(results, routine.starts):
        if start.operand is not None:
            result.reshape(-1)[:] = arrays[start.operand]
        elif start.fill is not None:
            result[...] = start.fill
    buffers = [x.ctypes.data for x in (*arrays, *results)]
    routine.callee.run(CPU, routine.pointers(buffers, offsets), numbers)
    return results
