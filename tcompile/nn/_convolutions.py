"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ops.arguments import DeviceLike
from ..ops.windows import Sizes
from . import functional as F
from ._layers import Weighted
from ._settings import repeated

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Weighted):
    _rank: int
    _convolve: Callable[..., Tensor]
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation, self.output_padding = (
            repeated(value, self._rank) for value in (kernel_size, stride, dilation, 0)
        )
        self.padding: Any = padding if isinstance(padding, str) else repeated(padding, self._rank)
        self.padding_mode = padding_mode
        if groups <= 0 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{in_channels} and {out_channels} channels cannot both be split into {groups} groups"
            )
        if isinstance(padding, str) and padding not in ("valid", "same"):
            raise ValueError(f'padding must be integers, "valid" or "same", not {padding!r}')
        if padding == "same" and math.prod(self.stride) != 1:
            raise ValueError('padding="same" needs a stride of 1')
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not {padding_mode!r}")
        rows, columns = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        shape = (rows, columns // groups, *self.kernel_size)
        self._create(shape, out_channels if bias else None, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        usual = {
            "kernel_size": None,
            "stride": None,
            "padding": (0,) * self._rank,
            "dilation": (1,) * self._rank,
            "output_padding": (0,) * self._rank,
            "groups": 1,
            "bias": True,
            "padding_mode": "zeros",
        }
        own = vars(self) | {"bias": self.bias is not None}
        said = [f"{name}={own[name]}" for name in usual if own[name] != usual[name]]
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *said])


class _Conv(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses that transform the weight call this, as they do in PyTorch."""
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            if padding == "same":
                totals = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation)]
            else:
                totals = [2 * amount for amount in padding]
            ends = [end for total in totals[::-1] for end in (total // 2, total - total // 2)]
            input, padding = F.pad(input, ends, self.padding_mode), 0
        return self._convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTranspose(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.output_padding = repeated(output_padding, self._rank)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        rank = self._rank
        least = [
            (count - 1) * stride - 2 * padding + (size - 1) * dilation + 1
            for count, stride, padding, size, dilation in zip(
                input.shape[-rank:], self.stride, self.padding, self.kernel_size, self.dilation
            )
        ]
        extra = tuple([wanted - n for wanted, n in zip(output_size[-rank:], least)])
        if len(output_size) not in (rank, input.ndim) or not all(
            0 <= n < stride for n, stride in zip(extra, self.stride)
        ):
            raise ValueError(
                f"output_size must be {least}, or less than a stride more, not {list(output_size)}"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return self._convolve(input, self.weight, self.bias, *geometry)


class Conv1d(_Conv):
    _rank, _convolve = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    _rank, _convolve = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    _rank, _convolve = 3, staticmethod(F.conv3d)


class ConvTranspose1d(_ConvTranspose):
    _rank, _convolve = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose):
    _rank, _convolve = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    _rank, _convolve = 3, staticmethod(F.conv_transpose3d)
