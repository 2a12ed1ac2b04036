"""A guarded entry: it checks the snapshot, runs one program, and rebuilds the call's result."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from ...aot.program import BadValues
from ...core.tensor import Tensor
from ...ops.complex import ComplexTensor
from ..aliasing import written_input_overlaps
from ..capture import Capture, Flushed
from ..errors import Unguardable
from . import allowlist
from .snapshot import Snapshot
from .source import ABSENT, slots_of

MISS = object()  # the entry does not serve this call after all
FAILED = object()  # the program met a bad index or divisor, and has changed nothing
Found = tuple[Any, ...]  # the objects that the guard came across and the entry needs
Rebuilder = Callable[[Found, list[Tensor]], Any]
_MUTABLE = (
    collections.OrderedDict,
    collections.defaultdict,
    dict,
    list,
    set,
    types.SimpleNamespace,
)
MAX_NESTING = 100


class GuardedEntry:
    """Repeats an observed call without its Python. Call `guard`, and give `run` what that found."""

    def __init__(self, snapshot: Snapshot, capture: Capture, flushed: Flushed, result: Any) -> None:
        """Raises `Unguardable` if the call's inputs or result cannot be accounted for."""
        if capture.reads_grads:
            snapshot.mention("grad")
        if any(vars(tensor) for tensor in flushed.outputs):
            raise Unguardable("it sets an attribute of a tensor")
        self.was_used = False
        self._snapshot = snapshot
        self._conditions = capture.conditions
        self._built: set[int] = set()
        self._outputs = {id(tensor): number for number, tensor in enumerate(flushed.outputs)}
        self._program, self._bound, self._general = flushed.program, flushed.bound, flushed.general
        self._generators = capture.generators
        self._specs = flushed.specs
        made = {id(tensor): make for tensor, make in capture.sources.values()}
        # The guard gives the inputs first, and in order.
        self._count = len(flushed.inputs)
        self._wanted = ["None" if id(x) in made else self._input(x) for x in flushed.inputs]
        changed = {*flushed.program.written, *flushed.program.rebased} if flushed.program else ()
        for tensor in (flushed.inputs[place] for place in sorted(changed)):
            if tensor._grad_fn is not None and id(tensor) not in made:
                snapshot.check_is_view(tensor)
        self._made_inputs = [
            (n, made[id(x)]) for n, x in enumerate(flushed.inputs) if id(x) in made
        ]
        self._grads = [
            (self._builder(x), self._builder(x._grad)) for x, _ in capture.old_grads.values()
        ]
        self._result = self._builder(result)
        on_ctx = [x for function in flushed.functions for x in function.values.values()]
        if not all(map(allowlist.is_plain, on_ctx)):
            snapshot.pin(False, "a Function's ctx holds an object")
        self.guard, self.descriptions = snapshot.guard(self._wanted), snapshot.descriptions
        del self._snapshot, self._outputs, self._built

    def _input(self, tensor: Tensor) -> str:
        variable = self._snapshot.variable(tensor)
        if variable is None:
            raise Unguardable("it uses a tensor that cannot be found again from its arguments")
        return variable

    def _builder(self, value: Any, depth: int = 0) -> Rebuilder:
        """A function that makes a later call's counterpart of this value, nested `depth` deep."""
        kind, variable = type(value), self._snapshot.variable(value)
        if id(value) in self._outputs:
            number = self._outputs[id(value)]
            return lambda found, outputs: outputs[number]
        if variable is not None:
            place = len(self._wanted)
            self._wanted.append(variable)
            return lambda found, outputs: found[place]
        if allowlist.is_plain(value) or (allowlist.is_pure(value) and not allowlist.held_by(value)):
            return lambda found, outputs: value
        if kind is ComplexTensor and id(value) not in self._built and not vars(value):
            self._built.add(id(value))
            pairs = self._builder(value._pairs, depth)
            return lambda found, outputs: ComplexTensor(pairs(found, outputs))
        if depth >= MAX_NESTING:
            raise Unguardable(f"its result is nested more than {MAX_NESTING} deep")
        is_tuple = isinstance(value, tuple) and not getattr(value, "__dict__", None)
        builder = (self._tuple_builder if is_tuple else self._object_builder)(value, depth + 1)
        is_ours = kind.__module__.partition(".")[0] == "tcompile"
        if not (is_ours or allowlist.is_pure(kind) or self._snapshot.has_reached(kind)):
            # A class that the call has defined may hold that call's tensors.
            raise Unguardable(f"it returns a {kind.__name__}, whose class the call defines")
        return builder

    def _tuple_builder(self, value: tuple[Any, ...], depth: int) -> Rebuilder:
        kind = type(value)
        if kind is tuple and len(value) > 1 and all(id(x) in self._outputs for x in value):
            pick = operator.itemgetter(*[self._outputs[id(x)] for x in value])
            return lambda found, outputs: pick(outputs)
        parts = [self._builder(item, depth) for item in value]
        return lambda found, outputs: tuple.__new__(kind, [part(found, outputs) for part in parts])

    def _object_builder(self, value: Any, depth: int) -> Rebuilder:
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
        contents = [[self._builder(part, depth) for part in item] for item in items]
        own = vars(value) if kind.__dictoffset__ else {}
        attributes = [(name, self._builder(item, depth)) for name, item in own.items()]
        slots = [(slot, self._builder(x, depth)) for slot, x in slots_of(value) if x is not ABSENT]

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

    def run(self, found: Found) -> Any:
        """The call's result, MISS or FAILED."""
        program = self._program
        tensors = list(found[: self._count])
        if self._general is not None and self._general.is_needed():
            return MISS
        if (
            program is not None
            and program.written
            and written_input_overlaps(tensors, program.written)
        ):
            return MISS
        for condition in self._conditions:
            if condition.obstacle(tensors):
                return MISS
        self.was_used = True
        for number, make in self._made_inputs:
            tensors[number] = make()
        count = self._count
        for spec in self._specs:
            tensors.append(spec.make(tensors))
        outputs = tensors[count:]
        if program is not None and self._bound is not None:
            try:
                program.run(self._bound, tensors[:count], outputs, self._general)
            except BadValues:
                for generator in self._generators:
                    generator._put_key_back()
                return FAILED
        for tensor, grad in self._grads:
            tensor(found, outputs)._grad = grad(found, outputs)
        return self._result(found, outputs)
