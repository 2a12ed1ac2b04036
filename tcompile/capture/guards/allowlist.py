"""What a call may reach and still be skipped next time. Anything else may hide state or effects."""

from __future__ import annotations

import abc
import bisect
import builtins
import collections
import copyreg
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import os
import re
import sys
import threading
import types
import typing
import warnings
import weakref
from typing import Any

import numpy as np

from ...autograd.function import Function
from ...core.state import shared, state
from ...ir.dtypes import DType
from ...ir.layout import Device, Size
from ...ir.lines import PACKAGE
from ...runtime.triton import installation

# These rooms read no state but the modes, and tell the tape of their effects. `nn` and `optim` are
# observed like anyone's code.
_ROOMS = ("ir", "machine", "core", "autograd", "ops", "aot", "library", "capture")
_TRUSTED = tuple(PACKAGE + room + os.sep for room in _ROOMS)
_TRUSTED += (os.path.join(PACKAGE, "integrations", "triton.py"),)
# The machinery of classes and of patterns. It has caches, but no state that shows.
_STABLE_MODULES = ("abc", "copyreg", "enum", "typing")
_STABLE = (
    *(module.__file__ or "?" for module in (abc, copyreg, enum, typing)),
    os.path.dirname(re.__file__) + os.sep,
    "<frozen abc>",
)
_MACHINERY = PACKAGE + "runtime" + os.sep, "<frozen importlib"
_WARNINGS = warnings.catch_warnings.__enter__.__code__.co_filename
_UNOBSERVED = (
    *_TRUSTED,
    *_STABLE,
    *_MACHINERY,
    os.path.dirname(np.__file__) + os.sep,
    (installation.folder() or "?") + os.sep,
    weakref.__file__,
    weakref.WeakSet.add.__code__.co_filename,
)
# `typing_extensions` puts functions of its own into `typing`.
_OUR_LIBRARIES = sys.stdlib_module_names | {"tcompile", "ml_dtypes", "typing_extensions", "einops"}
# The functions of einops depend only on their arguments, but keep recipes in caches that no snapshot
# could take. Its layers hold state, and are observed.
_EINOPS_FILES = tuple(f"{os.sep}einops{os.sep}{name}.py" for name in ("einops", "packing"))
_EINOPS_FUNCTIONS = ("rearrange", "reduce", "repeat", "einsum", "parse_shape", "pack", "unpack")
_CONCURRENT = ("threading", "queue", "multiprocessing", "concurrent", "asyncio")

# Using one of these attributes can read any other, whatever names the code mentions.
WIDENING = frozenset(
    {"__dict__", "format", "format_map"}
    | {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
    | {"__reduce__", "__reduce_ex__", "__getstate__"}
)
# Attributes that lead from harmless objects to files, frames and the rest of the interpreter.
ESCAPING = frozenset(
    {"tofile", "dump", "ctypes", "__self__", "__subclasses__"}
    | {"__globals__", "__builtins__", "__closure__", "__traceback__", "gi_frame"}
)

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
SINGLETONS = (type(None), bool, type(...), type(NotImplemented), DType, Device, np.dtype)
VALUES = (int, float, complex, str, bytes, range, np.number, np.bool_)
_UNCHANGING = (
    types.CodeType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.GenericAlias,
    types.UnionType,
    type(collections.namedtuple("Pair", "a").a),  # type: ignore[attr-defined]
    type(sys.version_info),
    type(sys.float_info),
    type(threading.RLock()),
    re.Pattern,
    operator.attrgetter,
    operator.itemgetter,
    np.finfo,
    np.iinfo,
)

_BUILTINS = """
    abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hash hex id isinstance issubclass
    iter len max min next oct ord pow repr round setattr sorted sum vars __build_class__
"""
_PURE = {
    id(value): value
    for value in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(
            value
            for module in (math, operator, itertools, bisect, heapq)
            for name, value in vars(module).items()
            if name[0] != "_" and not isinstance(value, (float, types.FunctionType))
        ),
        *(functools.reduce, functools.partial, functools.cmp_to_key, types.SimpleNamespace),
        *(collections.OrderedDict, collections.defaultdict, collections.deque),
        *(collections._count_elements, weakref.ref, re.Pattern),  # type: ignore[attr-defined]
        *(
            types.GenericAlias,
            types.UnionType,
            sys.exc_info,
            sys.exception,
            sys.intern,
            state,
            shared,
        ),
        *(copyreg.dispatch_table, abc.get_cache_token),
    )
}
_READ_ANY_ATTRIBUTE = (
    *(getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller),
    *(object.__getattribute__, object.__setattr__, object.__delattr__, str.format, str.format_map),
)
_NUMPY_WITH_EFFECTS = (
    *("load", "save", "from", "genfrom", "memmap", "empty", "set", "get"),
    *("print", "show", "info", "test", "errstate", "datetime"),
)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_OPEN_BASES = (
    *CONTAINERS,
    *(object, collections.OrderedDict, collections.defaultdict),
    *(types.SimpleNamespace, functools.partial),
)
_IMMUTABLE_TYPE = 1 << 8  # in a class's flags: no class statement made it


def is_trusted(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_TRUSTED) or _is_einops_function(code)


def is_unobserved(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_UNOBSERVED) or _is_einops_function(code)


def _is_einops_function(code: types.CodeType) -> bool:
    return code.co_name in _EINOPS_FUNCTIONS and code.co_filename.endswith(_EINOPS_FILES)


def is_machinery(code: types.CodeType) -> bool:
    """Whether what it calls, such as an import hook or a notebook's printer, is not the user's."""
    return code.co_filename.startswith((*_MACHINERY, _WARNINGS))


def is_our_library(frame: types.FrameType) -> bool:
    """Whether trusted code may be running this for its own ends."""
    module = frame.f_globals.get("__name__")
    if not isinstance(module, str):  # as when a symbolic size is evaluated
        return frame.f_code.co_filename.startswith("<")
    return module.partition(".")[0] in _OUR_LIBRARIES or module.startswith("namedtuple_")


def called_unobserved(cls: type) -> tuple[str, ...]:
    """The methods of a user's class that unobserved code calls by name."""
    if issubclass(cls, Function):
        return "forward", "setup_context", "jvp", "vmap"
    return ("_missing_",) if issubclass(cls, enum.Enum) else ()


def parts_of_tritons(value: Any) -> list[str] | None:
    """The attributes to guard on a kernel or a part of Triton's language. None for anything else.

    They are those that lead to the next decorator, or to the user's own Python.
    """
    owner = value if type(value) in (type, types.FunctionType) else type(value)
    if not any(str(x.__module__).startswith("triton.") for x in (owner, *type(value).__bases__)):
        return None
    kinds = {x.__name__ for x in type(value).__mro__ if x.__module__.startswith("triton.")}
    if "ConstexprFunction" in kinds:
        return [] if is_unobserved(value.fn.__code__) else ["fn"]
    if "KernelInterface" in kinds:
        inner = ["fn"] if kinds & {"Autotuner", "Heuristics"} else ["pre_run_hooks"]
        names = *inner, "values", "configs", "early_config_prune", "perf_model", "configs_top_k"
        return [name for name in names if hasattr(value, name)]
    if "constexpr" in kinds:
        return ["value"]
    # The functions of `triton.language` act only inside kernels.
    return [] if owner.__module__.startswith("triton.language") else None


def special_methods_of(function: object) -> list[str]:
    """The special methods that a pure function may call on its arguments."""
    if type(function) is not types.BuiltinFunctionType and type(function) is not type:
        return []
    name = {"sum": "add", "prod": "mul"}.get(function.__name__, function.__name__.strip("_"))
    return ["__iter__", "__len__", f"__{name}__", f"__r{name}__"]


def protocol_members(cls: type) -> list[str]:
    """The attributes that `isinstance` reads, unobserved, if the class is a `Protocol`."""
    protocols = [base for base in cls.__mro__ if vars(base).get("_is_protocol")]
    own = [base for base in protocols if not is_pure(base)] if cls in protocols else []
    names = [name for base in own for name in (*vars(base), *inspect.get_annotations(base))]
    return [name for name in names if not name.startswith(("__", "_abc_"))]


def is_numpys(value: object) -> bool:
    """Whether using it may depend on NumPy's error handling or print options."""
    owner = value if type(value) in (type, types.BuiltinFunctionType) else type(value)
    return str(owner.__module__).startswith("numpy") and not isinstance(value, np.dtype)


def runs_code(member: types.MemberDescriptorType) -> bool:
    """Whether a class's member is a method, or a descriptor that may stand for one."""
    return callable(member) or (hasattr(type(member), "__get__") and not is_pure(member))


def passes_names_on(code: types.CodeType) -> bool:
    """Whether it is Module's handling of attributes, which reads only the one that its caller named."""
    names = ("__getattr__", "__setattr__", "__delattr__", "_register")
    return code.co_name in names and code.co_filename.startswith(PACKAGE + "nn" + os.sep)


def is_trusted_class(cls: type) -> bool:
    package, room = (cls.__module__.split(".") + [""])[:2]
    return package == "tcompile" and room in _ROOMS


def is_pure(value: Any) -> bool:
    """Whether it never changes and, if it can be called, depends on nothing but its arguments."""
    kind = type(value)
    if id(value) in _PURE or issubclass(kind, _UNCHANGING):
        return True
    if kind in _DESCRIPTORS:
        return is_pure(value.__objclass__)
    if kind is types.BuiltinMethodType and isinstance(value.__self__, type):
        return is_pure(value.__self__)
    if kind is types.FunctionType and value.__code__.co_filename.startswith(_STABLE):
        return True
    if issubclass(kind, type) and value.__module__ == "builtins":
        return _is_native(value)
    cls = value if issubclass(kind, type) else kind
    if cls.__module__ in _STABLE_MODULES:  # so are some classes that were only made there
        return vars(sys.modules[cls.__module__]).get(cls.__name__) is cls
    return kind.__module__.startswith(("builtins", "numpy")) and _is_pure_numpy(value)


def held_by(pure: object) -> tuple[Any, ...]:
    """The objects that a pure one acts through. They may change, though it does not."""
    if type(pure) is operator.itemgetter:
        return tuple(item for item in pure.__reduce__()[1] if not is_plain(item))
    origin = typing.get_origin(pure)  # `Box[int]` passes calls and attributes on to `Box`
    return (origin,) if isinstance(origin, type) and not is_pure(origin) else ()


def is_plain(value: Any) -> bool:
    """Whether it is a value that no one can change, or tell from a copy."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) in (tuple, Size):
            waiting += value
        elif type(value) is slice:
            waiting += value.start, value.stop, value.step
        elif not isinstance(value, (*SINGLETONS, *VALUES, enum.Enum)):
            return False
    return True


def _is_pure_numpy(value: object) -> bool:
    """NumPy's own functions can only touch the arrays that they are given."""
    name = getattr(value, "__name__", None)
    return (
        callable(value)
        and isinstance(name, str)
        and any(vars(module).get(name) is value for module in (np, np.linalg))
        and not name.startswith(_NUMPY_WITH_EFFECTS)
    )


def reads_any_attribute(value: object) -> bool:
    return type(value) is operator.attrgetter or any(value is f for f in _READ_ANY_ATTRIBUTE)


def _is_native(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or any(
        type(member) in _DESCRIPTORS and member.__objclass__ is cls for member in vars(cls).values()
    )


def is_harmless_class(cls: type) -> bool:
    """Whether making and using an instance runs only code that is pure, or can be observed."""
    return all(is_pure(base) or not _is_native(base) for base in cls.__mro__)


def is_transparent(cls: type) -> bool:
    """Whether all of an instance's state is in attributes and items that a snapshot can see."""
    return not any(_is_native(b) for b in cls.__mro__ if b not in (*_OPEN_BASES, typing.Generic))


def is_concurrent(cls: type) -> bool:
    """Whether its objects are how threads talk, so that no change to one may be undone."""
    return cls.__module__.partition(".")[0] in _CONCURRENT


def is_library(module: types.ModuleType) -> bool:
    """Whether its attributes are too many to check, and no name computed at run time finds an effect."""
    top = module.__name__.partition(".")[0]
    if top not in sys.stdlib_module_names:
        return top in ("tcompile", "triton") or module is np
    public = [value for name, value in vars(module).items() if name[0] != "_"]
    return all(is_pure(value) for value in public if type(value) is types.BuiltinFunctionType)
