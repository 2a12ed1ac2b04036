"""A region: a forward graph, what it saves, and backward graphs that are made as they are needed.

Every backward comes from running the real engine over the forward's fake tensors, in the
forward's own tracing context. So missing gradients, pruning and errors are eager's by construction.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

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
from ..codegen.backends import compile_graph
from ..core.storage import Storage, Versioned
from ..core.tensor import Tensor, counter_of
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.checks import extra_checks
from ..ir.graph import Node, ancestors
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
from ..runtime.plan import Plan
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


class SavedValue(NamedTuple):
    """A saved value, and where the forward has it: among its sources, or among its outputs."""

    node: Node
    strides: Shape | None
    is_source: bool
    place: int
    eager_saves_it: bool  # then changing it is an error, as in eager; else it is copied first


@dataclass(eq=False)
class SavedState:
    """What earlier backward passes have left of a call."""

    available: tuple[int, ...]  # places in `Region.saved`
    released: frozenset[AutogradNode] = frozenset()


class Request(NamedTuple):
    saved_state: SavedState
    arrived: tuple[bool, ...]  # for each output
    targets: tuple[int, ...]  # places in the region's edges, followed by its outputs
    barriers: tuple[int, ...] = ()  # outputs whose gradients are already complete
    differentiable: tuple[bool, ...] | None = None  # with create_graph, which arrivals require grad
    later: tuple[int, ...] = ()  # for `split_backward`, the targets that can wait


@dataclass(eq=False)
class Variant:
    """One backward. Its region's sources are the saved values in `uses`, then the arrivals."""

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
    plans: Sequence[Plan | None]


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
    def __init__(
        self,
        context: TracingContext,
        options: CompileOptions,
        sources: dict[Node, Shape | None],
        source_storages: Sequence[Storage | None],
        storages: Sequence[Storage],
        writes: dict[int, Node],
        edges: Sequence[Edge | None],
        outputs: Sequence[Tensor],
        *,
        backward_start: int = 0,
        keep_sources: bool = False,
        spare: Sequence[int] = (),
        replacements: Mapping[Node, Node] | None = None,
        rebuilt: Sequence[Node] = (),
        shortcuts: Shortcuts | None = None,
        runs_whole: bool = True,
    ) -> None:
        """Computes the `storages`. `outputs` are the differentiable fakes, whose gradients go to `edges`.

        `sources` are the inputs with their strides, and `writes` the new values of some, by place.
        `keep_sources` saves them all, so that the forward can be done again eagerly. The rest is
        for a backward: its nodes are those from the age `backward_start` on, it may write over the `spare`
        sources, `replacements` and `rebuilt` are the forward's `Saving`'s, and `shortcuts` the forward's.
        """
        self.context, self.options = context, options
        self._saving = Saving(context, options, is_forward=not backward_start)
        self._is_partitioned, self._is_forward = False, not backward_start
        self._library, self._generated = LibraryAttention(options), GeneratedAttention(options)
        self.sources, self.source_storages, self.storages = sources, source_storages, storages
        self.edges, self.outputs = edges, outputs
        self.roots = [edge for edge in map(edge_of, outputs) if edge is not None]
        self.tangents = [context.input(_dense(output._meta)) for output in outputs]
        self._stops = {edge for edge in edges if edge is not None}
        self._variants: dict[Request, list[Variant]] = {}
        self._may_run_backward = False  # not if the function has itself run it, and freed the graph
        # What an attention's backward reads beyond what eager saves, each after its weights.
        self._statistics: list[tuple[Node, Node]] = []
        self._behind: dict[int, set[int]] = {}
        self._smaller: dict[tuple[SavedState, frozenset[int]], SavedState] = {}
        self._traced: dict[Any, tuple[Grads, list[AutogradNode]]] = {}
        self._backward_writes: dict[Any, dict[Storage, Storage]] = {}  # of each trace

        fallible = (
            [] if backward_start else list(context.build.fallible)
        )  # before a backward adds its own
        nodes = reachable(self.roots, self._stops)
        self._eager_saves = {node: saves for node in nodes if (saves := self._saves_of(node))}
        # By the output that leads to one. Our backward goes only towards inputs, and meets none.
        self.refusals: dict[int, Refusal] = {}
        if any(isinstance(node, Refusal) for node in nodes):
            self.refusals = {
                number: node
                for number, root in enumerate(self.roots)
                for node in reachable([root], self._stops)
                if isinstance(node, Refusal)
            }
        self._keeping = EagerKeeping(context, self.roots, self._stops, self._eager_saves)
        reached = {edge for node in nodes for edge in node.edges}
        # Eager's backward never gets to the others, so it runs none of the nodes behind them.
        self.unreached = [
            place
            for place, edge in enumerate(edges[: len(sources)] if not backward_start else ())
            if edge is not None and edge not in reached and edge not in self.roots
        ]
        # The outputs that feed other outputs.
        self.inner = {n for n, root in enumerate(self.roots) if root in reached}

        values = substituted(
            [*(x.node for x in storages), *writes.values()], replacements or {}, backward_start
        )
        values, writes = values[: len(storages)], dict(zip(writes, values[len(storages) :]))
        overwritten = {node for place, node in enumerate(sources) if place in writes}
        self.expected = self._expected_arrivals(values)
        saved, gradients = self._partition(values, writes, overwritten) if outputs else ([], [])
        if not outputs:
            self._plan_attention([*values, *writes.values()], None)
        seen, stored = [*values, *writes.values(), *gradients], {*saved, *self._saving.rebuilt}
        self._shortcuts = choose_shortcuts(seen, sources, stored, shortcuts or {}, options)
        self.keeps_sources = keep_sources and self._may_run_backward
        if self.keeps_sources:
            saved = list(dict.fromkeys([*saved, *sources]))
        self.saved = self._locate(saved, values, overwritten)
        self._stand_ins = backward_writes.stand_ins(context, source_storages, writes)
        self.saved += [
            SavedValue(x, x.strides, True, place, True) for place, x in self._stand_ins.items()
        ]
        if self._stand_ins:  # the backward was traced before they existed
            self._traced.clear()
        self.recipes: list[Recipe] = []
        if options.lazy_outputs and self._is_forward:
            needed = {kept.place for kept in self.saved if not kept.is_source}
            self.recipes = defer_results(
                context, options, sources, overwritten, storages, needed, values, self._shortcuts
            )
        self.saved_outputs = [(n, k.place) for n, k in enumerate(self.saved) if not k.is_source]
        self.saved_beyond_eager = [n for n, k in enumerate(self.saved) if not k.eager_saves_it]
        self.initial_state = SavedState(tuple(range(len(self.saved))))
        is_divisible = bool(self.saved) and not self.keeps_sources
        self.watches_outputs = is_divisible and 1 < len(outputs) <= MOST_WATCHED
        # On a GPU a bad index is found only later, so nothing there can wait for the checks.
        self.checks_first = bool(writes) and context.device is CPU and options.backend != "triton"
        self.checks_first &= not context.calls_custom_ops  # one may raise at any time
        computed = [] if self.checks_first else [*values, *writes.values()]
        values += extra_checks(context.build, fallible, computed)
        if backward_start:
            graph = backward_graph(
                sources, values, rebuilt, backward_start, self._shortcuts, writes
            )
        else:
            graph = self._saving.forward_graph(sources, values, writes, self._shortcuts)
        self.graph = context.placed(graph, storages)
        self.graph.notes = self._saving.notes
        self.graph.spare = [self.graph.inputs[place] for place in spare]
        self._is_partitioned = True
        # Planning adds guards, which the caller is about to collect.
        if options.target is None and runs_whole:
            _ = self.plan

    @cached_property
    def plan(self) -> Plan:
        """Most reports plan the graph in their own way, and never ask for this."""
        return compile_graph(self.graph, self.options)

    def host_waits(self) -> int:
        """A run waits for the GPU only to fetch its results, and changed inputs, that are the CPU's."""
        if self.context.device is CPU:
            return 0
        fetched = [*self.storages, *(self.source_storages[place] for place in self.graph.writes)]
        return sum(x is not None and self.context.home_of(x) is CPU for x in fetched)

    def is_private(self, place: int) -> bool:
        """Whether the saved value is no source and no output, so that only the node holds it."""
        kept = self.saved[place]
        return not kept.is_source and kept.place >= len(self.storages)

    def peak_bytes(self, variant: Variant | None, symbols: dict[str, Any]) -> int:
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

    def _partition(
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
        targets = tuple(place for place, edge in enumerate(self.edges) if edge is not None)
        count = len(self.outputs)

        def attempt(arrived: tuple[bool, ...]) -> list[Node] | None:
            try:
                grads, _ = self._trace(arrived, targets, (), None)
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
        """Saved values that are neither sources nor outputs are added to `values`."""
        sources = {
            node: place for place, node in enumerate(self.sources) if node not in overwritten
        }
        outputs = {_before_reshapes(node): place for place, node in enumerate(values)}
        kept, read_for = [], self._keeping.read_for({*saved, *self.sources})
        for node in saved:
            if node in sources:
                place = sources[node]
                watched = self._keeping.covers(self.source_storages[place], read_for[node])
                kept.append(SavedValue(node, self.sources[node], True, place, watched))
            elif node in outputs:
                watched = self._keeping.covers(self.storages[outputs[node]], read_for[node])
                kept.append(SavedValue(node, None, False, outputs[node], watched))
            else:
                kept.append(SavedValue(node, None, False, len(values), True))
                values.append(node)
        return kept

    def _trace(
        self,
        arrived: tuple[bool, ...],
        targets: tuple[int, ...],
        barriers: tuple[int, ...],
        differentiable: tuple[bool, ...] | None,
    ) -> tuple[Grads, list[AutogradNode]]:
        key = arrived, targets, barriers, differentiable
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

    def variant(self, request: Request, symbols: dict[str, Any]) -> Variant:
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
                self._trace(*request[1:5])
            except (RuntimeError, NeedsRealBackward):
                return False
        return True

    def new_variant(self, request: Request, symbols: dict[str, Any]) -> Variant:
        with COMPILING, collector_paused(), self.context.sizes.resumed(list(symbols.values())):
            return self._compile_variant(request)

    def _compile_variant(self, request: Request) -> Variant:
        saved_state = request.saved_state
        grads, ran = self._trace(*request[1:5])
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
        region = Region(
            self.context,
            self.options,
            sources,
            [None] * len(uses) + arrivals,
            storages,
            {uses.index(place): value for place, value in changed.items()},
            edges,
            outputs,
            backward_start=backward_start,
            replacements=replacements,
            rebuilt=self._saving.rebuilt,
            shortcuts=self._shortcuts,
            spare=[slot for slot, place in enumerate(uses) if self.is_private(place)],
            runs_whole=not request.later,
        )
        unpacked = {value.viewed() for node in ran for value, _ in self._eager_saves.get(node, ())}
        checks = sorted({at_hand[node] for node in unpacked if node in at_hand}.difference(uses))
        sizes, state_after = self.context.sizes, self._after(saved_state, ran)
        parts, plans = None, []
        if request.later:
            parts = self.split(region, dict(zip(request.targets, grads)), uses, request.later)
            plans = [compile_graph(x, self.options) if x.results() else None for x in parts[:2]]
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
        kept = [self.saved[place] for place in uses]
        weights = [slot for slot, k in enumerate(kept) if k.is_source and k.place in later]
        return split_graph(backward.graph, urgent, weights, self.options)

    def _changed_by(self, request: Request) -> dict[int, Node]:
        """The saved values that this backward writes to and the caller can see, with their new ones."""
        copies, changed = self._backward_writes[request[1:5]], {}
        for place in request.saved_state.available if copies else ():
            kept = self.saved[place]
            seen = self.source_storages if kept.is_source else self.storages
            if not self.is_private(place) and (storage := seen[kept.place]) in copies:
                value = copies[storage].node
                changed[place] = self.context.build(P.Reshape, [value], kept.node.shape)
        return changed

    def _is_freed_by_backward(self, node: AutogradNode) -> bool:
        return node in self._eager_saves or (
            isinstance(node, FormulaNode) and bool(node.constants) and node.saves_a_number()
        )

    def _after(self, saved_state: SavedState, ran: list[AutogradNode]) -> SavedState:
        """Keep only what the nodes that eager would not have freed could still need."""
        return self._left(
            saved_state, saved_state.released.union(filter(self._is_freed_by_backward, ran))
        )

    def without(self, saved_state: SavedState, dropped: frozenset[int]) -> SavedState:
        """What is left of a stock once no gradient can arrive for these outputs."""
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
