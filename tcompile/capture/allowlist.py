"""What a call may reach and still be skipped next time. Anything else may hide state or effects."""

from __future__ import annotations

import abc
import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import os
import types
import weakref
from typing import Any

import numpy as np

from ..core.state import PACKAGE
from ..ir.dtypes import DType
from ..ir.layout import Device

# These rooms read no state but the modes, and tell the tape of their effects. `nn` and `optim` are
# observed like anyone's code.
_TRUSTED = tuple(
    PACKAGE + room + os.sep for room in ("ir", "core", "autograd", "ops", "aot", "capture")
)
_UNOBSERVED = (
    *_TRUSTED,
    PACKAGE + "runtime",
    os.path.dirname(np.__file__),
    weakref.__file__,
    enum.__file__,
    "<frozen abc>",
    abc.__file__,
)

# Using one of these can read any attribute, whatever names the code mentions.
WIDENING = frozenset(
    {
        "getattr",
        "hasattr",
        "setattr",
        "delattr",
        "vars",
        "dir",
        "__dict__",
        "__getattribute__",
        "attrgetter",
        "methodcaller",
        "format",
        "format_map",
    }
)
# Attributes that lead from harmless objects to files, frames and the rest of the interpreter.
ESCAPING = frozenset(
    {
        "tofile",
        "dump",
        "ctypes",
        "__globals__",
        "__closure__",
        "__subclasses__",
        "gi_frame",
        "__traceback__",
        "__self__",
    }
)

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
SINGLETONS = (
    type(None),
    bool,
    type(...),
    type(NotImplemented),
    DType,
    Device,
    enum.Enum,
    np.dtype,
    types.CodeType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.GenericAlias,
    types.UnionType,
    type(collections.namedtuple("Pair", "a").a),  # type: ignore[attr-defined]
)
VALUES = (int, float, complex, str, bytes, range, np.number, np.bool_)

_BUILTINS = """
    abs all any ascii bin bool bytes callable chr classmethod complex delattr dict dir divmod enumerate filter float
    format frozenset getattr hasattr hex int isinstance issubclass iter len list map max min next object ord pow
    property range repr reversed round set setattr slice sorted staticmethod str sum super tuple type vars zip
    __build_class__
"""
_PURE = {
    id(value): value
    for value in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(
            value
            for value in vars(builtins).values()
            if isinstance(value, type) and issubclass(value, BaseException)
        ),
        *(
            value
            for module in (math, operator, itertools)
            for name, value in vars(module).items()
            if name[0] != "_"
        ),
        *(functools.reduce, functools.partial, types.SimpleNamespace),
        *(collections.OrderedDict, collections.defaultdict, collections.deque),
    )
}
_NUMPY_WITH_EFFECTS = (
    "load",
    "save",
    "from",
    "genfrom",
    "memmap",
    "empty",
    "set",
    "get",
    "print",
    "show",
    "info",
    "test",
    "errstate",
    "datetime",
)
_NATIVE = (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)
_BASES = (
    *CONTAINERS,
    object,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
    functools.partial,
)


def is_trusted(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_TRUSTED)


def is_unobserved(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_UNOBSERVED)


def is_trusted_class(cls: type) -> bool:
    room = (cls.__module__.split(".") + [""])[1]
    return cls.__module__.startswith("tcompile.") and PACKAGE + room + os.sep in _TRUSTED


def is_pure(value: Any) -> bool:
    """Whether it is a function or class that depends on nothing but its arguments."""
    if id(value) in _PURE or isinstance(value, np.ufunc):
        return True
    if isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):
        return id(value.__objclass__) in _PURE
    # NumPy's functions can only touch the arrays that the call made: reaching another is refused.
    home = (
        getattr(value, "__module__", None)
        if type(value).__module__.startswith(("builtins", "numpy"))
        else None
    )
    return (
        home in ("numpy", "numpy.linalg")
        and callable(value)
        and not value.__name__.startswith(_NUMPY_WITH_EFFECTS)
    )


def is_transparent(cls: type) -> bool:
    """Whether all of an instance's state is in attributes and items that a snapshot can see."""
    return all(
        base in _BASES
        or id(base) in _PURE
        or is_trusted_class(base)
        or not any(
            isinstance(member, _NATIVE)
            for name, member in vars(base).items()
            if name not in ("__hash__", "__new__")
        )
        for base in cls.__mro__
    )
