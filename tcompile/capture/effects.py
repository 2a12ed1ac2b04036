"""What an operator call does to metadata, found once on fake tensors and remembered."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ..aot.recording import (
    NeedsFixedSize,
    Recording,
    Replay,
    Template,
    call_operator,
    decode,
    encode,
    fake_input,
    fake_inputs,
    tensors_in,
)
from ..autograd._internal import Node
from ..core.dispatch import make_view
from ..core.state import NeedsValue, modes, state
from ..core.storage import Storage, VersionCounter
from ..core.tensor import Tensor, ViewMaker, ViewStep, make_tensor
from ..core.tracing import OVERLAPPING_WRITE, TracingContext
from ..ir.layout import Meta, may_overlap
from ..runtime.bounded import BoundedDict


class PendingNode(Node):
    """The grad_fn of a tensor that is still on a tape. It never runs."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__((), ())


_PENDING = PendingNode()  # a tensor that is changed in place gets another, so that its views notice


class ResultSpec(NamedTuple):
    """How to make a tensor that has no values yet, from the tensors that came before it."""

    meta: Meta
    offset: int  # from that of `shares`
    flags: int
    requires_grad: bool
    is_leaf: bool
    shares: int | None  # an earlier tensor with the same storage
    # If it is a view of `shares`: that `View`'s steps, `tracked` and `locked`.
    view: tuple[tuple[ViewStep, ...], bool, ViewMaker | None] | None
    counts_with: int | None  # an earlier tensor with the same version
    counts_apart: bool  # from its storage, if there is no such tensor

    @staticmethod
    def describe(tensor: Tensor, earlier: Sequence[Tensor], hint: int | None = None) -> ResultSpec:
        """The spec of a tensor. Where several earlier ones share memory, `hint` is its source."""
        view, seen = tensor._view, None
        storage = tensor._storage
        sharing = [i for i, x in enumerate(earlier) if x._storage is storage]
        bases = [i for i in sharing if view is not None and earlier[i] is view.base]
        if hint is not None and bases and bases[0] != hint and earlier[bases[0]]._pending is None:
            bases = []  # it came from another input, which need not view this one next time
        if bases:
            shares: int | None = bases[0]
        elif hint is not None:
            shares = hint
        else:
            shares = next(iter(sharing), None)
        if view is not None and shares is not None:
            own = earlier[shares]._view
            if bases or (own is not None and own.base is view.base):
                skipped = 0 if bases or own is None else len(own.steps)
                seen = view.steps[skipped:], view.tracked, view.locked
        alike = [i for i in sharing if earlier[i]._counter is tensor._counter]
        offset = tensor._offset - (0 if shares is None else earlier[shares]._offset)
        return ResultSpec(
            tensor._meta,
            offset,
            tensor._flags,
            tensor._requires_grad,
            tensor._grad_fn is None,
            shares,
            seen,
            shares if shares in alike else next(iter(alike), None),
            tensor._counter is not None,
        )

    def make(self, earlier: Sequence[Tensor]) -> Tensor:
        meta, offset, flags, requires_grad, is_leaf, shares, view, counts_with, counts_apart = self
        if shares is None:
            tensor = make_tensor(meta, Storage(None), offset)
        elif view is None:
            tensor = make_tensor(meta, earlier[shares]._storage, earlier[shares]._offset + offset)
        else:
            tensor = make_view(earlier[shares], meta, offset, view[0], view[1])
            if view[2] and tensor._view is not None:
                tensor._view = tensor._view._replace(locked=view[2])
        if counts_with is not None:
            tensor._counter = earlier[counts_with]._counter
        elif counts_apart:
            tensor._counter = VersionCounter(tensor._storage)
        tensor._flags, tensor._requires_grad = flags, requires_grad
        tensor._grad_fn = None if is_leaf else _PENDING
        return tensor


class Effect(NamedTuple):
    """What a call returns, and what it does to its tensor arguments, which are given by place."""

    result: Template
    numbers: tuple[float, ...]  # in the result
    tensors: list[ResultSpec | int]  # an int is an argument, or an earlier result, returned again
    written: tuple[int, ...] = ()  # arguments that are changed in place
    rebased: tuple[int, ...] = ()  # arguments that got a new history
    switched: tuple[int, ...] = ()  # leaves whose requires_grad was changed


@contextmanager
def unobserved() -> Iterator[None]:
    """Pause the observer while the compiler works, which its trace function would slow down."""
    before = sys.gettrace()
    ours = getattr(before, "is_observer", False)
    if ours:
        sys.settrace(None)
    try:
        yield
    finally:
        if ours:
            sys.settrace(before)


def describe_result(result: object, arguments: Sequence[Tensor]) -> Effect:
    """The effect of a call that has returned this, and changed no argument."""
    numbers: list[float] = []
    template, earlier = encode(result, [], numbers), list(arguments)
    tensors: list[ResultSpec | int] = []
    for tensor in tensors_in(result):
        again = next((i for i, x in enumerate(earlier) if x is tensor), None)
        tensors.append(ResultSpec.describe(tensor, earlier) if again is None else again)
        earlier.append(tensor)
    return Effect(template, tuple(numbers), tensors)


class _OneCall(TracingContext):
    """Traces one operator. Its fakes have no view steps, so it finds overlaps from their strides."""

    def write(self, destination: Tensor, source: Tensor) -> None:
        if may_overlap(destination._meta.shape, destination._meta.strides):
            raise NeedsValue(OVERLAPPING_WRITE)
        super().write(destination, source)


REMEMBERED = 20_000
_effects = BoundedDict[tuple[object, ...], Effect](REMEMBERED)
# For calls that differ only in floats: effects, each with the test of the floats that it holds for.
_for_floats = BoundedDict[tuple[object, ...], list[tuple[Callable[..., bool], Effect]]](REMEMBERED)


def forget_effects() -> None:
    _effects.clear()
    _for_floats.clear()


def effect_of(
    operator: Callable[..., Any], template: Template, tensors: list[Tensor], numbers: list[float]
) -> Effect:
    """The effect of a call, from the cache, or else from running the operator on fakes."""
    key = [operator, template, modes()]
    ids = list(map(id, tensors))
    for x in tensors:
        key += x._meta, x._is_tracked, x._grad_fn is None, x._flags, ids.index(id(x))
    exact = (*key, *numbers)
    effect = _effects.get(exact)
    if effect is not None:
        return effect
    floats = [n for n in numbers if type(n) is float]
    general = (*key, *[n for n in numbers if type(n) is int])
    known = _for_floats.get(general)
    for holds, effect in known or ():
        if holds(*floats):
            return effect
    effect = _effects[exact] = _find_effect(_OneCall(), operator, template, tensors, numbers)
    if floats and known is None:
        _for_floats[general] = []
    elif floats and known is not None and len(known) < 4:
        context = _OneCall()
        symbolic = [context.sizes.symbol(n) if type(n) is float else n for n in numbers]
        with suppress(NeedsFixedSize, NeedsValue):  # then it is asked for each float
            if _find_effect(context, operator, template, tensors, symbolic) == effect:
                known.append((context.sizes.checker(), effect))
    return effect


def effect_after(
    recording: Recording,
    operator: Callable[..., Any],
    args: tuple[object, ...],
    slots: tuple[int, ...],
) -> Effect:
    """The effect of a call that writes nothing, found after the whole recording has run on fakes.

    The arguments are tensors, which are in these slots, and values that are no numbers.
    """
    structure, row, _ = recording
    template, transforms = encode(args, [], []), state.transforms
    sizes = tuple([n for n in row if type(n) is int])
    key = operator, template, slots, modes(), transforms, structure, sizes
    if (effect := _effects.get(key)) is None:
        context, numbers = TracingContext(), iter(row)
        with unobserved(), context.active():
            in_slot = Replay(fake_inputs(context, structure, numbers), numbers).run(structure.calls)
            fakes, state.transforms = list(map(in_slot, slots)), transforms
            result = operator(*decode(template, iter(fakes), iter(())))
            effect = _effects[key] = describe_result(result, fakes)
    return effect


def _find_effect(
    context: TracingContext,
    operator: Callable[..., Any],
    template: Template,
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
) -> Effect:
    """Run one operator on fake tensors, to see what it returns and which arguments it changes."""
    with unobserved(), context.active():
        fakes = {
            id(x): fake_input(context, x._meta, x._requires_grad, x._grad_fn is None, x._flags)
            for x in tensors
        }
        arguments = [fakes[id(x)] for x in tensors]
        before = [(x._storage.node, x._grad_fn, x._requires_grad) for x in arguments]
        args, kwargs = decode(template, iter(arguments), iter(numbers))
        effect = describe_result(call_operator(operator, args, kwargs), arguments)
    written, rebased, switched = [], [], []
    first_places = {id(x): i for i, x in reversed(list(enumerate(arguments)))}
    for place in first_places.values():
        fake, (node, grad_fn, requires_grad) = arguments[place], before[place]
        if fake._storage.node is not node or fake._storage.version:
            written.append(place)
        if fake._grad_fn is not grad_fn:
            rebased.append(place)
        if fake._grad_fn is None and fake._requires_grad != requires_grad:
            switched.append(place)
    return effect._replace(written=tuple(written), rebased=tuple(rebased), switched=tuple(switched))
