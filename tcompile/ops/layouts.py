"""PyTorch's rules for the strides of an operator's result, where they are not those of its parts.

Scripts `view` results, and convolutions are quicker on channels-last ones. Each decorator here
applies only to the operator that the user called: inside another, a result follows its operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.state import state
from ..core.tensor import Tensor
from ..ir.layout import Shape, channels_last_order, result_order, strides_in_order
from .convert import contiguous, copy_in_order

Operator = TypeVar("Operator", bound=Callable[..., Any])


def in_order(x: Tensor, order: Shape) -> Tensor:
    """`x` with its dimensions in this order in memory, outermost first. It copies only if need be."""
    return x if x._meta.lies_in_order(order) else copy_in_order(x, order)


def is_channels_last(x: Tensor, ranks: Shape = (4, 5)) -> bool:
    """Whether the strides grow from the channels to the batch, even with gaps, as PyTorch judges."""
    if x.ndim not in ranks:
        return False
    shape, strides = x._meta.shape, x._meta.strides
    reach = 0
    for dim in reversed(channels_last_order(x.ndim)):
        is_ambiguous = dim == 0 and reach == strides[1]
        if shape[dim] == 0 or strides[dim] < reach or is_ambiguous:
            return False
        reach = strides[dim] * shape[dim]
    return strides[1] != 0


def in_image_format(x: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return contiguous(x)
    order = channels_last_order(x.ndim)
    # The next operator judges by every stride, even that of a dimension of size 1.
    is_exact = x._meta.strides == strides_in_order(x._meta.shape, order)
    return x if is_exact else copy_in_order(x, order)


def laid_out_like(x: Tensor, *operands: object) -> Tensor:
    """As a pointwise result of these operands would be."""
    metas = [each._meta for each in operands if isinstance(each, Tensor)]
    return in_order(x, result_order(x._meta.shape, metas))


def laid_out(rule: Callable[..., Tensor]) -> Callable[[Operator], Operator]:
    """A decorator that passes each result through `rule(result, *arguments)`, `input` first."""

    def decorate(function: Operator) -> Operator:
        @functools.wraps(function)
        def operator(*args: object, **kwargs: object) -> Any:
            result = function(*args, **kwargs)
            if state.operator != function.__name__:
                return result
            arguments = (*args, *kwargs.values())
            if not args and "input" in kwargs:
                arguments = (kwargs["input"], *arguments)
            if isinstance(result, Tensor):
                return rule(result, *arguments)
            return getattr(result, "_make", tuple)([rule(each, *arguments) for each in result])

        return operator  # type: ignore[return-value]

    return decorate


@laid_out
def gives_contiguous(result: Tensor, *arguments: object) -> Tensor:
    return contiguous(result)


@laid_out
def gives_column_major(result: Tensor, *arguments: object) -> Tensor:
    """Matrices as LAPACK leaves them."""
    rank = result.ndim
    return in_order(result, (*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else result


@laid_out
def keeps_channels_last(result: Tensor, input: Tensor, *others: object) -> Tensor:
    return in_image_format(result, is_channels_last(input))


@laid_out
def keeps_channels_last_on_cpu(result: Tensor, input: Tensor, *others: object) -> Tensor:
    return in_image_format(result, is_channels_last(input) and not input.is_cuda)


@laid_out
def keeps_layout(result: Tensor, input: Tensor, *others: object) -> Tensor:
    return laid_out_like(result, input)


follows_operands = laid_out(laid_out_like)
