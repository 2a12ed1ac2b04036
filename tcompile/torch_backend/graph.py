"""One of Dynamo's graphs, as steps: our segments, and between them the nodes that PyTorch runs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.utils.checkpoint import checkpoint

from ..runtime.cpu import threads
from .boundaries import NeedsSplit, starts_of_heads, visible_nodes
from .fallbacks import InPyTorch, NeedsPytorch, ObstacleKind, Values
from .floats import is_float_argument
from .interpreter import TRANSPARENT, obstacle_of
from .nodes import Node, stream_of, subgraph_kind
from .segment import Compiler, Segment
from .transforms import marker_of, spans_of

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


class _Subgraph:
    """A step for a checkpoint or a nested region that cannot lie within one segment."""

    def __init__(self, node: Node, inside: CompiledGraph) -> None:
        self.nodes, self._inside = [node], torch.compiler.disable(inside.__call__)
        self.last_uses: Sequence[Node] = ()

    def run(self, values: Values) -> None:
        node = self.nodes[0]
        args = torch.fx.node.map_arg(node.args[1:], values.__getitem__)
        if subgraph_kind(node) == "invoke_subgraph":
            values[node] = self._inside(*args[1:])  # the first is its name
        else:
            values[node] = _checkpoint(self._inside, args)


def _checkpoint(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Run a function under PyTorch's `checkpoint`.

    Dynamo makes arguments of buffers too, and PyTorch would refuse one that the function itself has
    changed. So those without gradients go round it, and are checked here.
    """
    buffers = {
        place: x
        for place, x in enumerate(args)
        if isinstance(x, torch.Tensor) and not x.requires_grad and not x.is_inference()
    }
    versions: dict[int, int] = {}  # as the function has left them

    def run(*given: Any) -> Any:
        if any(buffers[place]._version != version for place, version in versions.items()):
            raise RuntimeError("a tensor that a checkpoint reads has been changed in place")
        try:
            return function(*[buffers.get(place, x) for place, x in enumerate(given)])
        finally:  # a second run is stopped by an exception
            versions.update({place: x._version for place, x in buffers.items()})

    others = [None if place in buffers else x for place, x in enumerate(args)]
    return checkpoint(run, *others, use_reentrant=False)


class _OnStream:
    """A step inside `with stream:`, for which Dynamo emits no call, and only marks the nodes."""

    def __init__(self, step: GraphPiece, stream: int) -> None:
        self.nodes: Sequence[Node] = step.nodes
        self._step, self._stream = step, stream
        self.last_uses: Sequence[Node] = ()

    def run(self, values: Values) -> None:
        with get_external_object_by_index(self._stream):
            self._step.run(values)


GraphPiece = Segment | InPyTorch | _Subgraph | _OnStream


class CompiledGraph:
    """The callable that the back end returns to Dynamo for one FX graph.

    It runs a list of steps: segments, which we compile, and between them the nodes that PyTorch
    runs. Some boundaries show only when a segment is recorded, so a call may split steps further.
    """

    def __init__(self, module: torch.fx.GraphModule, compiler: Compiler) -> None:
        """The module must have been through `annotate`."""
        self._compiler = compiler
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
        watched = [x for node in body if _watches_gradients(node) for x in node.all_input_nodes]
        self._visible = visible_nodes(nodes, [*output.all_input_nodes, *watched])
        self._has_streams = any(stream_of(node) is not None for node in body)
        floats = list(filter(is_float_argument, body))
        self._steps: list[GraphPiece] = [
            self._step_in_pytorch(n, NeedsPytorch(ObstacleKind.MODE)) for n in floats
        ]
        body = [node for node in body if node not in floats]
        starts = starts_of_heads(nodes, output.all_input_nodes)
        starts.difference_update(*[span.nodes[1:] for span in spans_of(body)])
        starts.update(b for a, b in itertools.pairwise(body) if stream_of(a) != stream_of(b))
        obstacles = {node: found for node in body if (found := obstacle_of(node))}
        self._steps += self._split(body, obstacles, starts)

    def _split(
        self,
        nodes: Sequence[Node],
        obstacles: dict[Node, NeedsPytorch],
        starts: Collection[Node] = (),
    ) -> list[GraphPiece]:
        """Divide nodes into steps: one for each node in `obstacles`, and segments for those between.

        A new segment also begins at each node in `starts`.
        """
        obstacles, starts = _around_transforms(nodes, obstacles, starts)
        runs: list[list[Node]] = []
        for node in nodes:
            if not runs or node in starts or node in obstacles or runs[-1][-1] in obstacles:
                runs.append([])
            runs[-1].append(node)
        steps = []
        for run in runs:
            if run[0] in obstacles:
                step = self._step_in_pytorch(run[0], obstacles[run[0]])
            else:
                step = Segment(self._compiler, run, self._visible)
            if (stream := stream_of(run[0])) is not None:
                step = _OnStream(step, stream)
            # The script may keep a tensor alive on purpose, until another stream is done with it.
            step.last_uses = () if self._has_streams else self._last_used_by(run)
            steps.append(step)
        return steps

    def _last_used_by(self, run: Sequence[Node]) -> list[Node]:
        last = self._places[run[-1]]
        used = {each for node in run for each in node.all_input_nodes}
        return [
            node
            for node in used.difference(run)
            if node.op != "placeholder" and max(map(self._places.__getitem__, node.users)) <= last
        ]

    def _step_in_pytorch(self, node: Node, obstacle: NeedsPytorch) -> GraphPiece:
        if subgraph_kind(node) in TRANSPARENT:
            return _Subgraph(node, CompiledGraph(self._attributes[node.args[0]], self._compiler))
        if subgraph_kind(node) and obstacle.kind is ObstacleKind.MODE:
            obstacle.kind = ObstacleKind.FALLBACK
            obstacle.reason = "it is inside a Function or subgraph"
        return InPyTorch(self._compiler.function, node, obstacle)

    def __call__(self, *args: Any) -> Any:
        """Run the steps in order. One that turns out to need splitting is replaced by its parts."""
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
            except NeedsPytorch as obstacle:
                # It was found while recording, so nothing of the segment has run.
                obstacle.__traceback__ = obstacle.__cause__ = None
                parts = self._split(step.nodes, {obstacle.node: obstacle})
            except NeedsSplit as split:
                parts = self._split(step.nodes, {}, split.starts)
            else:
                for node in step.last_uses:
                    del values[node]
                done += 1
                continue
            steps = self._steps = [*steps[:done], *parts, *steps[done + 1 :]]
        return torch.fx.node.map_arg(self._result, values.__getitem__)


def _around_transforms(
    nodes: Sequence[Node], obstacles: dict[Node, NeedsPytorch], starts: Collection[Node]
) -> tuple[dict[Node, NeedsPytorch], set[Node]]:
    """Adjust the obstacles and starts, so that no `torch.func` transform is split between segments.

    If one cannot lie within a segment, PyTorch runs its markers, and so all of it.
    """
    obstacles, starts = dict(obstacles), set(starts)
    for span, is_closed in spans_of(nodes):
        is_cut = not starts.isdisjoint(span[1:])
        if is_closed and obstacles.keys().isdisjoint(span) and not (is_cut and span[0] is nodes[0]):
            starts = starts - set(span) | {span[0]} if is_cut else starts
        else:
            obstacles = {
                node: NeedsPytorch(ObstacleKind.MODE) for node in span if marker_of(node)
            } | obstacles
    return obstacles, starts


def _watches_gradients(node: Node) -> bool:
    return (subgraph_kind(node) or node.target) in _WATCHERS
