"""The engine: runs the nodes between some roots and some targets, latest first, without recursion."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from ..core.state import shared, state
from ..core.tensor import Tensor
from ..ir.layout import Meta
from ._node import AccumulateGrad, Edge, Grads, Node, checked_replacement


class BackwardPass:
    """What the code that a backward calls may ask of it."""

    def __init__(self, is_selective: bool) -> None:
        self.is_selective = is_selective  # whether it was given `inputs`


def run_backward(
    roots: Sequence[Edge],
    seeds: Sequence[Tensor],
    targets: Sequence[Edge] | None,
    *,
    accumulate_grad: bool,
    keep_graph: bool,
    create_graph: bool,
    barriers: Collection[Edge] = (),
    ran: list[Node] | None = None,
) -> Grads:
    """Send the seeds back from the roots, and return what reaches each target.

    With `targets`, only nodes that lead to one run. With `accumulate_grad`, the leaves that are
    reached add to their `.grad`. What nodes send to one of the `barriers` goes no further; if it
    is a target, that is what is returned for it. Nodes that run are appended to `ran`.
    """
    waiting = _count_senders(roots, barriers)
    captures: dict[Node, set[int]] = defaultdict(set)
    sinks = {edge for edge in targets or () if edge in barriers}
    for node, number in targets or ():
        if (node, number) not in sinks:
            captures[node].add(number)
    useful = None if targets is None else _leading_to(captures, sinks, barriers, waiting)
    found: dict[Edge, Tensor | None] = {}
    inbox: dict[Node, Grads] = {}
    modes = state.grad_enabled, state.inference, state.autocast
    state.grad_enabled, state.inference, state.autocast = create_graph, False, None
    outer, state.backward_pass = state.backward_pass, BackwardPass(targets is not None)
    try:
        for (node, number), seed in zip(roots, seeds):
            grads = inbox.setdefault(node, [None] * len(node.metas))
            grads[number] = _add(grads[number], _conform(seed, node.metas[number], "backward()"))
        ready = [(-node.sequence, node) for node in inbox if not waiting[node]]
        heapq.heapify(ready)
        while ready:
            node = heapq.heappop(ready)[1]
            grads = inbox.pop(node) if node in inbox else [None] * len(node.metas)
            if useful is None:
                node.arrive(grads, ())
                wanted = [edge is not None for edge in node.edges]
            elif node in useful:
                captured = captures.get(node, ())
                node.arrive(grads, captured)
                if not accumulate_grad:
                    found.update(((node, number), grads[number]) for number in captured)
                wanted = [_leads_on(edge, useful, sinks, barriers) for edge in node.edges]
                if not (any(wanted) or (accumulate_grad and isinstance(node, AccumulateGrad))):
                    continue
            else:
                continue
            results = _run(node, grads, wanted, keep_graph, ran)
            for place, edge in enumerate(node.edges):
                if edge is None or not wanted[place]:
                    continue
                receiver, number = edge
                grad, results[place] = results[place], None
                if grad is not None and grad._meta is not receiver.metas[number]:
                    grad = _conform(grad, receiver.metas[number], node.name())
                if sinks and edge in sinks:
                    found[edge] = found.get(edge) if grad is None else _add(found.get(edge), grad)
                    continue
                if grad is not None:
                    grads = inbox.get(receiver) or inbox.setdefault(
                        receiver, [None] * len(receiver.metas)
                    )
                    grads[number] = _add(grads[number], grad)
                    grad = None  # a leaf takes its gradient as it is if nothing else holds it
                waiting[receiver] -= 1
                if not waiting[receiver]:
                    heapq.heappush(ready, (-receiver.sequence, receiver))
    finally:
        state.grad_enabled, state.inference, state.autocast = modes
        state.backward_pass = outer
    return [found.get(edge) for edge in targets or ()]


def _add(total: Tensor | None, grad: Tensor) -> Tensor:
    return grad if total is None else total + grad


def _count_senders(roots: Sequence[Edge], barriers: Collection[Edge]) -> dict[Node, int]:
    """For each node that the roots reach, the number of edges into it."""
    counts = {node: 0 for node, _ in roots}
    stack = list(counts)
    while stack:
        for edge in stack.pop().edges:
            if edge is None or (barriers and edge in barriers):
                continue
            if edge[0] in counts:
                counts[edge[0]] += 1
            else:
                counts[edge[0]] = 1
                stack.append(edge[0])
    return counts


def reachable(roots: Sequence[Edge], barriers: Collection[Edge] = ()) -> Collection[Node]:
    return _count_senders(roots, barriers).keys()


def _leads_on(
    edge: Edge | None, useful: set[Node], sinks: set[Edge], barriers: Collection[Edge]
) -> bool:
    if barriers and edge in barriers:
        return edge in sinks
    return edge is not None and edge[0] in useful


def _leading_to(
    targets: Collection[Node], sinks: set[Edge], barriers: Collection[Edge], nodes: Collection[Node]
) -> set[Node]:
    useful = set(targets)
    for node in sorted(nodes, key=lambda node: node.sequence):  # a node is younger than its inputs'
        for edge in node.edges:
            if _leads_on(edge, useful, sinks, barriers):
                useful.add(node)
                break
    return useful


def _run(
    node: Node, grads: Grads, wanted: list[bool], keep: bool, ran: list[Node] | None
) -> list[Any]:
    hooks = node.hooks
    if hooks is not None:
        for hook in list(hooks.before.values()):
            grads = _replaced(grads, hook(tuple(grads)))
    given = tuple(grads) if hooks is not None and hooks.after else ()
    if ran is not None:
        ran.append(node)
    if node.takes_missing_grads or any([grad is not None for grad in grads]):
        results = list(node.backward(grads, wanted, keep))
    else:
        results = [None] * len(node.edges)
    if not keep:
        node.release()
    if shared.anomaly and shared.check_nan and state.tracer is None:
        _refuse_nans(node, results)
    if given and hooks is not None:
        results = [
            None
            if grad is None or edge is None
            else _conform(grad, edge[0].metas[edge[1]], node.name())
            for grad, edge in zip(results, node.edges)
        ]
        for hook in list(hooks.after.values()):
            results = _replaced(results, hook(tuple(results), given))
    return results


def _replaced(grads: Grads, new: Any) -> Grads:
    if new is None:
        return grads
    if not isinstance(new, tuple | list) or len(new) != len(grads):
        raise RuntimeError(f"a node's hook must return None or a tuple of {len(grads)} gradients")
    return [None if b is None else checked_replacement(a, b) for a, b in zip(grads, new)]


def _refuse_nans(node: Node, results: Grads) -> None:
    for place, grad in enumerate(results):
        if grad is not None and (grad != grad).any():
            where = (
                f"{node.origin[0]}:{node.origin[1]}"
                if node.origin
                else "a line that ran before anomaly mode began"
            )
            raise RuntimeError(
                f"{node.name()} gave NaN for its input {place}. Its forward was at {where}"
            )


def _conform(grad: Tensor, meta: Meta | None, sender: str) -> Tensor:
    """Sum a gradient over the dimensions that its input was broadcast along, and cast it."""
    assert meta is not None
    shape = grad._meta.shape
    if shape != meta.shape:
        extra = len(shape) - len(meta.shape)
        if extra < 0 or any(
            own != 1 and own != given for own, given in zip(meta.shape, shape[extra:])
        ):
            raise RuntimeError(
                f"{sender} gave a gradient of shape {list(shape)} for a tensor of shape {list(meta.shape)}"
            )
        grad = grad.sum_to_size(meta.shape)
    return grad if grad._meta.dtype is meta.dtype else grad.to(meta.dtype)
