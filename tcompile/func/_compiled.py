"""A transform around a compiled function is compiled whole, since a graph takes no batched tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

from ..autograd._internal import running_transforms
from ..core.state import state
from ..nn import Module

Function = Callable[..., Any]


def whole_if_compiled(transformed: Function) -> Function:
    """`transformed` is a transform's result, or `jvp` itself, which is given its function."""

    @functools.wraps(transformed)
    def call(*args: object, **kwargs: object) -> Any:
        if state.tape is None and not (running_transforms().mapped or running_transforms().dual):
            compile_around = _compiler_within([transformed, *args[:1]])
            if compile_around is not None:
                return compile_around(transformed, *args, **kwargs)
        return transformed(*args, **kwargs)

    return call


def _compiler_within(waiting: list[Any]) -> Function | None:
    """`Compiled.around` of a compiled function that these callables name, directly or not."""
    seen = {}
    while waiting:
        each = waiting.pop()
        if not callable(each) or id(each) in seen:
            continue
        seen[id(each)] = each
        if type(each) is FunctionType and "_compile_around" in vars(each):
            return vars(each)["_compile_around"]
        waiting += _named_by(each)
    return None


def _named_by(function: object, owner: object = None) -> list[Any]:
    if isinstance(function, Module):
        return [vars(function).get("forward"), *function.children()]
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, MethodType):
        return [*_named_by(function.__func__, function.__self__), function.__self__]
    if not isinstance(function, FunctionType):
        return []
    if "_compile_around" in vars(function):  # a compiled method
        return [function]
    names = [] if str(function.__module__).startswith("tcompile.") else _names_in(function.__code__)
    named = list(map(function.__globals__.get, names))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            named.append(cell.cell_contents)
    owners = [x for x in (*named, owner) if hasattr(x, "__dict__")]  # as in `self.model`
    return named + [vars(x).get(name) for x in owners for name in names]


def _names_in(code: CodeType) -> list[str]:
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)]
    return [*code.co_names, *inner]
