"""Operators that change a tensor in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..autograd._internal import assign, is_recorded, update
from ..core.dispatch import check_writable, count_write, op
from ..core.state import state
from ..core.tensor import Operand, Tensor
from ..core.transfer import start_download
from ..runtime.devices import pinned_block
from .arguments import constant, fitting
from .creation import iota, places_along
from .exchange import adopted
from .indexing import spare


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of an operator that stores its result in its first argument."""

    def changed(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        return update(input, function, *args, **kwargs)

    changed.__name__ = changed.__qualname__ = f"{function.__name__}_"
    return op(changed)


def scatter_in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`in_place`, for an operator that ends in one scatter. It touches only the places that change."""

    def into_spare(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        return function(spare(input, *args, *kwargs.values()), *args, **kwargs)

    into_spare.__name__ = function.__name__
    return in_place(into_spare)


@op
def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    src = src if isinstance(src, Tensor) else adopted(src)
    source = (
        src
        if isinstance(src, Tensor)
        else constant(fitting(src, self.dtype), self.dtype, self.device)
    )
    if non_blocking and source.is_cuda and (block := _pinned_target(self, source)):
        check_writable(self)
        count_write(self)
        start_download(block, self._address(), source)
        return self
    return assign(self, source.to(self.device, non_blocking=non_blocking))


def _pinned_target(target: Tensor, source: Tensor) -> Any:
    """The target's page-locked block, if the source's bytes can go straight into it."""
    ours, theirs = target._meta, source._meta
    if state.tracer is not None or theirs.device.type != "cuda" or is_recorded(target, source):
        return None
    is_alike = (ours.shape, ours.strides, ours.dtype) == (
        theirs.shape,
        theirs.strides,
        theirs.dtype,
    )
    return (
        pinned_block(target._storage.owner) if is_alike and ours.is_dense() and ours.numel else None
    )


def without_repeats(x: Tensor) -> Tensor:
    """A view with each element of an expanded tensor once, to write one value to all its repeats."""
    if 0 in x._meta.strides:
        for dim, (size, stride) in enumerate(zip(x._meta.shape, x._meta.strides)):
            if stride == 0 and size > 1:
                x = x.narrow(dim, 0, 1)
    return x


def fill_(self: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError("fill_ takes a number, or a tensor with no dimensions")
    copy_(without_repeats(self), value)
    return self


def zero_(self: Tensor) -> Tensor:
    return fill_(self, 0)


@op
def fill_diagonal_(self: Tensor, fill_value: Operand, wrap: bool = False) -> Tensor:
    if self.ndim < 2 or (self.ndim > 2 and any(size != self.shape[0] for size in self.shape)):
        raise RuntimeError(f"fill_diagonal_ needs a matrix, or equal sizes; got {list(self.shape)}")
    if not (wrap or isinstance(fill_value, Tensor) or is_recorded(self)):
        places = iota((min(self.shape),), self.device)
        self[(places,) * self.ndim] = fitting(fill_value, self.dtype)
        return self
    rows = places_along(self, 0) % (self.shape[1] + 1) if wrap else places_along(self, 0)
    on_diagonal = rows == places_along(self, 1)
    for dim in range(2, self.ndim):
        on_diagonal = on_diagonal & (rows == places_along(self, dim))
    return self.masked_fill_(on_diagonal, fill_value)
