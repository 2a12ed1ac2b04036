"""`split_backward`: one backward pass that stops once the inputs have their gradients, and goes on later.

The nodes that lead to an input run first. Where such a node also sends towards weights, it splits
its own work (`Node.split`). The nodes that lead only to weights wait for `finish()`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Protocol

from ..core.state import changed_modes, graph_break, shared, state
from ..core.tensor import Tensor
from ._api import Endpoint, Endpoints, Seeds, checked_endpoints, checked_seeds, edges_of
from ._engine import BackwardPass, run_with_hooks
from ._node import CopiedOnWrite, DeferredWork, Edge, Grads, Node


class Halves(Protocol):
    """A backward in either library. Each method is called once, in this order."""

    weights: list[Any]

    def unreached(self) -> Sequence[int]:
        """The places, among the inputs and then the weights, to which no path leads."""

    def run_first(self) -> Sequence[Any]:
        """The inputs' gradients."""

    def run_second(self) -> Sequence[Any]:
        """The weights' gradients."""


def split_backward(
    outputs: Endpoints,
    grad_outputs: Seeds,
    inputs: Endpoints,
    weights: Endpoints,
    *,
    allow_unused: bool = False,
) -> tuple[Any, Callable[[], Any]]:
    """The gradients of `inputs` now, and a function `finish()` that gives those of `weights` later.

    Together they are `grad(outputs, [*inputs, *weights], grad_outputs)`, with no matmul done twice.
    The graph is freed, but for the least that `finish()` needs. No `.grad` changes. It takes
    tensors and GradientEdges, of tcompile or of PyTorch. `inputs` or `weights` may be empty.
    """
    _leave_graphs("split_backward()")
    roots, firsts, seconds = _listed(outputs), _listed(inputs), _listed(weights)
    if not (firsts or seconds):
        raise RuntimeError("`inputs` and `weights` are empty, so there is no gradient to compute")
    if not roots:
        raise RuntimeError("`outputs` is empty, so there is nothing to differentiate")
    halves: Halves
    if _is_pytorchs(roots[0]):
        under_pytorch = import_module("tcompile.torch_backend.split")  # which imports torch
        halves = under_pytorch.PytorchHalves(roots, grad_outputs, firsts, seconds)
    else:
        halves = _OwnHalves(roots, grad_outputs, firsts, seconds)
    if not allow_unused and (unreached := halves.unreached()):  # before the graph is used up
        if unreached[0] < len(firsts):
            raise _unused("input", unreached[0])
        raise _unused("weight", unreached[0] - len(firsts))
    input_grads = _returned(halves.run_first(), _keys(inputs), "input", allow_unused)
    return input_grads, _Finish(halves, _keys(weights), allow_unused)


class _Finish:
    """Computes the weights' gradients. It can be called once."""

    def __init__(self, halves: Halves, keys: list[Any] | None, allow_unused: bool) -> None:
        self._halves: Halves | None = halves
        self._keys, self._allow_unused = keys, allow_unused
        self._versions = _versions(halves.weights)

    def __call__(self) -> Any:
        _leave_graphs("the finish() of split_backward()")
        halves = self._halves
        if halves is None:
            raise RuntimeError(
                "finish() has already been called, and has freed what it needs. Keep its result."
            )
        for number, (then, now) in enumerate(zip(self._versions, _versions(halves.weights))):
            if then != now:
                raise RuntimeError(
                    f"weight {number} was changed in place between split_backward() and finish(). "
                    "Call every finish() before the optimizer's step."
                )
        self._halves = None
        return _returned(halves.run_second(), self._keys, "weight", self._allow_unused)


def _leave_graphs(what: str) -> None:
    if state.transforms is not None:
        raise NotImplementedError(f"{what} cannot run inside vmap, forward mode or func.grad")
    graph_break(f"{what} needs the real autograd graph")


def _versions(weights: Sequence[object]) -> list[int | None]:
    return [getattr(weight, "_version", None) for weight in weights]  # an edge has none


def _is_pytorchs(value: object) -> bool:
    torch: Any = sys.modules.get("torch")
    if torch is None or torch.Tensor is Tensor:
        return False
    return isinstance(value, torch.Tensor | torch.autograd.graph.GradientEdge)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    is_one = isinstance(given, Tensor) or hasattr(given, "output_nr")  # an edge is a tuple
    return [given] if is_one else list(given)


def _keys(given: object) -> list[Any] | None:
    return list(given) if isinstance(given, Mapping) else None


def _returned(
    grads: Sequence[object], keys: list[Any] | None, what: str, allow_unused: bool
) -> Any:
    for number, grad in enumerate(grads):
        if grad is None and not allow_unused:
            raise _unused(what, number)
    return tuple(grads) if keys is None else dict(zip(keys, grads))


def _unused(what: str, number: int) -> RuntimeError:
    return RuntimeError(
        f"the outputs do not depend on {what} {number}. Pass allow_unused=True to get None for it."
    )


class _OwnHalves(BackwardPass):
    """A split backward on tcompile's tensors.

    Both parts are one pass, since checkpoints and hooks know a backward by its pass.
    """

    def __init__(
        self,
        outputs: list[Endpoint],
        grad_outputs: Seeds,
        inputs: list[Endpoint],
        weights: list[Endpoint],
    ) -> None:
        roots = checked_endpoints(outputs, "outputs")
        self._seeds = list(zip(edges_of(roots), checked_seeds(roots, grad_outputs)))
        self._inputs = edges_of(checked_endpoints(inputs, "inputs")) if inputs else []
        self.weights, self._weights = weights, edges_of(checked_endpoints(weights, "weights"))
        super().__init__(edges_of(roots), self._inputs + self._weights, (), accumulate_grad=False)
        self._urgent = {node for node, _ in self._inputs}  # the nodes that lead to an input
        for node in self.schedule:  # oldest first
            if any(edge is not None and edge[0] in self._urgent for edge in node.edges):
                self._urgent.add(node)
        # What has been put off: a node's edges towards weights, and the rest of its work.
        self._deferred: list[tuple[list[Edge | None], DeferredWork]] = []
        # What has been sent towards weights, or found for them, and waits for the second part.
        self._sent: list[tuple[Edge, CopiedOnWrite]] = []
        self._found: dict[Edge, CopiedOnWrite] = {}

    def unreached(self) -> list[int]:
        targets = enumerate(self._inputs + self._weights)
        return [place for place, (node, _) in targets if node not in self.schedule]

    def _running(self) -> AbstractContextManager[None]:
        off = {"tape": None, "autocast": None, "operator": None}
        return changed_modes(grad_enabled=False, inference=False, backward_pass=self, **off)

    def run_first(self) -> Grads:
        with self._running():
            while self._seeds:
                self.send(*self._seeds.pop(0), None)
            for node in reversed(self.schedule):
                if node in self._urgent:
                    self._run_first_part_of(node)
            found = [self.found.get(edge) for edge in self._inputs]
            self._keep_only_the_second_part()
        return found

    def _run_first_part_of(self, node: Node) -> None:
        """Run a node that leads to an input. Its work for weights is put off, if it can be split."""
        grads = self.inbox.pop(node, None) or [None] * len(node.metas)
        wanted, captured = self.schedule[node], self.captures.get(node, ())
        node.arrive(grads, captured)
        self.capture(node, grads, captured)
        self.before_hooks.clear()
        if True not in wanted:
            return
        now = [flag and edge[0] in self._urgent for flag, edge in zip(wanted, node.edges)]  # type: ignore[index]
        later = [flag and not is_urgent for flag, is_urgent in zip(wanted, now)]
        hooks, rest = node.hooks, None
        if shared.anomaly or (hooks is not None and (hooks.before or hooks.after)):
            results = run_with_hooks(node, grads, wanted, False)  # which must see all the results
        elif True in later:
            results, rest = node.split(grads, now, later)
        else:
            results = node.run(grads, wanted, False)
        for edge, needed, grad in zip(node.edges, wanted, results):
            if needed and edge is not None and grad is not None:
                self.send(edge, grad, node)
        if rest is not None:
            self._deferred.append(
                ([e if flag else None for e, flag in zip(node.edges, later)], rest)
            )

    def _keep_only_the_second_part(self) -> None:
        """Drop the nodes that have run, which would keep the inputs alive."""
        for node, grads in self.inbox.items():
            self._sent += [
                ((node, n), CopiedOnWrite(g)) for n, g in enumerate(grads) if g is not None
            ]
        for edge in self._weights:
            if (grad := self.found.get(edge)) is not None:
                self._found[edge] = CopiedOnWrite(grad)
        self.inbox, self.found, self._inputs = {}, {}, []
        self.schedule = {n: wanted for n, wanted in self.schedule.items() if n not in self._urgent}
        self.captures = {n: wanted for n, wanted in self.captures.items() if n in self.schedule}
        self._urgent.clear()

    def run_second(self) -> Grads:
        with self._running():
            self.found = {edge: kept.tensor for edge, kept in self._found.items()}
            for edge, kept in self._sent:
                self.send(edge, kept.tensor, None)
            self._sent.clear()
            self._deferred.reverse()
            while self._deferred:  # each frees what it kept before the next one runs
                self._run_deferred(*self._deferred.pop())
            self.run(keep=False, ran=None)
            self.finish()
        return [self.found.get(edge) for edge in self._weights]

    def _run_deferred(self, edges: list[Edge | None], rest: DeferredWork) -> None:
        for edge, grad in zip(edges, rest()):
            if edge is not None and grad is not None:
                self.send(edge, grad, None)
