"""A region: a forward graph, what it saves, and backward graphs that are made as they are needed.

A backward graph is a region too, so that it can be differentiated in its turn.

Every backward comes from running the real engine over the forward's fake tensors, in the
forward's own tracing context. So missing gradients, pruning and errors are eager's by construction.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..autograd._internal import (
    Edge,
    FormulaNode,
    Grads,
    GraphFreed,
    Refusal,
    edge_of,
    graph_freed,
    reachable,
    run_backward,
)
from ..autograd._internal import Node as AutogradNode
from ..codegen.backends import built_parts, compile_graph
from ..core.storage import Storage, Versioned
from ..core.tensor import Tensor, counter_of
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.checks import extra_checks
from ..ir.graph import Graph, Node, ancestors
from ..ir.layout import CPU, Meta, Shape, make_meta, memory_order, strides_in_order
from ..ir.sym import concrete, same
from ..machine.options import CompileOptions
from ..passes.attention.backward import GeneratedAttention
from ..passes.library.attention import LibraryAttention
from ..passes.shortcuts import Shortcuts, choose_shortcuts
from ..passes.sums import peaks_of_repeated_sums
from ..runtime import events
from ..runtime.collector import collector_paused
from ..runtime.locks import COMPILING
from ..runtime.plan import Executable, Plan, Symbols
from . import backward_writes
from .keeping import EagerKeeping
from .lazy import Recipe, defer_results
from .partition.cut import peaks_of_repeated_products
from .partition.joint import JointGraph
from .partition.losses import returned_logits, substituted
from .partition.saving import Saving, backward_graph
from .partition.split import Parts, split_graph

MOST_WATCHED = 32  # outputs; with more, working out what each needs would take too long


class NeedsRealBackward(Exception):
    """A traced `Function.backward` meets a case that it was not traced for."""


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


@dataclass(eq=False)
class SavedState:
    """Which saved values one call still has, after the backward passes so far."""

    available: tuple[int, ...]  # places in `Region.saved`
    released: frozenset[AutogradNode] = frozenset()  # the nodes that eager would have freed


class Request(NamedTuple):
    """What one backward pass asks of a region. Each distinct request gets a `Variant`."""

    saved_state: SavedState
    arrived: tuple[bool, ...]  # for each output
    targets: tuple[int, ...]  # places in the region's edges, followed by its outputs
    barriers: tuple[int, ...] = ()  # outputs whose gradients are already complete
    differentiable: tuple[bool, ...] | None = None  # with create_graph, which arrivals require grad
    later: tuple[int, ...] = ()  # for `split_backward`, the targets that can wait

    @property
    def engine_run(self) -> _EngineRun:
        return _EngineRun(self.arrived, self.targets, self.barriers, self.differentiable)


class _EngineRun(NamedTuple):
    """The part of a request that decides what the autograd engine does."""

    arrived: tuple[bool, ...]
    targets: tuple[int, ...]
    barriers: tuple[int, ...] = ()
    differentiable: tuple[bool, ...] | None = None


@dataclass(eq=False)
class Variant:
    """One compiled backward. It takes the saved values in `uses`, then the gradients that arrived."""

    request: Request
    region: Region
    gradients: Grads  # fakes, for each target
    uses: list[int]
    only_checked: list[int]  # other saved values that must not have been changed in place
    state_after: SavedState
    guards: list[str]  # on sizes, that compiling it added
    holds: Callable[..., bool]  # tests those
    # For a split backward, the region's graph in two parts. One that does nothing has no plan.
    parts: Parts | None
    plans: Sequence[Executable | None]


def _dense(meta: Meta) -> Meta:
    strides = strides_in_order(meta.shape, memory_order(meta.shape, [meta]))
    return make_meta(meta.shape, strides, meta.dtype, meta.device)


def _before_reshapes(node: Node) -> Node:
    """An output that only reshapes a computed value has the very bytes of that value."""
    base = node
    while base.op is P.Reshape:
        (base,) = base.inputs
    return base if base.op is P.Result else node


class Region:
    """One graph, and the backward passes through it.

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

        self.roots = [edge for edge in map(edge_of, self.outputs) if edge is not None]
        self.tangents = [context.input(_dense(output._meta)) for output in self.outputs]
        self._stops = {edge for edge in self.edges if edge is not None}
        nodes = reachable(self.roots, self._stops)
        reached = {edge for node in nodes for edge in node.edges}
        self._eager_saves = {node: saves for node in nodes if (saves := self._saves_of(node))}
        self._keeping = EagerKeeping(context, self.roots, self._stops, self._eager_saves)
        self.refusals = self._find_refusals(nodes)
        self.unreached = self._unreached_inputs(reached) if self._is_forward else []
        # The outputs that other outputs are computed from.
        self.inner = {n for n, root in enumerate(self.roots) if root in reached}

        # What `partition` decides.
        self.expected: tuple[bool, ...] = ()  # see `_expected_arrivals`
        self.saved: list[SavedValue] = []
        self.keeps_sources = False  # whether all of them are saved
        self.recipes: list[Recipe] = []  # for the results that are computed only when read
        self.checks_first = False  # whether a call that fails has changed no input
        self._saving = Saving(context, options, self._is_forward)
        self._library, self._generated = LibraryAttention(options), GeneratedAttention(options)
        # What an attention's backward reads beyond what eager saves, each after its weights.
        self._statistics: list[tuple[Node, Node]] = []
        self._shortcuts: Shortcuts = {}
        self._stand_ins: dict[int, Node] = {}  # see `backward_writes.py`
        self._may_run_backward = False  # not if the function has itself run it, and freed the graph
        self._is_partitioned = False

        # Answers that have been worked out once.
        self._variants: dict[Request, list[Variant]] = {}
        self._behind: dict[int, set[int]] = {}
        self._smaller: dict[tuple[SavedState, frozenset[int]], SavedState] = {}
        self._traced: dict[_EngineRun, tuple[Grads, list[AutogradNode]]] = {}
        self._backward_writes: dict[_EngineRun, dict[Storage, Storage]] = {}

    def _find_refusals(self, nodes: Iterable[AutogradNode]) -> dict[int, Refusal]:
        """The nodes that forbid a higher derivative, each by an output that leads to it.

        Our backward goes only towards inputs, and so would never meet one.
        """
        if not any(isinstance(node, Refusal) for node in nodes):
            return {}
        return {
            number: node
            for number, root in enumerate(self.roots)
            for node in reachable([root], self._stops)
            if isinstance(node, Refusal)
        }

    def _unreached_inputs(self, reached: Collection[Edge | None]) -> list[int]:
        """The inputs that eager's backward never gets to, so that it runs no node behind them."""
        return [
            place
            for place, edge in enumerate(self.edges[: len(self.sources)])
            if edge is not None and edge not in reached and edge not in self.roots
        ]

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
        seen, stored = [*values, *writes.values(), *gradients], {*saved, *self._saving.rebuilt}
        earlier = {} if self._from_forward is None else self._from_forward.shortcuts
        self._shortcuts = choose_shortcuts(seen, sources, stored, earlier, options)
        self.keeps_sources = keep_sources and self._may_run_backward
        if self.keeps_sources:
            saved = list(dict.fromkeys([*saved, *sources]))
        self.saved = self._locate(saved, values, overwritten) + self._save_stand_ins(writes)

        if options.lazy_outputs and self._is_forward:
            needed = {x.place for x in self.saved if not x.is_source}
            self.recipes = defer_results(
                context,
                options,
                sources,
                overwritten,
                self.storages,
                needed,
                values,
                self._shortcuts,
            )
        self.checks_first = bool(writes) and self._can_check_before_writing()
        computed = [] if self.checks_first else [*values, *writes.values()]
        values += extra_checks(context.build, fallible, computed)
        self.graph = self._extract_graph(values, writes)
        self._is_partitioned = True

    def _results(self) -> tuple[list[Node], dict[int, Node]]:
        """The value of each storage, and the new value of each changed source."""
        count = len(self.storages)
        values = [*(x.node for x in self.storages), *self._writes.values()]
        if (forward := self._from_forward) is not None:
            values = substituted(values, forward.replacements, forward.backward_start)
        return values[:count], dict(zip(self._writes, values[count:]))

    def _save_stand_ins(self, writes: dict[int, Node]) -> list[SavedValue]:
        self._stand_ins = backward_writes.stand_ins(self.context, self.source_storages, writes)
        if self._stand_ins:  # the backward was traced before they existed
            self._traced.clear()
        return [SavedValue(x, x.strides, True, place, True) for place, x in self._stand_ins.items()]

    def _can_check_before_writing(self) -> bool:
        """Whether all errors can be found before any input is changed.

        A GPU finds a bad index only later, and a custom operator may raise at any time.
        """
        is_on_cpu = self.context.device is CPU and self.options.backend != "triton"
        return is_on_cpu and not self.context.calls_custom_ops

    def _extract_graph(self, values: list[Node], writes: dict[int, Node]) -> Graph:
        forward = self._from_forward
        if forward is None:
            graph = self._saving.forward_graph(self.sources, values, writes, self._shortcuts)
        else:
            graph = backward_graph(
                self.sources,
                values,
                forward.rebuilt,
                forward.backward_start,
                self._shortcuts,
                writes,
            )
        graph = self.context.placed(graph, self.storages)
        graph.notes = self._saving.notes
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
    def initial_state(self) -> SavedState:
        """The saved state of a call whose backward has not run."""
        return SavedState(tuple(range(len(self.saved))))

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

    def peak_bytes(self, variant: Variant | None, symbols: Symbols) -> int:
        """The most that a call and its backward have in use at once, without sources and arrivals."""
        peak = self.plan.peak_bytes(symbols)
        if variant is None:
            return peak
        sizes = [concrete(node.nbytes, symbols) for node in self.graph.outputs]
        given = {
            slot: sizes[self.saved[place].place]
            for slot, place in enumerate(variant.uses)
            if self.is_private(place)
        }
        results = sum(sizes[: len(self.storages)])
        return max(peak, results + variant.region.plan.peak_bytes(symbols, given))

    def behind(self, number: int) -> set[int]:
        """The places, as in `Request.targets`, that an output's gradient can get to."""
        if number not in self._behind:
            nodes = reachable([self.roots[number]], self._stops)
            reached = {edge for node in nodes for edge in node.edges}
            places = enumerate([*self.edges, *self.roots])
            self._behind[number] = {place for place, e in places if e is not None and e in reached}
        return self._behind[number]

    def _saves_of(self, node: AutogradNode) -> list[tuple[Node, Versioned]]:
        fakes = [saved.tensor for saved in node.saved or () if saved.tensor is not None]
        return [(self.context.value(fake), counter_of(fake)) for fake in fakes]

    def _expected_arrivals(self, values: list[Node]) -> tuple[bool, ...]:
        """For each output, whether the backward that the cut plans for gets a gradient for it.

        Logits that are returned beside their loss are taken to get none. Any other backward is
        right too, but may have to compute more again.
        """
        losses = [root for root, x in zip(self.roots, self.outputs) if same(x._meta.numel, 1)]
        if not self._is_forward or len(losses) in (0, len(self.outputs)):
            return (True,) * len(self.outputs)
        logits = returned_logits(values, self.sources, self.options.traits.logits)
        covered = reachable(losses, self._stops) if logits else ()
        uncovered = self._eager_saves.keys() - covered
        return tuple(
            x._storage.node not in logits
            or not uncovered.isdisjoint(reachable([root], self._stops))
            for root, x in zip(self.roots, self.outputs)
        )

    def _choose_saved(
        self, values: list[Node], writes: dict[int, Node], overwritten: set[Node]
    ) -> tuple[list[Node], Sequence[Node]]:
        """The values to save, and the gradients that they are for."""
        results = [*values, *writes.values()]
        eager = [value for saves in self._eager_saves.values() for value, _ in saves]
        gradients = self._joint_gradients()
        tangents = [tangent._storage.node for tangent in self.tangents]
        self._plan_attention([*results, *(gradients or ())], tangents[0].age)
        if gradients is None:
            return [], []
        self._statistics = [
            *self._library.statistics(tangents[0].age),
            *self._generated.statistics(),
        ]
        statistics = [statistic for _, statistic in self._statistics]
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
        return self._saving.between_calls(joint, values, writes, eager, watched), joint.gradients

    def _plan_attention(self, results: list[Node], backward_start: int | None) -> None:
        if self._is_forward:
            self._saving.notes += self._library.take(results)
            self._generated.take(results, backward_start)

    def _joint_gradients(self) -> list[Node] | None:
        """Trace the expected backward, or failing that each output's. None if there can be none."""
        targets = tuple(place for place, edge in enumerate(self.edges) if edge is not None)
        count = len(self.outputs)

        def attempt(arrived: tuple[bool, ...]) -> list[Node] | None:
            try:
                grads, _ = self._trace(_EngineRun(arrived, targets))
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

    def _trace(self, key: _EngineRun) -> tuple[Grads, list[AutogradNode]]:
        """Run the autograd engine over the fakes. Gives the gradients, and the nodes that ran."""
        arrived, targets, barriers, differentiable = key
        if key in self._traced:
            return self._traced[key]
        seeds = [tangent for tangent, here in zip(self.tangents, arrived) if here]
        for seed, flag in zip(seeds, differentiable or [False] * len(seeds)):
            seed._requires_grad = flag
        places = [*self.edges, *self.roots]
        ran: list[AutogradNode] = []
        with self.context.active():
            self.context.build.origin = None
            self.context.backward_writes = self._backward_writes[key] = {}
            grads = run_backward(
                [root for root, here in zip(self.roots, arrived) if here],
                seeds,
                [edge for place in targets if (edge := places[place]) is not None],
                accumulate_grad=False,
                keep_graph=True,
                create_graph=differentiable is not None,
                barriers=self._stops | {self.roots[number] for number in barriers},
                ran=ran,
            )
        if not self._is_partitioned:  # the forward's guards cover what was assumed here
            self._traced[key] = grads, ran
        return grads, ran

    def variant(self, request: Request, symbols: Symbols) -> Variant:
        """The backward for this request and these sizes. It is compiled on first use."""
        with COMPILING:
            known = self._variants.setdefault(request, [])
            for variant in known:
                if variant.holds(**symbols):
                    return variant
            with events.span("backward", forward=self) as facts:
                known.append(self.new_variant(request, symbols))
                facts["region"], facts["variant"] = known[-1].region, known[-1]
            return known[-1]

    def has_backward(self, request: Request) -> bool:
        """Whether eager's would run. Not so if the function has itself run it, and freed the graph."""
        sizes = self.context.sizes
        with COMPILING, sizes.resumed(list(sizes.values.values())):
            try:
                self._trace(request.engine_run)
            except (RuntimeError, NeedsRealBackward):
                return False
        return True

    def new_variant(self, request: Request, symbols: Symbols) -> Variant:
        with COMPILING, collector_paused(), self.context.sizes.resumed(list(symbols.values())):
            return self._compile_variant(request)

    def _compile_variant(self, request: Request) -> Variant:
        """Trace the backward for a request, find the saved values that it reads, and compile it."""
        saved_state = request.saved_state
        grads, ran = self._trace(request.engine_run)
        if not saved_state.released.isdisjoint(ran):
            raise graph_freed()
        at_hand = {self.saved[place].node: place for place in saved_state.available}
        tangents = [tangent for tangent, here in zip(self.tangents, request.arrived) if here]
        arrivals = [tangent._storage for tangent in tangents]
        storages = list(
            dict.fromkeys(g._storage for g in grads if g is not None and g._storage not in arrivals)
        )
        outputs = list(
            {id(g): g for g in grads if g is not None and g._requires_grad and g._grad_fn}.values()
        )

        backward_start = min(tangent._storage.node.age for tangent in self.tangents)
        # A gradient that will be differentiated keeps its plain definition.
        if request.differentiable is None:
            self._library.take_backward([storage.node for storage in storages])
            self._generated.take_backward([storage.node for storage in storages], backward_start)
        replacements = self._saving.replacements if request.differentiable is None else {}
        changed = self._changed_by(request)
        results = [*(s.node for s in storages), *changed.values()]
        needed = ancestors(substituted(results, replacements, backward_start), at_hand)
        uses = [at_hand[n] for n in needed if n in at_hand]
        uses += [place for place in changed if place not in uses]
        if outputs:  # a higher derivative may need all that was saved for the outputs that arrived
            absent = frozenset(n for n, here in enumerate(request.arrived) if not here)
            uses = sorted({*uses, *self.without(saved_state, absent).available})
        computed = [node for node in needed if node not in at_hand]
        peaks = peaks_of_repeated_products(computed) | peaks_of_repeated_sums(
            computed, self.options
        )
        uses = [place for place in uses if self.saved[place].node not in peaks]
        sources = {self.saved[place].node: self.saved[place].strides for place in uses}
        sources |= {tangent._storage.node: tangent._meta.strides for tangent in tangents}
        # Like eager's, the graph of a gradient leads back to this region's outputs and inputs.
        edges = [*self.edges, *self.roots, *map(edge_of, tangents)] if outputs else []
        boundary = Boundary(
            sources=sources,
            source_storages=[None] * len(uses) + arrivals,
            storages=storages,
            writes={uses.index(place): value for place, value in changed.items()},
            edges=edges,
            outputs=outputs,
        )
        spare = [slot for slot, place in enumerate(uses) if self.is_private(place)]
        from_forward = FromForward(
            backward_start, spare, replacements, self._saving.rebuilt, self._shortcuts
        )
        region = Region(self.context, self.options, boundary, from_forward)
        region.partition()
        if not request.later:  # or else its two parts are compiled, below
            region.compile()

        unpacked = {value.viewed() for node in ran for value, _ in self._eager_saves.get(node, ())}
        checks = sorted({at_hand[node] for node in unpacked if node in at_hand}.difference(uses))
        sizes, state_after = self.context.sizes, self._after(saved_state, ran)
        parts, plans = None, []
        if request.later:
            parts = self.split(region, dict(zip(request.targets, grads)), uses, request.later)
            graphs = parts.first, parts.second
            plans = [compile_graph(x, self.options) if x.results() else None for x in graphs]
        guards, holds = list(sizes.guards), sizes.checker()
        return Variant(
            request, region, grads, uses, checks, state_after, guards, holds, parts, plans
        )

    def split(
        self,
        backward: Region,
        grads: Mapping[int, Tensor | None],
        uses: Sequence[int],
        later: Collection[int],
    ) -> Parts:
        """A backward's graph in two parts. `grads` are by their targets, of which `later` can wait."""
        now = {g._storage for place, g in grads.items() if g is not None and place not in later}
        urgent = {number for number, storage in enumerate(backward.storages) if storage in now}
        saved = [self.saved[place] for place in uses]
        weights = [slot for slot, x in enumerate(saved) if x.is_source and x.place in later]
        return split_graph(backward.graph, urgent, weights, self.options)

    def _changed_by(self, request: Request) -> dict[int, Node]:
        """The saved values that this backward writes to and the caller can see, with their new ones."""
        copies, changed = self._backward_writes[request.engine_run], {}
        if not copies:
            return {}
        for place in request.saved_state.available:
            saved = self.saved[place]
            seen = self.source_storages if saved.is_source else self.storages
            if not self.is_private(place) and (storage := seen[saved.place]) in copies:
                value = copies[storage].node
                changed[place] = self.context.build(P.Reshape, [value], saved.node.shape)
        return changed

    def _is_freed_by_backward(self, node: AutogradNode) -> bool:
        return node in self._eager_saves or (
            isinstance(node, FormulaNode) and bool(node.constants) and node.saves_a_number()
        )

    def _after(self, saved_state: SavedState, ran: list[AutogradNode]) -> SavedState:
        """The state after a backward that ran these nodes, and freed what eager would have."""
        return self._left(
            saved_state, saved_state.released.union(filter(self._is_freed_by_backward, ran))
        )

    def without(self, saved_state: SavedState, dropped: frozenset[int]) -> SavedState:
        """The state that is left once no gradient can arrive for these outputs."""
        if (saved_state, dropped) not in self._smaller:
            roots = [root for number, root in enumerate(self.roots) if number not in dropped]
            gone = self._eager_saves.keys() - reachable(roots, self._stops)
            tangents = {self.tangents[number]._storage.node for number in dropped}
            moved = [
                x for x in self._saving.replacements.values() if tangents.isdisjoint(ancestors([x]))
            ]
            moved += self._stand_ins.values()
            left = (
                self._left(saved_state, saved_state.released | gone, moved) if gone else saved_state
            )
            smaller = len(left.available) < len(saved_state.available)
            self._smaller[saved_state, dropped] = left if smaller else saved_state
        return self._smaller[saved_state, dropped]

    def _left(
        self, saved_state: SavedState, released: frozenset[AutogradNode], more: Sequence[Node] = ()
    ) -> SavedState:
        """The state in which only those values remain that unreleased nodes, or `more`, are computed
        from.
        """
        at_hand = {self.saved[place].node: place for place in saved_state.available}
        left = [
            value
            for node, saves in self._eager_saves.items()
            if node not in released
            for value, _ in saves
        ]
        needed = ancestors([*left, *more], at_hand)
        alive = set(needed)
        needed = ancestors([*needed, *(x for of, x in self._statistics if of in alive)], at_hand)
        return SavedState(tuple(at_hand[n] for n in needed if n in at_hand), released)
