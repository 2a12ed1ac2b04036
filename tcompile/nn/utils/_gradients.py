"""Gradient clipping. It always runs as fused kernels, whatever `foreach` asks for."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from ...autograd import no_grad
from ...capture.compile import compile
from ...capture.foreach import can_run_together, for_each
from ...core.tensor import Tensor
from ...ir.dtypes import DType, promote_types
from ...ops.creation import zeros
from ...ops.shape import stack

Tensors = Tensor | Iterable[Tensor]


def _norm_of_norms(grads: list[Tensor], norm_type: float, dtype: DType | None = None) -> Tensor:
    total = stack([grad.norm(norm_type) for grad in grads]).norm(norm_type)
    return total if dtype is None else total.to(dtype)


def _scale(grads: list[Tensor], total: Tensor, max_norm: float) -> None:
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(scale.to(grad.device))


def _clamp(grads: list[Tensor], bound: float) -> None:
    for grad in grads:
        grad.clamp_(-bound, bound)


_compiled = {function: compile(function) for function in (_norm_of_norms, _scale, _clamp)}


def _norm_of_piece(norm_type: float, row: list[Tensor], shared: list[Any]) -> Tensor:
    return row[0].to(row[0].dtype.wide).norm(norm_type)


def _change_piece(change: Any, row: list[Tensor], shared: list[Any]) -> None:
    change(row, *shared)


def _change(change: Any, grads: list[Tensor], anchors: list[Tensor], *shared: Any) -> None:
    """`change(grads, *shared)`: on a GPU for all at once, and else as a compiled function."""
    if can_run_together(grads):
        left = for_each(_change_piece, change, [grads], shared, anchors[0]).left
        grads = [grads[row] for row in left]
    if grads:
        with no_grad():
            _compiled[change](grads, *shared)


def _total_norm(
    tensors: list[Tensor], norm_type: float, error_if_nonfinite: bool, anchors: list[Tensor]
) -> Tensor:
    dtype = None
    with no_grad():
        # The norm of the pieces' norms is the whole's, but the order 0 counts tensors.
        if norm_type != 0 and can_run_together(tensors):
            dtype = functools.reduce(promote_types, {x._meta.dtype for x in tensors})
            norms, left = for_each(_norm_of_piece, norm_type, [tensors], (), anchors[0])
            device = tensors[0].device
            tensors = [
                x if x.device is device else x.norm(norm_type).to(device)
                for x in norms + [tensors[row] for row in left]
            ]
        total = _compiled[_norm_of_norms](tensors, norm_type, dtype) if tensors else zeros(())
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {total.item()}, so they cannot be clipped")
    return total


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _grads(parameters: list[Tensor]) -> list[Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None]


def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed = _listed(tensors)
    return _total_norm(listed, float(norm_type), error_if_nonfinite, listed)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    listed = _listed(parameters)
    _change(_scale, _grads(listed), listed, total_norm, float(max_norm))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm before."""
    listed = _listed(parameters)
    grads = _grads(listed)
    total = _total_norm(grads, float(norm_type), error_if_nonfinite, listed)
    _change(_scale, grads, listed, total, float(max_norm))
    return total


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    listed = _listed(parameters)
    _change(_clamp, _grads(listed), listed, float(clip_value))
