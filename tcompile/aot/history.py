"""The autograd graph of a region's fake outputs, and runs of the real engine over it.

Every backward is traced so, in the forward's own tracing context. Missing gradients, pruning and
errors are therefore eager's by construction.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..autograd._internal import (
    Edge,
    Grads,
    Refusal,
    edge_of,
    reachable,
    run_backward,
)
from ..autograd._internal import Node as AutogradNode
from ..core.storage import Storage, Versioned
from ..core.tensor import Tensor, counter_of
from ..core.tracing import TracingContext
from ..ir.graph import Node
from ..ir.layout import Meta, make_meta, memory_order, strides_in_order


class NeedsRealBackward(Exception):
    """A traced `Function.backward` meets a case that it was not traced for."""


class EngineRun(NamedTuple):
    """All that decides what the autograd engine does. See `Request` in `backwards.py`."""

    arrived: tuple[bool, ...]
    targets: tuple[int, ...]
    barriers: tuple[int, ...] = ()
    differentiable: tuple[bool, ...] | None = None


def _dense(meta: Meta) -> Meta:
    strides = strides_in_order(meta.shape, memory_order(meta.shape, [meta]))
    return make_meta(meta.shape, strides, meta.dtype, meta.device)


class FakeHistory:
    """The autograd nodes between a region's `outputs` and its `edges`, where gradients leave it."""

    def __init__(
        self, context: TracingContext, edges: Sequence[Edge | None], outputs: Sequence[Tensor]
    ) -> None:
        self._context, self._edges = context, edges
        self.roots = [edge for edge in map(edge_of, outputs) if edge is not None]
        self.tangents = [context.input(_dense(output._meta)) for output in outputs]
        self.stops = {edge for edge in edges if edge is not None}
        nodes = reachable(self.roots, self.stops)
        self._reached = {edge for node in nodes for edge in node.edges}
        self.eager_saves = {node: saves for node in nodes if (saves := self._saves_of(node))}
        self.refusals = self._find_refusals(nodes)
        # The outputs that other outputs are computed from.
        self.inner = {n for n, root in enumerate(self.roots) if root in self._reached}
        # For each run, the copy of each saved storage that it writes to. See `backward_writes.py`.
        self.backward_writes: dict[EngineRun, dict[Storage, Storage]] = {}

        self._behind: dict[int, set[int]] = {}
        self._traced: dict[EngineRun, tuple[Grads, list[AutogradNode]]] = {}
        self._remembers = True

    def _find_refusals(self, nodes: Iterable[AutogradNode]) -> dict[int, Refusal]:
        """The nodes that forbid a higher derivative, each by an output that leads to it.

        Our backward goes only towards inputs, and so would never meet one.
        """
        if not any(isinstance(node, Refusal) for node in nodes):
            return {}
        return {
            number: node
            for number, root in enumerate(self.roots)
            for node in reachable([root], self.stops)
            if isinstance(node, Refusal)
        }

    def unreached_inputs(self, count: int) -> list[int]:
        """Those of the first `count` edges that eager's backward never gets to, and so never follows."""
        return [
            place
            for place, edge in enumerate(self._edges[:count])
            if edge is not None and edge not in self._reached and edge not in self.roots
        ]

    def behind(self, number: int) -> set[int]:
        """The places, as in `Request.targets`, that an output's gradient can get to."""
        if number not in self._behind:
            nodes = reachable([self.roots[number]], self.stops)
            reached = {edge for node in nodes for edge in node.edges}
            places = enumerate([*self._edges, *self.roots])
            self._behind[number] = {place for place, e in places if e is not None and e in reached}
        return self._behind[number]

    def _saves_of(self, node: AutogradNode) -> list[tuple[Node, Versioned]]:
        fakes = [saved.tensor for saved in node.saved or () if saved.tensor is not None]
        return [(self._context.value(fake), counter_of(fake)) for fake in fakes]

    def trace(self, run: EngineRun) -> tuple[Grads, list[AutogradNode]]:
        """Run the autograd engine over the fakes. Gives the gradients, and the nodes that ran."""
        if run in self._traced:
            return self._traced[run]
        seeds = [tangent for tangent, here in zip(self.tangents, run.arrived) if here]
        for seed, flag in zip(seeds, run.differentiable or [False] * len(seeds)):
            seed._requires_grad = flag
        places = [*self._edges, *self.roots]
        ran: list[AutogradNode] = []
        with self._context.active():
            self._context.build.origin = None
            self._context.backward_writes = self.backward_writes[run] = {}
            grads = run_backward(
                [root for root, here in zip(self.roots, run.arrived) if here],
                seeds,
                [edge for place in run.targets if (edge := places[place]) is not None],
                accumulate_grad=False,
                keep_graph=True,
                create_graph=run.differentiable is not None,
                barriers=self.stops | {self.roots[number] for number in run.barriers},
                ran=ran,
            )
        if self._remembers:
            self._traced[run] = grads, ran
        return grads, ran

    def forget_traces(self) -> None:
        self._traced.clear()

    def stop_remembering(self) -> None:
        """The forward's guards cover what the traces so far have assumed, but not what later ones do."""
        self._remembers = False
