"""The names in a checkpoint's pickle, and the classes that a user allows beside them."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..ir import dtypes

STORAGE_CLASSES = {
    dtypes.bool_: "BoolStorage",
    dtypes.uint8: "ByteStorage",
    dtypes.int8: "CharStorage",
    dtypes.int16: "ShortStorage",
    dtypes.int32: "IntStorage",
    dtypes.int64: "LongStorage",
    dtypes.float16: "HalfStorage",
    dtypes.bfloat16: "BFloat16Storage",
    dtypes.float32: "FloatStorage",
    dtypes.float64: "DoubleStorage",
    dtypes.complex64: "ComplexFloatStorage",
    dtypes.complex128: "ComplexDoubleStorage",
}


class Unreadable(pickle.UnpicklingError, RuntimeError):
    """A file that `load` refuses. PyTorch raises now one of these classes, and now the other."""


allowed: dict[str, Any] = {}


def add_safe_globals(safe_globals: Iterable[object]) -> None:
    """Let files name, and so call, these classes and functions. Each may come as (object, name)."""
    for given in safe_globals:
        value, name = given if isinstance(given, tuple) else (given, None)
        allowed[name or f"{value.__module__}.{value.__qualname__}"] = value


def get_safe_globals() -> list[Any]:
    return list(allowed.values())


def clear_safe_globals() -> None:
    allowed.clear()


@contextmanager
def safe_globals(safe_globals: Iterable[object]) -> Iterator[None]:
    """`add_safe_globals`, for the length of a block."""
    before = dict(allowed)
    add_safe_globals(safe_globals)
    try:
        yield
    finally:
        allowed.clear()
        allowed.update(before)
