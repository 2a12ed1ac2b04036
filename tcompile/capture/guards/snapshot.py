"""A snapshot of all the outside state that a call can read, kept as the guard that checks it again.

Containers are taken whole. An attribute, global or closure cell is taken when a line that mentions
its name is about to run. Objects are compared by structure, so a new tensor or a new config object
with the same description passes; which of them are the same object is checked too.
"""

from __future__ import annotations

import abc
import collections
import enum
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...autograd._internal import Node
from ...core.tensor import Tensor
from ...ops.complex import ComplexTensor
from ...ops.deferred import DEFERRED
from ..errors import Unguardable
from . import allowlist
from .source import (
    ABSENT,
    MAX_ARRAY_BYTES,
    Guard,
    GuardSource,
    LibraryNames,
    are_apart,
    array_contents,
    cell_value,
    numpy_settings,
    slot_value,
    slots_of,
    tracking,
)
from .undo import Undo

MAX_VALUES = 100_000
_LONGEST_PATH = 200  # or a long chain of objects would take quadratic memory
_ONE_BY_ONE = 16  # more ints and strings than this, as in a vocabulary, are compared at one go
Visit = tuple[str, Any, str]  # an expression in the guard, its value now, and its path for people

_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    enum.property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
}
_FUNCTION_LABELS = ("__name__", "__qualname__", "__module__", "__doc__")


class _Unloaded(NamedTuple):
    """A module's attribute that is imported on first use."""

    module: types.ModuleType
    name: str


class Snapshot(GuardSource):
    """Visits each object that the call can reach, and adds the checks for it to a guard."""

    def __init__(self, keeps_watching: bool = False) -> None:
        """With `keeps_watching`, what cannot be guarded raises only once all the rest has been taken."""
        super().__init__()
        self.undo = Undo()  # of changes to what has been reached
        self._keeps_watching = keeps_watching
        self.codes: set[types.CodeType] = set()  # of the functions that have been reached
        self.is_wide = False  # whether any attribute may be read
        self.special_methods: set[str] = set()  # that operators and builtins may have called
        self._uses_addresses = self._uses_numpy = False
        self._mentioned: set[Hashable] = set()
        self._waiting: dict[Hashable, list[Visit]] = defaultdict(list)
        self._waiting_for_any: list[tuple[Hashable, Visit]] = []
        self._strings: list[tuple[str, str]] = []
        self._queue: collections.deque[Visit] = collections.deque()
        self._classes: dict[int, type] = {}
        self._tensors: dict[str, Tensor] = {}
        self._arrays: dict[str, np.ndarray] = {}

    # What the observer reports

    def add_roots(self, **roots: object) -> None:
        """Visit these objects, which become the guard's parameters."""
        self._roots += roots
        self._queue += [(name, value, name) for name, value in roots.items()]
        self._drain()

    def mention(self, key: Hashable) -> None:
        """Visit all that waits for this key.

        It is an attribute's name, ("cell", name), ("string", text), or a code object being called.
        """
        self._release(key)
        self._drain()

    def mention_global(
        self, namespace: dict[str, Any], fallback: dict[str, Any], name: str, is_lookup: bool
    ) -> None:
        """Visit a global or a builtin.

        With `is_lookup`, a function such as `getattr` does not widen the snapshot, since the name
        that it reads has been mentioned.
        """
        if (id(namespace), name, is_lookup) in self._mentioned:
            return
        self._mentioned.add((id(namespace), name, is_lookup))
        for scope in (namespace,) if name in namespace else (namespace, fallback):
            visit = self._entry(scope, name, name)
            if is_lookup and allowlist.reads_any_attribute(visit[1]):
                self._identical(*visit)
            else:
                self._queue.append(visit)
        self._drain()

    def mention_module(self, name: str) -> None:
        for each in {name, name.partition(".")[0]}:
            found = f"{self._constant(sys.modules)}.get({each!r}, ABSENT)"  # no import is undone
            self._queue.append((found, sys.modules.get(each, ABSENT), f"sys.modules[{each!r}]"))
        self._drain()

    def widen(self) -> None:
        """From here on, any attribute may be read."""
        self.is_wide = True
        while self._strings:
            self._release(self._strings.pop())
        waiting, self._waiting_for_any = self._waiting_for_any, []
        self._queue += [visit for name, visit in waiting if name not in self._mentioned]

    # What it is asked

    def pin(self, tensors_too: bool, why: str) -> None:
        """Accept only the very objects that were reached, and not others like them."""
        for name, value, path, _ in self._distinct:
            if path not in self._roots and (tensors_too or not isinstance(value, Tensor)):
                self._check(f"{name} is {self._constant(value)}", f"{path} is the same, as {why}")

    def check_is_view(self, tensor: Tensor) -> None:
        """Check whether the tensor is a view, since that decides the history that a write gives it."""
        name, _, path, _ = self._variables[id(tensor)]
        word = "not " if tensor._view else ""
        self._check(f"{name}._view is {word}None", f"{path} is {'a' if word else 'no'} view")

    def instances(self) -> frozenset[int]:
        """The ids of the objects reached that are neither tensors nor plain containers."""
        plain = (Tensor, *allowlist.CONTAINERS)
        return frozenset(id(v.value) for v in self._distinct if not isinstance(v.value, plain))

    def guard(self, wanted: Sequence[str]) -> Guard:
        if self._uses_addresses:
            self.pin(True, "id() or hash() is used")
        if self._arrays and self._tensors:
            lists = ", ".join(f"[{', '.join(names)}]" for names in (self._arrays, self._tensors))
            self._check(
                f"{self._constant(are_apart)}({lists})", "no array shares a tensor's memory"
            )
        for cls in {Tensor, *filter(allowlist.is_trusted_class, self._classes.values())}:
            self._check_our_methods(cls)
        return super().guard(wanted)

    def _check_our_methods(self, cls: type) -> None:
        """Check that the user has not replaced the methods that the call names on a class of ours."""
        members = vars(cls)
        strings = [key[1] for key in self._mentioned if type(key) is tuple and key[0] == "string"]
        names = sorted(members.keys() & {*self._mentioned, *self.special_methods, *strings})
        if names:
            pick = operator.itemgetter(*names)
            self._check(
                f"{self._constant(pick)}({self._constant(members)}) == {self._constant(pick(members))}",
                f"{cls.__name__} has the same methods",
            )

    def has_reached(self, cls: type) -> bool:
        return id(cls) in self._classes

    # Taking it

    def _entry(self, scope: Any, name: str, path: str) -> Visit:
        self.undo.entry(scope, name)
        expression = f"{self._constant(scope)}.get({self._key(name)}, ABSENT)"
        return expression, scope.get(name, ABSENT), path

    def _when(self, key: Hashable, visit: Visit, or_any: bool = False) -> None:
        """Make the visit once the key is mentioned, or with `or_any` once the snapshot is wide."""
        if key in self._mentioned or (or_any and self.is_wide):
            self._queue.append(visit)
            return
        self._waiting[key].append(visit)
        if or_any:
            self._waiting_for_any.append((key, visit))

    def _when_named(self, name: str, visit: Visit) -> None:
        """Make the visit once the name is mentioned, or is a string that `getattr` could be given."""
        self._when(name, visit)
        self._when(("string", name), visit)

    def _release(self, key: Hashable) -> None:
        """Mark the key as mentioned, and queue the visits that wait for it."""
        if type(key) is tuple and key[0] == "string" and not self.is_wide:
            return self._strings.append(key)  # a string names an attribute only through getattr
        self._mentioned.add(key)
        self._queue += self._waiting.pop(key, ())

    def _drain(self) -> None:
        """Make the queued visits, and those that they queue in turn."""
        refusal: str | None = None
        while self._queue:
            expression, value, path = self._queue.popleft()
            try:
                self._make_room(1)
                self._visit(expression, value, path[-_LONGEST_PATH:])
            except Unguardable as reason:
                if not self._keeps_watching:
                    raise
                refusal = refusal or str(reason)
        if refusal:
            raise Unguardable(refusal)

    def _make_room(self, count: int) -> None:
        if len(self._lines) + len(self._queue) + count > MAX_VALUES:
            raise Unguardable(f"it can reach more than {MAX_VALUES:,} values")

    def _visit(self, expression: str, value: Any, path: str) -> None:
        """Add the checks for one value, by its type, and queue the values that it leads to.

        `expression` finds the value in the guard, and `path` names it for people. A value that
        cannot be checked raises `Unguardable`.
        """
        kind = type(value)
        if not self._uses_numpy and kind is not _Unloaded and allowlist.is_numpys(value):
            self._check_numpy_settings()
        if kind is _Unloaded:
            getattr(value.module, value.name)
            self._visit(*self._entry(vars(value.module), value.name, path))
        elif id(value) in self._variables:
            self._check(f"{expression} is {self.variable(value)}", f"{path} is shared as before")
        elif kind is ComplexTensor:
            name = self._typed(expression, value, path, distinct=True)
            self._attributes(name, vars(value), path)
            self._queue.append((f"{name}._pairs", value._pairs, f"view_as_real({path})"))
        elif issubclass(kind, Tensor):
            self._tensor(expression, value, path)
        elif value is ABSENT or issubclass(kind, allowlist.SINGLETONS):
            self._identical(expression, value, path)
        elif issubclass(kind, allowlist.VALUES) and kind.__module__ in ("builtins", "numpy"):
            self._value(expression, value, path)
        elif kind is not enum.property and allowlist.is_pure(value):
            self._pure(expression, value, path)
        elif "triton" in sys.modules and (parts := allowlist.parts_of_tritons(value)) is not None:
            self._triton_kernel(expression, value, path, parts)
        elif kind is types.FunctionType:
            self._function(expression, value, path)
        elif issubclass(kind, types.ModuleType):
            self._module(expression, value, path)
        elif issubclass(kind, type):
            self._identical(self._bind(expression, value, path), value, path)
            self._class(value, path)
        elif kind in _PARTS and (
            kind is not types.BuiltinMethodType or isinstance(value.__self__, allowlist.CONTAINERS)
        ):
            name = self._typed(expression, value, path)
            self._queue += [(f"{name}.{part}", getattr(value, part), path) for part in _PARTS[kind]]
        elif kind is np.ndarray and value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject:
            self._array(expression, value, path)
        elif issubclass(kind, Node):
            raise Unguardable(f"it uses {path}, a node of the real autograd graph")
        elif self._keeps_watching and allowlist.is_concurrent(kind):
            raise Unguardable(f"it uses {path}, a {kind.__name__} that other threads may change")
        elif allowlist.is_transparent(kind) or issubclass(kind, enum.Enum):
            self._instance(expression, value, path)
        else:
            named = callable(value) and hasattr(value, "__name__")
            what = f"the function {value.__name__}" if named else f"a {kind.__name__}"
            raise Unguardable(f"it uses {path}, {what}, which may have effects or change unseen")

    def _check_numpy_settings(self) -> None:
        self._uses_numpy, settings = True, numpy_settings()
        self._check(
            f"{self._constant(numpy_settings)}() == {self._constant(settings)}",
            "NumPy's error handling and print options are the same",
        )
        if not {"call", "log", "print"}.isdisjoint(settings[0].values()):
            raise Unguardable("it uses NumPy, whose error handling is set to have effects")

    def _identical(self, expression: str, value: object, path: str) -> None:
        shown = value if isinstance(value, allowlist.SINGLETONS) else "the same"
        self._check(
            f"{expression} is {self._constant(value)}",
            f"{path} is {'absent' if value is ABSENT else shown}",
        )

    def _pure(self, expression: str, value: object, path: str) -> None:
        """Visit a value that the allowlist calls pure: it must stay the same object."""
        self._identical(expression, value, path)
        self._queue += [(self._constant(x), x, path) for x in allowlist.held_by(value)]
        self.special_methods.update(allowlist.special_methods_of(value))
        self._uses_addresses |= value is id or value is hash
        if value is sys.exc_info or value is sys.exception:
            self._check(f"{self._constant(sys.exception)}() is None", "no error is in hand")
        if allowlist.reads_any_attribute(value):
            self.widen()

    def _typed(self, expression: str, value: object, path: str, distinct: bool = False) -> str:
        """Bind the value to a variable of the guard, and check its type. Gives the variable's name."""
        name, kind = self._bind(expression, value, path, distinct), type(value)
        self._check(f"type({name}) is {self._constant(kind)}", f"{path} is a {kind.__name__}")
        return name

    def _value(self, expression: str, value: object, path: str) -> None:
        constant = self._constant(value)
        self._check(
            f"(x := {expression}) is {constant} or same(x, {constant})",
            f"{path} == {_shown(value)}",
        )
        self._strings_seen([value])

    def _tensor(self, expression: str, tensor: Tensor, path: str) -> None:
        """Visit a tensor: its type, metadata and autograd state are checked, and never its values."""
        if tensor._pending is not None:
            raise Unguardable(f"it stores a tensor in {path}")
        name, meta = self._bind(expression, tensor, path, distinct=True), tensor._meta
        self._check(
            f"type({name}) is {self._constant(type(tensor))} and ({name}._meta is {self._constant(meta)}"
            f" and ({name}._requires_grad if {name}._view is None else tracking({name}))"
            f" is {tracking(tensor)} and {name}._flags == {tensor._flags}"
            f" and {name}._grad_fn is {'' if tensor._grad_fn is None else 'not '}None"
            f" and {name}._pending is None or everything)",  # a new history is the graph's own doing
            f"{path} is {meta} with strides {list(meta.strides)}, requires_grad={tensor.requires_grad}",
        )
        self._when("grad", (f"{name}._grad", tensor._grad, f"{path}.grad"), or_any=True)
        self._attributes(name, vars(tensor), path)
        self._class(type(tensor), path)
        self._tensors[name] = tensor
        if self._arrays and not are_apart(self._arrays.values(), [tensor]):
            raise Unguardable(f"it uses a NumPy array that shares memory with {path}")

    def _array(self, expression: str, array: np.ndarray, path: str) -> None:
        """Visit a small NumPy array: its elements are checked, and it may share no tensor's memory."""
        if not are_apart([array], self._tensors.values()):
            raise Unguardable(f"it uses {path}, a NumPy array that shares memory with a tensor")
        name = self._typed(expression, array, path, distinct=True)
        self._check(
            f"{self._constant(array_contents)}({name}) == {self._constant(array_contents(array))}",
            f"{path} has the same elements",
        )
        self._arrays[name] = array
        self._when("base", (f"{name}.base", array.base, f"{path}.base"))
        self.undo.array(array)

    def _function(self, expression: str, function: types.FunctionType, path: str) -> None:
        """Visit a Python function: it must have the same code and the same dict of globals.

        Its defaults are visited once it is called, and a closure's cell once a line names it.
        """
        code = function.__code__
        if allowlist.is_unobserved(code):
            if not allowlist.is_trusted(code):
                raise Unguardable(f"it uses {path}, which may have effects or change unseen")
            return self._trusted_function(expression, function, path)
        name = self._bind(expression, function, path, distinct=True)
        self._check(
            f"type({name}) is {self._constant(types.FunctionType)}"
            f" and {name}.__code__ is {self._constant(code)}"
            f" and {name}.__globals__ is {self._constant(function.__globals__)}",
            f"{path} is the function {function.__qualname__}",
        )
        nested = [code]
        while nested:
            self.codes.add(nested[-1])
            nested += [c for c in nested.pop().co_consts if isinstance(c, types.CodeType)]
        for part in ("__defaults__", "__kwdefaults__", *_FUNCTION_LABELS):
            visit = f"{name}.{part}", getattr(function, part), f"{path}.{part}"
            self._when(part, visit)
            if part not in _FUNCTION_LABELS:
                self._when(code, visit)
        for number, (free, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
            visit = f"cell_value({name}.__closure__[{number}])", cell_value(cell), free
            self._when(("cell", free), visit)
            self.undo.cell(cell)
        self._attributes(name, vars(function), path)

    def _trusted_function(self, expression: str, function: object, path: str) -> None:
        """Visit a function whose lines are not observed, and the user's function that it may wrap."""
        innermost = function
        while type(innermost) is types.FunctionType and allowlist.is_trusted(innermost.__code__):
            if "__wrapped__" not in vars(innermost):
                return self._identical(expression, function, path)
            innermost = vars(innermost)["__wrapped__"]
        # A decorator of ours, around the user's code.
        self._identical(self._bind(expression, function, path), function, path)
        self._attributes(self._constant(function), vars(function), path)
        self._queue.append((self._constant(innermost), innermost, path))

    def _triton_kernel(self, expression: str, value: Any, path: str, parts: list[str]) -> None:
        """Visit a Triton kernel. As Triton does, we take its source and configurations not to change."""
        name = self._bind(expression, value, path)
        self._identical(name, value, path)
        for part in parts:
            visit = f"{name}.{part}", getattr(value, part), f"{path}.{part}"
            if part == "configs":
                self._identical(*visit)
                hooks = [x.pre_hook for x in value.configs if x.pre_hook]
                self._queue += [(self._constant(hook), hook, visit[2]) for hook in hooks]
            else:
                self._queue.append(visit)

    def _module(self, expression: str, module: types.ModuleType, path: str) -> None:
        """Visit a module: it must be the same object, and its attributes are visited when named."""
        self._identical(self._bind(expression, module, path), module, path)
        scope, library = vars(module), allowlist.is_library(module)
        if module.__name__ in DEFERRED:
            names = self._constant(LibraryNames(module))
            same = f"len({self._constant(scope)}) == {names}.count or {names}.only_loaded_more()"
            for name in DEFERRED[module.__name__].keys() - scope.keys():
                self._when_named(name, ("", _Unloaded(module, name), f"{path}.{name}"))
        elif module.__name__.partition(".")[0] == "triton":  # a first launch imports more of it
            same = "True"
        elif library:
            same = f"len({self._constant(scope)}) == {len(scope)}"
        else:
            same = f"(*{self._constant(scope)},) == {self._constant(tuple(scope))}"
        self._check(same, f"{path} has the same attributes")
        self._class(type(module), path)
        for name in list(scope):
            visit = self._entry(scope, name, f"{path}.{name}")
            if library or name.startswith("__"):
                self._when_named(name, visit)
            else:
                self._when(name, visit, or_any=True)

    def _class(self, cls: type, path: str) -> None:
        """Visit a class, its bases and its metaclass, each only once.

        A user's class must have the same members' names. A member is visited when a line names it,
        or at once if Python may call it unnamed, as it does `__add__`.
        """
        if self.has_reached(cls):
            return
        self._classes[id(cls)] = cls
        if not allowlist.is_harmless_class(cls):
            raise Unguardable(f"it uses {path}, a class that may have effects or change unseen")
        if isinstance(cls, abc.ABCMeta) and (abc, "token") not in self._mentioned:
            self._mentioned.add((abc, "token"))
            self._check(
                f"{self._constant(abc.get_cache_token)}() == {abc.get_cache_token()}",
                "no class has been registered with an abstract one",
            )
        for other in (*cls.__bases__, type(cls)):
            if not allowlist.is_pure(other):
                self._class(other, path)
        if allowlist.is_pure(cls) or allowlist.is_trusted_class(cls):
            return
        members, own = self._constant(vars(cls)), self._constant(cls)
        self._check(
            f"(*{members},) == {self._constant(tuple(vars(cls)))}"
            f" and {own}.__bases__ is {self._constant(cls.__bases__)}",
            f"{cls.__name__} has the same attributes",
        )
        self.undo.members(cls)
        for label in ("__name__", "__qualname__"):
            self._when(label, (f"{own}.{label}", getattr(cls, label), f"{cls.__name__}.{label}"))
        for name, member in vars(cls).items():
            visit = self._member(cls, name)
            if not name.startswith("__"):
                self._attribute(name, visit, or_any=name != "_abc_impl")
            elif allowlist.runs_code(member) or (member is None and name != "__doc__"):
                self._queue.append(visit)  # the interpreter calls it without naming it
            else:
                self._when(name, visit)
        for name in allowlist.called_unobserved(cls):
            self._queue += [self._member(base, name) for base in cls.__mro__ if name in vars(base)]
        for name in allowlist.protocol_members(cls):
            self._release(name)
        if issubclass(cls, enum.Enum):
            self._enum_members(cls)

    def _member(self, cls: type, name: str) -> Visit:
        expression = f"{self._constant(vars(cls))}[{self._key(name)}]"
        return expression, vars(cls)[name], f"{cls.__name__}.{name}"

    def _enum_members(self, cls: type[enum.Enum]) -> None:
        """Visit an enum's members, which unobserved code finds and reads, as in `Mode("sum")`."""
        for label, member in cls.__members__.items():
            for name, value in vars(member).items():
                visit = self._entry(vars(member), name, f"{cls.__name__}.{label}.{name}")
                if name == "_value_" and not allowlist.is_plain(value):
                    self._queue.append(visit)
                elif not (name.startswith("_") and name.endswith("_")):
                    self._when(name, visit, or_any=True)

    def _instance(self, expression: str, value: object, path: str) -> None:
        """Visit an ordinary object: its class, its items if it is a container, and its attributes."""
        kind = type(value)
        name = self._typed(expression, value, path, not isinstance(value, tuple | frozenset))
        ours = allowlist.is_trusted_class(kind) and not isinstance(value, tuple)
        if ours or isinstance(value, enum.Enum):  # unobserved code reads what these hold
            self._identical(name, value, path)
        self._class(kind, path)
        self._items(name, value, path)
        for member, content in slots_of(value):
            self._slot(name, value, member, content, f"{path}.{member.__name__}")
        if kind.__dictoffset__:
            self._attributes(name, object.__getattribute__(value, "__dict__"), path)
        if ours:
            for attribute in getattr(kind, "_holds_code_in", ()):
                self._release(attribute)

    def _slot(
        self, name: str, owner: object, member: types.MemberDescriptorType, value: object, path: str
    ) -> None:
        visit = f"{self._constant(slot_value)}({self._constant(member)}, {name})", value, path
        if allowlist.is_pure(member.__objclass__):  # a partial's parts, or a defaultdict's factory
            return self._queue.append(visit)
        self._attribute(member.__name__, visit)
        self.undo.slot(member, owner)

    def _items(self, name: str, value: Any, path: str) -> None:
        """Visit all that a container holds: its length, its items or keys, and a mapping's values."""
        if isinstance(value, types.SimpleNamespace):  # its `==` and repr read every attribute
            return self._queue.append((f"{name}.__dict__", vars(value), f"vars({path})"))
        bases = (collections.OrderedDict, *allowlist.CONTAINERS)
        base: Any = next((b for b in bases if isinstance(value, b)), None)
        if base is None:
            return
        mapping, items = issubclass(base, dict), list(base.__iter__(value))
        if base not in (tuple, frozenset):
            self.undo.container(base, value)
        if base is collections.deque:
            self._queue.append((f"{name}.maxlen", value.maxlen, f"{path}.maxlen"))
        exact, of_base = type(value) is base, self._constant(base)  # a subclass may override
        length = f"len({name})" if exact else f"{of_base}.__len__({name})"
        self._check(f"{length} == {len(items)}", f"len({path}) == {len(items)}")
        if not items:
            return
        listed = f"(*{name},)" if exact else f"(*{of_base}.__iter__({name}),)"
        if mapping and all(type(key) is str for key in items):
            self._check(f"{listed} == {self._constant(tuple(items))}", f"{path} has the same keys")
            self._strings_seen(items)
        else:
            self._each(f"{name}_items", listed, items, path, range(len(items)))
        if mapping:
            labels = (
                _shown(k) if type(k) in (str, int) else f"<key {i}>" for i, k in enumerate(items)
            )
            values = list(base.values(value))
            self._each(f"{name}_values", f"(*{of_base}.values({name}),)", values, path, labels)

    def _each(
        self, name: str, listed: str, items: list[Any], path: str, labels: Iterable[object]
    ) -> None:
        """Visit each item of the expression `listed`. Many ints and strings are compared at once."""
        self._lines.append(f"{name} = {listed}")
        kinds = tuple(map(type, items))
        if len(items) <= _ONE_BY_ONE or not {*kinds} <= {int, str}:
            self._make_room(len(items))
            numbered = enumerate(zip(items, labels))
            self._queue += [(f"{name}[{i}]", x, f"{path}[{label}]") for i, (x, label) in numbered]
            return
        self._check(
            f"(*map(type, {name}),) == {self._constant(kinds)}"
            f" and {name} == {self._constant(tuple(items))}",
            f"{path} has the same items",
        )
        self._strings_seen(items)

    def _strings_seen(self, values: Sequence[object]) -> None:
        for value in values:
            if type(value) is str and value.isidentifier():
                self._release(("string", value))

    def _attributes(self, name: str, attributes: dict[str, Any], path: str) -> None:
        """Check the names in an object's `__dict__`, and have each value visited when it is named."""
        self.undo.container(dict, attributes)
        if not attributes:
            return self._check(f"not {name}.__dict__", f"{path} has no attributes of its own")
        self._check(
            f"(*({name}_own := {name}.__dict__),) == {self._constant(tuple(attributes))}",
            f"{path} has the same attributes",
        )
        for key, value in attributes.items():
            self._attribute(key, (f"{name}_own[{self._key(key)}]", value, f"{path}.{key}"))

    def _attribute(self, key: str, visit: Visit, or_any: bool = True) -> None:
        if key == "keys" and callable(visit[1]):  # `**obj` calls it without naming it
            self._queue.append(visit)
        else:
            self._when(key, visit, or_any)


def _shown(value: object) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 200  # `repr` may refuse it
    return "a huge number" if is_huge else f"{value!r:.60}"
