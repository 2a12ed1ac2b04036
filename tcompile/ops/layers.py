"""The layers of `nn.functional`: linear maps, embeddings, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..autograd._derivative import with_derivative
from ..core.dispatch import apply, op
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import BOOL
from ..ir.layout import Shape
from .activation import dropout
from .arguments import cast, integers, widened
from .autocast import lower_precision
from .creation import arange
from .indexing import checked_index, select_by
from .limits import finfo

__all__ = [
    "batch_norm",
    "embedding",
    "layer_norm",
    "linear",
    "one_hot",
    "rms_norm",
    "scaled_dot_product_attention",
]


@op
@lower_precision
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.t()
    if bias is not None and bias.dtype is not product.dtype:
        raise RuntimeError(f"linear needs a bias of {product.dtype}, not {bias.dtype}")
    return product if bias is None else product + bias


@op
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    if weight.ndim != 2 or input.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(
            f"embedding needs int32 or int64 ids and a matrix, not {input._meta} and {weight._meta}"
        )
    rows = weight.shape[0]
    indices, axes, shape = select_by(weight, {0: checked_index(input, rows)})
    found = apply(P.Gather, (weight, *indices), axes, shape)
    if padding_idx is None:
        return found
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"padding_idx {padding_idx} is outside the table of {rows} rows")
    return found.where(indices[0] != padding_idx % rows, found.detach())


@op
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    classes = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    labels = checked_index(tensor, classes, error=RuntimeError)
    return cast(labels.unsqueeze(-1) == arange(classes, device=tensor.device), dtypes.int64)


# Norms


def _moments(x: Tensor, dims: Shape) -> tuple[Tensor, Tensor]:
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    return mean, (centred * centred).mean(dims, keepdim=True)


def _standardize_backward(g: Tensor, a: Tensor, params: tuple[Shape, float]) -> Tensor:
    """The moments are computed again, so that this has a derivative. A graph shares the forward's."""
    dims, eps = params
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


def _trailing(x: Tensor, normalized_shape: Sequence[int], *affine: Tensor | None) -> Shape:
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
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dims = _trailing(input, normalized_shape, weight, bias)
    return _affine(_standardize(widened(input, "layer_norm"), dims, eps), weight, bias, input.dtype)


@op
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    x, dims = widened(input, "rms_norm"), _trailing(input, normalized_shape, weight)
    scale = (
        (x * x).mean(dims, keepdim=True) + (finfo(x.dtype).eps if eps is None else eps)
    ).rsqrt()
    return _affine(x * scale, weight, None, input.dtype)


@op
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
    x, dims = widened(input, "batch_norm"), (0, *range(2, input.ndim))
    count = math.prod(x.shape[dim] for dim in dims)

    def by_channel(values: Tensor) -> Tensor:
        return values.view(x.shape[1], *[1] * (x.ndim - 2))

    if training:
        if count == 1:
            raise ValueError(
                f"training needs more than one value for each channel; the input is {list(x.shape)}"
            )
        unit = _standardize(x, dims, eps)
        if running_mean is not None and running_var is not None and count != 0:
            mean, variance = _moments(x.detach(), dims)
            for running, new in (
                (running_mean, mean),
                (running_var, variance * (count / (count - 1))),
            ):
                running.data.copy_((1 - momentum) * running.data + momentum * new.flatten())
    elif running_mean is None or running_var is None:
        raise RuntimeError("batch_norm needs running statistics when it is not training")
    else:
        unit = (x - by_channel(running_mean)) * (by_channel(running_var) + eps).rsqrt()
    weight, bias = (None if t is None else by_channel(t) for t in (weight, bias))
    return _affine(unit, weight, bias, input.dtype)


# Attention


@op
def _attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = widened(query @ key.mT, "attention") * (
        query.shape[-1] ** -0.5 if scale is None else scale
    )
    if is_causal:
        rows, columns = (arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(rows.unsqueeze(1) < columns, -math.inf)
    if mask is None:
        return cast(scores.softmax(-1), query.dtype)
    scores = scores.where(mask, -math.inf) if mask.dtype.kind == BOOL else scores + mask
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf  # such a row attends to nothing
    return cast(scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0), query.dtype)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        groups = query.shape[-3] // key.shape[-3]
        key, value = (
            x.unsqueeze(-3).expand(*x.shape[:-2], groups, -1, -1).flatten(-4, -3)
            for x in (key, value)
        )
    return dropout(_attention_weights(query, key, attn_mask, is_causal, scale), dropout_p) @ value
