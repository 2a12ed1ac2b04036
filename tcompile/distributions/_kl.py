"""Kullback-Leibler divergences, by the classes of the two distributions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from ..ops.activation import softplus
from ._base import Distribution, sum_last
from ._composed import Independent, LogNormal
from ._continuous import Beta, Dirichlet, MultivariateNormal, Normal
from ._discrete import Bernoulli, Categorical, OneHotCategorical

Divergence = Callable[[Any, Any], Tensor]
_DIVERGENCES: dict[tuple[type, type], Divergence] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Divergence], Divergence]:
    def register(function: Divergence) -> Divergence:
        _DIVERGENCES[type_p, type_q] = function
        return function

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    for classes in itertools.product(type(p).__mro__, type(q).__mro__):
        if classes in _DIVERGENCES:
            return _DIVERGENCES[classes](p, q)
    raise NotImplementedError(
        f"no divergence of {type(p).__name__} from {type(q).__name__} is known; see register_kl"
    )


def _weighted(gap: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """`p * gap`, with the limits where an outcome is impossible."""
    return (p * gap.masked_fill((p == 0) | (q == 0), 0)).masked_fill((q == 0) & (p != 0), math.inf)


@register_kl(Bernoulli, Bernoulli)
def _of_coins(p: Bernoulli, q: Bernoulli) -> Tensor:
    heads = _weighted(softplus(-q.logits) - softplus(-p.logits), p.probs, q.probs)
    return heads + _weighted(softplus(q.logits) - softplus(p.logits), 1 - p.probs, 1 - q.probs)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _of_classes(p: Categorical, q: Categorical) -> Tensor:
    return _weighted(p.logits - q.logits, p.probs, q.probs).sum(-1)


@register_kl(Normal, Normal)
@register_kl(LogNormal, LogNormal)
def _of_normals(p: Normal, q: Normal) -> Tensor:
    ratio = (p.scale / q.scale) ** 2
    return (ratio + ((p.loc - q.loc) / q.scale) ** 2 - 1 - ratio.log()) / 2


@register_kl(MultivariateNormal, MultivariateNormal)
def _of_vectors(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    spread = q._whitened(p.scale_tril).square().sum((-2, -1))
    distance = q._whitened((p.loc - q.loc).unsqueeze(-1)).square().sum((-2, -1))
    return q._log_scale() - p._log_scale() + (spread + distance - p.event_shape[0]) / 2


@register_kl(Dirichlet, Dirichlet)
def _of_shares(p: Dirichlet, q: Dirichlet) -> Tensor:
    gap = ((p.concentration - q.concentration) * p._mean_logarithms()).sum(-1)
    return q._log_normaliser() - p._log_normaliser() + gap


@register_kl(Beta, Beta)
def _of_betas(p: Beta, q: Beta) -> Tensor:
    return _of_shares(p._dirichlet, q._dirichlet)


@register_kl(Independent, Independent)
def _of_independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("the two take different numbers of dimensions for an event")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)
