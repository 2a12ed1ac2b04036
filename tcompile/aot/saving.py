"""Decides what a call saves: the partitioner's cut, within its checkpoints, losses and budget."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ..codegen.names import resolve_backend
from ..codegen.target import Target
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.graph import Graph, Node, ancestors, extract
from ..ir.layout import Shape
from ..ir.sym import hint
from ..runtime.plan import Note, Plan
from .budget import Saved, fit_budget
from .checkpoints import honour_checkpoints, spans
from .joint import Joint
from .losses import spare_logits
from .partition import choose_saved
from .policy import Policy


class Saving:
    """For one region. Without a policy, as for a higher derivative, the cut is all there is."""

    def __init__(self, context: TracingContext, policy: Policy | None) -> None:
        self._context, self._policy = context, policy
        self.instead: dict[Node, Node] = {}  # see `losses.py`
        self.notes: list[Note] = []

    def _target(self) -> Target:
        from ..codegen.backends import TARGETS  # the generators are slow to import

        placement = self._context.placed(Graph([], []), ()).placement
        assert self._policy is not None and placement is not None
        backend = resolve_backend(self._policy.backend, placement.device)
        return TARGETS["triton" if backend == "triton" else "c"]

    def _plan(self, graph: Graph) -> Plan:
        from ..codegen.planner import plan_kernels

        return plan_kernels(self._context.placed(graph, ()), self._target())

    def _cut(self, joint: Joint) -> Saved:
        if self._policy is not None:
            if any(node.op is P.Matmul for node in joint.forward):
                build, sizes = self._context.build, self._target().logits
                self.instead |= spare_logits(joint, build, sizes, self.notes)
            honour_checkpoints(joint, self._context.marks)
        return choose_saved(joint)

    def between_calls(
        self,
        joint: Joint,
        outputs: Sequence[Node],
        writes: dict[int, Node],
        eager: Sequence[Node],
        watched: Sequence[Node],
    ) -> Saved:
        """For a backward that runs later. `eager` are the values that eager saves, and `watched`
        those that are saved whatever they cost."""
        saved = self._cut(joint)
        sources, budget = joint.sources, self._policy and self._policy.budget

        def completed(saved: Saved) -> Saved:
            # All that eager saves must stay within reach, for higher derivatives.
            needed = ancestors([*eager, *wanted], {*saved, *sources})
            return list(dict.fromkeys([*saved, *(x for x in needed if x in sources), *watched]))

        def held(saved: Saved) -> Saved:
            return [x for x in saved if x not in sources or x in joint.overwritten]

        def peak(saved: Saved) -> int:
            private = [x for x in held(saved) if x not in outputs]
            forward = self._plan(extract(sources, [*outputs, *private], writes))
            given = {x: None if x in private else sources.get(x) for x in saved}
            given |= {tangent: tangent.strides for tangent in joint.tangents}
            graph = extract(given, list(dict.fromkeys(joint.gradients)), since=joint.since)
            slots = [slot for slot, x in enumerate(saved) if x in private]
            graph.spare = [graph.inputs[slot] for slot in slots]
            symbols = self._context.sizes.values
            sizes = {slot: hint(saved[slot].nbytes) for slot in slots}
            backward = self._plan(graph).peak_bytes(symbols, sizes)
            return max(forward.peak_bytes(symbols), hint(_nbytes(outputs)) + backward)

        wanted = [] if budget is None else joint.wanted()
        if budget is None:
            return completed(saved)
        return fit_budget(
            budget, completed(saved), sources, completed, lambda x: _nbytes(held(x)), peak
        )

    def within_call(
        self, sources: dict[Node, Shape | None], outputs: list[Node], writes: dict[int, Node]
    ) -> Graph | None:
        """For a function that runs its own backward: its graph in stages, so that each backward is
        given only what was saved. None if nothing asks for that."""
        marks, budget = self._context.marks, self._policy and self._policy.budget
        backwards = spans(marks, "backward") if self._policy else []
        if not backwards or (budget is None and not spans(marks, "checkpoint")):
            return None
        ends, at_hand = [*outputs, *writes.values()], dict(sources)
        stages: list[Saved] = []
        # A stage also ends with each backward but the last, so that none of it is ever repeated.
        for number, age in enumerate([age for span in backwards for age in span][:-1]):
            results = [x for x in dict.fromkeys(ends) if x.age < age and x not in at_hand]
            forward = [x for x in ancestors(ends, at_hand) if x.age < age or x in at_hand]
            later = [x for x in ends if x.age >= age]
            joint = Joint(at_hand, (), results, forward, later, (), int(age))
            saved = choose_saved(joint) if number % 2 else self._cut(joint)
            saved = [x for x in saved if x not in at_hand and x not in results]
            if budget is not None and not number % 2:

                def peak(saved: Saved, results: Saved = results) -> int:
                    graph = _in_stages(sources, outputs, writes, [*stages, results + saved])
                    return self._plan(graph).peak_bytes(self._context.sizes.values)

                given = {*at_hand, *results}
                saved = fit_budget(budget, saved, given, list, _nbytes, peak)
            stages.append(results + saved)
            at_hand = at_hand | dict.fromkeys(stages[-1])
        return _in_stages(sources, outputs, writes, stages)


def _nbytes(nodes: Collection[Node]) -> Any:
    return sum(node.nbytes for node in nodes)


def _in_stages(
    sources: dict[Node, Shape | None],
    outputs: list[Node],
    writes: dict[int, Node],
    stages: list[Saved],
) -> Graph:
    graph = extract(sources, [*outputs, *(x for stage in stages for x in stage)], writes)
    rest = iter(graph.outputs[len(outputs) :])
    graph.stages = [[next(rest) for _ in stage] for stage in stages]
    del graph.outputs[len(outputs) :]
    return graph
