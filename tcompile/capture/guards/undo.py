"""Notes what objects hold, so that Python which was run only to be looked at can be taken back."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .source import ABSENT, cell_value, slot_value

Contents = list[Any]
# How to read it, how to write that back, and the arguments that tell both where it is.
Place = tuple[Callable[..., Contents], Callable[..., None], tuple[Any, ...]]


class Undo:
    """Notes what containers, attributes and cells hold now. `run` puts that back."""

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._contents: list[Contents] = []

    def run(self) -> None:
        """Put back all that has changed. The rest is not touched, since it may be being iterated over."""
        while self._places:
            (read, write, where), old = self._places.pop(), self._contents.pop()
            if not _are_same(read(*where), old):
                write(*where, old)

    def present(self) -> list[Contents]:
        return [read(*where) for read, _, where in self._places]

    def keep_changes_since(self, earlier: list[Contents]) -> None:
        """Let `run` keep the changes that were made since `present` gave `earlier`."""
        for number, now in enumerate(self.present()):
            if number >= len(earlier) or not _are_same(now, earlier[number]):
                self._contents[number] = now

    def _note(
        self, read: Callable[..., Contents], write: Callable[..., None], *where: object
    ) -> None:
        self._contents.append(read(*where))
        self._places.append((read, write, where))

    def entry(self, scope: dict[str, Any], name: str) -> None:
        self._note(_read_entry, _write_entry, scope, name)

    def container(self, base: type, container: object) -> None:
        """`base` is its built-in class, whose methods a subclass may have overridden."""
        if container is not sys.modules:
            self._note(_read_items, _write_items, base, container)

    def members(self, cls: type) -> None:
        self._note(_read_members, _write_members, cls)

    def slot(self, member: types.MemberDescriptorType, owner: object) -> None:
        self._note(_read_slot, _write_slot, member, owner)

    def cell(self, cell: types.CellType) -> None:
        self._note(_read_cell, _write_cell, cell)

    def array(self, array: np.ndarray) -> None:
        if array.flags.writeable:
            self._note(_read_array, _write_array, array)


def _are_same(a: Contents, b: Contents) -> bool:
    return len(a) == len(b) and all(
        x is y or (type(x) is bytes is type(y) and x == y) for x, y in zip(a, b)
    )


def _read_entry(scope: dict[str, Any], name: str) -> Contents:
    return [scope.get(name, ABSENT)]


def _write_entry(scope: dict[str, Any], name: str, old: Contents) -> None:
    if old[0] is ABSENT:
        del scope[name]
    else:
        scope[name] = old[0]


def _read_items(base: Any, container: object) -> Contents:
    """A container's items. For a dict, the keys and then the values."""
    return [*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ())]


def _as_dict(contents: Contents) -> dict[Any, Any]:
    return dict(zip(contents, contents[len(contents) // 2 :]))


def _write_items(base: Any, container: object, old: Contents) -> None:
    base.clear(container)
    fill = base.update if hasattr(base, "update") else base.extend
    fill(container, _as_dict(old) if issubclass(base, dict) else old)


def _read_members(cls: type) -> Contents:
    return [*vars(cls), *vars(cls).values()]


def _write_members(cls: type, old: Contents) -> None:
    members = _as_dict(old)
    for name in vars(cls).keys() - members.keys():
        type.__delattr__(cls, name)
    for name, member in members.items():
        if vars(cls).get(name, ABSENT) is not member:
            type.__setattr__(cls, name, member)


def _read_slot(member: types.MemberDescriptorType, owner: object) -> Contents:
    return [slot_value(member, owner)]


def _write_slot(member: types.MemberDescriptorType, owner: object, old: Contents) -> None:
    if old[0] is ABSENT:
        member.__delete__(owner)
    else:
        member.__set__(owner, old[0])


def _read_cell(cell: types.CellType) -> Contents:
    return [cell_value(cell)]


def _write_cell(cell: types.CellType, old: Contents) -> None:
    if old[0] is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = old[0]


def _read_array(array: np.ndarray) -> Contents:
    return [array.tobytes()]


def _write_array(array: np.ndarray, old: Contents) -> None:
    array[...] = np.frombuffer(old[0], array.dtype).reshape(array.shape)
