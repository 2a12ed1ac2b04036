"""PyTorch's functions that we lack by that name, but have by another or with other arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..core.tensor import Tensor
from ..ir.layout import Size
from ..nn import functional as F

aten, _nn = torch.ops.aten, torch._C._nn


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _check(condition: bool, message: Any = None) -> None:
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
    def call(input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Tensor:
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


def _of_each(name: str) -> Callable[..., Any]:
    """A `_foreach` function. A list has an item for each tensor, and anything else serves all."""

    def each(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return [
            getattr(x, name)(*[a[n] if isinstance(a, tuple | list) else a for a in args], **kwargs)
            for n, x in enumerate(tensors)
        ]

    return each


_SAME_FOR_EACH = """
    abs add ceil clamp_max clamp_min copy cos div erf exp expm1 floor lerp log log1p maximum minimum
    mul neg reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc zero addcdiv addcmul
""".split()  # noqa: SIM905

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.Size: Size,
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
    torch.max_pool1d: F.max_pool1d,
    torch.max_pool2d: F.max_pool2d,
    torch.max_pool3d: F.max_pool3d,
    _nn.pad: F.pad,
    _nn.silu: F.silu,
    _nn.silu_: lambda input: F.silu(input, True),
    _nn.mish: F.mish,
    _nn.log_sigmoid: F.logsigmoid,
    **{
        getattr(torch, f"_foreach_{name}"): _of_each(name)
        for base in _SAME_FOR_EACH
        for name in (base, base + "_")
        if hasattr(torch, f"_foreach_{name}") and hasattr(Tensor, name)
    },
}
