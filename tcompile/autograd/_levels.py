"""The levels that tell the calls of `vmap` and `jvp` apart, and the mode that lists those running."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from weakref import WeakKeyDictionary

from ..core.dispatch import Differentiable
from ..core.state import Transforms, state
from ..ir.layout import Level
from ._node import Node

Kind = Literal["mapped", "dual"]

# A tape counts from 0 in each call, so that equal calls give equal recordings.
FIRST_EAGER_LEVEL = 2**32
_eager_levels = itertools.count(FIRST_EAGER_LEVEL)
# The levels that real nodes still use, after a tape has run eagerly. No new tape may take them.
in_graphs: WeakKeyDictionary[Node, Level] = WeakKeyDictionary()


def new_level() -> Level:
    level = None if state.tape is None else state.tape.new_level()
    return Level(next(_eager_levels)) if level is None else level


def is_level_taken(level: Level) -> bool:
    now = running_transforms()
    return level in now.mapped or level in now.dual or level in in_graphs.values()


def running_transforms() -> Transforms:
    return state.transforms or Transforms()


def start_transform(kind: Kind | None = None) -> Level:
    """Start `vmap` ("mapped"), forward mode ("dual"), or `func.grad` or `func.vjp` (None)."""
    level, now = new_level(), running_transforms()
    if kind == "mapped":
        now = now._replace(mapped=(*now.mapped, level))
    elif kind == "dual":
        now = now._replace(dual=(*now.dual, level))
    state.transforms = now._replace(depth=now.depth + 1)
    return level


def finish_transform(level: Level) -> None:
    mapped, dual, depth, _ = running_transforms()
    mapped = tuple([other for other in mapped if other != level])
    dual = tuple([other for other in dual if other != level])
    state.transforms = Transforms(mapped, dual, depth - 1) if depth > 1 else None


@contextmanager
def differentiating(kind: Kind | None = None) -> Iterator[Level]:
    """Around a transform that takes derivatives, which it does even in inference mode."""
    level, inference = start_transform(kind), state.inference
    state.inference = False
    try:
        yield level
    finally:
        state.inference = inference
        finish_transform(level)


@contextmanager
def only_dual(
    levels: tuple[Level, ...], applied: set[Differentiable] | None = None
) -> Iterator[None]:
    """A block in which only these levels' tangents are carried forward."""
    before = state.transforms
    state.transforms = running_transforms()._replace(dual=levels, applied=applied)
    try:
        yield
    finally:
        state.transforms = before
