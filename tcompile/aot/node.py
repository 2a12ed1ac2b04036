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
from ..runtime.memory import Buffer
from ..runtime.plan import Symbols, bind_plan
from .backwards import Backwards, Request, Variant
from .history import NeedsRealBackward
from .lazy import LazyComputation
from .saved_states import SavedState
from .split import BoundParts, SecondPart

# Where a value is: (owner, address, counter, version). The owner keeps its memory alive. If users
# can reach that, `counter` counts their writes, and `version` is its count so far. It is a plain
# tuple because every call makes one for each input.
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


def _identity(buffer: BufferRef) -> tuple[int, int]:
    """The id of its storage, and its address. Neither keeps the memory alive."""
    _, address, counter, _ = buffer
    return id(counter and counter.storage), address


def copy_of(address: int, meta: Meta) -> BufferRef:
    block = copied(meta.device, meta.device, address, meta.span_bytes())
    return block, block.address, None, 0


def in_layout(tensor: Tensor, meta: Meta) -> Tensor:
    """The same values, with the strides of `meta`, which must be dense."""
    return tensor._copy_in_order(memory_order(meta.shape, [meta]))


class GeneralPath(NamedTuple):
    """How to differentiate a call eagerly, where a traced Function's backward turns out to differ."""

    is_needed: Callable[[], bool]
    run: Callable[..., Grads]  # a node calls it with itself, its gradients, targets and `complete`


def _refuse_changed_backward(*request: object) -> Grads:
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

    def __init__(self, backwards: Backwards, symbols: Symbols) -> None:
        region = self.region = backwards.region
        self.backwards, self.symbols = backwards, symbols
        # A report plans the graph in its own way, and runs nothing.
        if region.options.target is None:
            results, allocate = len(region.storages), region.options.allocate_result
            self.plan = bind_plan(region.executable, symbols, results, allocate)
        self.metas = [self.meta(output._meta) for output in region.outputs]
        self.tangent_metas = [self.meta(tangent._meta) for tangent in region.history.tangents]
        self.variants: dict[tuple[Any, ...], BoundVariant] = {}  # by the fields of a Request

    def meta(self, meta: Meta) -> Meta:
        if SymInt not in map(type, meta.shape + meta.strides):
            return meta
        shape, strides = concrete((meta.shape, meta.strides), self.symbols)
        return make_meta(shape, strides, meta.dtype, meta.device)

    def saved_meta(self, place: int, device: Device = CPU) -> Meta:
        saved = self.region.saved[place]
        return self.meta(make_meta(saved.node.shape, saved.strides, saved.node.dtype, device))

    def variant(self, request: tuple[Any, ...]) -> BoundVariant:
        variant = self.backwards.variant(Request(*request), self.symbols)
        return self.variants.setdefault(request, BoundVariant(variant, self))

    def run(
        self, sources: list[BufferRef], storages: Sequence[Storage], edges: Sequence[Edge | None]
    ) -> CompiledNode | None:
        """Fill the storages, and give the call's autograd node if any output is differentiable.

        It empties `sources`, so that each can be freed after its last use.
        """
        saved = self.region.saved
        held: list[Any] = (
            [sources[x.place] if x.is_source else None for x in saved] if saved else []
        )
        pointers, owners = list(map(_ADDRESS, sources)), list(map(_OWNER, sources))
        computations = self.region.lazy_computations
        lazy = [LazyResult(each, self, sources) for each in computations] if computations else ()
        sources.clear()
        blocks = self.plan.run(pointers, owners)
        for storage, block in zip(storages, blocks):
            storage.owner, storage._address = block, block.address
        for result in lazy:
            result.defer(blocks, storages)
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


def _output(blocks: Sequence[Buffer], storages: Sequence[Storage], index: int) -> BufferRef:
    seen = storages[index] if index < len(storages) else None
    return blocks[index], blocks[index].address, seen, seen.version if seen else 0


def _add_reader(reader: CompiledNode | LazyResult, counter: Versioned | None) -> None:
    """Have the reader copy a value before users change it."""
    if counter is not None:
        counter.storage.add_reader(reader)


class LazyResult:
    """A result that has not been computed yet, with the values that it needs. Call it to compute it."""

    def __init__(
        self, computation: LazyComputation, bound: BoundRegion, sources: Sequence[BufferRef]
    ) -> None:
        self._computation, self._bound = computation, bound
        self.buffers: list[Any] = [
            sources[x.place] if x.is_source else None for x in computation.needs
        ]

    def defer(self, blocks: Sequence[Buffer], storages: Sequence[Storage]) -> None:
        """Take the rest of what it needs from the forward's outputs, and stand in for its storage."""
        for place, need in enumerate(self._computation.needs):
            if not need.is_source:
                self.buffers[place] = _output(blocks, storages, need.place)
        for _, _, counter, _ in list(self.buffers):
            _add_reader(self, counter)
        LazyStorage.defer(storages[self._computation.number], self)

    def meta(self, place: int) -> Meta:
        need, device = self._computation.needs[place], home_of(_OWNER(self.buffers[place]))
        return self._bound.meta(make_meta(need.node.shape, need.strides, need.node.dtype, device))

    def keep_values_of(self, storage: Storage) -> None:
        for place, (_, address, counter, _) in enumerate(self.buffers):
            if counter is not None and counter.storage is storage:
                self.buffers[place] = copy_of(address, self.meta(place))

    def __call__(self) -> Buffer:
        plan = self._computation.bind(self._bound.symbols)
        return plan.run(list(map(_ADDRESS, self.buffers)), list(map(_OWNER, self.buffers)))[0]


class BoundVariant:
    """A compiled backward with numbers in place of its symbols."""

    def __init__(self, variant: Variant, forward: BoundRegion) -> None:
        self.variant, region, symbols = variant, variant.region, forward.symbols
        if variant.parts is None:
            self.bound = BoundRegion(variant.backwards, symbols)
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
    """An output's number that tells its node when the output is dropped.

    The output's tensor and every edge to it hold this object. Once it goes, no gradient can arrive.
    """

    node: weakref.ref[CompiledNode]

    def __del__(self) -> None:
        node = self.node()
        if node is not None and node.saved_state.available:
            node.drop_output(int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class CompiledNode(Node):
    """The autograd node of one compiled call. It holds the saved values, and runs a `Variant`."""

    __slots__ = (
        "bound",
        "buffers",
        "packed",
        "packed_from",
        "saved_state",
        "general",
        "complete",
        "dropped",
    )
    # For each packed value, the id of its storage and its address.
    packed_from: dict[int, tuple[int, int]]

    def __init__(
        self, bound: BoundRegion, edges: Sequence[Edge | None], buffers: list[BufferRef | None]
    ) -> None:
        Node.__init__(self, edges, bound.metas)
        self.bound = bound
        self.buffers = buffers  # of each saved value, unless it is packed or freed
        self.packed: dict[int, Callable[[], Tensor]] | None = None
        self.saved_state: SavedState = bound.backwards.states.initial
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
            saved_state = self.bound.backwards.states.without(self.saved_state, self.dropped)
            if saved_state is not self.saved_state:
                self._release_all_but(saved_state)

    def tensor(self, place: int) -> Tensor:
        """The saved value at this place, as a tensor."""
        owner, address, counter, _ = self._fetch(place)
        meta = self.bound.saved_meta(place, home_of(owner))
        if counter is None:
            return make_tensor(meta, Storage(owner, address))
        storage = counter.storage
        tensor = make_tensor(meta, storage, (address - storage.address()) // meta.dtype.itemsize)
        tensor._counter = None if isinstance(counter, Storage) else counter
        return tensor

    def pack_all(self) -> None:
        """Hand the saved values to the saved-tensor hooks, and note only where they were."""
        self.packed = {place: pack(self.tensor(place)) for place in range(len(self.buffers))}
        self.packed_from = {n: _identity(x) for n, x in enumerate(self.buffers) if x is not None}
        self.buffers = [None] * len(self.buffers)

    def keep_values_of(self, storage: Storage) -> None:
        """Copy the saved values that lie in this storage, which is about to be written to.

        Eager would not have saved them, so the write is legal, and must not reach the backward.
        """
        if not self.saved_state.available and self.general is None:  # as at the optimizer's step
            return
        for place in self.bound.region.saved_beyond_eager:
            held = self.buffers[place]
            if held is not None:
                owner, address = _identity(held)
            elif self.packed and place in self.packed:
                owner, address = self.packed_from[place]
            else:
                continue
            if owner == id(storage):
                meta = self.bound.saved_meta(place, home_of(storage.owner))
                self.buffers[place] = copy_of(address, meta)

    def _fetch(self, place: int) -> BufferRef:
        """A saved value's memory. Raises eager's error if it has been freed or changed."""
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
        _, _, counter, version = held
        if counter is not None and counter.version != version:
            raise changed_in_place(self.bound.saved_meta(place), "a compiled function's backward")
        return held

    def arrive(self, grads: Grads, captured: Iterable[int]) -> None:
        """Run the outputs' hooks on the gradients that have arrived, as eager's nodes would have.

        A hook, or `grad` of an output, must also see what later outputs send to that one.
        """
        history, self.complete = self.bound.region.history, ()
        if self.hooks is None and not (history.inner and captured):
            return
        hooks, this = self.hooks or Hooks(), running_backward()
        wanted = {place for place, flag in enumerate(this.schedule[self]) if flag}
        wanted.update(len(self.edges) + number for number in captured)
        # Eager runs a hook if backward gets to its node, and has not pruned that.
        arrived = [root for root, grad in zip(history.roots, grads) if grad is not None]
        reached = reachable(arrived) if len(grads) > 1 else [history.roots[0][0]]
        results = {}
        watched = {*captured, *hooks.watched_outputs()}
        for number in sorted(watched, key=lambda n: -history.roots[n][0].sequence):
            continues = not (this.is_selective and wanted.isdisjoint(history.behind(number)))
            if history.roots[number][0] not in reached or not (continues or number in captured):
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
        if number not in self.bound.region.history.inner:
            return own
        self.complete += (number,)
        others = [None if n == number else grad for n, grad in enumerate(grads)]
        if all(grad is None for grad in others):
            return own
        sent = self.sent_to(number, others)
        if own is None or sent is None:
            return sent if own is None else own
        return own + sent

    def sent_to(self, number: int, grads: Grads) -> Tensor | None:
        """The gradient that one output gets from the others. Nothing is freed."""
        return self._differentiate(grads, (len(self.edges) + number,), keep=True)[0]

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        for number, refusal in self.bound.region.history.refusals.items():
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
    ) -> tuple[Sequence[Tensor | None], SecondPart | None]:
        """For `split_backward`: the gradients that are wanted `now`, and what computes the rest."""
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
        """Choose the backward for these gradients. Gives it, the gradients that arrived, and its inputs."""
        # From here on the saved values are in use, and a higher derivative may send to any output.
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
