"""The engine: runs the nodes between some roots and some targets, latest first, without recursion.

A node is younger than the nodes of its inputs, so age alone is an order in which they can run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence

from ..core.state import shared, state
from ..core.tensor import Tensor
from ..ir.graph import backward_site
from ..ir.layout import META, Meta
from ._node import AccumulateGrad, Edge, Grads, Hooks, Node, accumulate_all, checked_replacement
from ._vmap import summed_over_samples

Schedule = dict[Node, list[bool]]  # oldest first; for each edge, whether its gradient is wanted

_NESTED_IN_ONE_THREAD = 32
_NODE = operator.itemgetter(0)
_MODES = operator.itemgetter("grad_enabled", "inference", "autocast", "operator")


class BackwardPass:
    """One run of the engine. The code that it calls finds it in `state.backward_pass`."""

    def __init__(
        self,
        roots: Sequence[Edge],
        targets: Sequence[Edge] | None,
        barriers: Collection[Edge],
        accumulate_grad: bool,
    ) -> None:
        outer = state.backward_pass
        self.depth: int = 1 if outer is None else outer.depth + 1
        # To be called when the outermost pass has ended.
        self.afterwards: list[Callable[[], None]] = [] if outer is None else outer.afterwards
        self.is_selective = targets is not None  # only nodes that lead to a target run
        self.accumulate_grad = accumulate_grad
        # Targets that are barriers too: what is sent there is the result, and goes no further.
        self.sinks = {edge for edge in targets or () if edge in barriers}
        self.captures: dict[Node, set[int]] = {}  # the other targets, as outputs of each node
        for node, number in set(targets or ()) - self.sinks:
            node.check_may_be_watched()
            self.captures.setdefault(node, set()).add(number)
        self.schedule = self._schedule(roots, barriers)
        self.inbox: dict[Node, Grads] = {}  # the sums that have reached each node's outputs
        self.before_hooks: dict[int, Tensor | None] = {}  # at the outputs of the present node
        self.found: dict[Edge, Tensor | None] = {}  # the gradient of each target

    def _schedule(self, roots: Sequence[Edge], barriers: Collection[Edge]) -> Schedule:
        """Choose the nodes that run, and their order.

        A leaf runs right after the last node that sends to it, which frees its gradient early.
        """
        schedule: Schedule = {}
        everything, captures = not self.is_selective, self.captures
        for node in sorted(reachable(roots, barriers), key=operator.attrgetter("sequence")):
            if type(node) is AccumulateGrad:
                continue
            wanted = []
            for edge in reversed(node.edges):
                if edge is None or (barriers and edge in barriers):
                    wanted.append(edge in self.sinks)
                elif edge[0] in schedule:
                    wanted.append(True)
                elif everything or edge[0] in captures:
                    schedule[edge[0]] = []
                    wanted.append(True)
                else:
                    wanted.append(False)
            if everything or True in wanted or node in captures:
                schedule[node] = wanted[::-1]
        for node, _ in reversed(roots):
            if everything or node in captures:
                schedule.setdefault(node, [])
        return schedule

    def send(self, edge: Edge, grad: Tensor, sender: Node | None) -> None:
        """Add a gradient to what has reached the edge. The sender is None for a root's seed."""
        node, number = edge
        if grad._meta is not node.metas[number]:
            grad = conform(grad, node.metas[number], sender)
        if sender is not None and self.sinks and edge in self.sinks:
            total = self.found.get(edge)
            self.found[edge] = grad if total is None else total + grad
            return
        grads = self.inbox.get(node)
        if grads is None:
            grads = self.inbox[node] = [None] * len(node.metas)
        total = grads[number]
        grads[number] = grad if total is None else total + grad

    def capture(self, node: Node, grads: Grads, numbers: Collection[int]) -> None:
        """Keep the gradients of targets. As in PyTorch, hooks apply only if backward stops here."""
        unhooked = self.before_hooks if True in self.schedule[node] else {}
        for number in numbers:
            self.found[node, number] = unhooked.get(number, grads[number])

    def run(self, keep: bool, ran: list[Node] | None) -> None:
        """Run the scheduled nodes, latest first, and send each one's gradients along its edges.

        With `keep`, nodes keep their saved tensors for another backward. Those that run are
        appended to `ran`, if it is given.
        """
        inbox, captures, send = self.inbox, self.captures, self.send
        tracer = state.tracer
        for node, wanted in reversed(self.schedule.items()):
            if tracer is not None and node.origin is not None:
                tracer.build.origin = backward_site(node.origin)
            grads = inbox.pop(node, None) or [None] * len(node.metas)
            captured = captures.get(node, ())
            node.arrive(grads, captured)
            if captured and not self.accumulate_grad:
                self.capture(node, grads, captured)
            self.before_hooks.clear()
            accumulates = self.accumulate_grad and type(node) is AccumulateGrad
            if captured and not (accumulates or True in wanted):
                hooks = node.hooks
                if self.accumulate_grad and hooks is not None and (hooks.before or hooks.after):
                    # No result is needed, but PyTorch runs such a node, so its hooks must fire.
                    run_with_hooks(node, grads, wanted, True)
                continue
            if ran is not None:
                ran.append(node)
            if node.hooks is None and not shared.anomaly:
                results = node.run(grads, wanted, keep)
            else:
                results = run_with_hooks(node, grads, wanted, keep)
            for edge, needed, grad in zip(node.edges, wanted, results):
                if needed and grad is not None:
                    send(edge, grad, node)  # type: ignore[arg-type]
            grad, results = None, ()  # a leaf takes its gradient as it is if nothing else holds it

    def finish(self) -> None:
        """Run the callbacks in `afterwards`, if this is the outermost pass."""
        if self.depth == 1:
            for callback in self.afterwards:
                callback()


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
    this = BackwardPass(roots, targets, barriers, accumulate_grad)
    modes = state.grad_enabled, state.inference, state.autocast, state.backward_pass
    state.grad_enabled, state.inference, state.autocast = create_graph, False, None
    state.backward_pass, caller, state.operator = this, state.operator, None
    try:
        for root, seed in zip(roots, seeds):
            this.send(root, seed, None)
        if this.depth % _NESTED_IN_ONE_THREAD:
            this.run(keep_graph, ran)
        else:
            _on_a_fresh_stack(lambda: this.run(keep_graph, ran))
        this.finish()
    finally:
        state.grad_enabled, state.inference, state.autocast, state.backward_pass = modes
        state.operator = caller
    return [this.found.get(edge) for edge in targets or ()]


def run_one_step(
    root: Edge, seed: Tensor, targets: Sequence[Edge] | None, keep_graph: bool
) -> Grads | None:
    """A fast path of `run_backward` for one compiled call on leaves. None where it does not serve.

    It returns the gradients of the `targets`, or without them adds to each leaf's `.grad`.
    """
    (node, number), modes = root, state.__dict__
    if node.hooks is not None or shared.anomaly or not node.is_self_contained():
        return None
    edges, places = node.edges, {}
    for place, edge in enumerate(edges):
        if edge is not None:
            leaf = edge[0]
            if type(leaf) is not AccumulateGrad or leaf.hooks or leaf.variable._hooks:
                return None
            if leaf in places:
                return None
            places[leaf] = place
    chosen, wanted = [], [False] * len(edges)
    for end in places if targets is None else map(_NODE, targets):
        if end not in places:
            return None
        chosen.append(places[end])
        wanted[chosen[-1]] = True
    before = _MODES(modes)
    modes["grad_enabled"] = modes["inference"] = False
    modes["autocast"] = modes["operator"] = None
    try:
        grads: Grads = [None] * len(node.metas)
        meta = node.metas[number]
        grads[number] = seed if seed._meta is meta else conform(seed, meta, None)
        node.arrive(grads, ())
        results = list(node.run(grads, wanted, keep_graph))
        for leaf, place in places.items():
            grad, meta = results[place], leaf.metas[0]
            if grad is not None and grad._meta is not meta:
                results[place] = conform(grad, meta, node)
        if targets is not None:
            return list(map(results.__getitem__, chosen))
        grads.clear()
        grad = None  # a leaf takes its gradient as it is if nothing else holds it
        accumulate_all(places.items(), results)
        return []
    finally:
        modes["grad_enabled"], modes["inference"], modes["autocast"], modes["operator"] = before


def _on_a_fresh_stack(work: Callable[[], None]) -> None:
    """Do the work in a new thread, so that nested backwards escape the recursion limit."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and seldom needed

    modes = dict(vars(state))
    with ThreadPoolExecutor(1, initializer=lambda: vars(state).update(modes)) as thread:
        thread.submit(work).result()


def reachable(roots: Sequence[Edge], barriers: Collection[Edge] = ()) -> Collection[Node]:
    """The nodes of the roots, and all that their edges lead to."""
    seen = dict.fromkeys([node for node, _ in roots])
    stack = list(seen)
    while stack:
        for edge in stack.pop().edges:
            if edge is not None and edge[0] not in seen and not (barriers and edge in barriers):
                seen[edge[0]] = None
                stack.append(edge[0])
    return seen.keys()


def run_with_hooks(
    node: Node, grads: Grads, wanted: list[bool], keep: bool
) -> Sequence[Tensor | None]:
    """Run a node with its hooks, and with the checks of anomaly mode."""
    hooks = node.hooks or Hooks()
    for hook in list(hooks.before.values()):
        grads = _replaced(grads, hook(tuple(grads)))
    given = tuple(grads) if hooks.after else ()
    try:
        results = node.run(grads, wanted, keep)
    except Exception as error:
        if shared.anomaly:
            error.add_note(f"This is in {node.name()}. {_forward_line(node)}")
        raise
    if shared.anomaly and shared.check_nan and state.tracer is None:
        _refuse_nans(node, results)
    if given:
        results = [
            None if grad is None or edge is None else conform(grad, edge[0].metas[edge[1]], node)
            for grad, edge in zip(results, node.edges)
        ]
        for hook in list(hooks.after.values()):
            results = _replaced(results, hook(tuple(results), given))
    return results


def _replaced(grads: Grads, new: object) -> Grads:
    if new is None:
        return grads
    if not isinstance(new, tuple):
        raise TypeError(f"a node's hook must return None or a tuple, not {type(new).__name__}")
    if len(new) != len(grads):
        raise RuntimeError(
            f"a node's hook was given {len(grads)} gradients, and returned {len(new)}"
        )
    return [None if b is None else checked_replacement(a, b) for a, b in zip(grads, new)]


def _refuse_nans(node: Node, results: Sequence[Tensor | None]) -> None:
    for place, grad in enumerate(results):
        if grad is not None and (grad != grad).any():
            raise RuntimeError(
                f"{node.name()} returned NaN for its input {place}. {_forward_line(node)}"
            )


def _forward_line(node: Node) -> str:
    import linecache  # slow to import, and seldom needed

    if node.origin is None:
        return "Its forward ran outside anomaly mode; run that inside too, to learn its line."
    file, line = node.origin
    return f"Its forward was at\n  {file}:{line}    {linecache.getline(file, line).strip()}"


def conform(grad: Tensor, meta: Meta | None, sender: Node | None) -> Tensor:
    """Sum a gradient over the dimensions that its input was broadcast along, and cast it."""
    assert meta is not None
    if grad._meta.batch:
        grad = summed_over_samples(grad, meta)
    shape = grad._meta.shape
    if len(shape) != len(meta.shape) or shape != meta.shape:  # ranks first, or sizes leave guards
        extra = len(shape) - len(meta.shape)
        if extra < 0 or any(
            own != 1 and own != given for own, given in zip(meta.shape, shape[extra:])
        ):
            raise RuntimeError(
                f"{sender.name() if sender else 'the caller'} gave a gradient of shape "
                f"{list(shape)} for a tensor of shape {list(meta.shape)}"
            )
        if grad._meta.dtype.is_half and not meta.dtype.is_half:  # the sum may not fit a half type
            grad = grad.float()
        grad = grad.sum_to_size(meta.shape)
    if grad._meta.device is not meta.device and grad._meta.device is not META:
        grad = grad.to(meta.device)
    return grad if grad._meta.dtype is meta.dtype else grad.to(meta.dtype)
