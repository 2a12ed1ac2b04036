"""Dropout. A mask follows from a key, so a compiled backward computes it again."""

from __future__ import annotations

from collections.abc import Callable

from ..core.dispatch import op
from ..core.tensor import Tensor
from .activation import SELU_ALPHA, SELU_SCALE, stored
from .arguments import cast
from .random import draw_key, unit_uniform
from .temporaries import as_view

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
]


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be from 0 to 1, not {p}")


@op
def _dropout(x: Tensor, key: Tensor, p: float, inplace: bool, free: int, alpha: bool) -> Tensor:
    """The mask varies along the first `free` dimensions."""
    shape = (*x.shape[:free], *[1] * (x.ndim - free))
    kept = cast(unit_uniform(key, shape, x.device) >= p, x.dtype)
    if not alpha or p == 1:
        return stored(x, x * kept * (1 / (1 - p) if p < 1 else 0.0), inplace)
    # What is dropped takes SELU's lowest value; then mean 0 and variance 1 are restored.
    lowest = -SELU_ALPHA * SELU_SCALE
    scale = ((1 - p) * (1 + p * lowest * lowest)) ** -0.5
    return stored(x, (x * kept + lowest * (1 - kept - p)) * scale, inplace)


def _drop(
    x: Tensor, p: float, training: bool, inplace: bool, free: int, alpha: bool = False
) -> Tensor:
    check_probability(p)
    return _dropout(x, draw_key(), p, inplace, free, alpha) if training and p > 0 else x


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(input, p, training, inplace, input.ndim)


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    return _drop(input, p, training, inplace, input.ndim, alpha=True)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    return _drop(input, p, training, inplace, 2, alpha=True)


def _of_channels(rank: int) -> Callable[..., Tensor]:
    def drop(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if input.ndim < 2 or (rank == 1 and input.ndim > 3):
            raise RuntimeError(f"dropout{rank}d cannot take an input of {list(input.shape)}")
        batched = rank == 2 or input.ndim == rank + 2  # PyTorch's dropout2d always sees a batch
        result = _drop(input, p, training, inplace, 1 + batched)
        return result if batched or inplace else as_view(result)

    drop.__name__ = drop.__qualname__ = f"dropout{rank}d"
    return drop


dropout1d, dropout2d, dropout3d = map(_of_channels, (1, 2, 3))
