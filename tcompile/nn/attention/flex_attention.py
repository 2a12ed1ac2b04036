"""Attention whose scores and mask are functions of positions, spelled as in PyTorch."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.tensor import Tensor
from ...ir import dtypes
from ...ops.arguments import DeviceLike, device_of
from ...ops.creation import zeros
from ...ops.each_score import for_each_score, positions, required_arguments
from ...ops.flex import flex, mask_of
from ...ops.missing import missing_names
from ._block_mask import DEFAULT_BLOCK_SIZE, BlockMask, MaskMod, noop_mask, pair

__all__ = [
    "AuxOutput", "AuxRequest", "BlockMask", "and_masks", "create_block_mask", "create_mask",
    "flex_attention", "noop_mask", "or_masks",
]  # fmt: skip

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class AuxRequest(NamedTuple):
    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    lse: Tensor | None = None
    max_scores: Tensor | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`softmax(score_mod(query @ key.mT * scale, b, h, q, kv)) @ value`, where the mask allows.

    The three are `[batch, heads, length, features]`. A row that is masked all through gives zeros.
    `kernel_options` tune PyTorch's kernels and change no value, so they have no effect.
    """
    _check_shapes(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    mask_mod, blocks = None, None
    if block_mask is not None:
        lengths = query.shape[2], key.shape[2]
        if tuple(block_mask.seq_lengths) != lengths:
            raise ValueError(
                f"the block mask is for the lengths {tuple(block_mask.seq_lengths)}, and those "
                f"of the query and the key are {lengths}"
            )
        mask_mod, blocks = block_mask.mask_mod, block_mask._blocks()
    wanted = return_aux or AuxRequest(lse=return_lse)
    result, lse, peaks = flex(query, key, value, score_mod, mask_mod, blocks, scale, *wanted)
    if return_aux is not None:
        return result, AuxOutput(lse, peaks)
    return (result, lse) if return_lse else result


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    if (query.ndim, key.ndim, value.ndim) != (4, 4, 4):
        raise NotImplementedError("the query, the key and the value must have 4 dimensions")
    heads, shared = query.shape[1], key.shape[1]
    if query.shape[3] != key.shape[3]:
        problem = "the query and the key must have as many features"
    elif key.shape[:3] != value.shape[:3]:
        problem = "the key and the value may differ only in their features"
    elif key.shape[0] not in (1, query.shape[0]):
        problem = "the key's batch must be the query's, or 1"
    elif heads != shared and not enable_gqa:
        problem = "without enable_gqa=True, all must have as many heads"
    elif heads != shared and (shared == 0 or heads % shared):
        problem = "the query's heads must be a multiple of the key's"
    else:
        return
    raise ValueError(f"{problem}; the shapes are {[list(x.shape) for x in (query, key, value)]}")


def _joined(mask_mods: tuple[MaskMod, ...], join: Callable[..., Tensor], empty: bool) -> MaskMod:
    if not all(map(callable, mask_mods)):
        raise RuntimeError(f"each mask_mod must be callable, and they are {mask_mods}")

    def joined_mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        masks = [mask_mod(b, h, q_idx, kv_idx) for mask_mod in mask_mods]
        return functools.reduce(join, masks) if masks else b.new_full((), empty, dtype=dtypes.bool_)

    return joined_mask


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    return _joined(mask_mods, operator.and_, True)


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    return _joined(mask_mods, operator.or_, False)


def _shape(B: int | None, H: int | None, Q_LEN: int, KV_LEN: int) -> tuple[int, ...]:
    return 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN


def create_mask(
    mod_fn: MaskMod | ScoreMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: DeviceLike = None,
) -> Tensor:
    """The whole boolean mask: where a `mask_mod` is true, or a `score_mod` gives no -inf."""
    shape, count = _shape(B, H, Q_LEN, KV_LEN), required_arguments(mod_fn)
    places = positions(shape, device)
    if count == 4:
        mask = mask_of(mod_fn, places)
    elif count == 5:
        scores = zeros(shape, device=device)
        mask = for_each_score("score_mod", mod_fn, [scores, *places]) != -math.inf
    else:
        raise AssertionError(f"a mask_mod takes 4 arguments and a score_mod 5, not {count}")
    return mask.to(places[0].device).expand(shape).contiguous()


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: DeviceLike = None,
    BLOCK_SIZE: int | tuple[int, int] = DEFAULT_BLOCK_SIZE,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> BlockMask:
    """A BlockMask for `mask_mod`.

    It computes nothing, so `_compile` has nothing to speed up: kernels call `mask_mod`.
    """
    if (count := required_arguments(mask_mod)) != 4:
        raise AssertionError(f"a mask_mod takes 4 arguments, not {count}")
    shape = _shape(B, H, Q_LEN, KV_LEN)
    return BlockMask._of_function(
        mask_mod, shape, device_of(device), pair(BLOCK_SIZE), separate_full_blocks
    )


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
