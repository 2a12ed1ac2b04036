"""Distances between vectors, and the losses that ask for a margin."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..core.dispatch import op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.layout import broadcast_shapes
from .activation import logsigmoid
from .arguments import cast
from .chunks import in_chunks
from .creation import iota
from .losses import Legacy, loss, reduced, reduction_of, require
from .order import searchsorted
from .padding import padded
from .rearrange import triu_indices

__all__ = [
    "cosine_embedding_loss",
    "cosine_similarity",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "pairwise_distance",
    "pdist",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


@loss
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm = x.norm(2, dim, keepdim=True)
        return x / (norm - norm.detach() + eps).where(norm < eps, norm)

    shape = broadcast_shapes(x1._meta.shape, x2._meta.shape)
    first, second = (cast(x, dtypes.promote_types(x1.dtype, x2.dtype)) for x in (x1, x2))
    return (unit(first.expand(shape)) * unit(second.expand(shape))).sum(dim)


@op
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim=keepdim)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.ndim != 2:
        raise RuntimeError(f"pdist takes a matrix, not {list(input.shape)}")
    pairs = triu_indices(len(input), len(input), 1, device=input.device).unbind()
    elements = len(pairs[0]) * input.shape[1]
    return in_chunks(lambda i, j, x: (x[i] - x[j]).norm(p, 1), 0, elements, pairs, input)


def _same_rank(*tensors: Tensor) -> None:
    if len({x.ndim for x in tensors}) > 1:
        raise RuntimeError(f"the shapes {[list(x.shape) for x in tensors]} must be equally long")


@loss
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    if target.ndim > 1 or input1.ndim != target.ndim + 1 or input2.ndim != input1.ndim:
        raise RuntimeError(
            "cosine_embedding_loss takes two matrices and a vector of signs, or one row of each"
        )
    first, second = ((x * x).sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    losses = (1 - cosine).where(target == 1, (cosine - margin).clamp(min=0).where(target == -1, 0))
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    losses = input.where(target != -1, 0) + (margin - input).clamp(min=0).where(target != 1, 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    _same_rank(input1, input2, target)
    losses = (margin - target * (input1 - input2)).clamp(min=0)
    return reduced(losses, reduction_of(size_average, reduce, reduction))


@loss
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    return reduced(-logsigmoid(input * target), reduction_of(size_average, reduce, reduction))


@loss
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    losses = -(target * logsigmoid(input) + (1 - target) * logsigmoid(-input))
    losses = losses if weight is None else losses * weight
    return reduced(losses.mean(-1), reduction_of(size_average, reduce, reduction))


@loss
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    if weight is not None and weight.ndim != 1:
        raise ValueError(f"the weight must have one dimension, not {weight.ndim}")
    scores = input if input.ndim == 2 else input.reshape(1, -1)
    if input.ndim > 2 or target.ndim > 1 or target.numel() != scores.shape[0]:
        raise RuntimeError(
            f"labels of {list(target.shape)} do not fit scores of {list(input.shape)}"
        )
    labels = target.reshape(scores.shape[0], 1)
    excess = (margin - scores.gather(1, labels) + scores).relu() ** p
    excess = excess if weight is None else excess * weight[labels]
    losses = excess.where(iota(scores.shape[1:], input.device) != labels, 0).mean(1)
    return reduced(losses.view(target.shape), reduction_of(size_average, reduce, reduction))


@loss
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    if input.ndim not in (1, 2) or target.shape != input.shape or input.shape[-1] == 0:
        raise RuntimeError(
            f"labels of {list(target.shape)} do not fit scores of {list(input.shape)}"
        )
    target = require(target >= -1, target, RuntimeError, "a label cannot be below -1")
    listed = (target < 0).cumsum(-1) == 0  # the labels end at the first negative one
    labels = target.where(listed, 0)
    wrong = target.new_zeros(target.shape).scatter_add(-1, labels, cast(listed, dtypes.int64)) == 0
    # The wrong scores above a label's bar are the end of their sorted row, so no pair is formed.
    scores = cast(input, dtypes.float64)
    rising, bars = scores.where(wrong, -math.inf).sort(-1).values, scores.gather(-1, labels) - 1
    first = searchsorted(rising, bars, right=True)
    totals = padded(rising.flip(-1).cumsum(-1).flip(-1), input.ndim - 1, 0, 1).gather(-1, first)
    counts = input.shape[-1] - first
    losses = cast((totals - counts * bars).where(listed & (counts > 0), 0).mean(-1), input.dtype)
    return reduced(losses, reduction_of(size_average, reduce, reduction))


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    if margin <= 0:
        raise ValueError(f"the margin must be positive, not {margin}")
    _same_rank(anchor, positive, negative)
    distance = distance_function or pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return reduced((margin + near - far).clamp(min=0), reduction)


@loss
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_of(size_average, reduce, reduction),
    )
