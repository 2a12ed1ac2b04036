"""The losses of `nn.functional`."""

from __future__ import annotations

from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT
from .arguments import cast, widened
from .autocast import full_precision
from .indexing import checked_index

__all__ = ["cross_entropy", "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss"]


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}')
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


@op
@full_precision
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced((input - target) ** 2, reduction)


@op
@full_precision
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced((input - target).abs(), reduction)


@op
@full_precision
def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise RuntimeError(f"beta cannot be negative: {beta}")
    gap = (input - target).abs()
    return reduced(
        gap if beta == 0 else (0.5 / beta * gap * gap).where(gap < beta, gap - 0.5 * beta),
        reduction,
    )


def _by_class(log_probs: Tensor, weight: Tensor | None) -> tuple[Tensor, int]:
    """Weighted log-probabilities, and the dimension of the classes."""
    dim = min(log_probs.ndim - 1, 1)
    if weight is not None and weight.shape != (log_probs.shape[dim],):
        raise RuntimeError(
            f"weight needs one element for each of {log_probs.shape[dim]} classes, not {list(weight.shape)}"
        )
    return log_probs if weight is None else log_probs * weight.view(
        -1, *[1] * (log_probs.ndim - dim - 1)
    ), dim


def _labelled(
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    weighted, dim = _by_class(log_probs, weight)
    classes, expected = log_probs.shape[dim], log_probs.shape[:dim] + log_probs.shape[dim + 1 :]
    if target.shape != expected:
        error = (
            ValueError if target.ndim and dim and target.shape[0] != expected[0] else RuntimeError
        )
        raise error(
            f"scores of shape {list(log_probs.shape)} need labels of shape {list(expected)}, not {list(target.shape)}"
        )
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"labels must be int64, not {target.dtype}")
    counted = cast(target, dtypes.int64) != ignore_index
    labels = checked_index(target.where(counted, 0), classes).unsqueeze(dim)
    axes = tuple([None if d == dim else d for d in range(log_probs.ndim)])
    losses = -apply(P.Gather, (weighted, labels), axes, labels._meta.shape).squeeze(dim)
    if smoothing != 0:
        losses = (1 - smoothing) * losses - smoothing / classes * weighted.sum(dim)
    counts = (
        cast(counted, losses.dtype)
        if weight is None
        else weight[labels.squeeze(dim)].where(counted, 0)
    )
    return reduced(losses.where(counted, 0), reduction, counts)


@op
@full_precision
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return cast(
        _labelled(widened(input, "nll_loss"), target, weight, ignore_index, reduction, 0),
        input.dtype,
    )


@op
@full_precision
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    log_probs = widened(input, "cross_entropy").log_softmax(min(input.ndim - 1, 1))
    if target.dtype.kind != FLOAT or target.shape != input.shape:
        return cast(
            _labelled(log_probs, target, weight, ignore_index, reduction, label_smoothing),
            input.dtype,
        )
    weighted, dim = _by_class(log_probs, weight)
    if label_smoothing != 0:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    return cast(reduced(-(weighted * target).sum(dim), reduction), input.dtype)
