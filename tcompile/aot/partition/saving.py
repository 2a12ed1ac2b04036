"""Decides what a call saves: the partitioner's cut, within its checkpoints, losses and budget."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...codegen.planner import plan_memory
from ...core.tracing import TracingContext
from ...ir import primitives as P
from ...ir.graph import Graph, Node, Note, ancestors, extract, size_hint
from ...ir.layout import Shape
from ...machine.options import CompileOptions
from ...passes.shortcuts import Shortcuts
from ...runtime.memo import remembered
from ...runtime.plan import Plan
from .budget import SavingChoice, fit_budget
from .checkpoints import honour_checkpoints, spans
from .cut import choose_saved
from .joint import JointGraph
from .layouts import in_useful_order
from .losses import spare_logits


class Saving:
    """Chooses what one region saves. A backward's region has no checkpoints, losses or budget."""

    def __init__(self, context: TracingContext, options: CompileOptions, is_forward: bool) -> None:
        self._context, self._options, self._is_forward = context, options, is_forward
        # For each gradient that has moved into the forward, its node in a backward: see `losses.py`.
        self.replacements: dict[Node, Node] = {}
        # The values that a backward computes first, and then treats as saved: see `budget.py`.
        self.rebuilt: list[Node] = []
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
        peak: Callable[[SavingChoice], int],
    ) -> SavingChoice:
        """The `default` choice, cut down to the budget. The values in `free` do not count."""
        budget = self._budget
        if budget is None:
            return SavingChoice(default, [])
        nodes = ancestors([*joint.results, *joint.gradients, *joint.forward, *joint.sources])
        roles = joint.results, joint.gradients, [x for x in nodes if x in free]

        def nbytes(saved: list[Node]) -> int:
            return sum(x.nbytes for x in saved if x not in free)

        def known_peak(choice: SavingChoice) -> int:
            """`peak`, kept on disk, since every budget goes through the same choices."""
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
        """The values to save for a backward that runs after the call has returned.

        `eager` are the values that eager saves, and `watched` those that are saved whatever they cost.
        """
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

        def peak(choice: SavingChoice) -> int:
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
        """The graph that computes `outputs` from `sources`.

        If the function runs its own backward, with a checkpoint or a budget, the graph is in stages,
        so that this backward too is given only what was saved.
        """
        marks, budget = self._context.marks, self._budget
        backwards = spans(marks, "backward") if self._is_forward else []
        if not backwards or (budget is None and not spans(marks, "checkpoint")):
            return extract(sources, outputs, writes, shortcuts=shortcuts)
        ends, at_hand = [*outputs, *writes.values()], dict(sources)
        stages: list[list[Node]] = []
        # A stage also ends with each backward but the last, so that none of it is ever repeated.
        boundaries = []
        for begin, end in backwards:
            boundaries += [(begin, True), (end, False)]
        for age, starts_backward in boundaries[:-1]:
            results = [x for x in dict.fromkeys(ends) if x.age < age and x not in at_hand]
            forward = [x for x in ancestors(ends, at_hand) if x.age < age or x in at_hand]
            later = [x for x in ends if x.age >= age]
            joint = JointGraph(
                sources=at_hand,
                overwritten=(),
                results=results,
                forward=forward,
                gradients=later,
                tangents=(),
                backward_start=int(age),
            )
            saved = self._cut(joint) if starts_backward else choose_saved(joint, self._options)
            saved = [x for x in saved if x not in at_hand and x not in results]
            if starts_backward:

                def peak(choice: SavingChoice, results: list[Node] = results) -> int:
                    stage = results + choice.saved + choice.rebuilt
                    graph = extract(sources, outputs, writes, stages=[*stages, stage])
                    return self._plan(graph).peak_bytes(self._context.sizes.values)

                # Nothing runs between the two halves, so what would be rebuilt may as well stay.
                choice = self._fitted(joint, saved, {*at_hand, *results}, list, peak)
                saved = choice.saved + choice.rebuilt
            stages.append(results + saved)
            at_hand = at_hand | dict.fromkeys(stages[-1])
        return extract(sources, outputs, writes, shortcuts=shortcuts, stages=stages)


def _in_place_of_copies(joint: JointGraph, cut: list[Node]) -> set[Node]:
    """Saved values that could be computed again only from larger copies of inputs, as autocast's
    weights are. A budget takes them for inputs."""
    if not joint.copied:
        return set()
    at_hand, found = {*cut, *joint.sources}, set()
    for node in cut:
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
    stages = [first] if first else []
    return extract(sources, gradients, writes, backward_start, shortcuts=shortcuts, stages=stages)
