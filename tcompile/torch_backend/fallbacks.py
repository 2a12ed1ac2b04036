"""What runs in PyTorch, and how that is made known."""

from __future__ import annotations

import enum
import operator
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from ..runtime import events
from ..runtime.counters import counts, log
from .functions import NO_SECOND_DERIVATIVE, GradModes, apply_function, grad_modes_of
from .nodes import Node, name_of, origin_of, subgraph_kind

Values = dict[Node, Any]
named: set[str] = set()  # by a warning


class ObstacleKind(enum.Enum):
    """Why a node of Dynamo's graph runs in PyTorch."""

    FALLBACK = enum.auto()  # we lack the operator, or this use of it
    BREAK = enum.auto()  # it needs a tensor's values, which no graph has
    MODE = enum.auto()  # it computes no tensor, and PyTorch must see it


class NeedsPytorch(BaseException):
    """A node must run in PyTorch. Not an Exception, so that no operator takes it for its own."""

    def __init__(self, kind: ObstacleKind, reason: str = "") -> None:
        self.kind, self.reason = kind, reason
        self.culprit: Node | None = None  # the innermost node
        self.node: Node | None = None  # the outermost, which is a subgraph's call or the culprit


def announce(function: str, node: Node, what: str, reason: str, kind: ObstacleKind) -> None:
    file, line = origin_of(node) or ("<unknown>", 0)
    message = f"{what} runs in PyTorch, since {reason}"
    log("breaks", lambda: f"{function}: {message} ({file}:{line})")
    events.emit("break", function=function, reason=message, file=file, line=line)
    if kind is ObstacleKind.FALLBACK and what not in named:
        named.add(what)
        warnings.warn_explicit(f"tcompile: {message}", UserWarning, file, line)


def run_in_pytorch(node: Node, values: Values) -> None:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
    elif node.op == "call_module":
        values[node] = node.graph.owning_module.get_submodule(node.target)(*args, **kwargs)
    elif subgraph_kind(node) == "autograd_function_apply":
        # Dynamo's own operator would leave this Function out of second derivatives, unannounced.
        forward, backward, *given = args
        derivative = partial(_run_backward, backward)
        once = grad_modes_of(backward) is GradModes.ONCE
        values[node] = apply_function(
            torch.autograd.function, forward, derivative, given, kwargs, once
        )
    elif subgraph_kind(node) == "register_hook":
        values[node] = node.target(args[0], partial(_run_hook, args[1]), *args[2:])
    else:
        values[node] = node.target(*args, **kwargs)


def _run_hook(hook: torch.fx.GraphModule, grad: torch.Tensor | None, *free: Any) -> Any:
    """Call a traced hook on a gradient.

    It is given None if only the segment's other results have gradients. Eager would not call it.
    """
    return None if grad is None else hook(grad, *free)


def _run_backward(module: torch.fx.GraphModule, *args: Any) -> Any:
    """A Function's backward, in the caller's grad mode unless it has its own."""
    if grad_modes_of(module) is not GradModes.NOTHING:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        with torch.no_grad():  # the graph ends by turning gradients on
            return module(*args)
    *nodes, output = module.graph.nodes
    values = dict(zip([node for node in nodes if node.op == "placeholder"], args, strict=True))
    for node in nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node not in values and node.target is not torch._C._set_grad_enabled:
            run_in_pytorch(node, values)
    return torch.fx.node.map_arg(output.args[0], values.__getitem__)


class InPyTorch:
    """A step of a graph that runs one node in PyTorch, and reports a fallback or a break."""

    def __init__(self, function: str, node: Node, obstacle: NeedsPytorch) -> None:
        self.nodes, self._function, self._obstacle = [node], function, obstacle
        counters = {ObstacleKind.FALLBACK: "fallbacks", ObstacleKind.BREAK: "graph_breaks"}
        self._counter = counters.get(obstacle.kind)
        self._is_announced = self._counter is None
        self.last_uses: Iterable[Node] = ()

    def run(self, values: Values) -> None:
        run_in_pytorch(self.nodes[0], values)
        if self._counter is not None:
            counts[self._counter] += 1
        if not self._is_announced:
            self._is_announced, obstacle = True, self._obstacle
            culprit = obstacle.culprit or self.nodes[0]
            announce(self._function, culprit, name_of(culprit), obstacle.reason, obstacle.kind)
