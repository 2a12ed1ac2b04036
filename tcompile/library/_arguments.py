"""The arguments of users' code, as a template with the tensors and the numbers taken out."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ..aot.recording import Opaque, Template, decode, encode
from ..core.nested import mapped
from ..core.tensor import Tensor


class Constant(Opaque):
    """A value that stays in the template, and so never becomes a symbol."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, _key_of(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


def _key_of(value: Any) -> Any:
    """Tells 1 from 1.0 and True, and one function from another of its name."""
    if isinstance(value, tuple | list):
        return type(value), *map(_key_of, value)
    if type(value).__name__ == "constexpr":
        return type(value), _key_of(value.value)
    if isinstance(value, float):
        return repr(value)
    return (
        (type(value), value) if isinstance(value, Hashable) and not callable(value) else id(value)
    )


def take_apart(value: object) -> tuple[Template, list[Tensor], list[Any]]:
    def held(leaf: object) -> Any:
        is_hole = isinstance(leaf, Tensor | Constant | np.number) or type(leaf) in (int, float)
        return leaf if is_hole else Constant(leaf)

    tensors: list[Tensor] = []
    numbers: list[Any] = []
    return encode(mapped(value, held), tensors, numbers), tensors, numbers


def put_together(template: Template, tensors: Iterable[object], numbers: Iterator[object]) -> Any:
    """The `tensors` may be anything, but no tuples."""
    value = decode(template, iter(tensors), numbers)
    return mapped(value, lambda leaf: leaf.value if type(leaf) is Constant else leaf)
