"""Layers that reshape, resize and pad."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.tensor import Tensor
from ..ops.windows import Sizes
from . import functional as F
from ._module import Module
from ._settings import Settings, repeated

__all__ = [
    "ChannelShuffle",
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "Flatten",
    "Fold",
    "PixelShuffle",
    "PixelUnshuffle",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "Unflatten",
    "Unfold",
    "Upsample",
    "UpsamplingBilinear2d",
    "UpsamplingNearest2d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class Flatten(Settings):
    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Settings):
    dim: int
    unflattened_size: Sequence[int]

    def _post_init(self) -> None:
        sizes = self.unflattened_size
        if not isinstance(sizes, tuple | list) or not all(isinstance(n, int) for n in sizes):
            raise TypeError(f"unflattened_size must be a tuple or list of ints, not {sizes!r}")

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class Unfold(Settings):
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Settings):
    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(
            input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride
        )


class PixelShuffle(Settings):
    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Settings):
    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Settings):
    groups: int

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)


class Upsample(Settings):
    size: Sizes | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None
    _hidden_if_default = frozenset(
        {"size", "scale_factor", "align_corners", "recompute_scale_factor"}
    )

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(
            input,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
        )


class UpsamplingNearest2d(Upsample):
    def __init__(
        self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    def __init__(
        self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


class _Pad(Module):
    _rank: int
    _mode = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = repeated(padding, 2 * self._rank)

    def forward(self, input: Tensor) -> Tensor:
        if self._mode == "circular" and input.ndim - self._rank not in (1, 2):
            raise ValueError(f"{type(self).__name__} cannot pad an input of {list(input.shape)}")
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return (
            f"{self.padding}"
            if self.value is None
            else f"padding={self.padding}, value={self.value}"
        )


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    _rank = 1


class ConstantPad2d(_ConstantPad):
    _rank = 2


class ConstantPad3d(_ConstantPad):
    _rank = 3


class ZeroPad1d(_Pad):
    _rank = 1


class ZeroPad2d(_Pad):
    _rank = 2


class ZeroPad3d(_Pad):
    _rank = 3


class ReflectionPad1d(_Pad):
    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    _rank, _mode = 3, "circular"
