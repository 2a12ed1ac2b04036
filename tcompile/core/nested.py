"""Walks arguments and results that nest in tuples, lists, dicts and slices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def mapped(value: object, function: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with the function applied to each leaf."""
    if isinstance(value, dict):
        return {name: mapped(item, function) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, function) for item in value]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([mapped(item, function) for item in value])
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), function))
    return function(value)


def leaves_of(value: object) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found
