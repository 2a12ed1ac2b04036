"""Distributions of coins and of classes. Each is given by its `probs` or by its `logits`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Operand, Tensor
from ..ops.distributions import bernoulli
from ..ops.layers import one_hot
from ..ops.limits import finfo
from ..ops.losses import binary_cross_entropy_with_logits
from ..ops.random import multinomial
from ..ops.rearrange import broadcast_shapes, broadcast_tensors
from ._base import Distribution, Parameter, broadcast


def _the_given(probs: Operand | None, logits: Operand | None) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError("pass either probs or logits, and not both")
    return logits if probs is None else probs


def _inside(probs: Tensor) -> Tensor:
    """Clamp probabilities away from 0 and 1, so that their logits are finite, as in PyTorch."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


class Bernoulli(Distribution):
    _batched = ("probs", "logits")

    def __init__(
        self,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (x,) = broadcast(_the_given(probs, logits))
        self.probs, self.logits = (x.sigmoid(), x) if probs is None else (x, _inside(x).logit())
        super().__init__(x.shape, (), validate_args)
        self._require((self.probs >= 0) & (self.probs <= 1), "probabilities from 0 to 1")

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value, lambda x: (x == 0) | (x == 1))
        logits, value = broadcast_tensors(self.logits, value)
        return -binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")


class _OverClasses(Distribution):
    _batched = ("probs", "logits")
    _is_one_hot = False

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        x: Tensor = _the_given(probs, logits)
        if x.ndim == 0:
            raise ValueError("the classes need a dimension, which is the last")
        if probs is None:
            self.logits = x - x.logsumexp(-1, keepdim=True)
            self.probs = self.logits.softmax(-1)
        else:
            self.probs = x / x.sum(-1, keepdim=True)
            self.logits = _inside(self.probs).log()
        super().__init__(x.shape[:-1], x.shape[-1:] if self._is_one_hot else (), validate_args)
        self._require(self.probs >= 0, "probabilities that are not negative, and no NaN")

    def _classes(self, sample_shape: Sequence[int]) -> Tensor:
        rows = self.probs.reshape(-1, self.probs.shape[-1])
        drawn = multinomial(rows, math.prod(sample_shape), replacement=True)
        return drawn.T.reshape((*sample_shape, *self.batch_shape))

    def _logits_at(self, classes: Tensor) -> Tensor:
        shape = broadcast_shapes(classes.shape, self.batch_shape)
        places = classes.long().expand(shape).unsqueeze(-1)
        return self.logits.expand(*shape, -1).gather(-1, places).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits.clamp(min=finfo(self.logits.dtype).min) * self.probs).sum(-1)


class Categorical(_OverClasses):
    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._classes(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(
            value, lambda x: (x == x.long()) & (x >= 0) & (x < self.probs.size(-1))
        )
        return self._logits_at(value)


class OneHotCategorical(_OverClasses):
    _is_one_hot = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return one_hot(self.probs.argmax(-1), self.event_shape[0]).to(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return one_hot(self._classes(sample_shape), self.event_shape[0]).to(self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value, lambda x: ((x == 0) | (x == 1)).all(-1) & (x.sum(-1) == 1))
        return self._logits_at(value.argmax(-1))
