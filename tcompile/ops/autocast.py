"""Which precision an operator runs in under `autocast`. These decorators go inside `@op`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.state import state
from ..core.tensor import Tensor
from ..ir.dtypes import DType, float32
from .arguments import cast

Operator = TypeVar("Operator", bound=Callable[..., Any])


def _is_eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.wide is float32


def _casting(function: Any, choose: Callable[[DType, set[DType]], DType]) -> Any:
    @functools.wraps(function)
    def casting(*args: Any, **kwargs: Any) -> Any:
        lower = state.autocast
        if lower is None:
            return function(*args, **kwargs)

        given = {x.dtype for x in (*args, *kwargs.values()) if _is_eligible(x)}

        def convert(x: Any) -> Any:
            return cast(x, choose(lower, given)) if _is_eligible(x) else x

        state.autocast = None
        try:
            return function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})
        finally:
            state.autocast = lower

    return casting


def lower_precision(function: Operator) -> Operator:
    """For what is bound by multiplications: its floating operands take autocast's dtype."""
    return _casting(function, lambda lower, given: lower)


def full_precision(function: Operator) -> Operator:
    """For what needs float32's range."""
    return _casting(function, lambda lower, given: float32)


def common_precision(function: Operator) -> Operator:
    """For what keeps its operands' dtype, and needs them to agree: a mixture becomes float32."""
    return _casting(
        function, lambda lower, given: next(iter(given)) if len(given) == 1 else float32
    )
