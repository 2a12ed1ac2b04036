"""Distributions that are made from others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..autograd import no_grad
from ..core.tensor import Tensor
from ..ops.rearrange import broadcast_shapes
from ..ops.windows import trailing
from ._base import Distribution, Parameter, sum_last
from ._continuous import Normal
from ._discrete import Categorical
from ._transforms import AffineTransform, ExpTransform, Transform


class Independent(Distribution):
    """Takes the last dimensions of a batch for one event."""

    _batched = ("base_dist",)

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if count > len(batch):
            raise ValueError(f"a batch of {list(batch)} does not have {count} dimensions")
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample, cut = base_distribution.has_rsample, len(batch) - count
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)


class TransformedDistribution(Distribution):
    _batched = ("base_dist",)

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        if not all(isinstance(each, Transform) for each in self.transforms):
            raise ValueError("transforms must be a Transform, or a list of them")
        affine = [each for each in self.transforms if isinstance(each, AffineTransform)]
        shapes = [
            x.shape for each in affine for x in (each.loc, each.scale) if isinstance(x, Tensor)
        ]
        event = base_distribution.event_shape
        shape = broadcast_shapes(base_distribution._extended_shape(), *shapes)
        batch = shape[: len(shape) - len(event)]
        is_wider = batch != base_distribution.batch_shape
        self.base_dist: Any = base_distribution.expand(batch) if is_wider else base_distribution
        self.has_rsample = base_distribution.has_rsample
        super().__init__(batch, event, validate_args)

    def _through(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self._through(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._through(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value)
        stretch: Any = 0
        for transform in reversed(self.transforms):
            value, result = transform.inv(value), value
            slopes = transform.log_abs_det_jacobian(value, result)
            stretch = stretch + sum_last(slopes, len(self.event_shape))
        return self.base_dist.log_prob(value) - stretch


class LogNormal(TransformedDistribution):
    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale**2 / 2).exp()

    @property
    def variance(self) -> Tensor:
        return (self.scale**2).expm1() * self.mean**2

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class MixtureSameFamily(Distribution):
    """The last dimension of the components' batch runs through those that are mixed."""

    _batched = ("mixture_distribution", "component_distribution")

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        weights, batch = mixture_distribution, component_distribution.batch_shape
        if not isinstance(weights, Categorical) or weights.probs.shape[-1:] != batch[-1:]:
            raise ValueError(f"a Categorical must choose along the last dimension of {list(batch)}")
        self.mixture_distribution = weights.expand(batch[:-1])
        self.component_distribution = component_distribution
        super().__init__(batch[:-1], component_distribution.event_shape, validate_args)
        self._along = -1 - len(self.event_shape)

    def _average(self, x: Tensor) -> Tensor:
        return (trailing(self.mixture_distribution.probs, len(self.event_shape)) * x).sum(
            self._along
        )

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._average(parts.variance + (parts.mean - self.mean.unsqueeze(self._along)) ** 2)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chosen = trailing(self.mixture_distribution.sample(sample_shape), -self._along)
        samples = self.component_distribution.sample(sample_shape)
        return samples.take_along_dim(chosen, self._along).squeeze(self._along)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(value.unsqueeze(self._along))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)
