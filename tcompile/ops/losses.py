"""The losses of `nn.functional` for regression and classification."""

from __future__ import annotations

import functools
import math
import warnings

from ..autograd._internal import with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT
from .activation import logsigmoid
from .arguments import cast, checked_tensor, result_type
from .autocast import Operator, full_precision
from .indexing import checked_index
from .layouts import gives_contiguous
from .rounding import rounds_once
from .temporaries import gives_view

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "gaussian_nll_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
]

Legacy = bool | None  # `size_average` and `reduce`, which came before `reduction`


def loss(function: Operator) -> Operator:
    """Makes an operator that computes half types in float32, and rounds its result once."""

    rounded = rounds_once(function)

    @functools.wraps(function)
    def checking(*args: object, **kwargs: object) -> Tensor:
        operands = [*args, *kwargs.values()]
        reals = [x for x in operands if isinstance(x, Tensor) and x.dtype.kind == FLOAT]
        if not reals:
            raise RuntimeError(f"{function.__name__} needs a floating-point input")
        return cast(rounded(*args, **kwargs), result_type(*reals))

    return op(full_precision(checking))  # type: ignore[return-value]


def reduction_of(size_average: Legacy, reduce: Legacy, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    if reduce is False:
        return "none"
    return "sum" if size_average is False else "mean"


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}')
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


def require(holds: Tensor, values: Tensor, error: type[Exception], message: str) -> Tensor:
    """`values`, once `holds` is seen to. It is checked as an index is, which needs no graph break."""
    try:
        return values + apply(P.CheckIndex, (cast(~holds, dtypes.int64),), 1, False, RuntimeError)
    except RuntimeError:
        raise error(message) from None


def _same_shape(input: Tensor, other: Tensor, name: str) -> None:
    if input.shape != other.shape:
        raise ValueError(
            f"{name} must be {list(input.shape)}, as the input is, not {list(other.shape)}"
        )


# Regression


def _difference(input: Tensor, target: Tensor) -> Tensor:
    if input.shape != checked_tensor(target).shape:
        warnings.warn(
            f"a target of {list(target.shape)} is broadcast against an input of {list(input.shape)}, "
            "which is rarely meant",
            stacklevel=6,
        )
    return input - target


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None:
        _same_shape(losses, weight, "weight")
    return losses if weight is None else losses * weight


@loss
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    losses = _weighted(_difference(input, target) ** 2, weight)
    return reduced(losses, reduction_of(size_average, reduce, reduction), weight)


@loss
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    losses = _weighted(_difference(input, target).abs(), weight)
    return reduced(losses, reduction_of(size_average, reduce, reduction), weight)


def _huber(difference: Tensor, delta: float) -> Tensor:
    gap = difference.abs()
    return (0.5 * difference * difference).where(gap < delta, delta * (gap - 0.5 * delta))


@loss
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    if beta < 0:
        raise RuntimeError(f"beta cannot be negative: {beta}")
    difference = _difference(input, target)
    losses = difference.abs() if beta == 0 else _huber(difference, beta) / beta
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    if delta <= 0:
        raise RuntimeError(f"delta must be positive, not {delta}")
    return reduced(_weighted(_huber(_difference(input, target), delta), weight), reduction)


@loss
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Legacy = None,
    eps: float = 1e-8,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
        losses = losses + stirling.where(target > 1, 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    var = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] else var
    if var.ndim != input.ndim or [b for a, b in zip(input.shape, var.shape) if a != b] not in (
        [],
        [1],
    ):
        raise ValueError(f"a variance of {list(var.shape)} does not fit {list(input.shape)}")
    var = require(~(var < 0), var, ValueError, "a variance cannot be negative")
    var = (var - var.detach() + eps).where(var < eps, var)  # the floor does not stop the gradient
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


# Probabilities

_LEAST_VARIANCE = 9.999999960041972e-13  # PyTorch's: 1e-12 in float32


@with_derivative(
    lambda g, a, b: g * (a - b) / (a * (1 - a)).clamp(min=_LEAST_VARIANCE),
    lambda g, a: g * ((-a).log1p() - a.log()),
)
def _binary_cross_entropy(p: Tensor, target: Tensor) -> Tensor:
    """Logarithms stop at -100, as in PyTorch, so that a sure mistake has a finite loss."""
    return (target - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100)


@loss
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    _same_shape(input, target, "the target")
    if target.dtype is not input.dtype:
        raise RuntimeError(f"the target must be {input.dtype}, as the input is, not {target.dtype}")
    valid = (input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)
    losses = _binary_cross_entropy(input, target)
    losses = require(valid, losses, RuntimeError, "binary_cross_entropy needs values from 0 to 1")
    losses = losses if weight is None else losses * weight
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    _same_shape(input, target, "the target")
    log_p = logsigmoid(input)
    log_p = log_p if pos_weight is None else log_p * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input - log_p
    losses = losses if weight is None else losses * weight
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    losses = (
        target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    )
    reduction = reduction_of(size_average, reduce, reduction)
    if reduction == "batchmean":
        return losses.sum() / (input.shape[0] if input.ndim else 1)
    return reduced(losses, reduction)


# Classes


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


def _is_reshaped_image(input: Tensor, target: Tensor, *others: object, **options: object) -> bool:
    """Whether PyTorch computes these losses as an image's, and gives them back in their own shape."""
    names = "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing"
    given = dict(zip(names, others)) | options
    is_whole = given.get("reduction") == "none" or given.get("reduce") is False
    has_labels = target.dtype.kind != FLOAT and not given.get("label_smoothing")
    return is_whole and has_labels and input.ndim not in (1, 2, 4)


@gives_view(_is_reshaped_image)
@loss
@gives_contiguous
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    return _labelled(
        input, target, weight, ignore_index, reduction_of(size_average, reduce, reduction), 0
    )


@gives_view(_is_reshaped_image)
@loss
@gives_contiguous
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    reduction = reduction_of(size_average, reduce, reduction)
    log_probs = input.log_softmax(min(input.ndim - 1, 1))
    if target.dtype.kind != FLOAT or target.shape != input.shape:
        return _labelled(log_probs, target, weight, ignore_index, reduction, label_smoothing)
    if ignore_index >= 0:
        raise RuntimeError("ignore_index is for labels, and this target holds probabilities")
    weighted, dim = _by_class(log_probs, weight)
    if label_smoothing != 0:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    return reduced(-(weighted * target).sum(dim), reduction)
