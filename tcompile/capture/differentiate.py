"""`backward()` and `grad()` inside a compiled function: they go on the tape, so a step is one graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..aot.history import NeedsRealBackward
from ..aot.node import CompiledNode
from ..aot.recording import Replay, fake_inputs, tensors_in
from ..autograd._internal import (
    BackwardRequest,
    Grads,
    Hooks,
    Node,
    accumulate,
    edge_of,
    edges_of,
    grad_laid_out_for,
    reachable,
    run_backward,
    set_grad_enabled,
)
from ..core.dispatch import op
from ..core.state import NeedsValue, state
from ..core.tensor import Tensor
from ..core.tracing import TracingContext
from ..runtime.bounded import BoundedDict
from .effects import Effect, describe_result, unobserved
from .tape import Tape

_probes = BoundedDict[Hashable, tuple[Effect, list[int]] | None](256)


def forget_probes() -> None:
    _probes.clear()


class BackwardAssumption(NamedTuple):
    """What a recorded backward assumes of the graph's inputs: that eager's would end there too."""

    reached: list[int]  # the inputs that it sends gradients to
    targets: list[int] | None  # None for every leaf

    def obstacle(self, inputs: Sequence[Tensor]) -> str | None:
        """Why it does not hold for these inputs, or None if it does."""
        numbers = self.reached if self.targets is None else self.targets
        ends = [inputs[n] for n in numbers]
        if state.saved_hooks is not None or any(map(_is_watched, ends)):
            return "backward reaches a hook"
        for tensor in (inputs[n] for n in self.reached if inputs[n]._grad_fn is not None):
            if self.targets is None or _leads_to(tensor, ends):
                return "backward goes on into a history from outside the compiled function"
        return None


def _is_watched(tensor: Tensor) -> bool:
    node = tensor._grad_fn or (tensor._accumulator and tensor._accumulator())
    return _has_hooks(tensor._hooks) or (isinstance(node, Node) and _has_hooks(node.hooks))


def _has_hooks(hooks: Hooks | None) -> bool:
    return hooks is not None and bool(
        hooks.watched_outputs() or hooks.before or hooks.after or hooks.accumulated
    )


def _leads_to(tensor: Tensor, targets: list[Tensor]) -> bool:
    """Whether the history of a tensor that is no leaf reaches another of the targets."""
    start = edge_of(tensor)
    assert start is not None
    others = [edge for x in targets if x is not tensor and (edge := edge_of(x))]
    if not others:
        return False
    below = set(reachable([edge for edge in start[0].edges if edge is not None]))
    if isinstance(start[0], CompiledNode) and start[0].bound.region.history.inner:
        below.add(start[0])
    return any(edge == start or edge[0] in below for edge in others)


@op
def _gradients(
    roots: list[Tensor],
    seeds: list[Tensor],
    targets: list[Tensor],
    keep: bool,
    create_graph: bool,
    accumulating: bool,
) -> Grads:
    """The operator that stands for a backward pass on a tape."""
    if state.tracer:
        state.tracer.mark("backward", True)
    grads = run_backward(
        edges_of(roots),
        seeds,
        edges_of(targets),
        accumulate_grad=False,
        keep_graph=keep,
        create_graph=create_graph,
    )
    if state.tracer:
        state.tracer.mark("backward", False)
    # A gradient may show any tensor's memory, which the tape could not describe. In a graph, a copy is free.
    with set_grad_enabled(create_graph):
        if accumulating:
            pairs = zip(targets, grads)
            return [
                None if g is None else grad_laid_out_for(x, g, may_take=False) for x, g in pairs
            ]
        copies = {id(grad): grad.clone() for grad in grads if grad is not None}
    return [None if grad is None else copies[id(grad)] for grad in grads]


def differentiate(tape: Tape, request: BackwardRequest) -> Grads | None:
    """Record a backward pass. None, after a graph break, if it has to run on the real graph."""
    _, seeds, _, accumulating, keep, create_graph = request
    roots, targets = tensors_in(request.roots), tensors_in(request.targets)
    has_edges = len(roots) < len(request.roots) or len(targets) < len(request.targets or ())
    if has_edges or any(root._pending is None for root in roots):
        return _refuse(tape, "backward starts or ends outside the compiled function")
    if state.saved_hooks is not None:
        return _refuse(tape, "backward runs under saved_tensors_hooks")
    if not all(function.still_holds() for function in tape.functions):
        return _refuse(tape, "what a Function's backward reads has changed since its forward")
    wanted = targets or [x for x in tape.inputs + tape.alive() if x._is_tracked and x.is_leaf]
    if accumulating:
        wanted = list({id(x): x for x in wanted}.values())
    if accumulating and not all(x.is_leaf for x in wanted):
        return _refuse(tape, "backward is asked to fill the .grad of a tensor that is no leaf")
    if tape.break_on_hazard([*seeds, *wanted]):
        return None
    arguments = (roots, seeds, wanted, keep, create_graph, accumulating)
    probed = _probe(tape, *arguments)
    if probed is None:
        return _refuse(tape, "backward meets a case that no graph was traced for")
    effect, reached = probed
    outside = [~tape.slot(x) for x in wanted if x._pending is None]
    assumption = BackwardAssumption(reached, None if request.targets is None else outside)
    if (obstacle := assumption.obstacle(tape.inputs)) is not None:
        return _refuse(tape, obstacle)
    tape.assumptions.append(assumption)
    tape.reads_grads |= accumulating
    grads = tape.record(_gradients, arguments, {}, effect)
    if accumulating:
        with set_grad_enabled(create_graph):
            for leaf, grad in zip(wanted, grads):
                if grad is not None and leaf._grad is None:
                    leaf.grad = grad
                elif grad is not None:
                    accumulate(leaf, grad, unshared=False)
    return grads


def _refuse(tape: Tape, reason: str) -> Grads | None:
    tape.interrupt(reason)
    return None


def _probe(
    tape: Tape,
    roots: list[Tensor],
    seeds: list[Tensor],
    targets: list[Tensor],
    *options: bool,
) -> tuple[Effect, list[int]] | None:
    """Which gradients there will be, and which inputs backward reaches, from a run on fakes."""
    slots = tuple(tuple(tape.slot(x) for x in group) for group in (roots, seeds, targets))
    (structure, row, _), transforms = tape.recording(()), state.transforms
    key = structure, tuple(n for n in row if type(n) is int), slots, options, transforms
    with suppress(KeyError):
        return _probes[key]
    context, numbers, probed = TracingContext(), iter(row), None
    with unobserved(), context.active(), suppress(NeedsRealBackward, NeedsValue):
        state.grad_enabled = True
        inputs = fake_inputs(context, structure, numbers)
        edges = [edge_of(fake) for fake in inputs]
        edges += [edge_of(fake._view.base) if fake._view else None for fake in inputs]
        in_slot = Replay(inputs, numbers).run(structure.calls)
        fakes: Any = [[in_slot(slot) for slot in group] for group in slots]
        nodes, state.transforms = reachable(edges_of(fakes[0])), transforms
        effect = describe_result(_gradients(*fakes, *options), tensors_in(fakes))
        reached = {n % len(inputs) for n, edge in enumerate(edges) if edge and edge[0] in nodes}
        probed = effect, sorted(reached)
    _probes[key] = probed
    return probed
