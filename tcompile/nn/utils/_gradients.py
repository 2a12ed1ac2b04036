"""Gradient clipping. It always runs as fused kernels, whatever `foreach` asks for."""

from __future__ import annotations

from collections.abc import Iterable

from ...autograd import no_grad
from ...capture.compile import compile
from ...core.tensor import Tensor
from ...ops.creation import zeros
from ...ops.shape import stack

Tensors = Tensor | Iterable[Tensor]


@compile
def _total_norm(grads: list[Tensor], norm_type: float) -> Tensor:
    return stack([grad.norm(norm_type) for grad in grads]).norm(norm_type)


@compile
def _scale(grads: list[Tensor], total: Tensor, max_norm: float) -> None:
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(scale)


@compile
def _clamp(grads: list[Tensor], bound: float) -> None:
    for grad in grads:
        grad.clamp_(-bound, bound)


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _grads(parameters: Tensors) -> list[Tensor]:
    return [parameter.grad for parameter in _listed(parameters) if parameter.grad is not None]


@no_grad()
def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed = _listed(tensors)
    total = _total_norm(listed, float(norm_type)) if listed else zeros(())
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {total.item()}, so they cannot be clipped")
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    if grads := _grads(parameters):
        _scale(grads, total_norm, float(max_norm))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm before."""
    listed = _listed(parameters)
    total = get_total_norm(_grads(listed), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(listed, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    if grads := _grads(parameters):
        _clamp(grads, float(clip_value))
