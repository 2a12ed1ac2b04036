"""Notes what objects hold, so that Python which was run only to be looked at can be taken back."""

from __future__ import annotations

import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from .guard import ABSENT, cell_value, slot_value


class Undo:
    """Each method notes one place as it is now. What has not changed is not written to again."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], Any]] = []

    def run(self) -> None:
        while self._steps:
            self._steps.pop()()

    def entry(self, scope: dict[str, Any], name: str) -> None:
        self._steps.append(partial(_restore_entry, scope, name, scope.get(name, ABSENT)))

    def container(self, base: Any, container: Any) -> None:
        """`base` is its built-in class, whose methods a subclass may have overridden."""
        self._steps.append(partial(_refill, base, container, _items(base, container)))

    def members(self, cls: type) -> None:
        self._steps.append(partial(_restore_members, cls, dict(vars(cls))))

    def slot(self, member: Any, owner: Any) -> None:
        self._steps.append(partial(_restore_slot, member, owner, slot_value(member, owner)))

    def cell(self, cell: types.CellType) -> None:
        if (value := cell_value(cell)) is not ABSENT:
            self._steps.append(partial(setattr, cell, "cell_contents", value))

    def array(self, array: Any) -> None:
        if array.flags.writeable:
            self._steps.append(partial(np.copyto, array, array.copy()))


def _restore_entry(scope: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        scope.pop(name, None)
    else:
        scope[name] = value


def _restore_members(cls: type, members: dict[str, Any]) -> None:
    for name in vars(cls).keys() - members.keys():
        type.__delattr__(cls, name)
    for name, member in members.items():
        if vars(cls).get(name, ABSENT) is not member:
            type.__setattr__(cls, name, member)


def _restore_slot(member: Any, owner: Any, value: Any) -> None:
    if value is ABSENT:
        with suppress(AttributeError):  # it is still empty
            member.__delete__(owner)
    elif slot_value(member, owner) is not value:
        member.__set__(owner, value)


def _items(base: Any, container: Any) -> list[Any]:
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def _refill(base: Any, container: Any, items: list[Any]) -> None:
    def ids(items: list[Any]) -> list[Any]:
        return [(id(k), id(v)) for k, v in items] if issubclass(base, dict) else [*map(id, items)]

    if ids(_items(base, container)) != ids(items):  # else someone may be iterating over it
        base.clear(container)
        (base.update if hasattr(base, "update") else base.extend)(container, items)
