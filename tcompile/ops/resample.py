"""Changing the resolution of images and other grids."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..core.dispatch import op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.sym import same, same_shape
from .arguments import cast, constant, integers, widened
from .autocast import full_precision
from .creation import iota
from .layouts import is_channels_last, keeps_channels_last, keeps_channels_last_on_cpu
from .pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from .shape import stack
from .windows import Sizes, along, trailing

__all__ = [
    "affine_grid",
    "channel_shuffle",
    "grid_sample",
    "interpolate",
    "pixel_shuffle",
    "pixel_unshuffle",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]

_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # with their ranks


def _weights(distance: Tensor, cubic: bool, sharpness: float = -0.75) -> Tensor:
    """The triangle filter, or Keys' cubic."""
    d, a = distance.abs(), sharpness
    if not cubic:
        return (1 - d).clamp(min=0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return near.where(d < 1, far.where(d < 2, 0))


def _as_stored(images: Tensor) -> tuple[Tensor, int]:
    """A view with the channels where memory has them, and its first spatial dimension."""
    return (images.movedim(1, -1), 1) if is_channels_last(images) else (images, 2)


@op
@keeps_channels_last
def _nearest(input: Tensor, counts: Sequence[int], scales: Sequence[Any], shift: float) -> Tensor:
    x, first = _as_stored(input)
    for dim in reversed(range(first, first + len(counts))):
        length, count, scale = x.shape[dim], counts[dim - first], scales[dim - first]
        place = cast(iota((count,), x.device), dtypes.float32) + shift
        place = cast(place * (length / count if scale is None else 1 / scale), dtypes.int64)
        x = along(x, dim, place.clamp(max=length - 1))
    return x.movedim(-1, 1) if first == 1 else x


def _step(length: int, count: int, scale: float | None, corners: bool) -> float:
    """How far apart the results lie, in elements of the input."""
    if corners:
        return (length - 1) / (count - 1) if count > 1 else 0.0
    return length / count if scale is None else 1 / scale


@op
@keeps_channels_last
def _filtered(
    input: Tensor,
    counts: Sequence[int],
    scales: Sequence[Any],
    cubic: bool,
    corners: bool,
    antialias: Sequence[tuple[float, int]] | None,
) -> Tensor:
    """Resize one dimension at a time: each new element is a weighted sum of a few neighbours.

    `antialias` has, for each, how far the filter is stretched and how many neighbours it reaches.
    """
    is_bytes = input.dtype is dtypes.uint8 and input.ndim == 4
    wide = cast(input, dtypes.float32) if is_bytes else widened(input, "interpolate")
    if not cubic and same_shape(counts, input.shape[2:]):
        return input.clone()
    x, first = _as_stored(wide)
    for dim in reversed(range(first, first + len(counts))):
        length, count, scale = x.shape[dim], counts[dim - first], scales[dim - first]
        if same(count, length) and not cubic:
            continue
        step = _step(length, count, scale, corners)
        place = cast(iota((count, 1), x.device), x.dtype)
        centre = place * step if corners and not antialias else (place + 0.5) * step - 0.5
        stretch, width = antialias[dim - first] if antialias else (1.0, 4 if cubic else 2)
        taps = centre.floor() + iota((width,), x.device) - (width // 2 - 1)
        weights = _weights((taps - centre) / stretch, cubic, -0.5 if antialias else -0.75)
        if antialias:  # taps beyond the edge are dropped, where otherwise they repeat it
            weights = weights.where((taps >= 0) & (taps < length), 0)
            weights = weights / weights.sum(1, keepdim=True)
        if not cubic and not isinstance(count - length, int):  # in another call they may be equal
            differ = constant(count - length, dtypes.int64, x.device) != 0
            taps, weights = taps.where(differ, place), weights.where(differ, 1 / width)
        found = along(x, dim, cast(taps, dtypes.int64).clamp(0, length - 1))
        x = (found * trailing(weights, x.ndim - dim - 1)).sum(dim + 1)
        if is_bytes:  # as in PyTorch, each pass gives bytes
            x = (x + 0.5).floor().clamp(0, 255)
    return cast(x.movedim(-1, 1) if first == 1 else x, input.dtype)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    rank, given = input.ndim - 2, scale_factor if size is None else size
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate takes either a size, or a scale_factor that it may recompute")
    if align_corners is not None and mode not in _SMOOTH:
        raise ValueError(f"align_corners is for the modes {list(_SMOOTH)}, not {mode!r}")
    if antialias and _SMOOTH.get(mode) != 2:
        raise ValueError(f'antialias is for "bilinear" and "bicubic", not {mode!r}')
    each: list[Any] = list(given) if isinstance(given, tuple | list) else [given] * rank
    if len(each) != rank:
        raise ValueError(
            f"{list(input.shape)} has {rank} spatial dimensions, which {given} does not fit"
        )
    if rank not in (1, 2, 3) or (
        mode not in ("nearest", "nearest-exact", "area") and _SMOOTH.get(mode) != rank
    ):
        raise NotImplementedError(
            f"there is no mode {mode!r} for an input of {input.ndim} dimensions"
        )
    scales = each if size is None and not recompute_scale_factor else [None] * rank
    if size is None:
        each = [math.floor(length * scale) for length, scale in zip(input.shape[2:], each)]
    counts = integers(each)
    if min(*counts, *input.shape[2:]) < 1:
        raise RuntimeError(f"interpolate cannot go from {list(input.shape[2:])} to {list(counts)}")
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](
            input, counts
        )
    if mode in _SMOOTH:
        cubic, corners, filters = mode == "bicubic", bool(align_corners), None
        if antialias:  # out here the sizes are plain, so rounding them costs no graph
            steps = map(_step, input.shape[2:], counts, scales, [corners] * rank)
            stretches = [max(float(step), 1.0) for step in steps]
            filters = [(each, 2 * math.ceil(each * (2 if cubic else 1))) for each in stretches]
        return _filtered(input, counts, scales, cubic, corners, filters)
    return _nearest(input, counts, scales, 0.5 if mode == "nearest-exact" else 0.0)


upsample = upsample_nearest = interpolate  # older names


def upsample_bilinear(
    input: Tensor, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


# Sampling at given places


def _brought_inside(place: Tensor, length: int, padding_mode: str, corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection" and length > 1:
        low, span = (0, length - 1) if corners else (-0.5, length)
        place = low + span - ((place - low) % (2 * span) - span).abs()
    return place.masked_fill(place <= 0, 0).masked_fill(place >= length - 1, length - 1)


def _taps(
    coordinate: Tensor, length: int, mode: str, padding_mode: str, corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The indices that coordinates from -1 to 1 read along one dimension, with their weights."""
    place = (coordinate + 1) / 2 * (length - 1) if corners else ((coordinate + 1) * length - 1) / 2
    if mode != "bicubic":
        place = _brought_inside(place, length, padding_mode, corners)
    low = place.detach().floor()
    if mode == "nearest":
        taps = [(place.detach().round(), place * 0 + 1)]
    elif mode == "bilinear":
        taps = [(low, low + 1 - place), (low + 1, place - low)]
    else:
        taps = [
            (
                _brought_inside(low + n, length, padding_mode, corners),
                _weights(low + n - place, True),
            )
            for n in range(-1, 3)
        ]
    inside = [(at >= 0) & (at < length) for at, _ in taps]
    return [
        (cast(at.where(ok, 0), dtypes.int64), w.where(ok, 0)) for (at, w), ok in zip(taps, inside)
    ]


@op
@full_precision
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f'mode must be "bilinear", "nearest" or "bicubic", not {mode!r}')
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f'padding_mode must be "zeros", "border" or "reflection", not {padding_mode!r}'
        )
    rank = input.ndim - 2
    if rank not in (2, 3) or (grid.ndim, grid.shape[0], grid.shape[-1]) != (
        rank + 2,
        input.shape[0],
        rank,
    ):
        raise RuntimeError(
            f"a grid of {list(grid.shape)} cannot sample an input of {list(input.shape)}"
        )
    if rank == 3 and mode == "bicubic":
        raise RuntimeError('grid_sample has no mode "bicubic" for three spatial dimensions')
    if grid.dtype is not input.dtype:
        raise RuntimeError(f"a grid of {grid.dtype} cannot sample an input of {input.dtype}")
    if any(length == 0 for length in input.shape[2:]):
        raise RuntimeError(f"an input of {list(input.shape)} has no places to sample")
    x, points = (
        widened(input, "grid_sample").flatten(2),
        widened(grid, "grid_sample").flatten(1, -2),
    )
    taps = [
        _taps(coordinate.unsqueeze(1), length, mode, padding_mode, bool(align_corners))
        for coordinate, length in zip(points.unbind(2)[::-1], input.shape[2:])
    ]
    total: Any = 0
    for (index, weight), *others in itertools.product(*taps):
        for (at, share), length in zip(others, input.shape[3:]):
            index, weight = index * length + at, weight * share
        total = total + x.gather(2, index.expand(-1, x.shape[1], -1)) * weight
    return cast(total.unflatten(2, grid.shape[1:-1]), input.dtype)


@op
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    lengths = integers([size])[2:]
    rank = len(lengths)
    if rank not in (2, 3) or theta.shape[1:] != (rank, rank + 1) or not theta.is_floating_point():
        raise ValueError(f"a {theta._meta} theta cannot make a grid for the size {list(size)}")
    if min(size) < 1:
        raise ValueError(f"affine_grid needs positive sizes, not {list(size)}")
    if theta.shape[0] != size[0]:
        raise RuntimeError(f"affine_grid needs {size[0]} matrices, not {theta.shape[0]}")
    coordinates = [theta.new_ones(lengths)]
    for dim, length in enumerate(lengths):
        centred = cast(2 * iota((length,), theta.device) - (length - 1), theta.dtype)
        centred = centred / (max(length - 1, 1) if align_corners else length)
        coordinates.insert(0, trailing(centred, rank - dim - 1).expand(lengths))
    return (stack(coordinates, -1).flatten(0, -2) @ theta.mT).unflatten(1, lengths)


# Moving elements between channels and places


def _regrouped(
    x: Tensor, sizes: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """A copy with the last three dimensions split into `sizes`, reordered, and joined again."""
    outer = x.shape[:-3]
    moved = x.reshape(math.prod(outer), *sizes).permute(0, *order)
    return moved._copy_in_order(tuple(range(moved.ndim))).view(*outer, *shape)


@op
@keeps_channels_last_on_cpu
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r) != 0:
        raise RuntimeError(f"the channels of {list(input.shape)} cannot fill squares of side {r}")
    c, h, w = input.shape[-3] // (r * r), input.shape[-2], input.shape[-1]
    return _regrouped(input, (c, r, r, h, w), (1, 4, 2, 5, 3), (c, h * r, w * r))


@op
@keeps_channels_last_on_cpu
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r != 0 or input.shape[-1] % r != 0:
        raise RuntimeError(
            f"an image of {list(input.shape)} cannot be cut into squares of side {r}"
        )
    c, h, w = input.shape[-3], input.shape[-2] // r, input.shape[-1] // r
    return _regrouped(input, (c, h, r, w, r), (1, 3, 5, 2, 4), (c * r * r, h, w))


@op
@keeps_channels_last
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups != 0:
        raise RuntimeError(f"the channels of {list(input.shape)} cannot make {groups} groups")
    moved = input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2)
    return moved._copy_in_order(tuple(range(moved.ndim))).flatten(1, 2)
