"""Attention."""

from __future__ import annotations

import math
from typing import Any

from ..autograd._internal import with_derivative
from ..core.dispatch import op
from ..core.state import state
from ..core.tensor import Tensor
from ..ir.dtypes import BOOL, FLOAT, INTEGER, DType
from .arguments import cast
from .autocast import lower_dtype, lower_precision
from .chunks import in_chunks, needs_chunks
from .creation import arange
from .dropout import dropout
from .layers import linear
from .linalg import wide_product
from .padding import pad
from .reduction import softmax_backward
from .shape import cat
from .temporaries import as_view

__all__ = ["multi_head_attention_forward", "scaled_dot_product_attention"]


@with_derivative(softmax_backward)
def _softmax_or_zeros(x: Tensor, dim: int) -> Tensor:
    """A row that is masked all through attends to nothing."""
    peak = x.amax(dim, keepdim=True) if x.numel() != 0 else x.new_zeros(())
    blind = peak == -math.inf
    weights = (x - peak.masked_fill(blind, 0)).exp()
    return weights / weights.sum(dim, keepdim=True).masked_fill(blind, 1)


@with_derivative(lambda g, b: wide_product(g, b.mT, 1), lambda g, a: cast(a, g.dtype).mT @ g)
def _mix_half_values(weights: Tensor, value: Tensor) -> Tensor:
    """The float32 weights get a float32 gradient.

    The softmax's derivative takes each row's mean from it, which may leave only its last digits.
    """
    return cast(weights, value.dtype) @ value


@op
def _mix(weights: Tensor, value: Tensor, dtype: DType) -> Tensor:
    """`dtype` is the query's."""
    value = cast(value, lower_dtype(value) or value.dtype)
    if value.dtype is not dtype:
        raise RuntimeError(
            f"the query is {dtype} and the value {value.dtype}; they must be the same"
        )
    if not dtype.is_half:
        return weights @ value
    return _mix_half_values(weights, value)


@op
@lower_precision
def _attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    numbers: Tensor | None = None,
) -> Tensor:
    """The softmax of the masked scores.

    For half types they are float32: scores in half precision would lose most of their digits.

    If the queries are only some of all, `numbers` is a column that says which.
    """
    if query.dtype is not key.dtype or query.dtype.kind != FLOAT:
        raise RuntimeError(
            f"the query is {query.dtype} and the key {key.dtype}; they must be of one floating dtype"
        )
    if mask is not None and mask.dtype.kind == INTEGER:
        raise RuntimeError(f"an attention mask must be boolean or floating-point, not {mask.dtype}")
    scores = wide_product(query, key.mT, 1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(
            (rows.unsqueeze(1) if numbers is None else numbers) < columns, -math.inf
        )
    if mask is None:
        return scores.softmax(-1)
    scores = scores.where(mask, -math.inf) if mask.dtype.kind == BOOL else scores + mask
    return cast(_softmax_or_zeros(scores, -1), query.dtype.wide)


def _shared_among(heads: int, x: Tensor) -> Tensor:
    if heads % x.shape[-3] != 0:
        raise RuntimeError(f"{heads} heads cannot share {x.shape[-3]} heads of keys or values")
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)


def _is_fused_in_pytorch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
) -> bool:
    operands = query, key, value
    if any(x.ndim != 4 or x.stride(-1) != 1 for x in operands):
        return False
    if any(x.shape[:2] != query.shape[:2] for x in operands):
        return False
    is_plain = dropout_p == 0 and not (mask is not None and mask.requires_grad)
    return query.is_cuda or (is_plain and value.shape[-1] == query.shape[-1])


def _has_many_scores(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    if min(query.ndim, key.ndim) < 2:
        return False
    if not needs_chunks(query, math.prod(query.shape[:-1]) * key.shape[-2]):
        return False
    return mask is None or mask.ndim < 2 or mask.shape[-2] in (1, query.shape[-2])


def _attend_in_chunks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """The scores of a few queries at a time, so that memory grows with the length and not its square."""
    dtype, count = lower_dtype(query) or query.dtype, query.shape[-2]
    has_rows = mask is not None and mask.ndim > 1 and mask.shape[-2] == count

    def attend(
        query: Tensor, rows: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
    ) -> Tensor:
        weights = _attention_weights(query, key, mask, is_causal, scale, rows)
        return _mix(weights, value, dtype)

    operands = query, arange(count, device=query.device).unsqueeze(1), mask, key, value
    elements = math.prod(query.shape[:-1]) * key.shape[-2]
    return in_chunks(attend, -2, elements, operands[: 2 + has_rows], *operands[2 + has_rows :])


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
        key, value = (_shared_among(query.shape[-3], x) for x in (key, value))
    is_trained = any(x is not None and x.requires_grad for x in (query, key, attn_mask))
    if state.grad_enabled and is_trained:
        # Where PyTorch saves a copy of an operand, it is legal to change the operand afterwards.
        if not _is_fused_in_pytorch(query, key, value, attn_mask, dropout_p):
            query, key = query.clone(), key.clone()
            value = value.clone() if value.dtype.is_half else value
        if attn_mask is not None and attn_mask.dtype.kind == BOOL:
            attn_mask = attn_mask.clone()
    if dropout_p == 0 and _has_many_scores(query, key, attn_mask):
        return _attend_in_chunks(query, key, value, attn_mask, is_causal, scale)
    weights = dropout(_attention_weights(query, key, attn_mask, is_causal, scale), dropout_p)
    return _mix(weights, value, lower_dtype(query) or query.dtype)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """A mask as numbers to add to the scores.

    Here, unlike in `scaled_dot_product_attention`, True means that a place is hidden.
    """
    if mask.dtype.kind == INTEGER:
        raise AssertionError(f"a mask must be boolean or floating-point, not {mask.dtype}")
    return (
        like.new_zeros(mask.shape).masked_fill(mask, -math.inf) if mask.dtype.kind == BOOL else mask
    )


def _joint_mask(
    mask: Tensor | None, padding: Tensor | None, query: Tensor, heads: int, keys: int
) -> Tensor | None:
    """What is added to the scores, which are `[batch, head, query, key]`."""
    queries, batch = query.shape[:2]
    if mask is not None:
        shapes = (queries, keys), (batch * heads, queries, keys)
        if mask.shape not in shapes:
            raise RuntimeError(
                f"attn_mask must be {shapes[0]} or {shapes[1]}, not {tuple(mask.shape)}"
            )
        mask = _additive(mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads)), query)
    if padding is None:
        return mask
    if padding.shape != (batch, keys):
        raise AssertionError(
            f"key_padding_mask must be {(batch, keys)}, not {tuple(padding.shape)}"
        )
    padding = _additive(padding, query)[:, None, None]
    return padding if mask is None else mask + padding


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Inputs are `[length, batch, features]`, or have no batch."""
    shapes = [tuple(x.shape) for x in (query, key, value)]
    if query.ndim not in (2, 3) or key.ndim != query.ndim or shapes[1][:-1] != shapes[2][:-1]:
        raise AssertionError(f"a query, key and value cannot have the shapes {shapes}")
    if query.shape[-1] != embed_dim_to_check or embed_dim_to_check % num_heads:
        raise AssertionError(
            f"{num_heads} heads of {embed_dim_to_check} features in all cannot take a query of {shapes[0]}"
        )
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal only describes attn_mask, which must be given too")
    batched, shared = query.ndim == 3, query is key and key is value
    if not batched:
        query, key, value = (x.unsqueeze(1) for x in (query, key, value))
        key_padding_mask = None if key_padding_mask is None else key_padding_mask.unsqueeze(0)
    batch, packed = query.shape[1], None if use_separate_proj_weight else in_proj_weight
    if shared and packed is not None:
        projected = linear(query, packed, in_proj_bias).chunk(3, -1)
    else:
        weights: Any = (
            (q_proj_weight, k_proj_weight, v_proj_weight) if packed is None else packed.chunk(3)
        )
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        projected = tuple(map(linear, (query, key, value), weights, biases))

    def by_head(x: Tensor, extra: Tensor | None = None, static: Tensor | None = None) -> Tensor:
        if static is not None:
            return static.unflatten(0, (batch, num_heads))
        x = x if extra is None else cat([x, extra.expand(1, batch, -1)])
        return x.unflatten(2, (num_heads, embed_dim_to_check // num_heads)).permute(1, 2, 0, 3)

    q, k, v = map(by_head, projected, (None, bias_k, bias_v), (None, static_k, static_v))
    mask = _joint_mask(
        attn_mask, key_padding_mask, query, num_heads, k.shape[2] - (bias_k is not None)
    )
    if add_zero_attn:
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    if mask is not None and mask.shape[-1] != k.shape[2]:
        mask = pad(mask, (0, k.shape[2] - mask.shape[-1]))
    dropout_p, shown = dropout_p if training else 0.0, None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        shares = dropout(
            (scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), dropout_p
        )
        mixed, shown = shares @ v, shares.mean(1) if average_attn_weights else shares
    else:
        causal = is_causal and key_padding_mask is None
        mixed = scaled_dot_product_attention(q, k, v, None if causal else mask, dropout_p, causal)
    result = linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    result = as_view(result) if result._view is None else result
    return (result, shown) if batched else (result.squeeze(1), None if shown is None else shown[0])
