"""Decides what a call saves: the partitioner's cut, within its checkpoints, losses and budget."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from ...codegen.planner import plan_memory
from ...core.tracing import TracingContext
from ...ir import primitives as P
from ...ir.graph import Graph, Node, Note, ancestors, extract, size_hint
from ...ir.layout import Shape
from ...machine.options import CompileOptions
from ...passes.shortcuts import Shortcuts
from ...runtime.memo import remembered
from ...runtime.plan import Plan
from .budget import Choice, fit_budget
from .checkpoints import honour_checkpoints, spans
from .cut import choose_saved
from .joint import JointGraph
from .layouts import in_useful_order
from .losses import spare_logits


class Saving:
    """For one region. For a backward, as in a higher derivative, the cut is all there is."""

    def __init__(self, context: TracingContext, options: CompileOptions, is_forward: bool) -> None:
        self._context, self._options, self._is_forward = context, options, is_forward
        self.replacements: dict[Node, Node] = {}  # see `losses.py`
        self.rebuilt: list[Node] = []  # see `budget.py`
        self.notes: list[Note] = []
        self._budget = options.memory_budget if is_forward else None

    def _plan(self, graph: Graph) -> Plan:
        return plan_memory(graph, self._options)

    def _cut(self, joint: JointGraph) -> list[Node]:
        if self._is_forward:
            if any(node.op is P.Matmul for node in joint.forward):
                build, sizes = self._context.build, self._options.traits.logits
                self.replacements |= spare_logits(joint, build, sizes, self.notes)
            honour_checkpoints(joint, self._context.marks)
        return choose_saved(joint, self._options)

    def _fitted(
        self,
        joint: JointGraph,
        default: list[Node],
        free: Collection[Node],
        completed: Callable[[list[Node]], list[Node]],
        peak: Callable[[Choice], int],
    ) -> Choice:
        """The values in `free` are at hand, and do not count."""
        budget = self._budget
        if budget is None:
            return Choice(default, [])
        nodes = ancestors([*joint.results, *joint.gradients, *joint.forward, *joint.sources])
        roles = joint.results, joint.gradients, [x for x in nodes if x in free]

        def nbytes(saved: list[Node]) -> Any:
            return sum(x.nbytes for x in saved if x not in free)

        def known_peak(choice: Choice) -> int:
            """Every budget goes through the same choices."""
            options = "peak", self._options
            return remembered("partitions", nodes, [*roles, *choice], lambda: peak(choice), options)

        at_hand, is_strict = {*joint.sources, *free}, self._options.budget_is_strict
        return fit_budget(
            budget, default, at_hand, completed, nbytes, known_peak, self._options.costs, is_strict
        )

    def between_calls(
        self,
        joint: JointGraph,
        outputs: Sequence[Node],
        writes: dict[int, Node],
        eager: Sequence[Node],
        watched: Sequence[Node],
    ) -> list[Node]:
        """For a backward that runs later. `eager` are the values that eager saves, and `watched`
        those that are saved whatever they cost."""
        cut, sources = self._cut(joint), joint.sources
        # All that eager saves must stay within reach, for higher derivatives.
        needs = eager if self._budget is None else [*eager, *joint.wanted()]
        free = {x for x in sources if x not in joint.overwritten}

        def completed(saved: list[Node]) -> list[Node]:
            reached = ancestors(needs, {*saved, *sources, *watched})
            return list(dict.fromkeys([*saved, *(x for x in reached if x in sources), *watched]))

        # The user may drop an output, so one is not saved if what is saved anyway can stand for it.
        anyway = set(completed(cut)).difference(cut)
        if anyway and any(x in outputs and x not in watched for x in cut):
            other = choose_saved(replace(joint, kept_anyway=anyway), self._options)
            cut = min(cut, other, key=lambda saved: sum(map(size_hint, completed(saved))))

        def peak(choice: Choice) -> int:
            saved, symbols = choice.saved, self._context.sizes.values
            private = {n: x for n, x in enumerate(saved) if x not in free and x not in outputs}
            forward = self._plan(extract(sources, [*outputs, *private.values()], writes))
            given = {x: sources[x] if x in free else None for x in saved}
            given |= {tangent: tangent.strides for tangent in joint.tangents}
            gradients = list(dict.fromkeys(joint.gradients))
            graph = backward_graph(given, gradients, choice.rebuilt, joint.backward_start)
            graph.spare = [graph.inputs[slot] for slot in private]
            sizes = {slot: size_hint(x) for slot, x in private.items()}
            backward = self._plan(graph).peak_bytes(symbols, sizes)
            return max(forward.peak_bytes(symbols), sum(map(size_hint, outputs)) + backward)

        uncounted = free if self._budget is None else free | _in_place_of_copies(joint, cut)
        saved, self.rebuilt = self._fitted(joint, completed(cut), uncounted, completed, peak)
        return in_useful_order(saved, joint) if self._is_forward else saved

    def forward_graph(
        self,
        sources: dict[Node, Shape | None],
        outputs: list[Node],
        writes: dict[int, Node],
        shortcuts: Shortcuts,
    ) -> Graph:
        """Where the function runs its own backward, with a checkpoint or a budget, the graph is in
        stages, so that the backward is given only what was saved."""
        marks, budget = self._context.marks, self._budget
        backwards = spans(marks, "backward") if self._is_forward else []
        if not backwards or (budget is None and not spans(marks, "checkpoint")):
            return extract(sources, outputs, writes, shortcuts=shortcuts)
        ends, at_hand = [*outputs, *writes.values()], dict(sources)
        stages: list[list[Node]] = []
        # A stage also ends with each backward but the last, so that none of it is ever repeated.
        for number, age in enumerate([age for span in backwards for age in span][:-1]):
            results = [x for x in dict.fromkeys(ends) if x.age < age and x not in at_hand]
            forward = [x for x in ancestors(ends, at_hand) if x.age < age or x in at_hand]
            later = [x for x in ends if x.age >= age]
            joint = JointGraph(at_hand, (), results, forward, later, (), int(age))
            saved = choose_saved(joint, self._options) if number % 2 else self._cut(joint)
            saved = [x for x in saved if x not in at_hand and x not in results]
            if not number % 2:

                def peak(choice: Choice, results: list[Node] = results) -> int:
                    stage = results + choice.saved + choice.rebuilt
                    graph = _in_stages(sources, outputs, writes, [*stages, stage])
                    return self._plan(graph).peak_bytes(self._context.sizes.values)

                # Nothing runs between the two halves, so what would be rebuilt may as well stay.
                choice = self._fitted(joint, saved, {*at_hand, *results}, list, peak)
                saved = choice.saved + choice.rebuilt
            stages.append(results + saved)
            at_hand = at_hand | dict.fromkeys(stages[-1])
        return _in_stages(sources, outputs, writes, stages, shortcuts=shortcuts)


def _in_place_of_copies(joint: JointGraph, cut: list[Node]) -> set[Node]:
    """Saved values that could be computed again only from larger copies of inputs, as autocast's
    weights are. A budget takes them for inputs."""
    at_hand, found = {*cut, *joint.sources}, set()
    for node in cut if joint.copied else ():
        behind = [x for x in ancestors(node.inputs, at_hand) if x in joint.sources]
        if sum(size_hint(x) for x in behind if x in joint.copied) >= size_hint(node):
            found.add(node)
    return found


def backward_graph(
    sources: dict[Node, Shape | None],
    gradients: list[Node],
    rebuilt: Sequence[Node],
    backward_start: int,
    shortcuts: Shortcuts | None = None,
    writes: dict[int, Node] | None = None,
) -> Graph:
    writes = writes or {}
    needed = set(ancestors([*gradients, *writes.values()], {*sources, *rebuilt})) if rebuilt else ()
    first = [x for x in rebuilt if x in needed and x not in sources]
    return _in_stages(
        sources, gradients, writes, [first] if first else [], backward_start, shortcuts
    )


def _in_stages(
    sources: dict[Node, Shape | None],
    outputs: list[Node],
    writes: dict[int, Node],
    stages: list[list[Node]],
    backward_start: int = 0,
    shortcuts: Shortcuts | None = None,
) -> Graph:
    wanted = [*outputs, *(x for stage in stages for x in stage)]
    graph = extract(sources, wanted, writes, backward_start, shortcuts=shortcuts)
    rest = iter(graph.outputs[len(outputs) :])
    graph.stages = [[next(rest) for _ in stage] for stage in stages]
    del graph.outputs[len(outputs) :]
    return graph
