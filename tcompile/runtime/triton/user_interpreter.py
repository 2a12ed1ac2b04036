"""Runs a user's kernel on host memory, in Triton's interpreter."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from ..locks import TRITON
from .interpreter import LIBDEVICE, corrected_interpreter, on_blocks, typed
from .user_kernel import LaunchVariant, Pointer
from .writes import scope_of

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **LIBDEVICE,
    **{name: getattr(np, name) for name in ("exp2", "log2", "log10", "tan", "sinh", "cosh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "abs", "cbrt")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_dividef": np.divide,
}


def interpret(function: Any, variant: LaunchVariant) -> None:
    """Run a user's `JITFunction` in Triton's interpreter."""
    import triton
    from triton.runtime import interpreter

    if not math.prod(variant.grid):
        return
    arguments = {
        x.name: value if x.is_constexpr else _argument(value, x.annotation_type)
        for x in function.params
        for value in [variant.arguments[x.name]]
    }

    def call(jitted: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(jitted.fn).rewrite()(*args, **kwargs)

    def method(jitted: Any, block: Any, owner: Any = None) -> Any:  # as in `x.sum(0)`
        return jitted if block is None else lambda *args, **kw: call(jitted, block, *args, **kw)

    with (
        TRITON,
        np.errstate(all="ignore"),
        corrected_interpreter(),
        patch.object(triton.JITFunction, "__call__", call),
        patch.object(triton.JITFunction, "__get__", method, create=True),
        patch.object(interpreter.InterpretedFunction, "__call__", call),
    ):
        _interpreted(function.fn).run(grid=variant.grid, warmup=False, **arguments)


def _argument(value: Any, annotation: str = "") -> Any:
    """An argument, with the type that it would have on a GPU. The interpreter would leave a float as
    it is.
    """
    from triton.runtime.jit import mangle_type

    if type(value) is Pointer:
        return typed(value.address, mangle_type(_tensor_of(value.dtype.name)))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_argument, value))
    if isinstance(value, int | float):
        return typed(value, annotation or mangle_type(value))
    return value


def _tensor_of(dtype: str) -> Any:
    return SimpleNamespace(dtype=dtype, data_ptr=int)


def _interpreted(function: Any) -> Any:
    copy = _copy_of(function)
    copy.fn.__globals__.update({name: _stand_in(x) for name, x in scope_of(function).items()})
    return copy


@cache
def _copy_of(function: Any) -> Any:
    """A copy of the function with globals of its own: the interpreter adds to them, and drops a
    closure.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    # It takes over those of Triton's modules that it finds here, and other functions may need both.
    namespace = {**function.__globals__, "<language>": tl, "<core>": tl.core}
    copy = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__annotations__, copy.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    return interpreter.InterpretedFunction(copy)


def _stand_in(value: Any) -> Any:
    """What the interpreter gets for one of a kernel's globals, since it has no libdevice."""
    if isinstance(value, ModuleType) and value.__name__.endswith(".libdevice"):
        return _Libdevice()
    if isinstance(value, FunctionType) and value.__module__.endswith(".libdevice"):
        return getattr(_Libdevice(), value.__name__)
    return value


class _Libdevice:
    """Stands in for Triton's `libdevice`, with NumPy's functions. Calling any other raises."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def missing(*blocks: Any) -> Any:
            raise NotImplementedError(f"libdevice.{name} runs only on a GPU")

        return on_blocks(_LIBDEVICE[name]) if name in _LIBDEVICE else missing
