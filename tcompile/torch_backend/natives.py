"""PyTorch's functions that we lack by that name, but have by another or with other arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.tensor import Tensor
from ..ir.layout import Size
from ..nn import functional as F
from ..ops import legacy
from . import layers

aten, _nn = torch.ops.aten, torch._C._nn


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _check(condition: bool, message: object = None) -> None:
    """A failure has the node run in PyTorch, which raises its own error."""
    if not condition:
        raise RuntimeError("a condition does not hold")


def _without_cudnn(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The last argument only chooses among PyTorch's kernels."""

    def call(
        *args: Any, cudnn_enable: bool = True, cudnn_enabled: bool = True, **kwargs: Any
    ) -> Any:
        return function(*args[:count], **kwargs)

    return call


def _weights_first(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        *rest: Any,
    ) -> Tensor:
        return norm(input, mean, var, weight, bias, *rest)

    return call


def _embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1, *rest: Any) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding(indices, weight, padding, None, 2.0, *rest)


def _dropout(function: Callable[..., Tensor], inplace: bool) -> Callable[..., Tensor]:
    return lambda input, p, train: function(input, p, train, inplace)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [d for d in range(v.ndim) if d != dim]
    return v * (g / (v.norm(2, others, keepdim=True) if others else v.abs()))


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *rest: Any,
) -> Tensor:
    (transposed, output_padding, groups), rank = rest, weight.ndim - 2
    if transposed:
        convolve = getattr(F, f"conv_transpose{rank}d")
        return convolve(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{rank}d")(input, weight, bias, stride, padding, dilation, groups)


def _upsample(mode: str, antialias: bool = False) -> Callable[..., Tensor]:
    def upsample(input: Tensor, output_size: Sequence[int] | None, *rest: Any) -> Tensor:
        align_corners, *scales = (None, *rest) if mode.startswith("nearest") else rest
        if output_size is not None and any(scale is not None for scale in scales):
            raise NotImplementedError("it has both a size and scales")
        scale = scales[0] if output_size is None else None
        return F.interpolate(input, output_size, scale, mode, align_corners, None, antialias)

    return upsample


def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _with_indices(pool: Callable[..., Any], count: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: pool(*args[:count], **kwargs | {"return_indices": True})


def _copy_of_view(name: str) -> Callable[..., Any]:
    def copied(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        view = getattr(input, name)(*args, **kwargs)
        return view.clone() if isinstance(view, Tensor) else tuple([x.clone() for x in view])

    return copied


_SAME_AS_FUNCTIONAL = """
    adaptive_avg_pool2d adaptive_avg_pool3d glu hardsigmoid hardswish hardtanh leaky_relu mish relu6
    pad silu
""".split()  # noqa: SIM905
_COPIED = "diagonal expand narrow permute select split squeeze t transpose unbind unsqueeze view"
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_RECURRENT = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN_TANH", "rnn_relu": "RNN_RELU"}

# Operators that may not be registered yet.
BY_NAME: dict[str, Callable[..., Any]] = {
    "prims.fma": lambda a, b, c: a * b + c,  # Dynamo's `addcmul_`
    # Hugging Face's experts call it where Inductor has no `grouped_mm`: for all but bfloat16.
    "transformers.grouped_mm_fallback": lambda input, weight, offs: F.grouped_mm(
        input, weight, offs=offs.int()
    ),
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.Size: Size,
    torch.Tensor: Tensor,
    torch.sym_int: math.trunc,
    torch.sym_float: float,
    torch.sym_max: torch.sym_max,
    torch.sym_min: torch.sym_min,
    torch.sym_not: operator.not_,
    torch.sym_ite: torch.sym_ite,
    torch.sym_sum: torch.sym_sum,
    torch._sym_sqrt: math.sqrt,
    torch._check: _check,
    torch._assert: _check,
    torch._assert_scalar: _check,
    torch._assert_async: _check,
    aten.numpy_T: operator.attrgetter("T"),
    aten.mT: operator.attrgetter("mT"),
    aten.matrix_H: operator.attrgetter("H"),
    aten.mH: operator.attrgetter("mH"),
    aten.slice: _slice,
    aten.sym_size: Tensor.size,
    aten.sym_stride: Tensor.stride,
    aten.sym_numel: Tensor.numel,
    torch._C._log_api_usage_once: _nothing,
    torch.layer_norm: _without_cudnn(F.layer_norm, 5),
    torch.group_norm: _without_cudnn(F.group_norm, 5),
    torch.batch_norm: _without_cudnn(_weights_first(F.batch_norm), 8),
    torch.instance_norm: _without_cudnn(_weights_first(F.instance_norm), 8),
    torch.embedding: _embedding,
    torch.dropout: _dropout(F.dropout, False),
    torch.dropout_: _dropout(F.dropout, True),
    torch.alpha_dropout: _dropout(F.alpha_dropout, False),
    torch._weight_norm: _weight_norm,
    torch.constant_pad_nd: lambda input, pad, value=0: F.pad(input, pad, value=value),
    torch._C._autograd._get_data_attr: operator.attrgetter("data"),
    torch.convolution: _convolution,
    torch.fill: lambda input, value: input.clone().fill_(value),
    torch.unsafe_chunk: Tensor.chunk,
    torch.unsafe_split: Tensor.split,
    torch.linalg.diagonal: lambda A, offset=0, dim1=-2, dim2=-1: A.diagonal(offset, dim1, dim2),
    torch.linalg.multi_dot: lambda tensors: functools.reduce(operator.matmul, tensors),
    torch._native_multi_head_attention: layers.attention,
    torch._transformer_encoder_layer_fwd: layers.encoder_layer,
    torch.adaptive_max_pool1d: _with_indices(F.adaptive_max_pool1d, 2),
    _nn._upsample_bilinear2d_aa: _upsample("bilinear", antialias=True),
    _nn._upsample_bicubic2d_aa: _upsample("bicubic", antialias=True),
    _nn.log_sigmoid: F.logsigmoid,
}
for _name in _SAME_AS_FUNCTIONAL:
    FUNCTIONS[getattr(_nn, _name)] = getattr(F, _name)
    if hasattr(_nn, f"{_name}_"):
        FUNCTIONS[getattr(_nn, f"{_name}_")] = functools.partial(getattr(F, _name), inplace=True)
for _name in _COPIED.split():
    FUNCTIONS[getattr(torch, f"{_name}_copy")] = _copy_of_view(_name)
for _name, _mode in _RECURRENT.items():
    FUNCTIONS[getattr(torch, _name)] = layers.network(_mode)
    FUNCTIONS[getattr(torch, f"{_name}_cell")] = layers.cell(_mode)
for _mode, _rank in _SMOOTH.items():
    FUNCTIONS[getattr(_nn, f"upsample_{_mode}{_rank}d")] = _upsample(_mode)
for _rank in (1, 2, 3):
    FUNCTIONS[getattr(_nn, f"upsample_nearest{_rank}d")] = _upsample("nearest")
    FUNCTIONS[getattr(_nn, f"_upsample_nearest_exact{_rank}d")] = _upsample("nearest-exact")
    for _name, _count in ((f"max_pool{_rank}d", 6), (f"adaptive_max_pool{_rank}d", 2)):
        _theirs = getattr(torch.nn.functional, f"{_name}_with_indices")
        FUNCTIONS[_theirs] = _with_indices(getattr(F, _name), _count)
for _name in legacy.__all__:
    if _name.endswith("Tensor"):  # as in `torch.LongTensor([1, 2])`
        FUNCTIONS[getattr(torch, _name)] = getattr(legacy, _name)
