"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.dtypes import int64
from ..ops.creation import ones, zeros
from . import functional as F
from ._module import Module
from .parameter import Parameter

__all__ = ["BatchNorm1d", "BatchNorm2d", "LayerNorm", "RMSNorm"]


class _Affine(Module):
    def __init__(self, shape: Sequence[int], weight: bool, bias: bool, **options: Any) -> None:
        super().__init__()
        self.register_parameter("weight", Parameter(ones(shape, **options)) if weight else None)
        self.register_parameter(
            "bias", Parameter(zeros(shape, **options)) if weight and bias else None
        )


def _shape(given: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(given) if isinstance(given, Sequence) else (given,)


class LayerNorm(_Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            _shape(normalized_shape), elementwise_affine, bias, device=device, dtype=dtype
        )
        self.normalized_shape, self.eps, self.elementwise_affine = (
            _shape(normalized_shape),
            eps,
            elementwise_affine,
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            _shape(normalized_shape), elementwise_affine, False, device=device, dtype=dtype
        )
        self.normalized_shape, self.eps, self.elementwise_affine = (
            _shape(normalized_shape),
            eps,
            elementwise_affine,
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class _BatchNorm(_Affine):
    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_features,), affine, True, device=device, dtype=dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, start in (
            ("running_mean", zeros(num_features, device=device, dtype=dtype)),
            ("running_var", ones(num_features, device=device, dtype=dtype)),
            ("num_batches_tracked", zeros((), device=device, dtype=int64)),
        ):
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} dimensions, not {input.ndim}"
            )
        momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # the plain average of all batches
                momentum = 1 / self.num_batches_tracked
        elif self.training:
            running = None, None
        return F.batch_norm(
            input,
            *running,
            self.weight,
            self.bias,
            self.training or running[0] is None,
            momentum,
            self.eps,
        )


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)
