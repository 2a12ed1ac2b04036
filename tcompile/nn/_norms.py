"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.dtypes import DType, int64
from ..ops.arguments import DeviceLike
from ..ops.creation import ones, zeros
from . import functional as F
from . import init
from ._module import Module
from ._settings import Settings
from .parameter import Parameter

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
]


class _Affine(Module):
    def __init__(self, shape: Sequence[int], weight: bool, bias: bool, **options: Any) -> None:
        super().__init__()
        self.register_parameter("weight", Parameter(ones(shape, **options)) if weight else None)
        self.register_parameter(
            "bias", Parameter(zeros(shape, **options)) if weight and bias else None
        )

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)

    def _said(self, *names: str) -> str:
        first, *others = names
        return ", ".join(
            [f"{vars(self)[first]}", *[f"{name}={vars(self)[name]}" for name in others]]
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
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            _shape(normalized_shape), elementwise_affine, bias, device=device, dtype=dtype
        )
        self.normalized_shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return self._said("normalized_shape", "eps", "elementwise_affine")


class RMSNorm(_Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            _shape(normalized_shape), elementwise_affine, False, device=device, dtype=dtype
        )
        self.normalized_shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return self._said("normalized_shape", "eps", "elementwise_affine")


class GroupNorm(_Affine):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_channels % num_groups:
            raise ValueError(f"{num_channels} channels cannot make {num_groups} groups")
        super().__init__((num_channels,), affine, bias, device=device, dtype=dtype)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self._said('num_channels', 'eps', 'affine')}"


class LocalResponseNorm(Settings):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class _NormBase(_Affine):
    _ranks: tuple[int, ...]
    _version, _optional_state = 2, ("num_batches_tracked",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device=device, dtype=dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, start in (
            ("running_mean", zeros(num_features, device=device, dtype=dtype)),
            ("running_var", ones(num_features, device=device, dtype=dtype)),
            ("num_batches_tracked", zeros((), device=device, dtype=int64)),
        ):
            self.register_buffer(name, start if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} dimensions, not {input.ndim}"
            )

    def extra_repr(self) -> str:
        return self._said("num_features", "eps", "momentum", "affine", "track_running_stats")


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
        if self.training and not self.track_running_stats:
            running = None, None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # the plain average of all batches
                momentum = 1 / self.num_batches_tracked.to(self.running_mean.dtype.wide)
        from_batch = self.training or running[0] is None
        return F.batch_norm(input, *running, self.weight, self.bias, from_batch, momentum, self.eps)


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batched = input.ndim == self._ranks[1]
        if self.affine and input.shape[batched] != self.num_features:
            raise ValueError(f"an input of {list(input.shape)} lacks {self.num_features} channels")
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        options = self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        result = F.instance_norm(input if batched else input.unsqueeze(0), *tensors, *options)
        return result if batched else result.squeeze(0)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)
