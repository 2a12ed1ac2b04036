"""Makes the result of an observed call again, for a later call whose Python is skipped."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from ...core.tensor import Tensor
from ...ops.complex import ComplexTensor
from ..errors import Unguardable
from . import allowlist
from .snapshot import Snapshot
from .source import ABSENT, slots_of

Found = tuple[Any, ...]  # the objects that the guard came across and the entry needs
Rebuilder = Callable[[Found, list[Tensor]], Any]  # from those, and the program's outputs
_MUTABLE = (
    collections.OrderedDict,
    collections.defaultdict,
    dict,
    list,
    set,
    types.SimpleNamespace,
)
MAX_NESTING = 100


class Rebuilders:
    """Makes a Rebuilder for each value that the observed call has left behind.

    `wanted` has the guard's expressions for `Found`. It is added to, for each object from outside.
    """

    def __init__(self, snapshot: Snapshot, outputs: Sequence[Tensor], wanted: list[str]) -> None:
        self._snapshot, self.wanted = snapshot, wanted
        self._outputs = {id(tensor): number for number, tensor in enumerate(outputs)}
        self._built: set[int] = set()  # mutable objects, which may appear only once

    def of(self, value: Any, depth: int = 0) -> Rebuilder:
        """A function that makes a later call's counterpart of this value, nested `depth` deep."""
        kind, variable = type(value), self._snapshot.variable(value)
        if id(value) in self._outputs:
            number = self._outputs[id(value)]
            return lambda found, outputs: outputs[number]
        if variable is not None:
            place = len(self.wanted)
            self.wanted.append(variable)
            return lambda found, outputs: found[place]
        if allowlist.is_plain(value) or (allowlist.is_pure(value) and not allowlist.held_by(value)):
            return lambda found, outputs: value
        if kind is ComplexTensor and id(value) not in self._built and not vars(value):
            self._built.add(id(value))
            pairs = self.of(value._pairs, depth)
            return lambda found, outputs: ComplexTensor(pairs(found, outputs))
        if depth >= MAX_NESTING:
            raise Unguardable(f"its result is nested more than {MAX_NESTING} deep")
        is_tuple = isinstance(value, tuple) and not getattr(value, "__dict__", None)
        rebuilder = (self._of_tuple if is_tuple else self._of_object)(value, depth + 1)
        is_ours = kind.__module__.partition(".")[0] == "tcompile"
        if not (is_ours or allowlist.is_pure(kind) or self._snapshot.has_reached(kind)):
            # A class that the call has defined may hold that call's tensors.
            raise Unguardable(f"it returns a {kind.__name__}, whose class the call defines")
        return rebuilder

    def _of_tuple(self, value: tuple[object, ...], depth: int) -> Rebuilder:
        kind = type(value)
        if kind is tuple and len(value) > 1 and all(id(x) in self._outputs for x in value):
            pick = operator.itemgetter(*[self._outputs[id(x)] for x in value])
            return lambda found, outputs: pick(outputs)
        parts = [self.of(item, depth) for item in value]
        return lambda found, outputs: tuple.__new__(kind, [part(found, outputs) for part in parts])

    def _of_object(self, value: object, depth: int) -> Rebuilder:
        """A rebuilder for a container or instance that the call has made, with all that it holds."""
        kind = type(value)
        base: Any = next((b for b in _MUTABLE if isinstance(value, b)), object)
        if (
            id(value) in self._built
            or isinstance(value, (Tensor, tuple, frozenset, collections.deque, functools.partial))
            or allowlist.is_trusted_class(kind)
            or not allowlist.is_transparent(kind)
        ):
            raise Unguardable(f"it returns a {kind.__name__} that cannot be made again")
        self._built.add(id(value))
        if issubclass(base, dict):
            items, add = tuple(base.items(value)), base.__setitem__
        else:
            items = tuple(zip(base.__iter__(value))) if base in (list, set) else ()
            add = set.add if base is set else list.append
        contents = [[self.of(part, depth) for part in item] for item in items]
        own = vars(value) if kind.__dictoffset__ else {}
        attributes = [(name, self.of(item, depth)) for name, item in own.items()]
        slots = [(slot, self.of(x, depth)) for slot, x in slots_of(value) if x is not ABSENT]

        def build(found: Found, outputs: list[Tensor]) -> Any:
            made = base.__new__(kind)
            for item in contents:
                add(made, *[part(found, outputs) for part in item])
            for name, part in attributes:
                vars(made)[name] = part(found, outputs)
            for slot, part in slots:
                slot.__set__(made, part(found, outputs))
            return made

        return build
