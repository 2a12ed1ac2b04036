"""A region: a forward graph, and the choice of what it saves for its backward passes.

`backwards.py` compiles those. Each is a region too, so that it can be differentiated in its turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ..autograd._internal import (
    Edge,
    GraphFreed,
    reachable,
)
from ..codegen.backends import built_parts, compile_graph
from ..core.storage import Storage
from ..core.tensor import Tensor
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.checks import extra_checks
from ..ir.graph import Graph, Node, ancestors
from ..ir.layout import CPU, Shape
from ..ir.sym import same
from ..machine.options import CompileOptions
from ..passes.attention.backward import GeneratedAttention
from ..passes.library.attention import LibraryAttention
from ..passes.shortcuts import Shortcuts, choose_shortcuts
from ..runtime.plan import Executable, Plan
from . import backward_writes
from .history import EngineRun, FakeHistory, NeedsRealBackward
from .keeping import EagerKeeping
from .lazy import LazyComputation, defer_results
from .partition.joint import JointGraph
from .partition.losses import returned_logits, substituted
from .partition.saving import Saving, backward_graph

MOST_WATCHED = 32  # outputs; with more, working out what each needs would take too long


class Boundary(NamedTuple):
    """What a region's graph takes and gives."""

    sources: dict[Node, Shape | None]  # its inputs, each with its strides
    source_storages: Sequence[Storage | None]  # the fake memory of each; None for a saved value
    storages: Sequence[Storage]  # the fake memory of its results
    writes: dict[int, Node]  # the new values of the sources that it changes, by their places
    edges: Sequence[Edge | None]  # where its backward sends gradients
    outputs: Sequence[Tensor]  # the fakes for which gradients can arrive


class FromForward(NamedTuple):
    """What the region of a backward takes over from that of its forward."""

    backward_start: int  # older nodes are the forward's, and are computed again
    spare: Sequence[int]  # the places of the sources that it may write over
    replacements: Mapping[Node, Node]  # see `Saving`
    rebuilt: Sequence[Node]  # see `Saving`
    shortcuts: Shortcuts


class SavedValue(NamedTuple):
    """A value that the backward is given, and where the forward has it."""

    node: Node
    strides: Shape | None
    is_source: bool
    place: int  # among the graph's inputs if `is_source`, or else among its outputs
    eager_saves_it: bool  # then changing it is an error, as in eager; else it is copied first


def _before_reshapes(node: Node) -> Node:
    """An output that only reshapes a computed value has the very bytes of that value."""
    base = node
    while base.op is P.Reshape:
        (base,) = base.inputs
    return base if base.op is P.Result else node


class Region:
    """One graph, and the values that it saves for the backward passes through it.

    It comes about in three steps. The constructor looks at the autograd graph of the fake outputs.
    `partition` chooses what is saved, and makes `graph`. `compile` builds that graph's kernels.
    """

    graph: Graph

    def __init__(
        self,
        context: TracingContext,
        options: CompileOptions,
        boundary: Boundary,
        from_forward: FromForward | None = None,
    ) -> None:
        """Only a backward has `from_forward`."""
        self.context, self.options = context, options
        self.sources, self.source_storages = boundary.sources, boundary.source_storages
        self.storages, self._writes = boundary.storages, boundary.writes
        self.edges, self.outputs = boundary.edges, boundary.outputs
        self._from_forward, self._is_forward = from_forward, from_forward is None

        self.history = history = FakeHistory(context, self.edges, self.outputs)
        self.unreached = history.unreached_inputs(len(self.sources)) if self._is_forward else []
        self._keeping = EagerKeeping(context, history.roots, history.stops, history.eager_saves)

        # What `partition` decides.
        self.expected: tuple[bool, ...] = ()  # see `_expected_arrivals`
        self.saved: list[SavedValue] = []
        self.keeps_sources = False  # whether all of them are saved
        self.lazy_computations: list[LazyComputation] = []  # of results that wait until read
        self.checks_first = False  # whether a call that fails has changed no input
        self.saving = Saving(context, options, self._is_forward)
        self.library_attention = LibraryAttention(options)
        self.generated_attention = GeneratedAttention(options)
        # What an attention's backward reads beyond what eager saves, each after its weights.
        self.statistics: list[tuple[Node, Node]] = []
        self.shortcuts: Shortcuts = {}
        self.stand_ins: dict[int, Node] = {}  # see `backward_writes.py`
        self._may_run_backward = False  # not if the function has itself run it, and freed the graph

    def partition(self, keep_sources: bool = False) -> None:
        """Choose what is saved for the backward, and make `graph`, which computes that too.

        `keep_sources` saves every input, so that the forward can be done again eagerly.
        """
        context, options, sources = self.context, self.options, self.sources
        # The forward's own checks, before tracing the backward adds more.
        fallible = list(context.build.fallible) if self._is_forward else []
        values, writes = self._results()
        overwritten = {node for place, node in enumerate(sources) if place in writes}
        self.expected = self._expected_arrivals(values)

        if self.outputs:
            saved, gradients = self._choose_saved(values, writes, overwritten)
        else:
            saved, gradients = [], []
            self._plan_attention([*values, *writes.values()], None)
        seen, stored = [*values, *writes.values(), *gradients], {*saved, *self.saving.rebuilt}
        earlier = {} if self._from_forward is None else self._from_forward.shortcuts
        self.shortcuts = choose_shortcuts(seen, sources, stored, earlier, options)
        self.keeps_sources = keep_sources and self._may_run_backward
        if self.keeps_sources:
            saved = list(dict.fromkeys([*saved, *sources]))
        self.saved = self._locate(saved, values, overwritten) + self._save_stand_ins(writes)

        if options.lazy_outputs and self._is_forward:
            needed = {x.place for x in self.saved if not x.is_source}
            self.lazy_computations = defer_results(
                context,
                options,
                sources,
                overwritten,
                self.storages,
                needed,
                values,
                self.shortcuts,
            )
        self.checks_first = bool(writes) and self._can_check_before_writing()
        computed = [] if self.checks_first else [*values, *writes.values()]
        values += extra_checks(context.build, fallible, computed)
        self.graph = self._extract_graph(values, writes)
        self.history.stop_remembering()

    def _results(self) -> tuple[list[Node], dict[int, Node]]:
        """The value of each storage, and the new value of each changed source."""
        count = len(self.storages)
        values = [*(x.node for x in self.storages), *self._writes.values()]
        if (forward := self._from_forward) is not None:
            values = substituted(values, forward.replacements, forward.backward_start)
        return values[:count], dict(zip(self._writes, values[count:]))

    def _save_stand_ins(self, writes: dict[int, Node]) -> list[SavedValue]:
        self.stand_ins = backward_writes.stand_ins(self.context, self.source_storages, writes)
        if self.stand_ins:  # the backward was traced before they existed
            self.history.forget_traces()
        return [SavedValue(x, x.strides, True, place, True) for place, x in self.stand_ins.items()]

    def _can_check_before_writing(self) -> bool:
        """Whether all errors can be found before any input is changed.

        A GPU finds a bad index only later, and a custom operator may raise at any time.
        """
        is_on_cpu = self.context.device is CPU and self.options.backend != "triton"
        return is_on_cpu and not self.context.calls_custom_ops

    def _extract_graph(self, values: list[Node], writes: dict[int, Node]) -> Graph:
        forward = self._from_forward
        if forward is None:
            graph = self.saving.forward_graph(self.sources, values, writes, self.shortcuts)
        else:
            graph = backward_graph(
                self.sources,
                values,
                forward.rebuilt,
                forward.backward_start,
                self.shortcuts,
                writes,
            )
        graph = self.context.placed(graph, self.storages)
        graph.notes = self.saving.notes
        graph.spare = [] if forward is None else [graph.inputs[place] for place in forward.spare]
        return graph

    def compile(self) -> None:
        """Build the kernels now. That adds guards on sizes, so call it before collecting those."""
        if self.options.target is None:  # a report plans the graph in its own way
            _ = self.executable

    @cached_property
    def executable(self) -> Executable:
        return compile_graph(self.graph, self.options)

    @property
    def plan(self) -> Plan:
        """The launches of `executable`. The NumPy back end has none."""
        parts = built_parts(self.executable)
        assert parts is not None
        return parts[0]

    @cached_property
    def saved_outputs(self) -> list[tuple[int, int]]:
        """For each saved value that the graph computes: its place in `saved`, and among the outputs."""
        return [(place, x.place) for place, x in enumerate(self.saved) if not x.is_source]

    @cached_property
    def saved_beyond_eager(self) -> list[int]:
        """The places of the saved values that eager would not save, and so lets users change."""
        return [place for place, x in enumerate(self.saved) if not x.eager_saves_it]

    @cached_property
    def watches_outputs(self) -> bool:
        """Whether a call frees what it saved for one output alone, once that output is dropped."""
        can_free_some = bool(self.saved) and not self.keeps_sources
        return can_free_some and 1 < len(self.outputs) <= MOST_WATCHED

    def host_waits(self) -> int:
        """How often a run waits for the GPU: once for each result or changed input on the CPU."""
        if self.context.device is CPU:
            return 0
        fetched = [*self.storages, *(self.source_storages[place] for place in self.graph.writes)]
        return sum(x is not None and self.context.home_of(x) is CPU for x in fetched)

    def is_private(self, place: int) -> bool:
        """Whether the saved value is no source and no output, so that only the node holds it."""
        saved = self.saved[place]
        return not saved.is_source and saved.place >= len(self.storages)

    def _expected_arrivals(self, values: list[Node]) -> tuple[bool, ...]:
        """For each output, whether the backward that the cut plans for gets a gradient for it.

        Logits that are returned beside their loss are taken to get none. Any other backward is
        right too, but may have to compute more again.
        """
        history = self.history
        losses = [root for root, x in zip(history.roots, self.outputs) if same(x._meta.numel, 1)]
        if not self._is_forward or len(losses) in (0, len(self.outputs)):
            return (True,) * len(self.outputs)
        logits = returned_logits(values, self.sources, self.options.traits.logits)
        covered = reachable(losses, history.stops) if logits else ()
        uncovered = history.eager_saves.keys() - covered
        return tuple(
            x._storage.node not in logits
            or not uncovered.isdisjoint(reachable([root], history.stops))
            for root, x in zip(history.roots, self.outputs)
        )

    def _choose_saved(
        self, values: list[Node], writes: dict[int, Node], overwritten: set[Node]
    ) -> tuple[list[Node], Sequence[Node]]:
        """The values to save, and the gradients that they are for."""
        results = [*values, *writes.values()]
        eager = [value for saves in self.history.eager_saves.values() for value, _ in saves]
        gradients = self._joint_gradients()
        tangents = [tangent._storage.node for tangent in self.history.tangents]
        self._plan_attention([*results, *(gradients or ())], tangents[0].age)
        if gradients is None:
            return [], []
        self.statistics = [
            *self.library_attention.statistics(tangents[0].age),
            *self.generated_attention.statistics(),
        ]
        statistics = [statistic for _, statistic in self.statistics]
        forward = ancestors([*results, *eager, *statistics], self.sources)
        joint = JointGraph(
            self.sources, overwritten, results, forward, gradients, tangents, tangents[0].age
        )
        if self.options.under_pytorch:  # whose users may change any other memory unannounced
            pairs = [
                *zip(self.sources, self.source_storages),
                *((x.node, x) for x in self.storages),
            ]
            joint.copied = {
                n for n, x in pairs if x is not None and x not in self._keeping.kept_for
            }
        # Changing an output that eager saves must stay an error.
        watched = [storage.node for storage in self.storages if storage in self._keeping.kept_for]
        return self.saving.between_calls(joint, values, writes, eager, watched), joint.gradients

    def _plan_attention(self, results: list[Node], backward_start: int | None) -> None:
        if self._is_forward:
            self.saving.notes += self.library_attention.take(results)
            self.generated_attention.take(results, backward_start)

    def _joint_gradients(self) -> list[Node] | None:
        """Trace the expected backward, or failing that each output's. None if there can be none."""
        targets = tuple(place for place, edge in enumerate(self.edges) if edge is not None)
        count = len(self.outputs)

        def attempt(arrived: tuple[bool, ...]) -> list[Node] | None:
            try:
                grads, _ = self.history.trace(EngineRun(arrived, targets))
            except GraphFreed:
                return None
            except (RuntimeError, NeedsRealBackward):  # it comes again if this is ever run
                self._may_run_backward = True
                return None
            self._may_run_backward = True
            return [grad._storage.node for grad in grads if grad is not None]

        together = attempt(self.expected)
        if together is not None or count == 1:
            return together
        apart = [attempt(tuple(n == only for n in range(count))) for only in range(count)]
        return [value for values in apart for value in values or ()]

    def _locate(
        self, saved: list[Node], values: list[Node], overwritten: set[Node]
    ) -> list[SavedValue]:
        """Find each saved value among the sources or the outputs, or else add it to `values`."""
        sources = {
            node: place for place, node in enumerate(self.sources) if node not in overwritten
        }
        outputs = {_before_reshapes(node): place for place, node in enumerate(values)}
        located, read_for = [], self._keeping.read_for({*saved, *self.sources})
        for node in saved:
            if node in sources:
                place = sources[node]
                watched = self._keeping.covers(self.source_storages[place], read_for[node])
                located.append(SavedValue(node, self.sources[node], True, place, watched))
            elif node in outputs:
                watched = self._keeping.covers(self.storages[outputs[node]], read_for[node])
                located.append(SavedValue(node, None, False, outputs[node], watched))
            else:
                located.append(SavedValue(node, None, False, len(values), True))
                values.append(node)
        return located
