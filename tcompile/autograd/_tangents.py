"""Where the tangents of forward mode are kept, and how they are set, read and written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ..core.batching import Reveal, batched_like, levels_of
from ..core.dispatch import apply, op, replay_view, seams
from ..core.state import state
from ..core.tensor import Tensor, ViewStep, alias, counter_of
from ..ir import primitives as P
from ..ir.layout import Level, Meta, memory_order
from ._api import filled_like
from ._inplace import assign
from ._levels import differentiating, only_dual, running_transforms
from ._vmap import stacked_samples


class Tangents:
    """The tangents of a tensor that is no view, by level. A write replaces them with new tensors."""

    __slots__ = ("meta", "by_level", "given", "__weakref__")

    def __init__(self, meta: Meta) -> None:
        self.meta = meta
        self.by_level: dict[Level, Tensor] = {}
        # Set by `make_dual`: the user's tangent, its version, and our copy.
        self.given: tuple[Tensor, int, Tensor] | None = None
        if state.tracer is None:
            state.tangents.add(self)


class Dual(NamedTuple):
    """Where a tensor's tangents are: each is found by taking `steps` from one in `tangents`."""

    tangents: Tangents
    steps: tuple[ViewStep, ...] = ()


def dual_of(x: Tensor) -> Dual | None:
    if x._dual is None and x._view is not None and (base := x._view.base._dual) is not None:
        x._dual = Dual(base.tangents, base.steps + x._view.steps)
    return x._dual


def tangent_of(x: object, level: Level) -> Tensor | None:
    dual = dual_of(x) if isinstance(x, Tensor) else None
    tangent = None if dual is None else dual.tangents.by_level.get(level)
    if dual is None or tangent is None:
        return None
    for primitive, params in dual.steps:
        if primitive is P.Reshape:  # a tangent's strides are its own
            tangent = tangent.reshape(*params)
        elif primitive is Reveal:
            tangent = stacked_samples(tangent, *params)
        else:
            tangent = apply(primitive, (tangent,), *params)
    return tangent


def has_tangents(x: object) -> bool:
    dual = dual_of(x) if isinstance(x, Tensor) else None
    return dual is not None and not dual.tangents.by_level.keys().isdisjoint(
        running_transforms().dual
    )


# Levels


@op
def forget_tangents(level: Level) -> None:
    """Drop the tangents of a level that ends. Their histories may form cycles with their tensors."""
    if state.tracer is None:
        for tangents in list(state.tangents):
            tangents.by_level.pop(level, None)
            tangents.given = None


@contextmanager
def dual_numbers() -> Iterator[Level]:
    with differentiating("dual") as level:
        try:
            yield level
        finally:
            forget_tangents(level)


def outside_of(level: Level) -> AbstractContextManager[None]:
    """The modes for computing a level's tangents, which have tangents only at the outer levels."""
    return only_dual(tuple(itertools.takewhile(level.__ne__, running_transforms().dual)))


def dual_levels() -> tuple[Level, ...]:
    return () if state.inference else running_transforms().dual


def is_differentiated(x: Tensor) -> bool:
    """Whether its derivative may be wanted. A tensor on a tape does not show its tangents."""
    return x.requires_grad or (bool(dual_levels()) and x.is_floating_point())


def _at_each_level(x: Tensor) -> dict[Level, Tensor | None]:
    found = {}
    for level in dual_levels():
        with outside_of(level):
            found[level] = tangent_of(x, level)
    return found


# Writes


def fitted(tangent: Tensor, meta: Meta) -> Tensor:
    tangent = tangent.to(meta.device, meta.dtype)
    is_whole = tangent.ndim == len(meta.shape) and tangent._meta.shape == meta.shape
    return tangent if is_whole else tangent.expand(meta.shape)


def _push_write(destination: Tensor, source: Tensor) -> None:
    if destination.is_floating_point() and (has_tangents(destination) or has_tangents(source)):
        for level, part in _at_each_level(source).items():
            with outside_of(level):
                _replace_tangent(destination, part, level)


def _replace_tangent(x: Tensor, part: Tensor | None, level: Level) -> None:
    """Make `part` the tangent of `x`, or zeros if it is None. A view's is part of its base's."""
    if dual_of(x) is None:
        base = x if x._view is None else x._view.base
        base._dual = Dual(Tangents(base._meta))
        dual_of(x)
    assert x._dual is not None
    tangents, steps = x._dual
    old, meta = tangents.by_level.get(level), tangents.meta
    if part is None and old is None:
        return
    part = filled_like(x._meta, 0) if part is None else part
    if not steps:
        tangents.by_level[level] = fitted(part, meta)
        return
    hidden_by_steps = set(levels_of(x)) - {dim.level for dim in meta.batch}
    whole = batched_like(filled_like(meta, 0) if old is None else old, meta)
    whole = batched_like(whole, part._meta, but=hidden_by_steps)
    whole = whole._copy_in_order(memory_order(meta.shape, [meta]))  # the steps need this layout
    assign(replay_view(whole, steps), part)
    tangents.by_level[level] = whole


seams.push_write = _push_write


# Setting and reading tangents


@op
def without_history(x: Tensor) -> Tensor:
    """As `detach`, but with the same tangents."""
    dual_of(x)
    return alias(x)


def _apart(x: Tensor, but: Level) -> Tensor:
    """The same values, with tangents of their own: those of `x`, but for one level's.

    Autograd could not follow a write through it, so one that has a history is copied.
    """
    tangents = {**_at_each_level(x), but: None}
    with only_dual(()):
        result = x.clone() if x._is_tracked and state.grad_enabled else alias(x)
    result._dual = Dual(Tangents(x._meta))
    result._dual.tangents.by_level = {n: t for n, t in tangents.items() if t is not None}
    return result


@op
def with_tangent(x: Tensor, tangent: Tensor, level: Level) -> Tensor:
    result = _apart(x, level)
    set_tangent(result, tangent, level)
    return result


@op
def primal_of(x: Tensor, level: Level) -> Tensor:
    return _apart(x, level)


def note_given(dual: Tensor, tangent: Tensor, level: Level) -> None:
    """Outside `compile`, `unpack_dual` gives the very tensor that `make_dual` took, as PyTorch's does."""
    if state.tape is None and tangent._meta is dual._meta:
        assert dual._dual is not None
        tangents = dual._dual.tangents
        tangents.given = tangent, counter_of(tangent).version, tangents.by_level[level]


def unchanged_given(x: Tensor, level: Level) -> Tensor | None:
    if state.tape is not None or x._dual is None or x._dual.tangents.given is None:
        return None
    tangent, version, copy = x._dual.tangents.given
    is_unchanged = counter_of(tangent).version == version and tangent_of(x, level) is copy
    return tangent if is_unchanged else None


def with_tangents_of(x: Tensor, source: Tensor) -> Tensor:
    """Give `x`, a new tensor with the values of `source`, its tangents too.

    This is for operators whose backward is no true derivative.
    """
    if x is not source and has_tangents(source):
        _push_write(x, source)
    return x


@op
def own_tangents(x: Tensor, shared_with: Tensor | None = None) -> None:
    """Give a new tensor its own place for tangents, or that of another with the same values."""
    x._dual = Dual(Tangents(x._meta)) if shared_with is None else shared_with._dual


@op
def set_tangent(x: Tensor, tangent: Tensor, level: Level) -> None:
    """Give `x` a copy of the tangent, which later writes to that do not reach."""
    with outside_of(level):
        _replace_tangent(x, fitted(tangent, x._meta).clone(), level)


@op
def _copies_of_tangents(tensors: list[Tensor], level: Level) -> list[Tensor | None]:
    """Copies, since a tangent may alias any tensor, which a tape could not describe."""
    with outside_of(level):
        tangents = [tangent_of(x, level) for x in tensors]
        return [None if tangent is None else tangent.clone() for tangent in tangents]


def tangents_of(tensors: list[Tensor], level: Level) -> list[Tensor | None]:
    if state.tape is not None:
        return state.tape.record_in_context(_copies_of_tangents, tensors, level)
    return _copies_of_tangents(tensors, level)
