"""A compiled node inside PyTorch's autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from ..aot.node import CompiledNode
from ..aot.split import SecondPart
from ..core.state import state
from ..core.storage import Storage
from ..core.tensor import Tensor
from ..ir.layout import Device, Meta
from .functions import NO_SECOND_DERIVATIVE
from .gpus import borrowing
from .lazy import Later, LazyTensor
from .memory import hand_over
from .saved import SavedValues
from .tensors import borrow, in_layout, oddity, tensor_behind, tensor_maker

Grads = list[torch.Tensor | None]

_NOTHING = nullcontext()
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_wants_everything = torch.autograd._is_checkpoint_valid  # false under `grad` and `inputs=`
_allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled
_push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
_pop_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
this_backward = torch._C._current_graph_task_id


@dataclass
class RelayPass:
    """What the nodes of `relay.py` tell the compiled node, in one backward."""

    lazy: weakref.ref[Later] | None = None  # the gradient that the losses have given the logits
    is_dropped: bool = False  # whether that went unread, and so is still to be accounted for
    histories: dict[int, torch.Tensor] = field(default_factory=dict)  # the outputs that users hold
    unpacked: list[torch.Tensor] | None = None  # a checkpoint gives saved tensors out only once


@dataclass(slots=True)
class Relayed:
    """The numbers of a node's outputs that users get through the nodes of `relay.py`."""

    logits: int
    losses: Sequence[int]
    passes: weakref.WeakValueDictionary[int, RelayPass] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def in_pass(self, number: int) -> RelayPass:
        this = self.passes.get(number)
        if this is None:
            this = self.passes[number] = RelayPass()
            # The engine holds it, so that it goes with the backward, even if that fails.
            torch.autograd.Variable._execution_engine.queue_callback(lambda: this)
        return this


@dataclass(slots=True)
class Postponed:
    """What a node leaves for the `finish()` of a split backward: see `split.py`."""

    later: list[bool]  # for each of its edges
    results: Grads = field(default_factory=list)  # of its first part
    second: SecondPart | None = None


@dataclass(slots=True)
class Link:
    """One compiled node, as PyTorch's engine meets it."""

    node: CompiledNode
    places: list[int]  # of PyTorch's inputs, among the node's edges
    saved: SavedValues
    gpus: Sequence[Device]
    has_second_derivative: bool
    # For a higher derivative, its first inputs are the outputs of the node that it differentiates.
    is_higher: bool = False
    outputs: Sequence[torch.Tensor] = ()
    # In each backward, what higher derivatives have sent to the node's edges.
    sent: dict[int, Grads] = field(default_factory=dict)
    relayed: Relayed | None = None
    postponed: Postponed | None = None  # while the first part of a split backward runs

    def connect(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """The outputs, with the node as their history."""
        self.outputs = outputs
        if not _allows_hooks():  # then the outputs' values are kept as well
            return _apply(self, *inputs)
        _push_hooks(*self.saved.hooks(len(outputs)))
        try:
            return _apply(self, *inputs)
        finally:
            _pop_hooks()


class Compiled(torch.autograd.Function):
    """The Function that stands for a compiled node in PyTorch's autograd graph.

    It saves its outputs, but only their history. Through that a higher derivative reaches the
    node's outputs and inputs, though neither is kept alive for it.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, link: Link, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, link.outputs, ctx.link = link.outputs, (), link
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outputs, *link.saved.pack() if link.saved.are_packed else ())
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: FunctionCtx, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        link = ctx.link
        relay = link.relayed and link.relayed.passes.pop(this_backward(), None)
        if relay and relay.lazy and (later := relay.lazy()):
            later.get()  # someone has kept it, and its saved values are about to go
        results = differentiate(ctx, list(grads), None, relay)
        if link.sent and (sent := link.sent.pop(this_backward(), None)):
            results = _sum(results, sent)
        if link.is_higher:
            lower = lower_of(ctx).link
            earlier = lower.sent.get(this_backward(), [None] * len(lower.node.edges))
            lower.sent[this_backward()] = _sum(results, earlier)
        return None, *[results[place] for place in link.places]


# `Function.apply` spends most of its time on torch.func, under which no segment is run.
_apply = super(torch.autograd.Function, Compiled).apply
# Dynamo guards on a node's `saved_tensors` if a gradient edge crosses a graph break. Each read
# unpacks new tensors, so its guards would fail at once.
saved_tensors_of = Compiled._backward_cls.saved_tensors.__get__
Compiled._backward_cls.saved_tensors = ()


def _sum(grads: Grads, more: Grads) -> Grads:
    def add(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
        if a is None or b is None:
            return b if a is None else a
        return a + b

    return list(map(add, grads, more))


def _will_run(node: torch.autograd.graph.Node) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # as it says of a leaf whose gradient `grad` is to return
        return True


def lower_of(ctx: FunctionCtx) -> FunctionCtx:
    """The context of the node that a higher derivative differentiates."""
    while not isinstance(ctx := ctx.next_functions[0][0], Compiled._backward_cls):
        pass  # a node of `relay.py`
    return ctx


def wanted_by(ctx: FunctionCtx) -> list[bool]:
    """For each of the node's edges, whether this backward has a use for its gradient."""
    link, everything = ctx.link, _wants_everything()
    wanted = [False] * len(link.node.edges)
    following = () if everything and not link.is_higher else ctx.next_functions
    for number, place in enumerate(link.places):
        wanted[place] = everything or _will_run(following[number][0])
    if link.is_higher:  # its edges begin with the lower node's
        lower = wanted_by(lower_of(ctx))
        wanted[: len(lower)] = lower
    return wanted


def differentiate(
    ctx: FunctionCtx, grads: Grads, output: int | None, relay: RelayPass | None
) -> Grads:
    """A gradient or None for each of the node's edges, or only for the `output` of that number."""
    node, saved = ctx.link.node, ctx.link.saved
    wanted = wanted_by(ctx) if output is None else [True]
    if True not in wanted or all([grad is None for grad in grads]):
        return [None] * len(wanted)
    creates_graph = torch.is_grad_enabled()
    if ctx.link.is_higher and not ctx.link.has_second_derivative:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    packed = _unpacked(ctx, relay, output is None) if saved.are_packed or creates_graph else []
    histories, packed = packed[: len(grads)], packed[len(grads) :]
    if relay is not None:
        histories = [relay.histories.get(number, x) for number, x in enumerate(histories)]
    if saved.are_packed:
        saved.unpack(packed)
    else:
        saved.check_for_changes()
    del packed  # so that each value can go after its last use
    arrivals = list(map(_arrival, grads, node.bound.tangent_metas))
    postponed = ctx.link.postponed if output is None else None
    before, state.grad_enabled = state.grad_enabled, creates_graph
    if (relayed := ctx.link.relayed) is not None:
        # The losses' part has reached the logits already, unless it was dropped on the way.
        has_reached = grads[relayed.logits] is not None or (relay and not relay.is_dropped)
        node.complete = (relayed.logits,) if has_reached and output is None else ()
    try:
        with borrowing(ctx.link.gpus) if ctx.link.gpus else _NOTHING:
            if postponed is not None:
                results, postponed.second = node.split(arrivals, wanted, postponed.later)
            elif output is None:
                results = node.backward(arrivals, wanted, _keeps_graph())
            else:
                results = [node.sent_to(output, arrivals)]
    finally:
        state.grad_enabled = before
        if saved.are_packed:
            saved.drop()
    exported = export(results, arrivals)
    if creates_graph:
        _connect_higher(results, exported, arrivals, histories, ctx.link)
    found = [None if result is None else exported[id(result)] for result in results]
    if postponed is not None:
        postponed.results = found
    return found


def _unpacked(ctx: FunctionCtx, relay: RelayPass | None, is_last_use: bool) -> list[torch.Tensor]:
    if relay is None:
        return list(saved_tensors_of(ctx))
    tensors = relay.unpacked or list(saved_tensors_of(ctx))
    relay.unpacked = None if is_last_use else tensors
    return tensors


def _arrival(grad: torch.Tensor | None, meta: Meta) -> Tensor | None:
    if grad is None:
        return None
    if isinstance(grad, LazyTensor):
        grad = grad.view_as(grad)  # a plain tensor
    if type(grad) is not torch.Tensor or grad.is_sparse or not torch._C._has_storage(grad):
        grad = grad.to_dense() if grad.is_sparse else grad
        if what := oddity(grad):
            raise NotImplementedError(f"the gradient for a compiled function's result is {what}")
    grad = in_layout(grad.resolve_neg(), meta)
    if not grad.data_ptr():  # a tensor of zeros may have no memory
        grad = in_layout(grad.clone(), meta)
    result = borrow(grad, meta)
    result._requires_grad = grad.requires_grad
    return result


def export(
    results: Sequence[Tensor | None], arrivals: Sequence[Tensor | None]
) -> dict[int, torch.Tensor]:
    """PyTorch's tensor for each of our gradients, by the id of ours.

    A leaf may take a dense gradient as its own, so no two of those overlap.
    """
    exported = {id(x): tensor_behind(x._storage.owner) for x in arrivals if x is not None}
    earlier: dict[Storage, list[Tensor]] = {}
    for x in results:
        if x is None or id(x) in exported:
            continue
        storage, maker = x._storage, tensor_maker(x._meta, x._offset)
        hand_over(storage)
        owner, arrival = storage.owner, tensor_behind(storage.owner)
        tensor = maker.over(owner, storage.address()) if arrival is None else maker.within(arrival)
        others = earlier.setdefault(storage, [])
        is_shared = arrival is not None or (others and _meets(x, others))
        exported[id(x)] = tensor.clone() if is_shared and x._meta.is_dense() else tensor
        others.append(x)
    return exported


def _meets(x: Tensor, others: Sequence[Tensor]) -> bool:
    end = x._offset + x._meta.span()
    return any(y._offset < end and x._offset < y._offset + y._meta.span() for y in others)


def _connect_higher(
    results: Sequence[Any],
    exported: dict[int, torch.Tensor],
    arrivals: Sequence[Tensor | None],
    histories: Sequence[torch.Tensor],
    lower: Link,
) -> None:
    """Give the gradients a history: under create_graph they are the outputs of another compiled node."""
    own = [x for x in results if x is not None and x._grad_fn is not None]
    if not own:
        return
    node = own[0]._grad_fn
    given = [exported[id(x)] for x in arrivals if x is not None]
    by_number = {x._output_nr: exported[id(x)] for x in own}
    first = len(node.edges) - len(given)
    places = list(range(first - len(histories), first))
    places += [first + n for n, grad in enumerate(given) if grad.requires_grad]
    inputs = [*histories, *[grad for grad in given if grad.requires_grad]]
    outputs = [by_number[number] for number in range(len(node.metas))]
    # Of the gradients over one storage, only the first is sure to be no copy.
    reachable = {x._storage: exported[id(x)] for x in reversed(results) if x is not None}
    saved = SavedValues(node, reachable)
    link = Link(node, places, saved, lower.gpus, lower.has_second_derivative, is_higher=True)
    connected = link.connect(inputs, outputs)
    exported.update({id(x): connected[x._output_nr] for x in own})
