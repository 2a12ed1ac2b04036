"""What a tape holds: operator calls, with the tensors and numbers taken out of their arguments.

Recordings that differ only in sizes and numbers have the same structure, and can share a graph.
"""

from __future__ import annotations

import enum
import linecache
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..autograd._internal import Edge, Node
from ..core.state import Autocast, Transforms, changed_modes, state
from ..core.tensor import Tensor, View, alias, counter_of
from ..core.tracing import TracingContext
from ..ir.dtypes import ComplexDType, DType
from ..ir.graph import Origin, site
from ..ir.layout import Device, Level, Meta, Size, make_meta
from ..ir.sym import SMALLEST

Template = Any  # an argument, with a `Hole` for each tensor and most numbers
InSlot = Callable[[int], Tensor]  # gives the tensor in a slot
Steps = Sequence[tuple[int, Callable[[InSlot], None]]]  # what to do before which call, in order


class Hole(enum.Enum):
    """Marks the place in a template from which a tensor, an int or a float was taken out."""

    TENSOR = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python


class Unrecordable(Exception):
    """An argument of a type that a tape cannot hold."""


class NeedsFixedSize(Exception):
    """An operator cannot take a symbol in place of one of its sizes or numbers."""


class Opaque:
    """Mark a class with this to let its instances, which must be hashable, onto a tape."""


_TENSOR, _INT, _FLOAT = Hole
_PLAIN = {type(None), str, DType, ComplexDType, Device, Level, type(...), type}
_LOWEST_DIM = -8


def encode(value: Any, tensors: list[Tensor], numbers: list[Any]) -> Template:
    """An argument's template. Its tensors and numbers leave holes, and are added to the two lists.

    Numbers that code is likely to branch on (0, 1, dimensions, infinities) stay in the template.
    """
    kind = type(value)
    if kind is int:
        if _LOWEST_DIM <= value < SMALLEST or not -(2**63) < value < 2**63:
            return value
        numbers.append(value)
        return _INT
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    if kind is tuple or kind is list or kind is Size:
        return (
            list if kind is list else tuple,
            *[encode(item, tensors, numbers) for item in value],
        )
    if kind in _PLAIN:
        return value
    if kind is float:
        if value == 0 or not math.isfinite(value):
            return float, repr(value)
        numbers.append(value)
        return _FLOAT
    if kind is bool:
        return bool, value
    if kind is slice:
        return (
            slice,
            *[encode(item, tensors, numbers) for item in (value.start, value.stop, value.step)],
        )
    if kind is dict:
        return (dict, *[(name, encode(item, tensors, numbers)) for name, item in value.items()])
    if isinstance(value, np.integer | np.floating | np.bool_):
        return encode(value.item(), tensors, numbers)
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return (kind, *[encode(item, tensors, numbers) for item in value])
    if isinstance(value, Opaque):
        return value
    raise Unrecordable(f"an operator is given a {kind.__name__}, which a graph cannot hold")


def encode_call(args: Any, kwargs: Any, tensors: list[Tensor], numbers: list[Any]) -> Template:
    """`encode((args, kwargs), ...)`, with the usual arguments done in place."""
    parts: list[Any] = [tuple]
    for value in args:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append(_TENSOR)
        else:
            parts.append(encode(value, tensors, numbers))
    return tuple, tuple(parts), encode(kwargs, tensors, numbers) if kwargs else (dict,)


def decode(template: Template, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    """The argument that `encode` made this template of, with its holes filled from the two iterators."""
    if type(template) is Hole:
        return next(tensors if template is _TENSOR else numbers)
    if type(template) is not tuple:
        return template
    kind, *parts = template
    if kind is float or kind is bool:
        return kind(parts[0])
    if kind is dict:
        return {name: decode(part, tensors, numbers) for name, part in parts}
    items = [decode(part, tensors, numbers) for part in parts]
    return kind(items) if kind is tuple or kind is list else kind(*items)


def count_numbers(template: Template) -> int:
    if type(template) is tuple:
        return sum(map(count_numbers, template))
    return template is _INT or template is _FLOAT


def _opened(template: Template, spelled: list[Any]) -> Template:
    """The template with a hole for each finite number.

    `spelled` gets those numbers, and None for each hole that was there before.
    """
    if template is _INT or template is _FLOAT:
        spelled.append(None)
    elif type(template) is int and -(2**63) < template < 2**63:
        spelled.append(template)
    elif template in ((float, "0.0"), (float, "-0.0")):
        spelled.append(float(template[1]))
    elif type(template) is tuple:
        return tuple([_opened(part, spelled) for part in template])
    else:
        return template
    return _INT  # for a float too: only the row tells


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []


@lru_cache(maxsize=4096)
def _layout(meta: Meta) -> tuple[Template, list[int]]:
    sizes: list[int] = []
    return encode((meta.shape, meta.strides), [], sizes), sizes


class InputSpec(NamedTuple):
    """An input of a recording, without its sizes. `layout` is the template of its shape and strides."""

    layout: Template
    dtype: DType
    device: Device
    requires_grad: bool
    is_leaf: bool
    flags: int
    is_parameter: bool
    is_written_view: bool = False  # a view with a history, to which the recording writes

    @staticmethod
    def describe(tensor: Tensor, numbers: list[Any]) -> InputSpec:
        meta = tensor._meta
        layout, sizes = _layout(meta)
        numbers += sizes
        return InputSpec(
            layout,
            meta.dtype,
            meta.device,
            tensor._is_tracked,
            tensor._grad_fn is None,
            tensor._flags,
            type(tensor) is not Tensor,
        )

    def meta(self, numbers: Iterator[Any]) -> Meta:
        shape, strides = decode(self.layout, iter(()), numbers)
        return make_meta(shape, strides, self.dtype, self.device)


class Outside(Node):
    """Stands for the history of an input that is no leaf."""

    __slots__ = ()


def fake_input(
    context: TracingContext, meta: Meta, requires_grad: bool, is_leaf: bool, flags: int
) -> Tensor:
    fake = context.input(meta)
    fake._requires_grad, fake._flags = requires_grad, flags
    fake._grad_fn = None if is_leaf else Outside((), (meta,))
    return fake


class RecordedCall(NamedTuple):
    """One call of an operator. It names its tensors by their slots.

    Input i is in slot ~i, and each tensor that a call returns takes the next slot from 0 on.
    """

    operator: Callable[..., Any]
    arguments: Template  # of (args, kwargs)
    slots: tuple[int, ...]
    grad_enabled: bool
    inference: bool
    autocast: Autocast | None
    transforms: Transforms | None = None


class Structure(NamedTuple):
    """A recording without its numbers: all that two recordings must share to share a graph."""

    inputs: tuple[InputSpec, ...]
    calls: tuple[RecordedCall, ...]
    outputs: tuple[int, ...]  # slots
    defaults: tuple[Any, ...]


class Recording(NamedTuple):
    """The operator calls of one graph, as a tape noted them. They name tensors by slots.

    `structure` says what was called on what. `numbers` fills its holes for sizes and other numbers,
    and `origins` has the user's line for each call, where that was noted.
    """

    structure: Structure
    numbers: tuple[Any, ...]  # the inputs', then the calls'
    origins: Sequence[Origin | None] = ()


class Opened(NamedTuple):
    """A structure with a hole for every finite number, even those that `encode` leaves in.

    Recordings have the same one if they differ only in a 0, a 1 or a small negative number, or in
    whether a number is an int or a float. `spelled` has, for each hole, the number that the
    original structure had there, or None where that had a hole too.
    """

    structure: Structure
    spelled: list[Any]

    @staticmethod
    def of(closed: Structure) -> Opened:
        spelled: list[Any] = []
        inputs = [x._replace(layout=_opened(x.layout, spelled)) for x in closed.inputs]
        calls = [x._replace(arguments=_opened(x.arguments, spelled)) for x in closed.calls]
        return Opened(closed._replace(inputs=tuple(inputs), calls=tuple(calls)), spelled)

    @property
    def is_exact(self) -> bool:
        """Whether equal rows mean equal recordings. Not so with -0.0, which equals 0.0."""
        return "-0.0" not in map(repr, self.spelled)

    def row(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        """The numbers for all its holes, given those for the holes of the original structure."""
        given = iter(numbers)
        return tuple([next(given) if number is None else number for number in self.spelled])


def fake_inputs(
    context: TracingContext, structure: Structure, numbers: Iterator[Any]
) -> list[Tensor]:
    fakes = [
        fake_input(context, x.meta(numbers), x.requires_grad, x.is_leaf, x.flags)
        for x in structure.inputs
    ]
    for fake, given in zip(fakes, structure.inputs):
        if given.is_written_view:
            make_view_of_its_part(fake, (Outside((), (fake._meta,)), 0))
    return fakes


def make_view_of_its_part(tensor: Tensor, edge: Edge) -> None:
    """Give an input a base that stands for its part of the real one, whose gradient goes to `edge`.

    Reads of the view and writes through it then send their gradients apart, as they do in eager.
    """
    part = alias(tensor)
    (part._grad_fn, part._output_nr), part._requires_grad = edge, True
    tensor._view = View(part, (None, ()), part._grad_fn, counter_of(part).version)


def call_operator(operator: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call an operator that has accepted these arguments before, when all numbers were plain.

    Where some are now symbols, Python's complaints about a value's type can only be of those.
    """
    try:
        return operator(*args, **kwargs)
    except (TypeError, ValueError, AttributeError) as error:
        if state.tracer is None or not state.tracer.sizes.values:
            raise
        raise NeedsFixedSize(f"{operator.__name__} needs plain numbers ({error})") from error


class Replay:
    """Runs calls, on real tensors or on fakes. Called with a slot, it gives the tensor there."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        numbers: Iterator[Any],
        origins: Sequence[Origin | None] = (),
    ) -> None:
        self._inputs, self._numbers, self._origins = inputs, numbers, origins
        self.made: list[Tensor] = []
        self.done = 0  # calls

    @staticmethod
    def of(recording: Recording, inputs: Sequence[Tensor]) -> Replay:
        numbers = iter(recording.numbers)
        for given in recording.structure.inputs:
            given.meta(numbers)
        return Replay(inputs, numbers, recording.origins)

    def __call__(self, slot: int) -> Tensor:
        return self._inputs[~slot] if slot < 0 else self.made[slot]

    def run(self, calls: Sequence[RecordedCall], grad_enabled: bool = True) -> Replay:
        """Run the calls, each in the modes that it was recorded in, or else without gradients."""
        outer = state.transforms  # around a Function's traced backward
        with changed_modes():
            for call in calls:
                state.transforms = call.transforms or outer
                state.grad_enabled = call.grad_enabled and grad_enabled
                state.inference, state.autocast = call.inference, call.autocast
                self._run_one(call)
                self.done += 1
        return self

    def _run_one(self, call: RecordedCall) -> None:
        origin = self._origins[self.done] if self._origins else None
        if self._origins and state.tracer:
            name = getattr(call.operator, "__name__", "").strip("_")
            state.tracer.build.origin = site(origin, name)
        try:
            args, kwargs = decode(call.arguments, map(self, call.slots), self._numbers)
            self.made += tensors_in(call_operator(call.operator, args, kwargs))
        except Exception as error:
            if origin:
                text = linecache.getline(*origin).strip()
                error.add_note(
                    f'It was recorded in file "{origin[0]}", line {origin[1]}\n    {text}'
                )
            raise


def replay_on(recording: Recording, inputs: Sequence[Tensor]) -> InSlot:
    """Run a whole recording eagerly."""
    return Replay.of(recording, inputs).run(recording.structure.calls)
