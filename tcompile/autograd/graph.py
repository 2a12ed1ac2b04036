"""Edges of the autograd graph, and hooks on what it saves."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

from ..core.state import SavedHooks, graph_break, running_backward, state
from ..core.tensor import Tensor, counter_of
from ._node import CopiedOnWrite, Node, edge_of

__all__ = [
    "GradientEdge",
    "Node",
    "allow_mutation_on_saved_tensors",
    "disable_saved_tensors_hooks",
    "get_gradient_edge",
    "increment_version",
    "register_multi_grad_hook",
    "save_on_cpu",
    "saved_tensors_hooks",
]


class GradientEdge(NamedTuple):
    """The place where a tensor's gradient arrives. It keeps the graph alive, and not the tensor."""

    node: Node
    output_nr: int


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    graph_break("get_gradient_edge() needs the real autograd graph")
    edge = edge_of(tensor)
    if edge is None:
        raise RuntimeError("a tensor that does not require grad has no gradient edge")
    return GradientEdge(*edge)


class saved_tensors_hooks:
    """In this block, what is saved for backward goes through `pack_hook`, and later `unpack_hook`."""

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self._hooks = pack_hook, unpack_hook
        self._before: list[SavedHooks | None] = []

    def __enter__(self) -> None:
        if state.saved_hooks_refusal is not None:
            raise RuntimeError(state.saved_hooks_refusal)
        graph_break("saved_tensors_hooks apply from here on")
        self._before.append(state.saved_hooks)
        state.saved_hooks = self._hooks

    def __exit__(self, *error: object) -> None:
        try:
            graph_break("saved_tensors_hooks end here")
        finally:
            state.saved_hooks = self._before.pop()


class save_on_cpu(saved_tensors_hooks):
    """In this block, what is saved for backward waits in the CPU's memory.

    `pin_memory` allows page-locked memory to be used; none is.
    """

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.detach().cpu(), x.device), lambda kept: kept[0].to(kept[1]))


@contextlib.contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """In this block, `saved_tensors_hooks` raise a RuntimeError with this message."""
    if state.saved_hooks is not None:
        raise RuntimeError(error_message)
    before, state.saved_hooks_refusal = state.saved_hooks_refusal, error_message
    try:
        yield
    finally:
        state.saved_hooks_refusal = before


def allow_mutation_on_saved_tensors() -> saved_tensors_hooks:
    """What is saved in this block may be changed in place: it is copied just before."""
    return saved_tensors_hooks(CopiedOnWrite, lambda kept: kept.tensor)


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tell autograd of a change that it could not see, such as one made through NumPy."""
    graph_break("increment_version() counts a write that has really happened")
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        counter_of(each).version += 1


class _Handles(contextlib.ExitStack):
    """The handles of several hooks, which `remove()` removes together."""

    remove = contextlib.ExitStack.close


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[[Any], Any], *, mode: str = "all"
) -> _Handles:
    """Call `fn` once in each backward that reaches any of the tensors.

    It gets a list of their gradients, None where there is none, once the last has arrived; with
    `mode="any"`, the first to arrive. The result has `remove()`.
    """
    if mode not in ("all", "any"):
        raise ValueError(f'mode must be "all" or "any", not {mode!r}')
    # Weakly, since these nodes hold the hooks. A leaf's node comes and goes.
    places = [weakref.ref(x if x.is_leaf else get_gradient_edge(x).node) for x in tensors]
    arrivals: weakref.WeakKeyDictionary[object, dict[int, Tensor | None]] = (
        weakref.WeakKeyDictionary()
    )

    def is_reached(place: object) -> bool:
        node = get_gradient_edge(place).node if _is_trained(place) else place
        return isinstance(node, Node) and node in running_backward().schedule

    def arrive(number: int, grad: Tensor | None) -> None:
        grads = arrivals.setdefault(running_backward(), {})
        grads[number] = grad
        if mode == "any":
            if len(grads) == 1:
                fn(grad)
        elif all(n in grads or not is_reached(places[n]()) for n in range(len(places))):
            fn([grads.pop(n, None) for n in range(len(places))])

    handles = _Handles()
    for number, tensor in enumerate(tensors):
        if mode == "all" or tensor._is_tracked:
            hook: Any = functools.partial(arrive, number)
            hook.counts_outputs = mode == "all"  # a compiled node calls it for unused outputs too
            handles.enter_context(tensor.register_hook(hook))
    return handles


def _is_trained(place: object) -> TypeGuard[Tensor]:
    return isinstance(place, Tensor) and place._is_tracked
