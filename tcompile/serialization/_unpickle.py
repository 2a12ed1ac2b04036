"""An unpickler that builds tensors and plain data, and calls nothing that the file chooses."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import pathlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.tensor import Tensor, make_tensor
from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.layout import META, Device, Size, make_meta
from ..nn import Buffer, Parameter
from ..nn._internal import wrapped_again
from ..ops.complex import ComplexTensor
from ..ops.convert import make_subclass
from ..ops.creation import empty
from ..ops.formats import memory_format, strided
from ._names import STORAGE_CLASSES, Unreadable, allowed

# From a storage's key, dtype, saved device and length, to a tensor of all its elements.
Fetch = Callable[[str, DType, str, int], Tensor]


_LONGEST_NAME = 4096


class _StorageClass(NamedTuple):
    dtype: DType


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < 2**62 for value in values)


def _tensor(
    storage: Tensor,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: bool = False,
    hooks: object = None,
    metadata: Any = None,
) -> Tensor:
    if len(shape) != len(strides) or not _are_counts(offset, *shape, *strides):
        raise Unreadable("a tensor has an impossible shape, strides or offset")
    if isinstance(storage, ComplexTensor):
        sizes = 2 * offset, (*shape, 2), (*[2 * stride for stride in strides], 1)
        z = ComplexTensor(_tensor(storage._pairs, *sizes, False, hooks, metadata))
        return (z.conj() if metadata and metadata.get("conj") else z).requires_grad_(requires_grad)
    meta = make_meta(shape, tuple(strides), storage.dtype, storage.device)
    stored = storage._meta
    if not stored.is_contiguous() or (meta.numel and offset + meta.span() > stored.numel):
        raise Unreadable(
            f"a tensor of shape {list(shape)} reaches past its {stored.numel} stored elements"
        )
    result = make_tensor(meta, storage._storage, storage._offset + offset)
    return (-result if metadata and metadata.get("neg") else result).requires_grad_(requires_grad)


def _meta_tensor(dtype: DType, shape: Any, strides: Any, requires_grad: bool) -> Tensor:
    count = make_meta(shape, tuple(strides), dtype, META).span()
    storage = _elements(lambda dtype, count: empty(count, dtype=dtype, device=META), dtype, count)
    return _tensor(storage, 0, shape, strides, requires_grad)


def _elements(get: Callable[[DType, int], Tensor], dtype: DType, count: int) -> Tensor:
    """A whole storage, by a function that knows only real dtypes."""
    if isinstance(dtype, dtypes.ComplexDType):
        return ComplexTensor(get(dtype.part, 2 * count).view(count, 2))
    return get(dtype, count)


def _check_attributes(state: object) -> None:
    """Unpickling calls these methods of an object, so the file may not supply them."""
    for attributes in state if type(state) is tuple else (state,):
        if isinstance(attributes, dict):
            for name in ("append", "extend", "add", "__setstate__"):
                if callable(dict.get(attributes, name)):
                    raise Unreadable(f"it would replace an object's {name}, and load runs no code")


def _with_attributes(tensor: Tensor, attributes: Any) -> Tensor:
    _check_attributes(attributes)
    vars(tensor).update((attributes[0] if isinstance(attributes, tuple) else attributes) or {})
    return tensor


def _parameter(
    data: Tensor, requires_grad: bool, hooks: object, attributes: object = None
) -> Tensor:
    return _with_attributes(Parameter(data, requires_grad), attributes)


def _tensor_of_class(rebuild: object, cls: Any, arguments: Any, attributes: object) -> Tensor:
    if rebuild not in (_tensor, _meta_tensor) or not issubclass(cls, Tensor):
        raise Unreadable("it has a kind of tensor that tcompile lacks")
    plain = rebuild(*arguments)
    if cls is Tensor and isinstance(attributes, dict) and attributes.get("_is_buffer") is True:
        cls = Buffer
    return _with_attributes(make_subclass(cls, plain, plain.requires_grad), attributes)


def _layout(name: str) -> Any:
    if name != "torch.strided":
        raise Unreadable(f"it needs the layout {name:.40}, and tcompile has only the strided one")
    return strided


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


def _numpy_dtype(code: str, *flags: object) -> Any:
    dtype = np.dtype(str(code), copy=True)
    if dtype.kind not in "biufcSU":
        raise Unreadable(f"it has a NumPy array of {dtype}, and only numbers and strings are read")
    return dtype


def _checked(dtype: object) -> Any:
    if not isinstance(dtype, np.dtype):  # so it came from `_numpy_dtype`
        raise Unreadable("a NumPy value has no dtype")
    return dtype


# These are given only small things or what is already in memory: see `_call`.
_CONTAINERS = (
    *(set, frozenset, list, dict, tuple, bytearray, Size),
    *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
)
_NUMPY = {
    "multiarray._reconstruct": lambda *ignored: np.empty(0),
    "multiarray.scalar": lambda dtype, data: np.frombuffer(data, _checked(dtype))[0],
    "numeric._frombuffer": lambda data, dtype, shape, order: (
        np.frombuffer(data, _checked(dtype)).reshape(shape, order=order).copy("K")
    ),
}


@functools.cache
def _known() -> dict[str, Any]:
    import argparse  # slow to import

    builtins = (set, frozenset, list, dict, tuple, bytearray, int, float, complex, slice, range)
    return {
        "torch._utils._rebuild_tensor": _tensor,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
        "torch._utils._rebuild_parameter": _parameter,
        "torch._utils._rebuild_parameter_with_state": _parameter,
        "torch._tensor._rebuild_from_type_v2": _tensor_of_class,
        "torch.Tensor": Tensor,
        "torch.nn.parameter.Parameter": Parameter,
        "torch.Size": Size,
        "torch.device": Device,
        "torch.serialization._get_layout": _layout,
        **{f"torch.{each.name}": each for each in memory_format},
        "torch.torch_version.TorchVersion": str,
        **{f"torch.{dtype.name}": dtype for dtype in STORAGE_CLASSES},
        **{
            f"{home}.{name}": _StorageClass(dtype)
            for dtype, name in STORAGE_CLASSES.items()
            for home in ("torch", "torch.cuda")
        },
        **{f"builtins.{cls.__name__}": cls for cls in builtins},
        "builtins.long": int,  # the names that protocol 2 uses
        "builtins.xrange": range,
        "builtins.bytes": _bytes,
        "_codecs.encode": _bytes,
        **{f"collections.{c.__name__}": c for c in _CONTAINERS if c.__module__ == "collections"},
        "argparse.Namespace": argparse.Namespace,
        "types.SimpleNamespace": types.SimpleNamespace,
        **{f"{home}.PosixPath": pathlib.Path for home in ("pathlib", "pathlib._local")},
        "numpy.ndarray": None,  # only `_reconstruct` is given it
        "numpy.dtype": _numpy_dtype,
        **{f"numpy.{core}.{name}": f for name, f in _NUMPY.items() for core in ("core", "_core")},
    }


# Where the objects that a training script holds are defined, and the functions that they may hold.
_TRAINING = (
    *("tcompile.nn.", "tcompile.optim.", "tcompile.amp.", "tcompile.distributions."),
    *("tcompile.utils.data.", "tcompile.ops.random."),
)
_OPERATORS = ("tcompile.ops.", "tcompile.nn.", "tcompile.linalg.", "tcompile.special.")


def _is_of_training(cls: type) -> bool:
    """Whether it is one of our modules, optimizers, schedulers and the like, or a subclass."""
    return any(f"{base.__module__}.".startswith(_TRAINING) for base in cls.__mro__)


def _defined_by_the_program(module: str, name: str) -> Any:
    """A class that holds data, or one of our operators. Only our own modules are imported for it."""
    if f"{module}.".startswith(_TRAINING):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, types.FunctionType):  # a module may hold its activation
        home = found.__module__
        return found if home == "tcompile" or f"{home}.".startswith(_OPERATORS) else None
    holds_data = isinstance(found, type) and (
        issubclass(found, Tensor | enum.Enum)
        or _is_of_training(found)
        or dataclasses.is_dataclass(found)
        or (issubclass(found, tuple) and hasattr(found, "_fields"))
    )
    return found if holds_data else None


class Unpickler(pickle._Unpickler):
    """The unpickler in C has no way to check calls and assignments, so this is the one in Python."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, file: Any, fetch: Fetch, weights_only: bool, encoding: str) -> None:
        def whole_line() -> bytes:
            line = file.readline(_LONGEST_NAME)
            if not line.endswith(b"\n"):
                raise Unreadable("it is truncated or damaged: a name in its pickle has no end")
            return line

        source: Any = types.SimpleNamespace(read=file.read, readline=whole_line)
        super().__init__(source, encoding=encoding)
        self._fetch, self._weights_only = fetch, weights_only
        self._storages: dict[tuple[str, DType], Tensor] = {}
        self._inert: set[int] = {id(Tensor), id(Parameter)}  # what may be named but not called

    def find_class(self, module: str, name: str) -> Any:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        for table in (_known(), allowed):
            if path in table:
                return table[path]
        found = None if self._weights_only else _defined_by_the_program(module, name)
        if found is not None:
            if not isinstance(found, enum.EnumType) and found is not wrapped_again:
                self._inert.add(id(found))
            return found
        if module.partition(".")[0] == "torch":
            raise Unreadable(
                f"it needs {path:.200}, which tcompile cannot rebuild. Save a state_dict of dense "
                "tensors, in dtypes that tcompile has"
            )
        raise Unreadable(
            f"it names {path:.200}, and load runs no code from a file. If you trust that, pass it to "
            "tcompile.serialization.add_safe_globals. weights_only=False admits only tcompile's "
            "own objects, and modules, dataclasses, named tuples and enums whose classes are "
            "already imported"
        )

    def persistent_load(self, saved: Any) -> Tensor:
        kind, cls, key, location, count, *view = saved
        if (
            kind != "storage"
            or type(cls) is not _StorageClass
            or not _are_counts(count)
            or any(view)
        ):
            raise Unreadable("it refers to something other than a whole storage")
        if (key, cls.dtype) not in self._storages:
            self._storages[key, cls.dtype] = _elements(
                lambda dtype, count: self._fetch(key, dtype, location, count), cls.dtype, count
            )
        return self._storages[key, cls.dtype]

    def _call(self) -> None:
        arguments, function = self.stack.pop(), self.stack[-1]
        plain = dict | list | tuple | bytes | type | None
        is_inert = id(function) in self._inert or _is_of_training(type(function))
        if is_inert or not callable(function) or type(arguments) is not tuple:
            raise Unreadable(f"it would call a {type(function).__name__}, and load runs no code")
        # Nor may `bytearray(2**40)` or `set(range(2**40))` fill the memory.
        if function in _CONTAINERS and arguments and not isinstance(arguments[0], plain):
            raise Unreadable(f"it makes a {function.__name__} of a {type(arguments[0]).__name__}")
        self.stack[-1] = function(*arguments)

    def _make(self) -> None:
        arguments, cls = self.stack.pop(), self.stack[-1]
        if cls in _CONTAINERS or issubclass(cls, Tensor) or type(arguments) is not tuple:
            raise Unreadable(f"it makes a {cls.__name__} in a way that save never writes")
        self.stack[-1] = cls.__new__(cls, *arguments)

    def _set_state(self) -> None:
        target, given = self.stack[-2:]
        if isinstance(target, np.dtype):  # of its state, only the byte order is taken
            own = target.__reduce__()[2]
            self.stack[-1] = own[0], given[1], *own[2:]
        elif isinstance(target, type | types.FunctionType | Tensor | DType | Device | enum.Enum):
            raise Unreadable(f"it would change a {type(target).__name__}, and load runs no code")
        _check_attributes(given)
        self.load_build()  # type: ignore[attr-defined]

    def _refuse(self) -> None:
        raise Unreadable("its pickle has an instruction that save never writes")

    dispatch[pickle.REDUCE[0]] = _call
    dispatch[pickle.NEWOBJ[0]] = _make
    dispatch[pickle.BUILD[0]] = _set_state
    for _opcode in (
        pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX + pickle.EXT1 + pickle.EXT2 + pickle.EXT4
    ):
        dispatch[_opcode] = _refuse
