"""A region's forward and backward as one numbered graph, with a plan for each half."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ..aot.backwards import Variant, split_backward_graph
from ..aot.region import Region
from ..codegen.backends import resolved
from ..codegen.planner import plan_kernels
from ..ir.dtypes import DType
from ..ir.graph import Graph, Node, Origin, Site
from ..ir.primitives import Full
from ..ir.sym import concrete
from ..runtime.plan import Launch, Plan, Symbols
from .split import in_sequence

# A launch lists the values that a rewrite has replaced, back through their operands. Only this many
# launches go on past one such value, or else each launch of a loop would list all the earlier work.
MOST_CLAIMS = 8


@dataclass(eq=False)
class Value:
    """A node of the joint graph. One that both halves compute is recomputed."""

    number: int
    name: str
    node: Node
    inputs: list[Value]
    origin: Origin | None
    is_constant: bool  # if so, all lines that use it share it, and `origin` is the first
    halves: set[str] = field(default_factory=set)  # empty for an input

    @property
    def is_gradient(self) -> bool:
        """Whether it is part of a derivative, which in a whole step is in the forward half."""
        return getattr(self.origin, "forward", None) is not None

    @property
    def is_recomputed(self) -> bool:
        from_forward = "forward" in self.halves or (
            self.origin is not None and not self.is_gradient
        )
        return "backward" in self.halves and from_forward

    @property
    def operator(self) -> str:
        return getattr(self.origin, "operator", "") or self.node.op.name

    @property
    def type(self) -> str:
        return self.node.type

    @property
    def arguments(self) -> list[str]:
        return [x.name for x in self.inputs] + list(map(_parameter, self.node.params))


def _parameter(value: object) -> str:
    return value.short if isinstance(value, DType) else getattr(value, "__name__", repr(value))


class _Mark(Site):
    """An origin that leads back to one value. Passes hand origins on, so kernels have these."""

    value: Value


@dataclass
class Half:
    """The forward or the backward of a `JointView`: its values, and the plan that computes them."""

    inputs: list[Value]
    outputs: list[Value]
    writes: dict[int, Value]
    value_of: dict[Node, Value]
    values: list[Value]
    plan: Plan
    computed: list[list[Value]]  # by each launch
    output_names: list[str]


class Split(NamedTuple):
    """Where a split backward is divided, and what its first part keeps for the second."""

    first_launches: int  # those after them are `finish()`'s
    kept: list[Node]  # between the two parts


class JointView:
    """A region's forward and one backward as reports show them: numbered values, and two plans."""

    def __init__(
        self,
        region: Region,
        variant: Variant | None,
        target: str | None,
        names: Sequence[str] = (),
        weights: Collection[int] = (),
    ) -> None:
        """`names` are those of the inputs. With no `target`, the plans are those that were run.

        With `weights`, which are places among the inputs, the backward is split.
        """
        self.region, self.options = region, region.options
        backward = None if variant is None else variant.region
        self.regions = [region] if backward is None else [region, backward]
        if target is not None:
            asked = replace(region.options, target=target)
            self.options = resolved(asked, region.context.device, asked.settings)
        self.values: list[Value] = []
        self._by_key: dict[Hashable, Value] = {}
        names = names or [f"in{n}" for n in range(len(region.graph.inputs))]
        inputs = [self._new(node, [], name) for node, name in zip(region.graph.inputs, names)]
        self.trained = [x.name for x, edge in zip(inputs, region.edges) if edge is not None]
        self.forward = self._half("forward", region.graph, inputs)
        self.forward.output_names[: len(region.storages)] = ["result"] * len(region.storages)
        self.kept = [
            (inputs if kept.is_source else self.forward.outputs)[kept.place]
            for kept in region.saved
        ]
        self.backward: Half | None = None
        self.split: Split | None = None
        if variant is not None and backward is not None:
            known = {kept.node: value for kept, value in zip(region.saved, self.kept)}
            tangents = {x._storage.node: f"grad{n}" for n, x in enumerate(region.history.tangents)}
            inputs = [
                known.get(source) or self._new(node, [], tangents.get(source))
                for source, node in zip(backward.sources, backward.graph.inputs)
            ]
            plan = partial(self._plan_in_parts, variant, weights) if weights else None
            self.backward = self._half("backward", backward.graph, inputs, plan)

    @classmethod
    def of(
        cls,
        region: Region,
        variant: Variant | None,
        target: str,
        names: Sequence[str],
        weights: Collection[int] = (),
    ) -> JointView:
        """A view with its gradients named. `variant` is the backward for all the inputs' gradients."""
        joint = cls(region, variant, target, names, weights)
        if variant is not None:
            joint.name_gradients(variant)
        return joint

    def _plan_in_parts(self, variant: Variant, weights: Collection[int]) -> Plan:
        grads, graph = dict(zip(variant.request.targets, variant.gradients)), variant.region.graph
        if all(place in weights for place in grads):  # then the node runs whole, in `finish()`
            self.split = Split(0, list(graph.inputs))
            return plan_kernels(graph, self.options)
        parts = split_backward_graph(self.region, variant.region, grads, variant.uses, weights)
        first, second = (plan_kernels(part, self.options) for part in (parts.first, parts.second))
        kept = [graph.inputs[place] for place in parts.reread] + parts.handed
        self.split = Split(len(first.launches), kept)
        return in_sequence(parts, first, second)

    def kept_for_finish(self) -> list[Value]:
        if self.split is None or self.backward is None:
            return []
        return [self.backward.value_of[node] for node in self.split.kept]

    def live_bytes(self, half: Half, symbols: Symbols) -> list[int]:
        """The bytes in use during each launch. An input counts only if its last use frees it."""
        private = {value for n, value in enumerate(self.kept) if self.region.is_private(n)}
        inputs = enumerate(half.inputs)
        given = {slot: concrete(x.node.nbytes, symbols) for slot, x in inputs if x in private}
        plan = half.plan
        if self.options.under_pytorch and self.options.chip.vendor != "cpu":
            plan = replace(plan, donors={})  # in PyTorch's memory no input is written over
        during = zip(plan.phases, plan.bytes_in_use(symbols, given))
        return [nbytes for phase, nbytes in during for _ in range(phase.begin, phase.end)]

    def peak_bytes(self, symbols: Symbols, beside_forward: int, beside_backward: int) -> int:
        """The most in use at once, if so many other bytes are in use during each half."""
        halves = zip(self.halves.values(), (beside_forward, beside_backward))
        return max(beside + max(self.live_bytes(x, symbols), default=0) for x, beside in halves)

    def name_gradients(self, variant: Variant) -> None:
        """Name the gradients after their inputs, given the variant that has them all."""
        assert self.backward is not None
        trained = [x for x, edge in zip(self.forward.inputs, self.region.edges) if edge is not None]
        given = zip(trained, variant.gradients)
        names = {grad._storage: f"{x.name}.grad" for x, grad in given if grad is not None}
        for number, storage in enumerate(variant.region.storages):
            self.backward.output_names[number] = names[storage]

    @property
    def halves(self) -> dict[str, Half]:
        return {"forward": self.forward} | ({"backward": self.backward} if self.backward else {})

    def _new(self, node: Node, inputs: list[Value], name: str | None = None) -> Value:
        number = len(self.values)
        origin = node.origin if name is None else None
        is_number = bool(inputs) and not node.shape and all(x.is_constant for x in inputs)
        is_constant = is_number or node.op is Full
        self.values.append(Value(number, name or f"v{number}", node, inputs, origin, is_constant))
        return self.values[-1]

    def _half(
        self,
        name: str,
        graph: Graph,
        inputs: list[Value],
        planner: Callable[[], Plan] | None = None,
    ) -> Half:
        """Number a graph's nodes, plan its kernels, and find the values that each launch computes.

        A node that equals one of the other half gets the same value, which is how recomputation
        shows.
        """
        value_of, nodes = dict(zip(graph.inputs, inputs)), graph.nodes()
        origins = [node.origin for node in nodes]
        for node in nodes:
            operands = [value_of[x] for x in node.inputs]
            key = node.op, tuple(operands), repr(node.params)
            if key not in self._by_key:
                self._by_key[key] = self._new(node, operands)
            value = value_of[node] = self._by_key[key]
            value.halves.add(name)
            if node.origin is not None:
                node.origin = mark = _Mark(node.origin)
                mark.operator, mark.value = value.operator, value
        try:
            # A stored plan would not know its lines.
            plan = plan_kernels(graph, self.options) if planner is None else planner()
        finally:
            for node, origin in zip(nodes, origins):
                node.origin = origin
        values = list(dict.fromkeys(value_of[node] for node in nodes))
        return Half(
            inputs,
            [value_of[node] for node in graph.outputs],
            {place: value_of[node] for place, node in graph.writes.items()},
            value_of,
            values,
            plan,
            _computed(plan.launches, set(values)),
            [value_of[node].operator for node in graph.outputs],
        )


def _computed(launches: Sequence[Launch], within: set[Value]) -> list[list[Value]]:
    """The values that each launch computes.

    One that a rewrite has replaced belongs to the launches that compute its users.
    """
    marked = [
        {node.origin.value for node in launch.nodes if isinstance(node.origin, _Mark)}
        for launch in launches
    ]
    unclaimed = within.difference(*marked)
    claims = Counter[Value]()
    for values in marked:
        stack = list(values)
        while stack:
            found = unclaimed.intersection(stack.pop().inputs) - values
            values |= found
            claims.update(found)
            stack += [value for value in found if claims[value] <= MOST_CLAIMS]
    return [sorted(values, key=lambda value: value.number) for values in marked]


def place(origin: Origin | None) -> dict[str, Any]:
    """An origin's file and line, as a report has them.

    Where a built-in module is called by the command itself, there is no line of the user's.
    """
    if origin is None or os.path.basename(origin[0]) in ("<frozen runpy>", "tcompile"):
        return {"file": None, "line": None}
    return {"file": origin[0], "line": origin[1]}
