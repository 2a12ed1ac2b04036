"""Operators that change a tensor in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..autograd._inplace import assign, update
from ..core.dispatch import op
from ..core.tensor import Tensor
from .arguments import Operand, constant
from .random import Generator, rand_like, randn_like


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of an operator that stores its result in its first argument."""

    def changed(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return update(input, function, *args, **kwargs)

    changed.__name__ = changed.__qualname__ = f"{function.__name__}_"
    return op(changed)


@op
def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    source = src if isinstance(src, Tensor) else constant(src, self.dtype, self.device)
    return assign(self, source.to(self.device))


def fill_(self: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError("fill_ takes a number, or a tensor with no dimensions")
    return copy_(self, value)


def zero_(self: Tensor) -> Tensor:
    return copy_(self, 0)


def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return copy_(self, rand_like(self, generator=generator) * (b - a) + a)


def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return copy_(self, randn_like(self, generator=generator) * std + mean)
