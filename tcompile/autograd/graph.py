"""Edges of the autograd graph, and hooks on what it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.state import graph_break, state
from ..core.tensor import Tensor
from ._node import Node, edge_of

__all__ = ["GradientEdge", "Node", "get_gradient_edge", "saved_tensors_hooks"]


class GradientEdge(NamedTuple):
    """The place where a tensor's gradient arrives. It keeps the graph alive, and not the tensor."""

    node: Node
    output_nr: int


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    graph_break("get_gradient_edge() needs the real autograd graph")
    edge = edge_of(tensor)
    if edge is None:
        raise RuntimeError("a tensor that does not require grad has no gradient edge")
    return GradientEdge(*edge)


class saved_tensors_hooks:
    """In this block, what is saved for backward goes through `pack_hook`, and later `unpack_hook`."""

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self._hooks = pack_hook, unpack_hook
        self._before: list[Any] = []

    def __enter__(self) -> None:
        graph_break("saved_tensors_hooks apply from here on")
        self._before.append(state.saved_hooks)
        state.saved_hooks = self._hooks

    def __exit__(self, *error: object) -> None:
        try:
            graph_break("saved_tensors_hooks end here")
        finally:
            state.saved_hooks = self._before.pop()
