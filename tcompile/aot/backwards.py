"""Compiles a region's backward passes, each when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..autograd._internal import (
    Grads,
    edge_of,
    graph_freed,
)
from ..codegen.backends import compile_graph
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.graph import Node, ancestors
from ..passes.sums import peaks_of_repeated_sums
from ..runtime import events
from ..runtime.collector import collector_paused
from ..runtime.locks import COMPILING
from ..runtime.plan import Executable, Symbols
from .history import EngineRun, NeedsRealBackward
from .partition.cut import peaks_of_repeated_products
from .partition.losses import substituted
from .partition.split import Parts, split_graph
from .region import Boundary, FromForward, Region
from .saved_states import SavedState, SavedStates


class Request(NamedTuple):
    """What one backward pass asks of a region. Each distinct request gets a `Variant`."""

    saved_state: SavedState
    arrived: tuple[bool, ...]  # for each output
    targets: tuple[int, ...]  # places in the region's edges, followed by its outputs
    barriers: tuple[int, ...] = ()  # outputs whose gradients are already complete
    differentiable: tuple[bool, ...] | None = None  # with create_graph, which arrivals require grad
    later: tuple[int, ...] = ()  # for `split_backward`, the targets that can wait

    @property
    def engine_run(self) -> EngineRun:
        return EngineRun(self.arrived, self.targets, self.barriers, self.differentiable)


@dataclass(eq=False)
class Variant:
    """One compiled backward. It takes the saved values in `uses`, then the gradients that arrived."""

    request: Request
    region: Region
    backwards: Backwards  # of `region`, for a higher derivative
    gradients: Grads  # fakes, for each target
    uses: list[int]
    only_checked: list[int]  # other saved values that must not have been changed in place
    state_after: SavedState
    guards: list[str]  # on sizes, that compiling it added
    holds: Callable[..., bool]  # tests those
    # For a split backward, the region's graph in two parts. One that does nothing has no plan.
    parts: Parts | None
    plans: Sequence[Executable | None]


class Backwards:
    """The backward passes through a region that has been partitioned."""

    def __init__(self, region: Region) -> None:
        self.region, self.states = region, SavedStates(region)
        self._variants: dict[Request, list[Variant]] = {}

    def variant(self, request: Request, symbols: Symbols) -> Variant:
        """The backward for this request and these sizes. It is compiled on first use."""
        with COMPILING:
            known = self._variants.setdefault(request, [])
            for variant in known:
                if variant.holds(**symbols):
                    return variant
            with events.span("backward", forward=self.region) as facts:
                known.append(self.new_variant(request, symbols))
                facts["region"], facts["variant"] = known[-1].region, known[-1]
            return known[-1]

    def has_backward(self, request: Request) -> bool:
        """Whether eager's would run. Not so if the function has itself run it, and freed the graph."""
        sizes = self.region.context.sizes
        with COMPILING, sizes.resumed(list(sizes.values.values())):
            try:
                self.region.history.trace(request.engine_run)
            except (RuntimeError, NeedsRealBackward):
                return False
        return True

    def new_variant(self, request: Request, symbols: Symbols) -> Variant:
        with (
            COMPILING,
            collector_paused(),
            self.region.context.sizes.resumed(list(symbols.values())),
        ):
            return self._compile_variant(request)

    def _compile_variant(self, request: Request) -> Variant:
        """Trace the backward for a request, and compile it."""
        forward, saved_state = self.region, request.saved_state
        grads, ran = forward.history.trace(request.engine_run)
        if not saved_state.released.isdisjoint(ran):
            raise graph_freed()
        at_hand = {forward.saved[place].node: place for place in saved_state.available}
        region, uses = self._backward_region(request, grads, at_hand)
        region.partition()
        parts, plans = None, []
        if request.later:
            by_target = dict(zip(request.targets, grads))
            parts = split_backward_graph(forward, region, by_target, uses, request.later)
            graphs = parts.first, parts.second
            plans = [compile_graph(x, forward.options) if x.results() else None for x in graphs]
        else:
            region.compile()

        eager_saves = forward.history.eager_saves
        unpacked = {value.viewed() for node in ran for value, _ in eager_saves.get(node, ())}
        checked = {at_hand[node] for node in unpacked if node in at_hand}
        return Variant(
            request=request,
            region=region,
            backwards=Backwards(region),
            gradients=grads,
            uses=uses,
            only_checked=sorted(checked.difference(uses)),
            state_after=self.states.after(saved_state, ran),
            guards=list(forward.context.sizes.guards),
            holds=forward.context.sizes.checker(),
            parts=parts,
            plans=plans,
        )

    def _backward_region(
        self, request: Request, grads: Grads, at_hand: Mapping[Node, int]
    ) -> tuple[Region, list[int]]:
        """The region that computes the gradients, and the places of the saved values that it reads."""
        forward, history = self.region, self.region.history
        tangents = [tangent for tangent, here in zip(history.tangents, request.arrived) if here]
        arrivals = [tangent._storage for tangent in tangents]
        storages = list(
            dict.fromkeys(g._storage for g in grads if g is not None and g._storage not in arrivals)
        )
        outputs = list(
            {id(g): g for g in grads if g is not None and g._requires_grad and g._grad_fn}.values()
        )
        values = [storage.node for storage in storages]
        backward_start = min(tangent._storage.node.age for tangent in history.tangents)
        replacements: Mapping[Node, Node] = {}
        # A gradient that will be differentiated keeps its plain definition.
        if request.differentiable is None:
            forward.library_attention.take_backward(values)
            forward.generated_attention.take_backward(values, backward_start)
            replacements = forward.saving.replacements
        changed = self._changed_by(request)
        results = substituted([*values, *changed.values()], replacements, backward_start)
        uses = self._uses(request, ancestors(results, at_hand), at_hand, changed, bool(outputs))

        sources = {forward.saved[place].node: forward.saved[place].strides for place in uses}
        sources |= {tangent._storage.node: tangent._meta.strides for tangent in tangents}
        # Like eager's, the graph of a gradient leads back to the forward's outputs and inputs.
        edges = [*forward.edges, *history.roots, *map(edge_of, tangents)] if outputs else []
        boundary = Boundary(
            sources=sources,
            source_storages=[None] * len(uses) + arrivals,
            storages=storages,
            writes={uses.index(place): value for place, value in changed.items()},
            edges=edges,
            outputs=outputs,
        )
        spare = [slot for slot, place in enumerate(uses) if forward.is_private(place)]
        from_forward = FromForward(
            backward_start, spare, replacements, forward.saving.rebuilt, forward.shortcuts
        )
        return Region(forward.context, forward.options, boundary, from_forward), uses

    def _uses(
        self,
        request: Request,
        needed: Sequence[Node],
        at_hand: Mapping[Node, int],
        changed: Collection[int],
        is_differentiable: bool,
    ) -> list[int]:
        """The places of the saved values that a backward takes, if it has these `needed` nodes."""
        uses = [at_hand[node] for node in needed if node in at_hand]
        uses += [place for place in changed if place not in uses]
        # A higher derivative may need all that was saved for the outputs that arrived.
        if is_differentiable:
            absent = frozenset(n for n, here in enumerate(request.arrived) if not here)
            uses = sorted({*uses, *self.states.without(request.saved_state, absent).available})
        computed = [node for node in needed if node not in at_hand]
        peaks = peaks_of_repeated_products(computed)
        peaks |= peaks_of_repeated_sums(computed, self.region.options)
        return [place for place in uses if self.region.saved[place].node not in peaks]

    def _changed_by(self, request: Request) -> dict[int, Node]:
        """The saved values that this backward writes to and the caller can see, with their new ones."""
        forward = self.region
        copies, changed = forward.history.backward_writes[request.engine_run], {}
        if not copies:
            return {}
        for place in request.saved_state.available:
            saved = forward.saved[place]
            seen = forward.source_storages if saved.is_source else forward.storages
            if not forward.is_private(place) and (storage := seen[saved.place]) in copies:
                value = copies[storage].node
                changed[place] = forward.context.build(P.Reshape, [value], saved.node.shape)
        return changed


def split_backward_graph(
    forward: Region,
    backward: Region,
    grads: Mapping[int, Tensor | None],
    uses: Sequence[int],
    later: Collection[int],
) -> Parts:
    """A backward's graph in two parts. `grads` are by their targets, of which `later` can wait."""
    now = {g._storage for place, g in grads.items() if g is not None and place not in later}
    urgent = {number for number, storage in enumerate(backward.storages) if storage in now}
    saved = [forward.saved[place] for place in uses]
    weights = [slot for slot, x in enumerate(saved) if x.is_source and x.place in later]
    return split_graph(backward.graph, urgent, weights, forward.options)
