"""FlexAttention's arithmetic, in plain operators. The compiler fuses it as it does any attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..autograd._internal import with_derivative
from ..core.dispatch import op
from ..core.state import state
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.dtypes import BOOL, FLOAT
from ..ir.layout import Shape
from .arguments import cast
from .attention import _mix, _shared_among, _softmax_or_zeros
from .autocast import lower_dtype
from .creation import arange
from .each_score import for_each_score, positions
from .layouts import in_order
from .linalg import wide_product

Mod = Callable[..., Any]
Table = tuple[Tensor, Tensor]  # for each row of blocks, how many are listed, and their columns
Blocks = tuple[list[Table], tuple[int, int]]  # those whose scores may count, and a block's size


def listed_blocks(counts: Tensor, columns: Tensor, width: int) -> Tensor:
    """A table as a boolean matrix of `width` blocks a row. Entries past a row's count are junk."""
    is_used = arange(columns.shape[-1], device=columns.device) < counts.unsqueeze(-1)
    places = columns.long().where(is_used, width)
    blank = places.new_zeros((*places.shape[:-1], width + 1), dtype=dtypes.bool_)
    return blank.scatter(-1, places, True)[..., :width]


def _in_blocks(blocks: Blocks, shape: Shape) -> Tensor:
    """For each score, whether a table lists its block."""
    (tables, (tall, wide)), (rows, columns) = blocks, shape[2:]
    width = max(-(-columns // wide), *[table.shape[-1] for _, table in tables])
    listed, *others = [listed_blocks(*table, width) for table in tables]
    for other in others:
        listed = listed | other
    listed = listed.view(*[1] * (4 - listed.ndim), *listed.shape)
    fits = all(own in (1, size) for own, size in zip(listed.shape[:2], shape))
    if not fits or listed.shape[2] * tall < rows:
        raise ValueError(
            f"a block mask of {list(listed.shape)} blocks of {tall} by {wide} does not fit scores "
            f"of shape {list(shape)}"
        )
    spread = listed[:, :, :, None, :, None].expand(-1, -1, -1, tall, -1, wide)
    return spread.flatten(4).flatten(2, 3)[:, :, :rows, :columns]


def mask_of(mask_mod: Mod, places: list[Tensor]) -> Tensor:
    mask = for_each_score("mask_mod", mask_mod, places)
    if mask.dtype.kind != BOOL:
        raise TypeError(f"mask_mod must return a boolean, not {mask.dtype}")
    return mask


@op
def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """The scaled products of queries and keys. For half types they are float32."""
    if query.dtype.kind != FLOAT:
        raise RuntimeError(f"the query must be of a floating dtype, not {query.dtype}")
    key = key if key.dtype is query.dtype else cast(key, query.dtype.wide)
    return wide_product(query, key.mT, 1) * (query.shape[-1] ** -0.5 if scale is None else scale)


@op
def _weights(scores: Tensor) -> Tensor:
    return _softmax_or_zeros(scores, -1)


@op
def _peaks(scores: Tensor) -> Tensor:
    if scores.shape[-1] == 0:
        return scores.new_full(scores.shape[:-1], -math.inf)
    return scores.detach().amax(-1, keepdim=True).squeeze(-1)


@op
@with_derivative(lambda g, a: g.unsqueeze(-1) * _softmax_or_zeros(a, -1))
def _log_sum_exp(scores: Tensor) -> Tensor:
    """The log-sum-exp of each row, from the softmax's own peaks and sums, which a graph shares."""
    peak = _peaks(scores).unsqueeze(-1)
    peak = peak.masked_fill(peak == -math.inf, 0)
    return (peak + (scores - peak).exp().sum(-1, keepdim=True).log()).squeeze(-1)


@op
def _laid_out_like(result: Tensor, query: Tensor) -> Tensor:
    """The result in the query's order in memory, but with the features innermost."""
    order = sorted(range(3), key=lambda dim: -query._meta.strides[dim])
    return in_order(result, (*order, 3))


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    blocks: Blocks | None,
    scale: float | None,
    lse: bool,
    max_scores: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result, and if they are asked for, each row's log-sum-exp and largest score."""
    query, key, value = (x.to(lower_dtype(x) or x.dtype) for x in (query, key, value))
    autocast, state.autocast = state.autocast, None
    try:
        if key.shape[1] != query.shape[1]:
            key, value = (_shared_among(query.shape[1], x) for x in (key, value))
        scores = _scores(query, key, scale)
        shape, dtype = scores.shape, scores.dtype
        places = positions(shape, scores.device)
        if score_mod is not None:
            scores = for_each_score("score_mod", score_mod, [scores, *places])
            scores = scores.to(query.device, dtype).expand(shape)
        if mask_mod is not None:
            scores = scores.where(mask_of(mask_mod, places), -math.inf)
        if blocks is not None:
            scores = scores.where(_in_blocks(blocks, shape), -math.inf)
        result = _mix(_weights(scores), value.to(query.dtype), query.dtype)
        return (
            _laid_out_like(result, query),
            _log_sum_exp(scores) if lse else None,
            _peaks(scores) if max_scores else None,
        )
    finally:
        state.autocast = autocast
