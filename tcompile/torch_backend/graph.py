"""One of Dynamo's graphs, as steps: our segments, and between them the nodes that PyTorch runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..capture.programs import Programs
from ..runtime.cpu import threads
from .fallbacks import InPyTorch, Kind, Obstacle, Values
from .interpreter import obstacle_of, subgraph_kind
from .nodes import Node, annotate, hint
from .segment import Segment

# The count that we last took from PyTorch. Until that changes, `set_num_threads` of ours holds.
_threads_of_pytorch = (
    0 if threads.get_num_threads() == threads.default_threads() else torch.get_num_threads()
)
_WATCHERS = (
    "register_hook",
    "retain_grad",
    "backward",
    torch.autograd.grad,
    torch.autograd.backward,
)


class _Checkpoint:
    """A step for a checkpoint that holds a node of PyTorch's. The rest of it is still compiled."""

    def __init__(self, node: Node, inside: CompiledGraph) -> None:
        self.nodes, self._inside = [node], torch.compiler.disable(inside.__call__)
        self.last_uses: Sequence[Node] = ()

    def run(self, values: Values) -> None:
        args = torch.fx.node.map_arg(self.nodes[0].args[1:], values.__getitem__)
        values[self.nodes[0]] = checkpoint(self._inside, *args, use_reentrant=False)


Step = Segment | InPyTorch | _Checkpoint


class CompiledGraph:
    def __init__(
        self,
        module: torch.fx.GraphModule,
        function: str,
        programs: Callable[[], Programs],
        is_annotated: bool = False,
    ) -> None:
        if not is_annotated:
            annotate(module)
        self._function, self._programs = function, programs
        *nodes, output = module.graph.nodes
        self._places = {node: place for place, node in enumerate([*nodes, output])}
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._attributes = {
            node: operator.attrgetter(node.target)(module)
            for node in nodes
            if node.op == "get_attr"
        }
        self._result = output.args[0]
        body = [node for node in nodes if node.op.startswith("call_")]
        # PyTorch sees a tensor's whole gradient only if its segment ends before any use of it.
        self._watched = {
            x for node in body if _watches_gradients(node) for x in node.all_input_nodes
        }
        floats = list(filter(_is_float_argument, body))
        self._steps: list[Step] = [InPyTorch(function, n, Obstacle(Kind.MODE)) for n in floats]
        body = [node for node in body if node not in floats]
        self._steps += self._split(body, {node: o for node in body if (o := obstacle_of(node))})

    def _split(self, nodes: Sequence[Node], obstacles: dict[Node, Obstacle]) -> list[Step]:
        steps: list[Step] = []
        run: list[Node] = []
        for node in nodes:
            if node not in obstacles:
                run.append(node)
            if run and (node in obstacles or node in self._watched or node is nodes[-1]):
                steps.append(Segment(self._function, run, self._programs()))
                run = []
            if node in obstacles:
                steps.append(self._step_in_pytorch(node, obstacles[node]))
        for step in steps:
            last = self._places[step.nodes[-1]]
            used = {each for node in step.nodes for each in node.all_input_nodes}
            step.last_uses = [
                node
                for node in used.difference(step.nodes)
                if node.op != "placeholder"
                and max(map(self._places.__getitem__, node.users)) <= last
            ]
        return steps

    def _step_in_pytorch(self, node: Node, obstacle: Obstacle) -> Step:
        if subgraph_kind(node) == "tag_activation_checkpoint":
            inside = self._attributes[node.args[0]]
            return _Checkpoint(node, CompiledGraph(inside, self._function, self._programs, True))
        if subgraph_kind(node) and obstacle.kind is Kind.MODE:
            obstacle.kind, obstacle.reason = Kind.FALLBACK, "it is inside a Function or subgraph"
        return InPyTorch(self._function, node, obstacle)

    def __call__(self, *args: Any) -> Any:
        global _threads_of_pytorch
        if torch.get_num_threads() != _threads_of_pytorch:
            _threads_of_pytorch = torch.get_num_threads()
            threads.set_num_threads(min(_threads_of_pytorch, threads.MAX_THREADS))
        values = dict(zip(self._placeholders, args))
        if self._attributes:
            values.update(self._attributes)
        steps, done = self._steps, 0
        while done < len(steps):
            step = steps[done]
            try:
                step.run(values)
            except Obstacle as obstacle:  # found in recording, so nothing of the segment has run
                obstacle.__traceback__ = obstacle.__cause__ = None
                parts = self._split(step.nodes, {obstacle.node: obstacle})
                steps = self._steps = [*steps[:done], *parts, *steps[done + 1 :]]
                continue
            for node in step.last_uses:
                del values[node]
            done += 1
        return torch.fx.node.map_arg(self._result, values.__getitem__)


def _is_float_argument(node: Node) -> bool:
    """Dynamo passes a float that changes between calls as a tensor, and reads it in the graph."""
    if node.target != "item" or node.args[0].op != "placeholder":
        return False
    number = node.meta.get("example_value")
    return isinstance(number, float | torch.SymFloat) and hint(number) is not None


def _watches_gradients(node: Node) -> bool:
    return (subgraph_kind(node) or node.target) in _WATCHERS
