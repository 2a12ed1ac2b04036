"""Invertible functions of each element, for `TransformedDistribution`."""

from __future__ import annotations

import math
from typing import Any

from ..core.tensor import Tensor
from ..ops.activation import softplus
from ..ops.limits import finfo
from ._base import Parameter, broadcast


class Transform:
    """An invertible function of samples.

    With `cache_size=1`, `inv` of the latest result is its very input, even where that saturates.
    """

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._latest: tuple[Any, Any] = None, None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._call(x)
        if self._cache_size:
            self._latest = x, y
        return y

    def inv(self, y: Tensor) -> Tensor:
        return self._latest[0] if y is self._latest[1] else self._inverse(y)

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError


class AffineTransform(Transform):
    def __init__(self, loc: Parameter, scale: Parameter, *, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return broadcast(x, self.scale)[1].abs().log()


class ExpTransform(Transform):
    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _open_interval(y: Tensor) -> Tensor:
    return y.clamp(finfo(y.dtype).tiny, 1 - finfo(y.dtype).eps)


class SigmoidTransform(Transform):
    def _call(self, x: Tensor) -> Tensor:
        return _open_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _open_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(x) - softplus(-x)


class TanhTransform(Transform):
    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(4) - softplus(2 * x) - softplus(-2 * x)
