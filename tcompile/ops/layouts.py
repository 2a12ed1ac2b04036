"""Operators whose results PyTorch makes contiguous whatever their operands' strides.

Scripts `view` such results. Other operators, and these inside another, follow their operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.state import state
from ..core.tensor import Tensor
from .convert import contiguous

Operator = TypeVar("Operator", bound=Callable[..., Tensor])


def gives_contiguous(function: Operator) -> Operator:
    return _laid_out(function, contiguous)


def gives_contiguous_or_channels_last(function: Operator) -> Operator:
    return _laid_out(function, lambda x: x if _is_channels_last(x) else contiguous(x))


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim in (4, 5) and x._meta.lies_in_order((0, *range(2, x.ndim), 1))


def _laid_out(function: Operator, lay_out: Callable[[Tensor], Tensor]) -> Operator:
    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Tensor:
        result = function(*args, **kwargs)
        return lay_out(result) if state.operator == function.__name__ else result

    return operator  # type: ignore[return-value]
