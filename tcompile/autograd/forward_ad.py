"""Forward-mode differentiation with dual tensors, spelled as in `torch.autograd.forward_ad`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..core.state import state
from ..core.tensor import Tensor
from ..ir.layout import Level
from ._levels import finish_transform, running_transforms, start_transform
from ._tangents import (
    forget_tangents,
    note_given,
    primal_of,
    tangents_of,
    unchanged_given,
    with_tangent,
)

__all__ = [
    "UnpackedDualTensor",
    "dual_level",
    "enter_dual_level",
    "exit_dual_level",
    "make_dual",
    "unpack_dual",
]


class UnpackedDualTensor(NamedTuple):
    """What `unpack_dual` returns: a tensor's values, and its tangent or None."""

    primal: Tensor
    tangent: Tensor | None


def enter_dual_level() -> int:
    """Start carrying tangents forward. Gives the level's number, which is always 0."""
    if running_transforms().dual:
        raise RuntimeError("dual levels do not nest; func.jvp does")
    start_transform("dual")
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """End forward mode. All tensors lose their tangents."""
    found = _level(level, "exit_dual_level")
    forget_tangents(found)
    finish_transform(found)


@contextmanager
def dual_level() -> Iterator[int]:
    """A block in which tensors can have tangents."""
    level = enter_dual_level()
    try:
        yield level
    finally:
        exit_dual_level()


def _level(number: int | None, caller: str) -> Level:
    if not running_transforms().dual:
        raise RuntimeError(f"{caller} needs a dual level; call it inside `with dual_level():`")
    if number not in (None, 0):
        raise RuntimeError(f"{caller} was given level {number}, and the only dual level is 0")
    return running_transforms().dual[-1]


def check_tangent(primal: Tensor, tangent: Tensor, caller: str) -> None:
    for what, x in (("primal", primal), ("tangent", tangent)):
        if not x.is_floating_point():
            raise ValueError(f"{caller} needs a floating-point {what}, not one of {x.dtype}")
    if primal.shape != tangent.shape:
        raise RuntimeError(
            f"{caller}: a primal of shape {list(primal.shape)} cannot have a tangent of shape "
            f"{list(tangent.shape)}"
        )


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A tensor with the same values, from which operators carry `tangent` forward."""
    found = _level(level, "make_dual")
    check_tangent(tensor, tangent, "make_dual")
    dual = with_tangent(tensor, tangent, found)
    note_given(dual, tangent, found)
    return dual


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The tensor without its tangent, and that tangent or None."""
    if not running_transforms().dual or state.inference:
        return UnpackedDualTensor(tensor, None)
    found = _level(level, "unpack_dual")
    given = unchanged_given(tensor, found)
    tangent = tangents_of([tensor], found)[0] if given is None else given
    return UnpackedDualTensor(primal_of(tensor, found), tangent)
