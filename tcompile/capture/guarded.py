"""A guarded entry: it checks the snapshot, runs one program, and rebuilds the call's result."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from . import allowlist
from .capture import Capture, Segment
from .snapshot import Snapshot, Unguardable
from .tape import overlap

MISS = object()
Found = tuple[Any, ...]  # the objects that the guard came across and the entry needs
Builder = Callable[[Found, list[Tensor]], Any]


class GuardedEntry:
    def __init__(self, snapshot: Snapshot, capture: Capture, segment: Segment, result: Any) -> None:
        """Raises `Unguardable` if the call's inputs or result cannot be accounted for."""
        self._snapshot: Any = snapshot
        self._wanted: dict[str, int] = {}
        self._built: set[int] = set()
        self._outputs = {id(tensor): number for number, tensor in enumerate(segment.outputs)}
        self._program, self._bound, self._general = segment[:3]
        self._blanks = segment.blanks
        self._inputs = [self._source(tensor, capture) for tensor in segment.inputs]
        self._grads = [
            (self._builder(x), self._builder(x._grad)) for x, _ in capture.old_grads.values()
        ]
        self._result = self._builder(result)
        for value in capture.on_contexts:
            snapshot.pin(value)
        self.guard, self.descriptions = snapshot.guard(list(self._wanted)), snapshot.descriptions
        del self._snapshot, self._outputs, self._built

    def _place(self, variable: str) -> int:
        return self._wanted.setdefault(variable, len(self._wanted))

    def _source(self, tensor: Tensor, capture: Capture) -> int | Callable[[], Tensor]:
        if id(tensor) in capture.sources:
            return capture.sources[id(tensor)][1]
        variable = self._snapshot.variable(tensor)
        if variable is None:
            raise Unguardable("it uses a tensor that cannot be found again from its arguments")
        return self._place(variable)

    def _builder(self, value: Any) -> Builder:
        kind, variable = type(value), self._snapshot.variable(value)
        if id(value) in self._outputs:
            number = self._outputs[id(value)]
            return lambda found, outputs: outputs[number]
        if variable is not None:
            place = self._place(variable)
            return lambda found, outputs: found[place]
        if isinstance(value, (*allowlist.SINGLETONS, *allowlist.VALUES)):
            return lambda found, outputs: value
        if isinstance(value, tuple):
            parts = [self._builder(item) for item in value]
            return lambda found, outputs: tuple.__new__(
                kind, [part(found, outputs) for part in parts]
            )
        base: Any = next(
            (b for b in (collections.OrderedDict, dict, list) if isinstance(value, b)), object
        )
        plain = kind is base or (
            kind.__dictoffset__ and kind.__new__ is base.__new__ and not hasattr(kind, "__slots__")
        )
        if (
            id(value) in self._built
            or not plain
            or callable(value)
            or not allowlist.is_transparent(kind)
        ):
            raise Unguardable(f"it returns a {kind.__name__} that cannot be made again")
        self._built.add(id(value))
        contents = self._builder(
            () if base is object else tuple(value) if base is list else tuple(base.items(value))
        )
        attributes = self._builder(tuple(vars(value).items()) if kind.__dictoffset__ else ())

        def build(found: Found, outputs: list[Tensor]) -> Any:
            made = base.__new__(kind)
            for item in contents(found, outputs):
                base.append(made, item) if base is list else base.__setitem__(made, *item)
            for name, item in attributes(found, outputs):
                vars(made)[name] = item
            return made

        return build

    def run(self, found: Found) -> Any:
        """The call's result, or MISS."""
        program = self._program
        if self._general is not None and self._general.is_needed():
            return MISS
        if program is not None and program.written and self._writes_to_shared_memory(found):
            return MISS
        tensors = [found[source] if type(source) is int else source() for source in self._inputs]  # type: ignore[operator]
        count = len(tensors)
        for blank in self._blanks:
            tensors.append(blank.make(tensors))
        outputs = tensors[count:]
        if program is not None and self._bound is not None:
            program.run(self._bound, tensors[:count], outputs, self._general)
        for tensor, grad in self._grads:
            tensor(found, outputs)._grad = grad(found, outputs)
        return self._result(found, outputs)

    def _writes_to_shared_memory(self, found: Found) -> bool:
        assert self._program is not None
        sharing = collections.defaultdict(list)
        for number, source in enumerate(self._inputs):
            if type(source) is int:
                sharing[found[source]._storage.allocation()].append((number, found[source]))
        return any(
            a != b and a in self._program.written and overlap(x, y)
            for group in sharing.values()
            if len(group) > 1
            for a, x in group
            for b, y in group
        )
