"""A snapshot of all the outside state that a call can read, and the guard that checks it again.

Containers are taken whole. An attribute, global or closure cell is taken when a line that mentions
its name is about to run. Objects are compared by structure, so a new tensor or a new config object
with the same description passes; which of them are the same object is checked too.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..autograd.function import Function
from ..core.tensor import Tensor
from . import allowlist

MAX_VALUES = 100_000
_ABSENT = object()
Visit = tuple[str, Any, str]  # an expression in the guard, its value now, and its path for people


class Unguardable(Exception):
    """The call reaches something that a snapshot cannot vouch for."""


def _same(a: Any, b: Any) -> bool:
    """Tells 1 from 1.0 and 0.0 from -0.0, and takes a NaN to be itself."""
    return type(a) is type(b) and ((a == b and a != 0) or repr(a) == repr(b))


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


class Snapshot:
    def __init__(self) -> None:
        self.codes: set[types.CodeType] = set()  # of the functions that have been reached
        self.descriptions: list[str] = []  # of each check
        self._roots: list[str] = []
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {
            "ABSENT": _ABSENT,
            "same": _same,
            "cell_value": _cell_value,
        }
        self._variables: dict[int, tuple[str, Any]] = {}  # holding each object keeps its id unique
        self._distinct: list[str] = []
        self._mentioned: set[Any] = set()
        self._waiting: dict[Any, list[Visit]] = defaultdict(list)
        self._waiting_for_any: list[tuple[str, Visit]] = []
        self._wide = False
        self._strings: list[tuple[str, str]] = []
        self._queue: collections.deque[Visit] = collections.deque()
        self._undo: list[Callable[[], Any]] = []

    # What the observer reports

    def add_roots(self, **roots: Any) -> None:
        self._roots += roots
        self._queue += [(name, value, name) for name, value in roots.items()]
        self._drain()

    def mention(self, key: Any) -> None:
        """An attribute's name, ("cell", name), or a code object that is being called."""
        self._release(key)
        if key == "backward":
            self._release("grad")
        self._drain()

    def mention_global(
        self, namespace: dict[str, Any], fallback: dict[str, Any], name: str
    ) -> None:
        if (id(namespace), name) not in self._mentioned:
            self._mentioned.add((id(namespace), name))
            for scope in (namespace,) if name in namespace else (namespace, fallback):
                self._queue.append(self._entry(scope, name, name))
            self._drain()

    def mention_module(self, name: str) -> None:
        if name not in sys.modules:
            raise Unguardable(f"it imports {name}")
        for each in (name, name.partition(".")[0]):
            self._queue.append(self._entry(sys.modules, each, each))
        self._drain()

    def widen(self) -> None:
        """From here on, any attribute may be read."""
        self._wide = True
        while self._strings:
            self._release(self._strings.pop())
        waiting, self._waiting_for_any = self._waiting_for_any, []
        self._queue += [visit for name, visit in waiting if name not in self._mentioned]
        self._drain()

    # What it is asked

    def variable(self, value: Any) -> str | None:
        """The guard's name for an object that has been reached."""
        return self._variables.get(id(value), (None,))[0]

    def pin(self, value: Any) -> None:
        """Accept only this very object, and not one like it."""
        if (name := self.variable(value)) is not None:
            self._check(
                f"{name} is {self._constant(value)}", "an object on a Function's ctx is the same"
            )

    def guard(self, wanted: Sequence[str]) -> Callable[..., Any]:
        """A function of the roots. It gives the wanted variables, or the number of a failed check."""
        if len(self._distinct) > 1:
            ids = f"{{*map(id, ({', '.join(self._distinct)}))}}"
            self._check(
                f"len({ids}) == {len(self._distinct)}", "objects that were distinct still are"
            )
        body = "".join(f"        {line}\n" for line in self._lines)
        source = (
            f"def guard({', '.join(self._roots)}):\n    try:\n{body}"
            f"        return ({''.join(f'{name}, ' for name in wanted)})\n"
            "    except Exception:\n        return -1\n"
        )
        namespace = dict(self._constants)
        exec(compile(source, __file__, "exec"), namespace)
        return namespace.pop("guard")

    def undo_changes(self) -> None:
        for undo in reversed(self._undo):
            undo()

    # Taking it

    def _constant(self, value: Any) -> str:
        name = f"c{id(value):x}"
        self._constants[name] = value
        return name

    def _check(self, condition: str, description: str) -> None:
        self._lines.append(f"if not ({condition}): return {len(self.descriptions)}")
        self.descriptions.append(description)

    def _bind(self, expression: str, value: Any, distinct: bool = False) -> str:
        name = f"v{len(self._variables)}"
        self._variables[id(value)] = name, value
        self._lines.append(f"{name} = {expression}")
        if distinct:
            self._distinct.append(name)
        return name

    def _entry(self, scope: Any, name: str, path: str) -> Visit:
        value = scope.get(name, _ABSENT)
        self._undo.append(
            lambda: scope.pop(name, None) if value is _ABSENT else scope.update({name: value})
        )
        return f"{self._constant(scope)}.get({name!r}, ABSENT)", value, path

    def _when(self, key: Any, visit: Visit, or_any: bool = False) -> None:
        if key in self._mentioned or (or_any and self._wide):
            self._queue.append(visit)
            return
        self._waiting[key].append(visit)
        if or_any:
            self._waiting_for_any.append((key, visit))

    def _release(self, key: Any) -> None:
        if type(key) is tuple and key[0] == "string" and not self._wide:
            return self._strings.append(key)  # a string names an attribute only through getattr
        self._mentioned.add(key)
        self._queue += self._waiting.pop(key, ())

    def _drain(self) -> None:
        while self._queue:
            if len(self._lines) > MAX_VALUES:
                raise Unguardable(f"it can reach more than {MAX_VALUES:,} values")
            self._visit(*self._queue.popleft())

    def _visit(self, expression: str, value: Any, path: str) -> None:
        kind = type(value)
        if id(value) in self._variables:
            self._check(f"{expression} is {self.variable(value)}", f"{path} is shared as before")
        elif isinstance(value, Tensor):
            self._tensor(expression, value, path)
        elif (
            value is _ABSENT or isinstance(value, allowlist.SINGLETONS) or allowlist.is_pure(value)
        ):
            self._identical(expression, value, path)
        elif isinstance(value, allowlist.VALUES) and kind.__module__ in ("builtins", "numpy"):
            constant = self._constant(value)
            self._check(
                f"(x := {expression}) is {constant} or same(x, {constant})",
                f"{path} == {value!r:.60}",
            )
            if type(value) is str and value.isidentifier():
                self._release(("string", value))
        elif kind is types.FunctionType:
            self._function(expression, value, path)
        elif isinstance(value, types.ModuleType):
            self._module(expression, value, path)
        elif isinstance(value, type):
            self._identical(expression, value, path)
            self._class(value, path)
        elif kind in _PARTS and (
            kind is not types.BuiltinMethodType
            or isinstance(value.__self__, (*allowlist.CONTAINERS, str))
        ):
            name = self._bind(expression, value)
            self._check(f"type({name}) is {self._constant(kind)}", f"{path} is a {kind.__name__}")
            self._queue += [(f"{name}.{part}", getattr(value, part), path) for part in _PARTS[kind]]
        elif allowlist.is_transparent(kind):
            self._instance(expression, value, path)
        else:
            what = (
                f"the function {value.__name__}"
                if callable(value) and hasattr(value, "__name__")
                else f"a {kind.__name__}"
            )
            raise Unguardable(f"it uses {path}, {what}, which may have effects or change unseen")

    def _identical(self, expression: str, value: Any, path: str) -> None:
        shown = (
            "is absent"
            if value is _ABSENT
            else f"is {value}"
            if isinstance(value, allowlist.SINGLETONS)
            else "is the same"
        )
        self._check(f"{expression} is {self._constant(value)}", f"{path} {shown}")

    def _tensor(self, expression: str, tensor: Tensor, path: str) -> None:
        if tensor._place is not None:
            raise Unguardable(f"it stores a tensor in {path}")
        name = self._bind(expression, tensor, distinct=True)
        self._check(
            f"type({name}) is {self._constant(type(tensor))} and {name}._meta is {self._constant(tensor._meta)}"
            f" and {name}.requires_grad is {tensor.requires_grad} and {name}._flags == {tensor._flags}"
            f" and {name}._grad_fn is {'' if tensor._grad_fn is None else 'not '}None"
            f" and {name}._hooks is {'' if tensor._hooks is None else 'not '}None and {name}._place is None",
            f"{path} is {tensor._meta} with strides {list(tensor._meta.strides)}, requires_grad={tensor.requires_grad}",
        )
        self._when("grad", (f"{name}._grad", tensor._grad, f"{path}.grad"), or_any=True)
        self._attributes(name, vars(tensor), path)
        self._class(type(tensor), path)

    def _function(self, expression: str, function: types.FunctionType, path: str) -> None:
        code = function.__code__
        if allowlist.is_unobserved(code):
            if not allowlist.is_trusted(code):
                raise Unguardable(f"it uses {path}, which may have effects or change unseen")
            self._identical(expression, function, path)
            inner = vars(function).get("__wrapped__")  # a decorator of ours, around the user's code
            if inner is not None and not (
                type(inner) is types.FunctionType
                and allowlist.is_trusted(inner.__code__)
                and not vars(inner)
            ):
                self._queue.append((self._constant(inner), inner, path))
            return
        name = self._bind(expression, function)
        self._check(
            f"{name}.__code__ is {self._constant(code)}"
            f" and {name}.__globals__ is {self._constant(function.__globals__)}"
            f" and type({name}) is {self._constant(types.FunctionType)}",
            f"{path} is the function {function.__qualname__}",
        )
        nested = [code]
        while nested:
            self.codes.add(nested[-1])
            nested += [c for c in nested.pop().co_consts if isinstance(c, types.CodeType)]
        for part in ("__defaults__", "__kwdefaults__"):
            self._when(code, (f"{name}.{part}", getattr(function, part), f"{path}.{part}"))
        for number, (free, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
            value = _cell_value(cell)
            self._when(("cell", free), (f"cell_value({name}.__closure__[{number}])", value, free))
            if value is not _ABSENT:
                self._undo.append(functools.partial(setattr, cell, "cell_contents", value))
        self._attributes(name, vars(function), path)

    def _module(self, expression: str, module: types.ModuleType, path: str) -> None:
        self._identical(self._bind(expression, module), module, path)
        scope, top = vars(module), module.__name__.partition(".")[0]
        # A library's attributes are too many to take all; those that some string names are taken.
        library = top in ("tcompile", "numpy") or top in sys.stdlib_module_names
        for name in list(scope):
            if not name.startswith("__"):
                visit = self._entry(scope, name, f"{path}.{name}")
                self._when(name, visit, or_any=not library)
                if library:
                    self._when(("string", name), visit)

    def _class(self, cls: type, path: str) -> None:
        if not allowlist.is_transparent(cls):
            raise Unguardable(f"it uses {path}, a class that may have effects or change unseen")
        for base in cls.__mro__:
            if (
                (base, "class") in self._mentioned
                or allowlist.is_pure(base)
                or allowlist.is_trusted_class(base)
            ):
                continue
            self._mentioned.add((base, "class"))
            members = f"{self._constant(base)}.__dict__"
            self._check(
                f"(*{members},) == {self._constant(tuple(vars(base)))}",
                f"{base.__name__} has the same attributes",
            )
            for name, member in vars(base).items():
                visit = f"{members}[{name!r}]", member, f"{base.__name__}.{name}"
                special = name.startswith("__") or (
                    issubclass(base, Function) and name in ("forward", "setup_context")
                )
                if special and isinstance(member, types.FunctionType | staticmethod | classmethod):
                    self._queue.append(visit)  # the interpreter calls it without naming it
                elif not special:
                    self._when(name, visit, or_any=name != "_abc_impl")
                    self._undo.append(functools.partial(_restore_member, base, name, member))

    def _instance(self, expression: str, value: Any, path: str) -> None:
        kind = type(value)
        name = self._bind(expression, value, distinct=not isinstance(value, tuple | frozenset))
        self._check(f"type({name}) is {self._constant(kind)}", f"{path} is a {kind.__name__}")
        if allowlist.is_trusted_class(kind) and not isinstance(value, tuple):
            self._identical(name, value, path)  # it may be held by what the call leaves behind
        self._class(kind, path)
        self._items(name, value, path)
        for base in kind.__mro__:
            for slot, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and not slot.startswith("__"):
                    visit = (
                        f"getattr({name}, {slot!r}, ABSENT)",
                        getattr(value, slot, _ABSENT),
                        f"{path}.{slot}",
                    )
                    if allowlist.is_pure(base):  # a partial's parts, or a defaultdict's factory
                        self._queue.append(visit)
                    else:
                        self._when(slot, visit, or_any=True)
                        if visit[1] is not _ABSENT:
                            self._undo.append(functools.partial(member.__set__, value, visit[1]))
        if kind.__dictoffset__:
            self._attributes(name, vars(value), path)

    def _items(self, name: str, value: Any, path: str) -> None:
        base: Any = next(
            (b for b in (collections.OrderedDict, *allowlist.CONTAINERS) if isinstance(value, b)),
            None,
        )
        if base is None:
            return
        mapping, items = issubclass(base, dict), list(base.__iter__(value))
        self._check(
            f"{self._constant(base)}.__len__({name}) == {len(items)}"
            if type(value) is not base
            else f"len({name}) == {len(items)}",
            f"len({path}) == {len(items)}",
        )
        if base not in (tuple, frozenset):
            self._undo.append(
                functools.partial(
                    _refill, base, value, list(base.items(value)) if mapping else items
                )
            )
        if not items:
            return
        self._lines.append(f"{name}_items = (*{self._constant(base)}.__iter__({name}),)")
        if mapping and all(type(key) is str for key in items):
            self._check(
                f"{name}_items == {self._constant(tuple(items))}", f"{path} has the same keys"
            )
        else:
            self._queue += [
                (f"{name}_items[{i}]", item, f"{path}[{i}]") for i, item in enumerate(items)
            ]
        if mapping:
            self._lines.append(f"{name}_values = (*{self._constant(base)}.values({name}),)")
            labels = [
                repr(key) if type(key) in (str, int) else f"<key {i}>"
                for i, key in enumerate(items)
            ]
            self._queue += [
                (f"{name}_values[{i}]", item, f"{path}[{labels[i]}]")
                for i, item in enumerate(base.values(value))
            ]

    def _attributes(self, name: str, attributes: dict[str, Any], path: str) -> None:
        self._undo.append(functools.partial(_refill, dict, attributes, list(attributes.items())))
        if not attributes:
            return self._check(f"not {name}.__dict__", f"{path} has no attributes of its own")
        self._lines.append(f"{name}_own = {name}.__dict__")
        self._check(
            f"(*{name}_own,) == {self._constant(tuple(attributes))}",
            f"{path} has the same attributes",
        )
        for key, value in attributes.items():
            self._when(key, (f"{name}_own[{key!r}]", value, f"{path}.{key}"), or_any=True)


def _restore_member(cls: type, name: str, member: Any) -> None:
    if vars(cls).get(name) is not member:
        setattr(cls, name, member)


def _refill(base: Any, container: Any, items: list[Any]) -> None:
    base.clear(container)
    (base.update if hasattr(base, "update") else base.extend)(container, items)


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
}
