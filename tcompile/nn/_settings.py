"""A base for the many layers that only keep their arguments and pass them to a function."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, dataclass_transform

from ._module import Module

_REQUIRED = object()


@dataclass_transform(eq_default=False)
class Settings(Module):
    """Public annotations of a layer become its constructor's arguments, and its attributes.

    Dataclasses would do the same, at several times the cost to `import tcompile`. Users'
    subclasses are left alone.
    """

    _fields: ClassVar[dict[str, Any]] = {}  # with their defaults
    _hidden_if_default = frozenset({"inplace", "return_indices"})

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls)
        names = [name for name in cls.__annotations__ if name[0] != "_"]
        if not names or not cls.__module__.startswith(f"{__package__}."):
            return
        cls._fields = fields = {name: own.get(name, _REQUIRED) for name in names}
        for name in own.keys() & fields:  # or a default would hide a buffer of that name
            delattr(cls, name)
        lines = [f"def __init__(self, {', '.join(fields)}):", "Module.__init__(self)"]
        lines += [f"self.{name} = {name}" for name in fields]
        scope: dict[str, Any] = {"Module": Module}
        exec(compile("\n    ".join([*lines, "self._post_init()"]), __file__, "exec"), scope)
        init = scope["__init__"]
        init.__defaults__ = tuple([value for value in fields.values() if value is not _REQUIRED])
        init.__qualname__ = f"{cls.__name__}.__init__"
        cls.__init__ = init  # type: ignore[method-assign]

    def _post_init(self) -> None:
        """Checks the settings, and fills in those that follow from others."""

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._fields}
        return ", ".join(
            f"{name}={value!r}"
            for name, value in values.items()
            if name not in self._hidden_if_default or value is not self._fields[name]
        )


def repeated(value: object, count: int) -> tuple[Any, ...]:
    """One value for each dimension, from a sequence or from one for all."""
    return tuple(value) if isinstance(value, Iterable) else (value,) * count
