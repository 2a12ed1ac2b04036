"""The norms of `nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..autograd._internal import with_derivative
from ..core.dispatch import op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.layout import Shape
from .arguments import Dims, cast, integers, widened
from .layouts import gives_contiguous, keeps_channels_last, keeps_channels_last_on_cpu
from .limits import finfo
from .temporaries import gives_view
from .windows import Slide, trailing, windows

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "rms_norm",
]


def _moments(x: Tensor, dims: Shape) -> tuple[Tensor, Tensor]:
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    return mean, (centred * centred).mean(dims, keepdim=True)


def _standardize_backward(g: Tensor, a: Tensor, dims: Shape, eps: float) -> Tensor:
    """The moments are computed again, so that this has a derivative. A graph shares the forward's."""
    mean, variance = _moments(a, dims)
    scale = (variance + eps).rsqrt()
    unit = (a - mean) * scale
    return (g - g.mean(dims, keepdim=True) - unit * (g * unit).mean(dims, keepdim=True)) * scale


@with_derivative(_standardize_backward)
def _standardize(x: Tensor, dims: Shape, eps: float) -> Tensor:
    mean, variance = _moments(x, dims)
    return (x - mean) * (variance + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: dtypes.DType) -> Tensor:
    x = x if weight is None else x * weight
    return cast(x if bias is None else x + bias, dtype)


def _normalized_dims(x: Tensor, normalized_shape: Sequence[int], *affine: Tensor | None) -> Shape:
    shape = integers([normalized_shape])
    if (
        not shape
        or x.shape[-len(shape) :] != shape
        or any(t is not None and t.shape != shape for t in affine)
    ):
        raise RuntimeError(
            f"the input's last dimensions, the weight and the bias must all be {list(shape)}; "
            f"the input is {list(x.shape)}"
        )
    return tuple(range(x.ndim - len(shape), x.ndim))


@op
@gives_contiguous
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dims = _normalized_dims(input, normalized_shape, weight, bias)
    return _affine(_standardize(widened(input, "layer_norm"), dims, eps), weight, bias, input.dtype)


@op
@keeps_channels_last
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    x, dims = widened(input, "rms_norm"), _normalized_dims(input, normalized_shape, weight)
    scale = (
        (x * x).mean(dims, keepdim=True) + (finfo(x.dtype).eps if eps is None else eps)
    ).rsqrt()
    return _affine(x * scale, weight, None, input.dtype)


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    if values.numel() != x.size(1):
        raise RuntimeError(
            f"an input of {list(x.shape)} needs {x.shape[1]} values, one for each channel, not {values.numel()}"
        )
    return trailing(values.flatten(), x.ndim - 2)


def _channel_affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: dtypes.DType
) -> Tensor:
    weight, bias = (None if t is None else _by_channel(x, t) for t in (weight, bias))
    return _affine(x, weight, bias, dtype)


def _tracked(
    x: Tensor,
    dims: Shape,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    raises_versions: bool = False,
) -> Tensor:
    """Standardised by its own statistics, which the running ones then follow; or by those.

    In PyTorch an instance norm raises the running statistics' versions, and a batch norm does not.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("a norm that does not use its input's statistics needs running ones")
        mean, variance = (cast(_by_channel(x, t), x.dtype) for t in (running_mean, running_var))
        return (x - mean) * (variance + eps).rsqrt()
    count = math.prod(x.shape[dim] for dim in dims)
    if count == 1:
        raise ValueError(
            f"training needs more than one value for each channel; the input is {list(x.shape)}"
        )
    if running_mean is not None and running_var is not None and x.numel() != 0:
        mean, variance = _moments(x.detach(), dims)
        for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            _by_channel(x, running)
            old = cast(running.data, running.dtype.wide)
            written = running.detach() if raises_versions else running.data
            written.copy_((1 - momentum) * old + momentum * new.mean(0).flatten())
    return _standardize(x, dims, eps)


@op
@keeps_channels_last
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm cannot have an eps of {eps}")
    x, dims = widened(input, "batch_norm"), (0, *range(2, input.ndim))
    unit = _tracked(x, dims, running_mean, running_var, training, momentum, eps)
    return _channel_affine(unit, weight, bias, input.dtype)


@gives_view()
@op
@gives_contiguous
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x, dims = widened(input, "instance_norm"), tuple(range(2, input.ndim))
    unit = _tracked(
        x, dims, running_mean, running_var, use_input_stats, momentum, eps, raises_versions=True
    )
    return _channel_affine(unit, weight, bias, input.dtype)


@op
@keeps_channels_last_on_cpu
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups != 0:
        raise RuntimeError(f"the channels of {list(input.shape)} cannot make {num_groups} groups")
    if input.numel() == num_groups:
        raise ValueError(f"each group of {list(input.shape)} has one value, and needs more")
    x = widened(input, "group_norm").unflatten(1, (num_groups, input.shape[1] // num_groups))
    unit = _standardize(x, tuple(range(2, x.ndim)), eps).flatten(1, 2)
    return _channel_affine(unit, weight, bias, input.dtype)


@op
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    if input.ndim < 3:
        raise ValueError(f"local_response_norm needs at least 3 dimensions, not {input.ndim}")
    if input.numel() == 0:
        return input
    x, slide = widened(input, "local_response_norm"), Slide(size, 1, size // 2, (size - 1) // 2, 1)
    energy = windows((x * x).movedim(1, -1), [slide]).mean(-1).movedim(-1, 1)
    return cast(x / (k + alpha * energy) ** beta, input.dtype)


@op
def normalize(
    input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    result = input / input.norm(p, dim, keepdim=True).clamp(min=eps)
    return result if out is None else out.copy_(result)
