"""Whole layers that PyTorch has as one operator."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn import functional as F
from ..ops import recurrent
from ..ops.shape import cat, stack


def cell(mode: str) -> Callable[..., Any]:
    def step(
        input: Tensor,
        hx: Any,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Any:
        state = tuple(hx) if mode == "LSTM" else (hx,)
        state = recurrent.step(mode, F.linear(input, w_ih, b_ih), state, w_hh, b_hh)
        return state if mode == "LSTM" else state[0]

    return step


def network(mode: str) -> Callable[..., Any]:
    """PyTorch's operator for a recurrent network of this mode, on sequences that are not packed."""

    def run(
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        steps = input.transpose(0, 1) if batch_first else input
        starts = hx if mode == "LSTM" else [hx]
        rows, sizes, ends = steps.flatten(0, 1), [steps.shape[1]] * len(steps), []
        each = len(params) // (num_layers * (1 + bidirectional))
        numbers = itertools.count()
        for layer in range(num_layers):
            rows, halves = F.dropout(rows, dropout, train and layer > 0), []
            for reverse, n in zip((False, True)[: 1 + bidirectional], numbers):
                own: list[Tensor | None] = list(params[n * each : (n + 1) * each])
                if not has_biases:
                    own[2:2] = None, None
                weights = [*own, None][:5]  # the last is a projection's, if there is one
                state = tuple([start[n] for start in starts])
                half, end = recurrent.run(mode, rows, sizes, state, weights, reverse)
                halves.append(half)
                ends.append(end)
            rows = cat(halves, 1)
        rows = rows.unflatten(0, steps.shape[:2])
        return rows.transpose(0, 1) if batch_first else rows, *map(stack, zip(*ends))

    return run


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`MultiheadAttention`'s path for inference. Whatever is not zero in the mask is hidden."""
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (num_head, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    scores = q @ k.mT / math.sqrt(embed_dim // num_head)
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_attn_weights else weights


def encoder_layer(x: Tensor, embed_dim: int, num_heads: int, *rest: Any) -> Tensor:
    """`TransformerEncoderLayer`'s path for inference."""
    projections, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    up, down, (mask, mask_type) = rest[11:13], rest[13:15], [*rest[15:], None, None][:2]

    def attend(h: Tensor) -> Tensor:
        given: Any = h, h, h, embed_dim, num_heads, *projections, mask, False, True, mask_type
        return attention(*given)[0]

    def feed_forward(h: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(h, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), (norms[:2], norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, (embed_dim,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (embed_dim,), weight, bias, eps)
    return x
