"""Traces Python that Dynamo does not look into, such as a custom operator's backward.

It runs on PyTorch's fake tensors, and gives a graph like one of Dynamo's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core.nested import leaves_of, mapped
from .nodes import Node, annotate

# Code that calls these does more than compute tensors.
_REFUSED = ("data_ptr", "untyped_storage", "_set_grad_enabled", "__set__")


class FakeTrace(TorchFunctionMode):
    """A mode that records the PyTorch functions called in its block as an FX graph."""

    def __init__(self, inputs: Sequence[torch.Tensor], outer: FakeTrace | None = None) -> None:
        """It may use the tensors of an `outer` trace too. Those become further inputs, `borrowed`."""
        super().__init__()
        self._graph, self._outer = torch.fx.Graph(), outer
        self._nodes: dict[int, Node] = {}
        self.borrowed: list[torch.Tensor] = []
        for x in inputs:
            self._add_input(x)

    def _add_input(self, x: torch.Tensor) -> None:
        self._note(self._graph.placeholder(f"x{len(self._graph.nodes)}"), x)

    def _note(self, node: Node, value: object) -> None:
        node.meta["example_value"] = value  # which keeps its id from being used again
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        if isinstance(value, tuple | list):
            for place, item in enumerate(value):
                self._note(self._graph.call_function(operator.getitem, (node, place)), item)

    def _node_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._nodes:
            if self._outer is None or id(value) not in self._outer._nodes:
                raise NotImplementedError("it uses a tensor that is not among its arguments")
            self.borrowed.append(value)
            self._add_input(value)
        return self._nodes[id(value)]

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Run a function on the fake tensors, and add its node unless it returns only plain values."""
        name = getattr(function, "__name__", "")
        if name in _REFUSED:
            raise NotImplementedError(f"it calls {name}")
        result = function(*args, **kwargs or {})
        if result is not None and not any(isinstance(x, torch.Tensor) for x in leaves_of(result)):
            return result  # sizes are plain numbers here
        args, kwargs = mapped((args, kwargs or {}), self._node_of)
        if name == "__get__":
            attribute = function.__self__.__name__  # type: ignore[attr-defined]
            node = self._graph.call_function(getattr, (args[0], attribute))
        elif getattr(torch.Tensor, name, None) is function:
            node = self._graph.call_method(name, args, kwargs)
        else:
            node = self._graph.call_function(function, args, kwargs)
        self._note(node, result)
        return result

    def module(self, results: object) -> torch.fx.GraphModule:
        self._graph.output(mapped(results, self._node_of))
        module = torch.fx.GraphModule(torch.nn.Module(), self._graph)
        annotate(module)
        return module
