"""Gradient clipping, spelled as in `torch.nn.utils`."""

from __future__ import annotations

from collections.abc import Iterable

from ..autograd import no_grad
from ..capture.compile import compile
from ..core.tensor import Tensor
from ..ops.creation import zeros
from ..ops.shape import stack

__all__ = ["clip_grad_norm_"]


@compile
def _total_norm(grads: list[Tensor], norm_type: float) -> Tensor:
    return stack([grad.norm(norm_type) for grad in grads]).norm(norm_type)


@compile
def _scale(grads: list[Tensor], total: Tensor, max_norm: float) -> None:
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(scale)


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm before."""
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [parameter.grad for parameter in listed if parameter.grad is not None]
    if not grads:
        return zeros(())
    total = _total_norm(grads, float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {total.item()}, so they cannot be clipped")
    _scale(grads, total, float(max_norm))
    return total
