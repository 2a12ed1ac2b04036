"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.pooling import OutputSize
from ..ops.windows import Sizes
from . import functional as F
from ._settings import Settings

__all__ = [
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
]


class _Pool(Settings):
    _pool: Callable[..., Any]


class _Sliding(_Pool):
    def _post_init(self) -> None:
        self.stride: Sizes | None = self.kernel_size if self.stride is None else self.stride


class _MaxPool(_Sliding):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        return self._pool(input, *geometry, self.ceil_mode, self.return_indices)


class _MaxUnpool(_Sliding):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        return self._pool(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AvgPool(_Sliding):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    _hidden_if_default = frozenset({"ceil_mode", "count_include_pad", "divisor_override"})

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return self._pool(input, *geometry, self.count_include_pad, self.divisor_override)


class _LPPool(_Pool):
    norm_type: float
    kernel_size: Sizes
    stride: Sizes | None = None
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return self._pool(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class _AdaptiveMaxPool(_Pool):
    output_size: OutputSize
    return_indices: bool = False

    def forward(self, input: Tensor) -> Any:
        return self._pool(input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_Pool):
    output_size: OutputSize

    def forward(self, input: Tensor) -> Tensor:
        return self._pool(input, self.output_size)


class MaxPool1d(_MaxPool):
    _pool = staticmethod(F.max_pool1d)


class MaxPool2d(_MaxPool):
    _pool = staticmethod(F.max_pool2d)


class MaxPool3d(_MaxPool):
    _pool = staticmethod(F.max_pool3d)


class MaxUnpool1d(_MaxUnpool):
    _pool = staticmethod(F.max_unpool1d)


class MaxUnpool2d(_MaxUnpool):
    _pool = staticmethod(F.max_unpool2d)


class MaxUnpool3d(_MaxUnpool):
    _pool = staticmethod(F.max_unpool3d)


class AvgPool1d(_AvgPool):
    _pool = staticmethod(F.avg_pool1d)


class AvgPool2d(_AvgPool):
    _pool = staticmethod(F.avg_pool2d)


class AvgPool3d(_AvgPool):
    _pool = staticmethod(F.avg_pool3d)


class LPPool1d(_LPPool):
    _pool = staticmethod(F.lp_pool1d)


class LPPool2d(_LPPool):
    _pool = staticmethod(F.lp_pool2d)


class LPPool3d(_LPPool):
    _pool = staticmethod(F.lp_pool3d)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _pool = staticmethod(F.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _pool = staticmethod(F.adaptive_max_pool2d)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _pool = staticmethod(F.adaptive_max_pool3d)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _pool = staticmethod(F.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _pool = staticmethod(F.adaptive_avg_pool2d)


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _pool = staticmethod(F.adaptive_avg_pool3d)
