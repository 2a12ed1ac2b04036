"""Forward mode: each primitive's result gets a tangent, from the formulas that backward uses.

A pointwise formula multiplies by a diagonal Jacobian, so it serves both directions as it is. Any
other is linear in its gradient, so differentiating it gives its transpose.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from ..core.batching import Reveal, Spread, batch_sizes, batched_like, levels_of
from ..core.dispatch import apply, op, replay_view, seams
from ..core.state import changed_modes, state
from ..core.tensor import INFERENCE, Step, Tensor, alias
from ..ir import primitives as P
from ..ir.layout import Level, Meta, memory_order
from ..ir.primitives import Kind
from ._api import filled_like
from ._derivative import arguments_of, formulas_of
from ._engine import _conform, run_backward
from ._inplace import assign
from ._levels import differentiating, only_dual, running
from ._node import edge_of
from ._vmap import stacked_samples

# These are linear in each operand that has a derivative, so they are their own.
_LINEAR = {P.Sum, P.Flip, P.Gather, P.Matmul, P.GroupedMatmul, Spread}


class Tangents:
    """Those of a tensor that is no view, by level. A write replaces them, and changes none."""

    __slots__ = ("meta", "by_level", "__weakref__")

    def __init__(self, meta: Meta) -> None:
        self.meta = meta
        self.by_level: dict[Level, Tensor] = {}
        if state.tracer is None:
            state.tangents.add(self)


class Dual(NamedTuple):
    """Where a tensor's tangents are: they are these views of those."""

    tangents: Tangents
    steps: tuple[Step, ...] = ()


def dual_of(x: Tensor) -> Dual | None:
    if x._dual is None and x._view is not None and (base := x._view.base._dual) is not None:
        x._dual = Dual(base.tangents, base.steps + x._view.steps)
    return x._dual


def tangent_of(x: Any, level: Level) -> Tensor | None:
    dual = dual_of(x) if isinstance(x, Tensor) else None
    tangent = None if dual is None else dual.tangents.by_level.get(level)
    if dual is None or tangent is None:
        return None
    for primitive, params in dual.steps:
        if primitive is P.Reshape:  # a tangent's strides are its own
            tangent = tangent.reshape(params[0])
        elif primitive is Reveal:
            tangent = stacked_samples(tangent, *params)
        else:
            tangent = apply(primitive, (tangent,), *params)
    return tangent


def has_tangents(x: Any) -> bool:
    dual = dual_of(x) if isinstance(x, Tensor) else None
    return dual is not None and not dual.tangents.by_level.keys().isdisjoint(running().dual)


# Levels


@op
def forget_tangents(level: Level) -> None:
    """When a level ends. A tangent's history may lead to its own tensor, which would be a cycle."""
    for tangents in list(state.tangents) if state.tracer is None else ():
        tangents.by_level.pop(level, None)


@contextmanager
def dual_numbers() -> Iterator[Level]:
    with differentiating("dual") as level:
        try:
            yield level
        finally:
            forget_tangents(level)


def outside_of(level: Level) -> AbstractContextManager[None]:
    """The modes for computing a level's tangents, which have tangents only at the outer levels."""
    return only_dual(tuple(itertools.takewhile(level.__ne__, running().dual)))


def dual_levels() -> tuple[Level, ...]:
    return () if state.inference else running().dual


def is_differentiated(x: Tensor) -> bool:
    """Whether its derivative may be wanted. A tensor on a tape does not show its tangents."""
    return x.requires_grad or (bool(dual_levels()) and x.is_floating_point())


def _at_each_level(x: Tensor) -> dict[Level, Tensor | None]:
    found = {}
    for level in dual_levels():
        with outside_of(level):
            found[level] = tangent_of(x, level)
    return found


# Pushing tangents through a primitive or a composite


def _push(
    key: Any,
    result: Tensor,
    operands: Sequence[Any],
    params: tuple[Any, ...],
    tracked: bool,
    is_pointwise: bool = False,
) -> None:
    now, kind = running(), getattr(key, "kind", None)
    if now.applied is not None:
        now.applied.add(key)
    is_view = kind is not None and result._view is not None
    has_any = bool(now.dual) and result.is_floating_point() and any(map(has_tangents, operands))
    if is_view and (dual := dual_of(operands[0])) is not None:
        result._dual = Dual(dual.tangents, (*dual.steps, (key, params)))
    elif has_any:
        result._dual = Dual(Tangents(result._meta))  # first, since a node may save the result
    if tracked:
        seams.record(key, result, operands, params)
    if is_view or not has_any:
        return
    is_pointwise = is_pointwise or kind is Kind.POINTWISE
    for level in dual_levels():
        with changed_modes(autocast=None, saved_hooks=None), outside_of(level):
            tangents = [tangent_of(x, level) for x in operands]
            terms = _terms(key, result, operands, params, tangents, is_pointwise)
            if terms:
                total = sum(terms[1:], terms[0])
                result._dual.tangents.by_level[level] = _fitted(total, result._meta)


def _fitted(tangent: Tensor, meta: Meta) -> Tensor:
    tangent = tangent.to(meta.device, meta.dtype)
    is_whole = tangent.ndim == len(meta.shape) and tangent._meta.shape == meta.shape
    return tangent if is_whole else tangent.expand(meta.shape)


def _terms(
    key: Any,
    result: Tensor,
    operands: Sequence[Any],
    params: tuple[Any, ...],
    tangents: list[Tensor | None],
    is_pointwise: bool,
) -> list[Tensor]:
    """What each operand's tangent adds to the result's."""
    given = [(place, tangent) for place, tangent in enumerate(tangents) if tangent is not None]
    if not given:
        return []
    if key is P.Cat:
        pieces = [filled_like(x._meta, 0) if t is None else t for x, t in zip(operands, tangents)]
        return [apply(key, pieces, *params)]
    if key in _LINEAR:
        return [apply(key, (*operands[:n], t, *operands[n + 1 :]), *params) for n, t in given]
    terms, formulas = [], formulas_of(key)
    for place, tangent in given:
        formula = formulas[place] if place < len(formulas) else None
        if formula is None:
            continue
        arguments = arguments_of(formula, operands, operands[len(formulas) :], result, params)
        if is_pointwise:
            terms.append(formula(_fitted(tangent, result._meta), *arguments))
        else:
            terms += _transposed(formula, arguments, result._meta, operands[place]._meta, tangent)
    return terms


def _transposed(
    formula: Callable[..., Tensor], arguments: list[Any], output: Meta, input: Meta, tangent: Tensor
) -> list[Tensor]:
    """The formula runs on zeros, which a graph drops, since the transpose does not read them."""
    arguments = [_savable(x) for x in arguments]
    tensors = [y for x in arguments for y in (x if type(x) is list else [x])]
    barriers = {edge for x in tensors if isinstance(x, Tensor) and (edge := edge_of(x))}
    # Nothing here is summed over samples, even in the backward of a finished `vmap`.
    transforms = running()._replace(mapped=tuple(batch_sizes([*tensors, tangent])))
    create_graph, origin = state.grad_enabled, state.tracer.build.origin if state.tracer else None
    with changed_modes(grad_enabled=True, transforms=transforms):
        seed = filled_like(output, 0)
        seed._requires_grad = True
        root, target = edge_of(_conform(formula(seed, *arguments), input, None)), edge_of(seed)
        if root is None or target is None:
            return []
        found = run_backward(
            [root],
            [tangent],
            [target],
            accumulate_grad=False,
            keep_graph=True,
            create_graph=create_graph,
            barriers=barriers,
        )
    if state.tracer is not None:
        state.tracer.build.origin = origin
    return [x for x in found if x is not None]


def _savable(x: Any) -> Any:
    """The transpose is over before a tensor from inference mode could be changed."""
    if type(x) is list:
        return list(map(_savable, x))
    if isinstance(x, Tensor) and x._flags & INFERENCE:
        x = without_history(x)
        x._flags = 0
    return x


def _push_composite(
    function: Callable[..., Tensor], operands: Sequence[Any], params: tuple[Any, ...]
) -> Tensor:
    applied: set[Any] = set()
    tracked = state.grad_enabled and any(isinstance(x, Tensor) and x._is_tracked for x in operands)
    before, state.grad_enabled = state.grad_enabled, state.grad_enabled and not tracked
    try:
        with only_dual((), applied):
            result = function(*operands, *params)
    finally:
        state.grad_enabled = before
    result._view = result._dual = None  # of a temporary, which nothing else can reach
    kinds = {primitive.kind for primitive in applied - {P.Full, Spread}}
    _push(function, result, operands, params, tracked, kinds == {Kind.POINTWISE})
    return result


def _push_write(destination: Tensor, source: Tensor) -> None:
    if destination.is_floating_point() and (has_tangents(destination) or has_tangents(source)):
        for level, part in _at_each_level(source).items():
            with outside_of(level):
                _replace_tangent(destination, part, level)


def _replace_tangent(x: Tensor, part: Tensor | None, level: Level) -> None:
    """Of a view, that is part of its base's."""
    if dual_of(x) is None:
        base = x if x._view is None else x._view.base
        base._dual = Dual(Tangents(base._meta))
        dual_of(x)
    tangents, steps = x._dual
    old, meta = tangents.by_level.get(level), tangents.meta
    if part is None and old is None:
        return
    part = filled_like(x._meta, 0) if part is None else part
    if not steps:
        tangents.by_level[level] = _fitted(part, meta)
        return
    hidden_by_steps = set(levels_of(x)) - {dim.level for dim in meta.batch}
    whole = batched_like(filled_like(meta, 0) if old is None else old, meta)
    whole = batched_like(whole, part._meta, but=hidden_by_steps)
    whole = whole._copy_in_order(memory_order(meta.shape, [meta]))  # the steps need this layout
    assign(replay_view(whole, steps), part)
    tangents.by_level[level] = whole


seams.push, seams.push_composite, seams.push_write = _push, _push_composite, _push_write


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


def with_tangents_of(x: Tensor, source: Tensor) -> Tensor:
    """For a new tensor with the values of `source`, and a backward that is no true derivative."""
    if x is not source and has_tangents(source):
        _push_write(x, source)
    return x


@op
def own_tangents(x: Tensor, shared_with: Tensor | None = None) -> None:
    """Give a new tensor its own place for tangents, or that of another with the same values."""
    x._dual = Dual(Tangents(x._meta)) if shared_with is None else shared_with._dual


@op
def set_tangent(x: Tensor, tangent: Tensor, level: Level) -> None:
    """It takes a copy, which later writes to `tangent` do not reach."""
    with outside_of(level):
        _replace_tangent(x, _fitted(tangent, x._meta).clone(), level)


@op
def _copies_of_tangents(tensors: list[Tensor], level: Level) -> list[Tensor | None]:
    """A tangent may show any tensor's memory, which a tape could not describe."""
    with outside_of(level):
        tangents = [tangent_of(x, level) for x in tensors]
        return [None if tangent is None else tangent.clone() for tangent in tangents]


def tangents_of(tensors: list[Tensor], level: Level) -> list[Tensor | None]:
    if state.tape is not None:
        return state.tape.record_in_context(_copies_of_tangents, tensors, level)
    return _copies_of_tangents(tensors, level)
