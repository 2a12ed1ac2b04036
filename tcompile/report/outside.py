"""The objects that a call can reach from outside, for functions that no observer of ours watches."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

_TABLES = ("_modules", "_parameters", "_buffers")  # of a module. A weight's name leaves them out.


def reachable(function: object, arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each object once, with the shortest way to name it, as in "layers.0.weight"."""
    found = [("", function), *arguments.items()]
    seen = {id(value) for _, value in found}
    for name, value in found:  # which grows
        for key, inner in _inside(value, is_called=not name):
            is_globals = isinstance(inner, dict) and "__builtins__" in inner
            if id(inner) not in seen and not is_globals:
                seen.add(id(inner))
                found.append((".".join(filter(None, (name, key))), inner))
    return found


def _inside(value: Any, is_called: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((str(place), item) for place, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), ("args", value.args), ("", value.keywords))
    elif inspect.ismethod(value):
        yield "", value.__self__
    elif inspect.isfunction(value) and hasattr(value, "__wrapped__"):
        yield "", value.__wrapped__
    elif inspect.isfunction(value) and is_called:
        with suppress(ValueError):  # a cell is empty
            variables = inspect.getclosurevars(value)
            yield from (*variables.nonlocals.items(), *variables.globals.items())
    if _has_own_state(value):
        yield from (("" if key in _TABLES else key, x) for key, x in vars(value).items())


def _has_own_state(value: object) -> bool:
    """Python's own objects, such as loggers and modules, lead to all the rest of the process."""
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_pythons and not isinstance(value, type) and hasattr(value, "__dict__")


@contextmanager
def put_back(objects: list[Any]) -> Iterator[None]:
    """After the block, containers have their old items, and objects their old attributes."""
    tables = [x for x in objects if isinstance(x, dict)]
    tables += [vars(x) for x in objects if _has_own_state(x)]
    old_tables = [(x, list(x.items())) for x in tables]
    old_lists = [(x, list(x)) for x in objects if isinstance(x, list)]
    try:
        yield
    finally:
        for table, items in old_tables:
            if list(map(id, table)) != [id(key) for key, _ in items]:
                table.clear()
            for key, item in items:
                if key not in table or table[key] is not item:
                    table[key] = item
        for items, old in old_lists:
            items[:] = old
