"""Distributions of real numbers and vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core.tensor import Tensor
from ..ir.dtypes import float64
from ..ops.limits import finfo
from ..ops.random import open_unit, rand_like, randn_like
from ..ops.rearrange import broadcast_shapes
from ..ops.shape import stack
from ..ops.solvers import LinAlgError, cholesky
from ._base import Distribution, Parameter, broadcast

_LOG_ROOT_TAU = math.log(math.tau) / 2
_ATTEMPTS = 8  # each is accepted 19 times in 20, or more


class _Located(Distribution):
    has_rsample = True
    _batched = ("loc", "scale")

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require(~self.loc.isnan() & (self.scale > 0), "a loc that is no NaN, and scale > 0")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean


class Normal(_Located):
    @property
    def variance(self) -> Tensor:
        return self.scale**2

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return (
            self.loc + randn_like(self.loc.expand(self._extended_shape(sample_shape))) * self.scale
        )

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value)
        return -((value - self.loc) ** 2) / (2 * self.scale**2) - self.scale.log() - _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)

    def cdf(self, value: Tensor) -> Tensor:
        self._require_sample(value)
        return (1 + ((value - self.loc) / (self.scale * math.sqrt(2))).erf()) / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (2 * value - 1).erfinv() * math.sqrt(2)


class Laplace(_Located):
    @property
    def variance(self) -> Tensor:
        return 2 * self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        like = self.loc.expand(self._extended_shape(sample_shape))
        return self.loc + self.scale * (open_unit(like, None) / open_unit(like, None)).log().to(
            like
        )

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value)
        return -(2 * self.scale).log() - (value - self.loc).abs() / self.scale

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class Uniform(Distribution):
    has_rsample = True
    _batched = ("low", "high")

    def __init__(self, low: Parameter, high: Parameter, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._require(self.low < self.high, "low < high")

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        unit = rand_like(self.low.expand(self._extended_shape(sample_shape)))
        return self.low + unit * (self.high - self.low)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value, lambda x: (self.low <= x) & (x <= self.high))
        return ((self.low <= value) & (value < self.high)).to(self.low).log() - self.entropy()

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


def _log_gamma_sample(shape: Tensor) -> Tensor:
    """Marsaglia and Tsang's rejection for `shape + 1`, scaled down. Small shapes need logarithms."""
    d = (shape + 2 / 3).expand(_ATTEMPTS, *shape.shape)
    x = randn_like(d)
    v = (1 + x / (9 * d).sqrt()) ** 3
    accepted = open_unit(d, None).log() < x * x / 2 + d * (1 - v + v.log())
    first = v.where(accepted, 1).gather(0, accepted.long().argmax(0, keepdim=True))[0]
    return (d[0] * first).log() + open_unit(shape, None).log() / shape


class Dirichlet(Distribution):
    _batched = ("concentration",)

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim == 0:
            raise ValueError("a Dirichlet's concentration needs at least one dimension")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)
        self._require(concentration > 0, "concentration > 0")

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    def _log_normaliser(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_logarithms(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shapes = self.concentration.detach().expand(self._extended_shape(sample_shape))
        shares, limits = _log_gamma_sample(shapes.to(float64)).softmax(-1), finfo(shapes.dtype)
        return shares.to(shapes).clamp(limits.tiny, 1 - limits.eps / 2)  # for a finite log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value, lambda x: (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < 1e-6))
        return (self.concentration - 1).xlogy(value).sum(-1) - self._log_normaliser()

    def entropy(self) -> Tensor:
        return self._log_normaliser() - ((self.concentration - 1) * self._mean_logarithms()).sum(-1)


class Beta(Distribution):
    _batched = ("concentration1", "concentration0", "_dirichlet")

    def __init__(
        self,
        concentration1: Parameter,
        concentration0: Parameter,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration1, self.concentration0 = both = broadcast(concentration1, concentration0)
        self._dirichlet = Dirichlet(stack(both, -1), validate_args)
        super().__init__(both[0].shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.sample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value)
        return self._dirichlet.log_prob(stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class MultivariateNormal(Distribution):
    has_rsample = True
    _batched = ("loc", "scale_tril")

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1 or loc.ndim < 1 or given[0].shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError("MultivariateNormal needs vectors, and just one matrix of their size")
        matrix = given[0]
        batch = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch, loc.shape[-1:], validate_args)
        if scale_tril is not None:
            holds = (matrix == matrix.tril()).all(-1) & (matrix.diagonal(0, -2, -1) > 0)
            self._require(holds, "a lower triangle with a positive diagonal")
        else:
            self._require(matrix.isclose(matrix.mT, atol=1e-6), "a symmetric matrix")
            try:
                matrix = cholesky(matrix if precision_matrix is None else matrix.inverse())
            except LinAlgError:
                raise ValueError("MultivariateNormal needs a positive definite matrix") from None
        self._factor = matrix  # which a whole batch may share
        self.loc, self.scale_tril = loc.expand(*batch, -1), matrix.expand(*batch, -1, -1)
        self._require(~loc.isnan(), "a loc that is no NaN")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.scale_tril.square().sum(-1)

    @property
    def covariance_matrix(self) -> Tensor:
        return self.scale_tril @ self.scale_tril.mT

    def _whitened(self, columns: Tensor) -> Tensor:
        return self._factor.tril().inverse() @ columns

    def _log_scale(self) -> Tensor:
        return self.scale_tril.diagonal(0, -2, -1).log().sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = randn_like(self.loc.expand(self._extended_shape(sample_shape)))
        return self.loc + (self._factor @ noise.unsqueeze(-1)).squeeze(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_sample(value)
        distance = self._whitened((value - self.loc).unsqueeze(-1)).square().sum((-2, -1))
        return -distance / 2 - self._log_scale() - self.event_shape[0] * _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return self._log_scale() + self.event_shape[0] * (0.5 + _LOG_ROOT_TAU)
