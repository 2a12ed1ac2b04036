"""Running a region, and the one autograd node that a compiled call leaves behind."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..autograd._internal import (
    Edge,
    Grads,
    Hooks,
    Node,
    changed_in_place,
    edge_of,
    graph_freed,
    is_transformed,
    on_plain_gradients,
    pack,
    reachable,
)
from ..core.state import running_backward, state
from ..core.storage import LazyStorage, Storage, Versioned
from ..core.tensor import Tensor, make_tensor
from ..core.transfer import laid_out
from ..ir.layout import CPU, Device, Meta, make_meta, memory_order
from ..ir.sym import SymInt, concrete
from ..runtime.devices import copied, home_of
from ..runtime.plan import BoundPlan, Symbols
from .lazy import Recipe
from .region import NeedsRealBackward, Region, Request, SavedState, Variant
from .split import BoundParts, SecondPart

# A value in memory: its owner and address and, if users can reach it, what counts its
# writes and that count.
BufferRef = tuple[Any, int, Versioned | None, int]


_NONE_YET = frozenset[int]()
_OWNER, _ADDRESS = operator.itemgetter(0), operator.itemgetter(1)


def buffer_of(tensor: Tensor) -> BufferRef:
    storage = tensor._storage
    address = storage._address or storage.address()
    if tensor._offset:
        address += tensor._offset * tensor._meta.dtype.itemsize
    counter = tensor._counter or storage
    return storage.owner, address, counter, counter.version


def _whereabouts(held: BufferRef) -> tuple[int, int]:
    """The id of its storage, and its address."""
    return id(held[2] and held[2].storage), held[1]


def copy_of(address: int, meta: Meta) -> BufferRef:
    block = copied(meta.device, meta.device, address, meta.span() * meta.dtype.itemsize)
    return block, block.address, None, 0


def in_layout(tensor: Tensor, meta: Meta) -> Tensor:
    """The same values, with the strides of `meta`, which must be dense."""
    return tensor._copy_in_order(memory_order(meta.shape, [meta]))


class GeneralPath(NamedTuple):
    """For a region with traced Functions, whose backward may turn out not to be the traced one."""

    is_needed: Callable[[], bool]
    run: Callable[..., Grads]  # a node calls it with itself, its gradients, targets and `complete`


def _refuse_changed_backward(*request: Any) -> Grads:
    raise RuntimeError(
        "a higher derivative of a compiled function needs a Function's backward that differs from "
        "the traced one. Set tcompile.config.capture_autograd_function = False."
    )


def _tell_of_missing_output(hooks: Hooks, number: int) -> None:
    for hook in list(hooks.on_output.get(number, {}).values()):
        if getattr(hook, "counts_outputs", False):  # it waits for all that reach this node
            hook(None)


class BoundRegion:
    """A region with numbers in place of its symbols."""

    def __init__(self, region: Region, symbols: Symbols) -> None:
        self.region, self.symbols = region, symbols
        # A report plans the graph in its own way, and runs nothing.
        self.plan: Any = None if region.options.target else region.plan.bind(symbols)
        if region.options.allocate_result is not None and isinstance(self.plan, BoundPlan):
            self.plan.allocate_results(len(region.storages), region.options.allocate_result)
        self.metas = [self.meta(output._meta) for output in region.outputs]
        self.tangent_metas = [self.meta(tangent._meta) for tangent in region.tangents]
        self.variants: dict[tuple[Any, ...], BoundVariant] = {}  # by the fields of a Request

    def meta(self, meta: Meta) -> Meta:
        if SymInt not in map(type, meta.shape + meta.strides):
            return meta
        shape, strides = concrete((meta.shape, meta.strides), self.symbols)
        return make_meta(shape, strides, meta.dtype, meta.device)

    def saved_meta(self, place: int, device: Device = CPU) -> Meta:
        node, strides = self.region.saved[place][:2]
        return self.meta(make_meta(node.shape, strides, node.dtype, device))

    def variant(self, request: tuple[Any, ...]) -> BoundVariant:
        variant = self.region.variant(Request(*request), self.symbols)
        return self.variants.setdefault(request, BoundVariant(variant, self))

    def run(
        self, sources: list[BufferRef], storages: Sequence[Storage], edges: Sequence[Edge | None]
    ) -> CompiledNode | None:
        """Fill the storages. Empties `sources`, so that each can go after its last use."""
        kept = self.region.saved
        held: list[Any] = [sources[k.place] if k.is_source else None for k in kept] if kept else []
        pointers, owners = list(map(_ADDRESS, sources)), list(map(_OWNER, sources))
        recipes = self.region.recipes
        lazy = [LazyResult(recipe, self, sources) for recipe in recipes] if recipes else ()
        sources.clear()
        blocks = self.plan.run(pointers, owners)
        for storage, block in zip(storages, blocks):
            storage.owner, storage._address = block, block.address
        for result in lazy:
            result.wait(blocks, storages)
        if not self.metas:
            return None
        for place, index in self.region.saved_outputs:
            held[place] = _output(blocks, storages, index)
        node = CompiledNode(self, edges, held)
        for place in self.region.saved_beyond_eager:
            _add_reader(node, held[place][2])
        if state.saved_hooks is not None:
            node.pack_all()
        return node


def _output(blocks: Sequence[Any], storages: Sequence[Storage], index: int) -> BufferRef:
    seen = storages[index] if index < len(storages) else None
    return blocks[index], blocks[index].address, seen, seen.version if seen else 0


def _add_reader(reader: CompiledNode | LazyResult, counter: Versioned | None) -> None:
    """Have the reader copy a value before users change it."""
    if counter is not None:
        counter.storage.add_reader(reader)


class LazyResult:
    """What one call keeps in place of a result. Calling it computes the result."""

    def __init__(self, recipe: Recipe, bound: BoundRegion, sources: Sequence[BufferRef]) -> None:
        self._recipe, self._bound = recipe, bound
        self.buffers: list[Any] = [sources[x.place] if x.is_source else None for x in recipe.needs]

    def wait(self, blocks: Sequence[Any], storages: Sequence[Storage]) -> None:
        """Takes the rest of what it needs from the forward's outputs."""
        for place, need in enumerate(self._recipe.needs):
            if not need.is_source:
                self.buffers[place] = _output(blocks, storages, need.place)
        for held in list(self.buffers):
            _add_reader(self, held[2])
        LazyStorage.defer(storages[self._recipe.number], self)

    def meta(self, place: int) -> Meta:
        node, strides = self._recipe.needs[place][:2]
        device = home_of(self.buffers[place][0])
        return self._bound.meta(make_meta(node.shape, strides, node.dtype, device))

    def keep_values_of(self, storage: Storage) -> None:
        for place, held in enumerate(self.buffers):
            if held[2] is not None and held[2].storage is storage:
                self.buffers[place] = copy_of(held[1], self.meta(place))

    def __call__(self) -> Any:
        plan = self._recipe.bind(self._bound.symbols)
        return plan.run(list(map(_ADDRESS, self.buffers)), list(map(_OWNER, self.buffers)))[0]


class BoundVariant:
    def __init__(self, variant: Variant, forward: BoundRegion) -> None:
        self.variant, region, symbols = variant, variant.region, forward.symbols
        if variant.parts is None:
            self.bound = BoundRegion(region, symbols)
        else:
            self.parts = BoundParts(variant, forward.region.saved_beyond_eager, symbols)
        memory = [*region.storages, *region.source_storages[len(variant.uses) :]]
        places = {storage: place for place, storage in reversed(list(enumerate(memory)))}
        numbers = {id(output): number for number, output in enumerate(region.outputs)}
        # For each target: its memory, metadata, offset, and which output of a new node it is.
        self.gradients = [
            None
            if g is None
            else (
                places[g._storage],
                forward.meta(g._meta),
                concrete(g._offset, symbols),
                numbers.get(id(g)),
            )
            for g in variant.gradients
        ]

    def results(self, storages: list[Storage], arrivals: list[Tensor], node: Node | None) -> Grads:
        """For each target, its gradient. `node` is their history, under create_graph."""
        results: Grads = []
        for gradient in self.gradients:
            if gradient is None:
                results.append(None)
                continue
            memory, meta, offset, number = gradient
            arrival = None if memory < len(storages) else arrivals[memory - len(storages)]
            if arrival is None:
                result = make_tensor(meta, storages[memory], offset)
            else:
                result = make_tensor(meta, arrival._storage, arrival._offset + offset)
                result._counter = arrival._counter
            if number is not None:
                result._grad_fn, result._output_nr, result._requires_grad = node, number, True
            elif arrival is not None and arrival._requires_grad and meta is arrival._meta:
                result = arrival
            results.append(result)
        return results


class OutputNumber(int):
    """An output's number, which its tensor and every edge to it hold. So once it goes, no gradient
    can arrive there."""

    node: weakref.ref[CompiledNode]

    def __del__(self) -> None:
        node = self.node()
        if node is not None and node.saved_state.available:
            node.drop_output(int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class CompiledNode(Node):
    __slots__ = (
        "bound",
        "buffers",
        "packed",
        "lent",
        "saved_state",
        "general",
        "complete",
        "dropped",
    )
    lent: dict[int, tuple[int, int]]  # for each packed value, the id of its storage and its address

    def __init__(
        self, bound: BoundRegion, edges: Sequence[Edge | None], held: list[BufferRef | None]
    ) -> None:
        Node.__init__(self, edges, bound.metas)
        self.bound = bound
        self.buffers = held
        self.packed: dict[int, Callable[[], Tensor]] | None = None
        self.saved_state: SavedState = bound.region.initial_state
        self.general: GeneralPath | None = None
        self.complete: tuple[int, ...] = ()  # inner outputs whose gradients `arrive` has finished
        self.dropped: frozenset[int] | None = _NONE_YET  # outputs; None once a backward has run

    def name(self) -> str:
        return "CompiledBackward"

    def is_self_contained(self) -> bool:
        return self.packed is None and self.general is None

    def output_number(self, number: int) -> int:
        watched = OutputNumber(number)
        watched.node = weakref.ref(self)
        return watched

    def drop_output(self, number: int) -> None:
        """Let go of what was saved for it alone."""
        if self.dropped is not None and len(self.dropped) + 1 < len(self.metas):
            self.dropped |= {number}
            saved_state = self.bound.region.without(self.saved_state, self.dropped)
            if saved_state is not self.saved_state:
                self._release_all_but(saved_state)

    def tensor(self, place: int) -> Tensor:
        """A saved value."""
        owner, address, counter, _ = self._fetch(place)
        meta = self.bound.saved_meta(place, home_of(owner))
        if counter is None:
            return make_tensor(meta, Storage(owner, address))
        storage = counter.storage
        tensor = make_tensor(meta, storage, (address - storage.address()) // meta.dtype.itemsize)
        tensor._counter = None if isinstance(counter, Storage) else counter
        return tensor

    def pack_all(self) -> None:
        """Hand the saved values to the hooks. Writes must still be heard of, with nothing held."""
        self.packed = {place: pack(self.tensor(place)) for place in range(len(self.buffers))}
        self.lent = {n: _whereabouts(x) for n, x in enumerate(self.buffers) if x is not None}
        self.buffers = [None] * len(self.buffers)

    def keep_values_of(self, storage: Storage) -> None:
        """Eager would not have saved this memory, so a write to it must not reach the backward."""
        if not self.saved_state.available and self.general is None:  # as at the optimizer's step
            return
        for place in self.bound.region.saved_beyond_eager:
            held = self.buffers[place]
            if held is not None:
                owner, address = _whereabouts(held)
            elif self.packed and place in self.packed:
                owner, address = self.lent[place]
            else:
                continue
            if owner == id(storage):
                meta = self.bound.saved_meta(place, home_of(storage.owner))
                self.buffers[place] = copy_of(address, meta)

    def _fetch(self, place: int) -> BufferRef:
        held = self.buffers[place]
        if held is None:
            if not self.packed or place not in self.packed:
                raise graph_freed()
            tensor = self.packed[place]()
            meta = self.bound.saved_meta(place, tensor.device)
            if tensor.shape != meta.shape or tensor.dtype is not meta.dtype:
                raise RuntimeError(
                    f"an unpack hook returned a {tensor._meta} tensor for a {meta} one"
                )
            if tensor._meta is meta:
                return buffer_of(tensor)
            block = laid_out(tensor, meta)
            return block, block.address, None, 0
        if held[2] is not None and held[2].version != held[3]:
            raise changed_in_place(self.bound.saved_meta(place), "a compiled function's backward")
        return held

    def arrive(self, grads: Grads, captured: Iterable[int]) -> None:
        """A gradient that is watched at an output must include what later outputs send to it."""
        region, self.complete = self.bound.region, ()
        if self.hooks is None and not (region.inner and captured):
            return
        hooks, this = self.hooks or Hooks(), running_backward()
        wanted = {place for place, flag in enumerate(this.schedule[self]) if flag}
        wanted.update(len(self.edges) + number for number in captured)
        # Eager runs a hook if backward gets to its node, and has not pruned that.
        arrived = [root for root, grad in zip(region.roots, grads) if grad is not None]
        reached = reachable(arrived) if len(grads) > 1 else [region.roots[0][0]]
        results = {}
        watched = {*captured, *hooks.watched_outputs()}
        for number in sorted(watched, key=lambda n: -region.roots[n][0].sequence):
            continues = not (this.is_selective and wanted.isdisjoint(region.behind(number)))
            if region.roots[number][0] not in reached or not (continues or number in captured):
                _tell_of_missing_output(hooks, number)
                continue
            before = grads[number] = self._completed(grads, number)
            grads[number] = hooks.run_on_output(number, before)
            results[number] = before if continues else grads[number]
        # What `grad` returns for an output has been through its hooks only if backward ends there.
        this.before_hooks.update(results)
        if True not in this.schedule[self]:
            grads[:] = [results.get(number, grad) for number, grad in enumerate(grads)]

    def _completed(self, grads: Grads, number: int) -> Tensor | None:
        own = grads[number]
        if number not in self.bound.region.inner:
            return own
        self.complete += (number,)
        others = [None if n == number else grad for n, grad in enumerate(grads)]
        if all(grad is None for grad in others):
            return own
        sent = self.sent_to(number, others)
        return own if sent is None else sent if own is None else own + sent

    def sent_to(self, number: int, grads: Grads) -> Tensor | None:
        """The gradient that one output gets from the others. Nothing is freed."""
        return self._differentiate(grads, (len(self.edges) + number,), keep=True)[0]

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Any]:
        for number, refusal in self.bound.region.refusals.items():
            if grads[number] is not None and not running_backward().is_selective:
                refusal.backward(grads, wanted, keep)
        targets = tuple(itertools.compress(range(len(wanted)), wanted))
        if len(targets) == len(wanted):
            return self._differentiate(grads, targets, keep)
        results: Grads = [None] * len(wanted)
        if not targets:
            return results
        for place, grad in zip(targets, self._differentiate(grads, targets, keep)):
            results[place] = grad
        return results

    def split(
        self, grads: Grads, now: Sequence[bool], later: Sequence[bool]
    ) -> tuple[Sequence[Any], SecondPart | None]:
        results: Grads = [None] * len(now)
        if all(grad is None for grad in grads):
            return results, None
        waiting = tuple(itertools.compress(range(len(later)), later))
        targets = tuple([place for place in range(len(now)) if now[place] or later[place]])
        try:
            chosen, arrivals, sources = self._begin(grads, targets, False, waiting)
        except NeedsRealBackward:
            return self.backward(grads, [a or b for a, b in zip(now, later)], False), None
        storages = [Storage(None) for _ in chosen.variant.region.storages]
        held = chosen.parts.run_first(sources, storages)
        postponed: Grads = [None] * len(now)
        for place, grad in zip(targets, chosen.results(storages, arrivals, None)):
            is_late = grad is not None and grad._storage.owner is None
            (postponed if is_late else results)[place] = grad
        if chosen.parts.second is None:
            return results, None
        return results, SecondPart(chosen.parts, held, storages, postponed)

    def _begin(
        self, grads: Grads, targets: tuple[int, ...], keep: bool, later: tuple[int, ...]
    ) -> tuple[BoundVariant, list[Tensor], list[BufferRef]]:
        """The backward for these gradients, those that arrived, and all its sources."""
        # From here on the stock is in use, and a higher derivative may send to any output.
        self.dropped = None
        arrivals, arrived = [], []
        for grad, meta in zip(grads, self.bound.tangent_metas):
            arrived.append(grad is not None)
            if grad is not None:
                arrivals.append(grad if grad._meta is meta else in_layout(grad, meta))
        differentiable = tuple([g._is_tracked for g in arrivals]) if state.grad_enabled else None
        request = self.saved_state, tuple(arrived), targets, self.complete, differentiable, later
        if self.general is not None and self.general.is_needed():
            raise NeedsRealBackward
        chosen = self.bound.variants.get(request) or self.bound.variant(request)
        variant = chosen.variant
        for place in variant.only_checked:
            self._fetch(place)
        sources = [*map(self._fetch, variant.uses), *map(buffer_of, arrivals)]
        for slot in variant.region.graph.writes:  # by the user's kernels
            if (counter := sources[slot][2]) is not None:
                counter.storage.before_write()
        if not keep:
            self._release_all_but(variant.state_after)
        return chosen, arrivals, sources

    def _differentiate(self, grads: Grads, targets: tuple[int, ...], keep: bool) -> Grads:
        if state.transforms is not None and is_transformed(grads):
            return on_plain_gradients(lambda g, k: self._differentiate(g, targets, k), grads, keep)
        try:
            chosen, arrivals, sources = self._begin(grads, targets, keep, ())
        except NeedsRealBackward:
            assert self.general is not None
            return self.general.run(self, grads, targets, self.complete)
        variant = chosen.variant
        storages = [Storage(None) for _ in variant.region.storages]
        edges: Sequence[Edge | None] = ()
        if variant.region.outputs:
            own = [(self, number) for number in range(len(grads))]
            edges = [*self.edges, *own, *map(edge_of, arrivals)]
        node = chosen.bound.run(sources, storages, edges)
        if node is not None and self.general is not None:
            node.general = GeneralPath(self.general.is_needed, _refuse_changed_backward)
        return chosen.results(storages, arrivals, node)

    def _release_all_but(self, saved_state: SavedState) -> None:
        self.saved_state = saved_state
        if self.general is not None and not saved_state.released:
            return  # the general path needs the inputs for as long as eager could run again
        held, self.buffers = self.buffers, [None] * len(self.buffers)
        for place in saved_state.available:
            self.buffers[place] = held[place]
        if self.packed:
            self.packed = {place: self.packed[place] for place in saved_state.available}
