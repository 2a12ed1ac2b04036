"""`split_backward` on PyTorch's tensors: two runs of PyTorch's engine, which share no node.

In the first, each compiled node runs its first part, and leaves its second here. PyTorch's own nodes
cannot be cut. So a weight that one of them leads to, on the way to an input, is finished in the
first run too: then no node runs twice, and no hook does.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from .backward import Compiled, Grads, Postponed, export, lower_of
from .gpus import borrowing
from .lazy import address_getter
from .tensors import tensor_behind


class PytorchHalves:
    """A split backward on PyTorch's tensors. It implements `Halves` of `autograd/_split.py`."""

    def __init__(
        self, outputs: list[Any], grad_outputs: Any, inputs: list[Any], weights: list[Any]
    ) -> None:
        self.weights = weights
        self._roots, self._inputs = _edges(outputs, "outputs"), _edges(inputs, "inputs")
        self._weights = _edges(weights, "weights")
        self._seeds = _seeds(self._roots, grad_outputs)
        self._following = _graph_behind([root.node for root in self._roots])
        self._found: dict[int, torch.Tensor | None] = {}  # by the first run, for weights
        self._sent: dict[tuple[Node, int], torch.Tensor] = {}  # where the second run starts
        self._cuts: list[_Cut] = []

    def unreached(self) -> list[int]:
        targets = enumerate(self._inputs + self._weights)
        return [place for place, edge in targets if edge.node not in self._following]

    def run_first(self) -> Grads:
        """Run PyTorch's engine as far as the inputs, and keep what the second run starts from."""
        divisible = _divisible(self._following)
        urgent, early = self._urgent(divisible)
        waiting = _leading_to(self._following, {edge.node for edge in self._weights}) - urgent
        cuts = [_Cut(node, waiting) for node in divisible if node in urgent]
        cuts = [cut for cut in cuts if any(cut.edges)]
        starts = list(zip(self._roots, self._seeds))
        targets = self._inputs + [self._weights[number] for number in early]
        with ExitStack() as stack:
            for cut in cuts:
                stack.enter_context(cut.first_part())
            found = _grad([(root, seed) for root, seed in starts if root.node in urgent], targets)
        input_grads = found[: len(self._inputs)]

        # Users may write to these before `finish()`, and PyTorch would tell no one.
        reachable = {_memory(x) for x in (*self._seeds, *input_grads) if x is not None}

        def safe(x: Any) -> Any:
            return x.clone() if x is not None and _memory(x) in reachable else x

        with torch.no_grad():
            self._found = dict(zip(early, map(safe, found[len(self._inputs) :])))
            self._add(
                self._roots, [safe(x) if root.node in waiting else None for root, x in starts]
            )
            for cut in cuts:
                self._add(cut.edges, list(map(safe, cut.take_first_results())))
                cut.protect(reachable)
        self._cuts = cuts
        # A Python Function's node lives only as long as the graph above it.
        if not any(isinstance(node, torch._C._FunctionBase) for node in waiting):
            self._roots = []
        self._inputs, self._seeds, self._following = [], [], {}
        return input_grads

    def _add(self, edges: Sequence[GradientEdge | None], grads: Grads) -> None:
        for edge, grad in zip(edges, grads):
            if edge is not None and grad is not None:
                total = self._sent.get(edge[:2])
                self._sent[edge[:2]] = grad if total is None else total + grad

    def _urgent(self, divisible: Collection[Node]) -> tuple[set[Node], list[int]]:
        """The nodes that the first run gets to, and the numbers of the weights that it finishes."""
        following = self._following
        ends = {edge.node for edge in self._inputs}
        weights = {edge.node for edge in self._weights}
        while True:
            urgent = _leading_to(following, ends)
            # The engine does not call a node that only has its gradient taken.
            cut = {node for node in divisible if not urgent.isdisjoint(following[node])}
            beside = [x for node in urgent - cut for x in following[node] if x not in urgent]
            more = weights.intersection([*urgent, *_graph_behind(beside)]) - ends
            if not more:
                return urgent, [n for n, edge in enumerate(self._weights) if edge.node in ends]
            ends |= more

    def run_second(self) -> Grads:
        with torch.inference_mode(False), torch.no_grad():
            while self._cuts:  # each frees what it kept before the next one runs
                cut = self._cuts.pop()
                self._add(cut.edges, cut.second_part())
        late = [number for number in range(len(self._weights)) if number not in self._found]
        starts = [(GradientEdge(*edge), grad) for edge, grad in self._sent.items()]
        self._found.update(zip(late, _grad(starts, [self._weights[number] for number in late])))
        return [self._found[number] for number in range(len(self._weights))]


class _Cut:
    """A compiled node that runs in two parts."""

    def __init__(self, node: Node, waiting: Collection[Node]) -> None:
        link = self._link = node.link
        self.edges: list[GradientEdge | None] = [None] * len(link.node.edges)  # to `waiting` nodes
        for place, (following, number) in zip(link.places, node.next_functions):
            if following in waiting:
                self.edges[place] = GradientEdge(following, number)
        self._postponed = Postponed([edge is not None for edge in self.edges])
        self._marks: dict[int, tuple[int, int]] = {}  # a held tensor's version and address

    @contextmanager
    def first_part(self) -> Iterator[None]:
        """While PyTorch's engine calls the node, perhaps on a thread of its own."""
        self._link.postponed = self._postponed
        try:
            yield
        finally:
            self._link.postponed = None

    def take_first_results(self) -> Grads:
        results, self._postponed.results = self._postponed.results, []
        return [x if edge else None for x, edge in zip(results, self.edges)]

    def protect(self, reachable: Collection[int]) -> None:
        """Of the tensors that the second part reads, copy those in this memory, and watch the rest."""
        if (second := self._postponed.second) is None:
            return
        for slot, held in enumerate(second.buffers):
            tensor = tensor_behind(held[0])
            if tensor is not None and _memory(tensor) in reachable:
                with borrowing(self._link.gpus):
                    second.copy(slot)
            elif tensor is not None and not tensor.is_inference():  # which has no version
                self._marks[slot] = _mark(tensor)

    def second_part(self) -> Grads:
        if (second := self._postponed.second) is None:
            return []
        for slot, mark in self._marks.items():
            if _mark(tensor_behind(second.buffers[slot][0])) != mark:
                raise second.changed(slot)
        with borrowing(self._link.gpus):
            results = second()
        exported = export(results, ())
        return [None if result is None else exported[id(result)] for result in results]


def _mark(x: torch.Tensor) -> tuple[int, int]:
    return x._version, address_getter()(x)


def _grad(starts: list[tuple[GradientEdge, torch.Tensor]], targets: list[GradientEdge]) -> Grads:
    if not (starts and targets):
        return [None] * len(targets)
    roots, seeds = zip(*starts)
    return list(torch.autograd.grad(roots, targets, seeds, allow_unused=True))


def _edges(places: Sequence[Any], what: str) -> list[GradientEdge]:
    for number, place in enumerate(places):
        if not isinstance(place, torch.Tensor | GradientEdge):
            kind = f"{type(place).__module__}.{type(place).__name__}"
            raise RuntimeError(
                f"the outputs are PyTorch's, so `{what}` takes PyTorch's tensors and GradientEdges, not {kind}"
            )
        if isinstance(place, torch.Tensor) and not place.requires_grad:
            raise RuntimeError(f"element {number} of `{what}` does not require grad")
    return [x if isinstance(x, GradientEdge) else get_gradient_edge(x) for x in places]


def _seeds(roots: Sequence[GradientEdge], given: Any) -> list[torch.Tensor]:
    """The roots' gradients, checked now, since some may be used only in `finish()`."""
    listed = torch.autograd._tensor_or_tensors_to_tuple(given, len(roots))
    if len(listed) != len(roots):
        raise RuntimeError(f"{len(listed)} gradients were given for {len(roots)} outputs")
    return list(torch.autograd._make_grads(roots, listed, is_grads_batched=False))


def _memory(x: torch.Tensor) -> int:
    """A number that is equal for tensors that share their storage."""
    return x.untyped_storage()._cdata if torch._C._has_storage(x) else id(x)


def _graph_behind(starts: Iterable[Node]) -> dict[Node, list[Node]]:
    """Each node that the starts lead to, with those that it sends to."""
    following, stack = {}, list(starts)
    while stack:
        node = stack.pop()
        if node not in following:
            following[node] = [x for x, _ in node.next_functions if x is not None]
            stack += following[node]
    return following


def _leading_to(following: dict[Node, list[Node]], ends: Collection[Node]) -> set[Node]:
    """The ends that are in the graph, and all nodes that lead to one."""
    senders: dict[Node, list[Node]] = {node: [] for node in following}
    for node, receivers in following.items():
        for receiver in receivers:
            senders[receiver].append(node)
    found = set()
    stack = [node for node in ends if node in following]
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            stack += senders[node]
    return found


def _divisible(nodes: Iterable[Node]) -> list[Node]:
    """The compiled nodes, but for higher derivatives and the nodes that those send through."""
    compiled = [node for node in nodes if type(node) is Compiled._backward_cls]
    higher = [node for node in compiled if node.link.is_higher]
    whole = {*higher, *map(lower_of, higher)}
    return [node for node in compiled if node not in whole]
