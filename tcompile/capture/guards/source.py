"""A guard: one generated function that walks the outside state and checks it, and what that calls."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.tensor import Tensor
from ...ir.graph import Origin
from ...ir.layout import CPU
from ...ops.deferred import DEFERRED
from ...runtime.memo import bytecode
from ..errors import Obstacle

ABSENT = object()
MAX_ARRAY_BYTES = 1 << 16
# A function of the roots. It gives the wanted objects, or the number of a failed check.
Guard = Callable[..., Any]


def _same(a: object, b: object) -> bool:
    """Whether two values are equal in type and value. 0.0 and -0.0 differ, and a NaN equals a NaN."""
    if type(a) is not type(b):
        return False
    return a == b if type(a) in (int, str) else repr(a) == repr(b) and (a == b or a != a)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def slot_value(member: types.MemberDescriptorType, owner: object) -> Any:
    try:
        return member.__get__(owner)
    except AttributeError:
        return ABSENT


def slots_of(value: object) -> list[tuple[Any, Any]]:
    """Each slot's descriptor, and what it holds."""
    return [
        (member, slot_value(member, value))
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    ]


def tracking(tensor: Tensor) -> bool | None:
    """`requires_grad`, or None for a view that only shows its base's."""
    return tensor._is_tracked or (None if tensor.requires_grad else False)


def array_contents(array: np.ndarray) -> tuple[Any, ...]:
    elements = array.nbytes <= MAX_ARRAY_BYTES and array.tobytes()
    return array.shape, array.strides, array.dtype, array.flags.writeable, elements


def numpy_settings() -> tuple[Any, ...]:
    return np.geterr(), np.get_printoptions()


def are_apart(arrays: Collection[np.ndarray], tensors: Iterable[Tensor]) -> bool:
    """Whether none of the arrays shares memory with one of the tensors."""
    shared = [x._numpy() for x in tensors if x._storage.is_shared and x.device is CPU]
    return not any(np.may_share_memory(array, other) for array in arrays for other in shared)


class LibraryNames:
    """A library's attributes. Those that it imports on first use are no change to it."""

    __slots__ = ("count", "module", "names")

    def __init__(self, module: types.ModuleType) -> None:
        self.module, self.count, self.names = module, len(vars(module)), set(vars(module))

    def only_loaded_more(self) -> bool:
        scope, package = vars(self.module), self.module.__name__
        added = scope.keys() - self.names - DEFERRED.get(package, {}).keys()
        are_submodules = all(f"{package}.{name}" in sys.modules for name in added)
        if not (are_submodules and self.names <= scope.keys()):
            return False
        self.count = len(scope)
        return True


class GuardVariable(NamedTuple):
    """A local variable of the guard, with the object that it stood for in the observed call."""

    name: str
    value: Any  # holding it keeps its id unique
    path: str
    origin: Origin


class GuardSource:
    """The lines of a guard, as they are gathered, and the constants that they name."""

    def __init__(self) -> None:
        self.descriptions: list[str] = []  # of each check
        self.origin: Origin = ("<arguments>", 0)  # the line on whose behalf checks are being added
        self._origins: list[Origin] = []
        self._roots: list[str] = []
        self._lines: list[str] = []
        self._variables: dict[int, GuardVariable] = {}
        self._distinct: list[GuardVariable] = []
        self._constant_names: dict[int, str] = {}
        self._constants: dict[str, Any] = dict(
            ABSENT=ABSENT, same=_same, cell_value=cell_value, tracking=tracking
        )

    def variable(self, value: object) -> str | None:
        """The guard's name for an object that has been reached."""
        return self._variables[id(value)].name if id(value) in self._variables else None

    def guard(self, wanted: Sequence[str]) -> Guard:
        """Build the guard. If all checks pass, it returns the values of the `wanted` expressions."""
        if len(self._distinct) > 1:
            ids = ", ".join(f"id({each.name})" for each in self._distinct)
            self._check(
                f"len({{{ids}}}) == {len(self._distinct)}", "objects that were distinct still are"
            )
        body = "".join(f"        {line}\n" for line in self._lines)
        source = (
            f"def guard({', '.join(self._roots)}, everything=False):\n    try:\n{body}"
            "        if everything: return locals()\n"
            f"        return ({''.join(f'{name}, ' for name in wanted)})\n"
            "    except Exception:\n        return -1\n"
        )
        namespace = dict(self._constants)
        exec(bytecode(source, __file__), namespace)
        return namespace.pop("guard")

    def first_change(self, guard: Guard, *roots: object) -> Obstacle | None:
        """What the observed call changed. An object that it replaced by one like it counts too."""
        found = guard(*roots, everything=True)
        if type(found) is int:
            return Obstacle(f"it undoes `{self.descriptions[found]}`", *self._origins[found])
        for name, value, path, origin in self._variables.values():
            if found[name] is not value and not isinstance(value, tuple | types.MethodType):
                return Obstacle(f"it replaces {path}", *origin)
        return None

    def _constant(self, value: object) -> str:
        """A name for the object. It holds no address, so that the next process has the same source."""
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self._constants[name] = value
        return name

    def _key(self, key: object) -> str:
        """An expression for an attribute's name, which may be a StrEnum and no plain string."""
        return repr(key) if type(key) is str else self._constant(key)

    def _check(self, condition: str, description: str) -> None:
        self._lines.append(f"if not ({condition}): return {len(self.descriptions)}")
        self.descriptions.append(description)
        self._origins.append(self.origin)

    def _bind(self, expression: str, value: object, path: str, distinct: bool = False) -> str:
        variable = GuardVariable(f"v{len(self._variables)}", value, path, self.origin)
        self._variables[id(value)] = variable
        self._lines.append(f"{variable.name} = {expression}")
        if distinct:
            self._distinct.append(variable)
        return variable.name
