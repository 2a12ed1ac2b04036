"""Lets an operator that is made of several primitives round a half type once, as PyTorch's do.

Its derivative gets the same from `in_float32`, in `autograd/_derivative.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.tensor import Tensor
from ..ir.dtypes import float32
from .arguments import cast, result_type

Function = TypeVar("Function", bound=Callable[..., Tensor])


def _is_half(x: object) -> bool:
    return isinstance(x, Tensor) and x._meta.dtype.is_half


def _widened(x: Any) -> Any:
    return cast(x, float32) if _is_half(x) else x


def rounds_once(function: Function) -> Function:
    """The function sees float32 for each half tensor, and its result gets their common dtype.

    Put it under `with_derivative` where it can: autograd then saves the half tensors themselves.
    """

    @functools.wraps(function)
    def widening(*args: object, **kwargs: object) -> Tensor:
        operands = [*args, *kwargs.values()]
        if not any(map(_is_half, operands)):
            return function(*args, **kwargs)
        result = function(*map(_widened, args), **{name: _widened(x) for name, x in kwargs.items()})
        return cast(result, result_type(*[x for x in operands if isinstance(x, Tensor)]))

    return widening  # type: ignore[return-value]
