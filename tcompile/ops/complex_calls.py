"""What a public function does once it has found that an operand or a dtype is complex.

It finds that out by `NotForComplex`, so real tensors pay for no check.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor, wrap_dim
from ..ir.dtypes import NotForComplex
from .complex import (
    ARITHMETIC,
    ComplexTensor,
    converted,
    to_complex,
    view_as_complex,
    view_as_real,
    with_real_dtype,
)

_JOINS = ("cat", "concat", "concatenate", "stack")
_FACTORIES = ("empty", "ones", "zeros", "empty_like", "ones_like", "zeros_like")


def call_with_complex(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`function` is the one of that name for real tensors. NotImplemented if there is no other."""
    if name in _JOINS:
        return _joined(function, name == "stack", *args, **kwargs)
    if name in _FACTORIES:
        args = [x.real if isinstance(x, ComplexTensor) else with_real_dtype(x) for x in args]
        trained = kwargs.pop("requires_grad", False)
        real = function(*args, **{key: with_real_dtype(x) for key, x in kwargs.items()})
        return to_complex(real).requires_grad_(trained)
    if name == "to":
        return converted(*args, **kwargs)
    if name in ARITHMETIC and not kwargs:
        return ARITHMETIC[name](*args)
    if args and isinstance(args[0], ComplexTensor) and name in vars(ComplexTensor):
        method = getattr(args[0], name)
        return method if name == "real" else method(*args[1:], **kwargs)
    return NotImplemented


def _joined(
    join: Callable[..., Tensor], adds_dim: bool, tensors: Sequence[Tensor], dim: int = 0
) -> Tensor:
    if not all(x.is_complex() for x in tensors):
        raise NotForComplex("complex tensors are joined only with complex ones") from None
    pairs = join(list(map(view_as_real, tensors)), wrap_dim(dim, tensors[0].ndim + adds_dim))
    return view_as_complex(pairs.contiguous())
