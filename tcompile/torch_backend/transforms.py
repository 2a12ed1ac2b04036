"""`torch.func` in Dynamo's graphs, where a transform is its function's nodes between some markers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import autograd
from ..autograd._internal import (
    finish_transform,
    finish_vmap,
    forget_tangents,
    one_sample,
    primal_of,
    released,
    running_transforms,
    stacked_samples,
    start_transform,
    start_vmap,
    tangents_of,
    variable,
    with_tangent,
)
from ..core.state import state
from ..core.tensor import Tensor, wrap_dim
from ..ir.layout import Level
from ..ops.creation import ones_like, zeros_like
from .nodes import Node

_OPENING = {"_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting"}
_OPENING |= {"_enter_dual_level"}
_CLOSING = {name.replace("increment", "decrement").replace("enter", "exit") for name in _OPENING}
# These prepare PyTorch's own machinery, and mean nothing to ours.
_HOUSEKEEPING = {
    "lazy_load_decompositions",
    "_maybe_load_decompositions",
    "_saved_tensors_hooks_disable",
    "_saved_tensors_hooks_enable",
    "set_inplace_requires_grad_allowed",
}


def marker_of(node: Node) -> str | None:
    """The name of the node's function, if it is part of a transform itself."""
    name, home = getattr(node.target, "__name__", ""), getattr(node.target, "__module__", None)
    is_known = name in _HOUSEKEEPING or (name.startswith("_") and name in vars(Markers))
    return name if is_known and name[:2] != "__" and str(home).startswith("torch.") else None


class TransformSpan(NamedTuple):
    """Nodes that cannot be in several segments: a transform, and all that use its wrapped tensors."""

    nodes: Sequence[Node]
    is_closed: bool  # if not, it reaches beyond the nodes that were searched


def spans_of(nodes: Sequence[Node]) -> list[TransformSpan]:
    """Find the stretches of these nodes that belong to `torch.func` transforms."""
    spans: list[TransformSpan] = []
    current: list[Node] = []
    depth, awaited = 0, set[Node]()
    for node, following in zip(nodes, [*nodes[1:], None]):
        marker = marker_of(node)
        if not (current or marker):
            continue
        current.append(node)
        depth += (marker in _OPENING) - (marker in _CLOSING)
        awaited.discard(node)
        if node.meta["tcompile_is_wrapped"]:
            awaited.update(node.users)
        after = following and marker_of(following)
        # Housekeeping markers belong to the span of the transform beside them.
        joins_next = after in _HOUSEKEEPING or (marker in _HOUSEKEEPING and after in _OPENING)
        if following is None or not (depth or awaited or joins_next):
            is_whole = not _OPENING.isdisjoint(map(marker_of, current))
            spans.append(TransformSpan(current, is_whole and not depth and not awaited))
            current = []
    return spans


class _Running(NamedTuple):
    """A transform that a marker has opened, and that none has closed yet."""

    level: Level
    grad_enabled: bool  # outside it
    variables: list[Tensor] | None = None  # for `grad` and `vjp`


class Markers:
    """Has a method for each marker. PyTorch numbers the running transforms from 1."""

    def __init__(self) -> None:
        self._running: list[_Running] = []
        self._has_own_dual_level: list[bool] = []  # and not that of a `jvp`
        self._released: dict[int, Tensor] = {}

    def function_of(self, node: Node) -> Callable[..., Any]:
        name = marker_of(node) or ""
        if name == "_wrap_for_grad" and "_set_tensor_requires_grad" in map(marker_of, node.users):
            return self._variable
        return (lambda *args: None) if name in _HOUSEKEEPING else getattr(self, name)

    # vmap

    def _vmap_increment_nesting(self, size: int, randomness: str) -> None:
        self._running.append(_Running(start_vmap(size, randomness), state.grad_enabled))

    def _vmap_decrement_nesting(self) -> None:
        finish_vmap(self._running.pop().level)

    def _add_batch_dim(self, x: Tensor, dim: int, number: int) -> Tensor:
        return one_sample(x, wrap_dim(dim, x.ndim), self._running[number - 1].level)

    def _remove_batch_dim(self, x: Tensor, number: int, size: int, dim: int) -> Tensor:
        level = self._running[number - 1].level
        return stacked_samples(x, level, size, wrap_dim(dim, x.ndim + 1)).clone()

    # Reverse mode

    def _grad_increment_nesting(self) -> None:
        self._running.append(_Running(start_transform(), state.grad_enabled, []))

    def _grad_decrement_nesting(self) -> None:
        finish_transform(self._running.pop().level)

    def _wrap_for_grad(self, x: Tensor, number: int) -> Tensor:
        return x

    def _variable(self, x: Tensor, number: int) -> Tensor:
        _, grad_enabled, variables = self._running[number - 1]
        assert variables is not None
        with autograd.set_grad_enabled(grad_enabled):
            variables.append(variable(x)[0])
        return variables[-1]

    def _set_tensor_requires_grad(self, x: Tensor) -> Tensor:
        return x

    def _unwrap_for_grad(self, x: Tensor, number: int) -> Tensor:
        _, grad_enabled, variables = self._running[number - 1]
        if variables is None or not x._is_tracked or id(x) in self._released:
            return x
        with autograd.set_grad_enabled(grad_enabled):
            return released([x], variables)[0].clone()

    def _autograd_grad(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        grad_outputs: Sequence[Tensor] | None = None,
        retain_graph: bool = False,
        create_graph: bool = True,
    ) -> tuple[Tensor, ...]:
        """The backward inside `grad` or `vjp`. An input that the outputs do not use gets zeros."""
        for each in self._running:
            if any(x is inputs[0] for x in each.variables or ()):
                create_graph = create_graph and each.grad_enabled
        seeds = grad_outputs or list(map(ones_like, outputs))
        live = [(y.clone(), seed) for y, seed in zip(outputs, seeds) if y._is_tracked]
        if not live:
            return tuple(map(zeros_like, inputs))
        roots, given = map(list, zip(*live))
        with autograd.set_grad_enabled(create_graph):
            again = any(x._is_tracked for x in released(roots + given, list(inputs)))
            found = autograd.grad(roots, inputs, given, True, again, allow_unused=True)
            grads = [zeros_like(x) if g is None else g for g, x in zip(found, inputs)]
            grads = released(grads, []) if again else grads
        self._released.update({id(g): g for g in grads})
        return tuple(grads)

    # Forward mode

    def _jvp_increment_nesting(self) -> None:
        self._running.append(_Running(start_transform("dual"), state.grad_enabled))

    def _jvp_decrement_nesting(self) -> None:
        _finish_dual(self._running.pop().level)

    def _enter_dual_level(self) -> None:
        self._has_own_dual_level.append(not running_transforms().dual)
        if self._has_own_dual_level[-1]:
            start_transform("dual")

    def _exit_dual_level(self, level: int) -> None:
        if self._has_own_dual_level.pop():
            _finish_dual(running_transforms().dual[-1])

    def _set_fwd_grad_enabled(self, mode: bool) -> None:
        if not mode:
            raise NotImplementedError("forward mode is turned off inside a transform")

    def _make_dual(self, x: Tensor, tangent: Tensor, level: int = 0) -> Tensor:
        return with_tangent(x, tangent, running_transforms().dual[-1])

    def _unpack_dual(self, x: Tensor, level: int = 0) -> tuple[Tensor, Tensor | None]:
        innermost = running_transforms().dual[-1]
        return primal_of(x, innermost), tangents_of([x], innermost)[0]


def _finish_dual(level: Level) -> None:
    forget_tangents(level)
    finish_transform(level)
