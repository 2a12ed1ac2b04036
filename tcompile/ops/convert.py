"""Between tensors and Python or NumPy values, and between dtypes, devices and histories."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from ..core.dispatch import apply, op
from ..core.state import graph_break, note_effect, shared, state
from ..core.storage import Storage
from ..core.tensor import INFERENCE, UNVERSIONED, Tensor, alias, make_tensor
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT, DType
from ..ir.layout import CPU, META, Device, Shape, make_meta, memory_order
from .arguments import DeviceLike, cast, checked_dtype, checked_tensor, constant, device_of
from .creation import zeros

__all__ = [
    "as_tensor",
    "clone",
    "detach",
    "from_numpy",
    "get_default_device",
    "get_default_dtype",
    "is_floating_point",
    "is_tensor",
    "numel",
    "set_default_device",
    "set_default_dtype",
    "tensor",
]


def set_default_dtype(d: DType) -> None:
    if not isinstance(d, DType) or d.kind != FLOAT:
        raise TypeError(f"the default dtype must be a floating-point one, not {d!r}")
    graph_break("the default dtype changes")
    shared.dtype = d


def get_default_dtype() -> DType:
    return shared.dtype


def set_default_device(device: DeviceLike) -> None:
    graph_break("the default device changes")
    state.device = CPU if device is None else Device(device)


def get_default_device() -> Device:
    return state.device


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


def is_floating_point(input: Tensor) -> bool:
    return input.is_floating_point()


def numel(input: Tensor) -> int:
    return input.numel()


# In


def wrap(array: Any) -> Tensor:
    """A tensor over an array that nothing else holds."""
    strides = tuple([stride // array.itemsize for stride in array.strides])
    meta = make_meta(
        array.shape,
        None if array.flags.c_contiguous else strides,
        dtypes.by_name(array.dtype.name),
        CPU,
    )
    result = make_tensor(meta, Storage(array), 0, array)
    result._flags = INFERENCE if state.inference else 0
    return result


def from_numpy(array: Any) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
    if any(stride < 0 and size > 1 for stride, size in zip(array.strides, array.shape)):
        raise ValueError(
            "the array has a negative stride, which a tensor cannot; pass array.copy()"
        )
    if not array.dtype.isnative:
        raise ValueError(
            "the array's bytes are not in this machine's order; pass array.astype(array.dtype.newbyteorder())"
        )
    if not array.flags.aligned:
        raise ValueError("the array's elements are not aligned in memory; pass array.copy()")
    note_effect("from_numpy() shares memory with an array")
    result = wrap(array.view(np.ndarray))
    result._storage.is_shared = True
    return result


def _without_tensors(data: Any, found: list[DType]) -> Any:
    if isinstance(data, Tensor):
        found.append(data.dtype)
        return values(data, "tensor() copies the values of the tensors in a list")
    if isinstance(data, np.ndarray | np.generic):
        found.append(dtypes.by_name(data.dtype.name))
    elif isinstance(data, list | tuple) and not all(type(x) in (int, float, bool) for x in data):
        return [_without_tensors(item, found) for item in data]
    return data


def tensor(
    data: Any, dtype: DType | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A new tensor with a copy of the data."""
    if isinstance(data, Tensor):
        return to(data.detach(), device=device, dtype=dtype, copy=True).requires_grad_(
            requires_grad
        )
    typed: list[DType] = []
    array = np.array(_without_tensors(data, typed), order="C")
    if array.dtype.kind in "OUSc":
        raise TypeError(
            f"tensor() takes real numbers that fit in 64 bits, or lists of them; got {array.dtype.name} data"
        )
    natural = dtypes.by_name(array.dtype.name)
    if natural is dtypes.float64 and natural not in typed:
        natural = shared.dtype
    result = wrap(state.quiet.run(array.astype, checked_dtype(dtype, natural).numpy, copy=False))
    if state.tape is not None:
        result = state.tape.constant(result).clone()
    return to(result, device_of(device)).requires_grad_(requires_grad)


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """The data as a tensor, with no copy where none is needed."""
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    return (
        to(data, device=device, dtype=dtype)
        if isinstance(data, Tensor)
        else tensor(data, dtype, device=device)
    )


def construct(cls: type[Tensor], *args: Any) -> Tensor:
    """`Tensor(data)` and `Tensor(*sizes)`, in the default dtype."""
    if len(args) == 1 and not isinstance(args[0], int):
        made = args[0].detach() if isinstance(args[0], Tensor) else tensor(args[0], shared.dtype)
    else:
        made = zeros(*(args or (0,)))
    return made if cls is Tensor else make_subclass(cls, made)


def make_subclass(cls: type[Tensor], data: Tensor, requires_grad: bool = False) -> Tensor:
    graph_break(f"a {cls.__name__} is made")
    return alias(checked_tensor(data), cls).requires_grad_(requires_grad)


# Out


def values(x: Tensor, why: str) -> Any:
    """The tensor's own array, for reading now."""
    graph_break(why)
    return x._numpy()


def item(self: Tensor) -> Any:
    if self.numel() != 1:
        raise RuntimeError(f"item() needs a tensor of one element, not {self.numel()}")
    return values(self, "item() needs the value of a tensor").item()


def truth(self: Tensor) -> bool:
    if self.numel() != 1:
        raise RuntimeError(
            f"the truth of a tensor of {self.numel()} elements is ambiguous; use any() or all()"
        )
    return bool(
        values(
            self, "a branch needs the value of a tensor; select with where() to keep one graph"
        ).item()
    )


def index(self: Tensor) -> int:
    if self.dtype.kind == FLOAT or self.numel() != 1:
        raise TypeError("only an integer tensor of one element can stand for an index")
    return int(item(self))


def tolist(self: Tensor) -> Any:
    return values(self, "tolist() needs the values of a tensor").tolist()


def numpy(self: Tensor, *, force: bool = False) -> Any:
    """An array that shares the tensor's memory."""
    if self.requires_grad and state.grad_enabled and not force:
        raise RuntimeError(
            "a tensor that requires grad cannot become an array; use tensor.detach().numpy()"
        )
    array = values(self, "numpy() needs the values of a tensor")
    storage = self._storage
    if storage.readers and storage.is_writable():  # writes through the array will go unseen
        storage.before_write()
    storage.is_shared = True
    return array.view()


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    return np.array(numpy(self), dtype, copy=copy)


def text(self: Tensor) -> str:
    notes = []
    if self.device is META:
        body, notes = "...", ["device='meta'", f"size={tuple(self.shape)}"]
    else:
        array = values(self, "printing needs the values of a tensor")
        shown = array.astype(np.float32) if self.dtype.is_half else array
        body = np.array2string(
            shown, precision=4, separator=", ", prefix="tensor(", floatmode="maxprec_equal"
        )
        notes += [f"size={tuple(self.shape)}"] * (array.size == 0 and array.ndim > 1)
    if self.dtype not in (shared.dtype, dtypes.int64, dtypes.bool_):
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        notes.append("requires_grad=True" if self.grad_fn is None else f"grad_fn={self.grad_fn}")
    return f"tensor({', '.join([body, *notes])})"


def formatted(self: Tensor, spec: str) -> str:
    return (
        format(item(self), spec)
        if self.ndim == 0 and self.device is not META
        else format(repr(self), spec)
    )


def deepcopy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("only a leaf tensor can be deep-copied; detach() it first")
    result = memo[id(self)] = make_subclass(type(self), self.detach().clone(), self.requires_grad)
    result._grad = copy.deepcopy(self._grad, memo)
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result


def reduce(self: Tensor, protocol: Any) -> tuple[Any, ...]:
    array = values(self, "pickling needs the values of a tensor")
    return _unpickle, (type(self), array, self.requires_grad), vars(self) or None


def _unpickle(cls: type[Tensor], array: Any, requires_grad: bool) -> Tensor:
    return make_subclass(cls, wrap(array), requires_grad)


# Dtypes, devices and layout


@op
def copy_in_order(self: Tensor, order: Shape) -> Tensor:
    return apply(P.Copy, (self,), tuple(map(int, order)))


@op
def clone(input: Tensor) -> Tensor:
    return apply(P.Copy, (input,), memory_order(input._meta.shape, [input._meta]))


def contiguous(self: Tensor) -> Tensor:
    return self if self.is_contiguous() else copy_in_order(self, tuple(range(self.ndim)))


@op
def _cast(x: Tensor, dtype: DType) -> Tensor:
    return cast(x, dtype)


@op
def _move(x: Tensor, device: Device) -> Tensor:
    if x.device is META:
        raise NotImplementedError("a tensor on the meta device has no values to copy")
    return constant(0, x.dtype, device, x.shape).requires_grad_(x.requires_grad)


def to(
    self: Tensor,
    *args: Any,
    device: DeviceLike = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """`non_blocking` allows a copy to be asynchronous; none is."""
    for arg in args:
        if isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif arg is None or isinstance(arg, str | Device):
            device = arg
        else:
            dtype = arg
    result, dtype = self, checked_dtype(dtype, self._meta.dtype)
    if dtype is not self._meta.dtype:
        result = _cast(result, dtype)
    if device is not None and Device(device) is not self._meta.device:
        result = _move(result, Device(device))
    return clone(self) if copy and result is self else result


# Histories


@op
def detach(input: Tensor) -> Tensor:
    return alias(input)


@op
def get_data(self: Tensor) -> Tensor:
    result = alias(self)
    result._flags |= UNVERSIONED
    return result


def set_data(self: Tensor, new: Tensor) -> None:
    if (
        checked_tensor(new)._place is not None
        and new._storage is self._storage
        and new._meta is self._meta
    ):
        return  # the second half of `x.data += y`
    graph_break("assigning to .data gives a tensor other memory")
    if self.requires_grad and new.dtype.kind != FLOAT:
        raise RuntimeError(f"a tensor that requires grad cannot take {new.dtype} data")
    if new._meta is not self._meta:
        self._accumulator = None
    self._meta, self._storage, self._offset, self._array = (
        new._meta,
        new._storage,
        new._offset,
        new._array,
    )
    self._view = None


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    if self.requires_grad == bool(requires_grad):
        return self
    if self._grad_fn is not None:
        raise RuntimeError(
            "only a leaf can stop requiring grad; use detach() for a computed tensor"
        )
    if self.dtype.kind != FLOAT:
        raise RuntimeError(
            f"only a floating-point tensor can require grad, not one of {self.dtype}"
        )
    if self._flags & INFERENCE and not state.inference:
        raise RuntimeError("a tensor made in inference mode cannot require grad; clone() it")
    if self._place is None:
        graph_break("requires_grad changes on a tensor from outside")
    return _set_requires_grad(self, bool(requires_grad))


@op
def _set_requires_grad(x: Tensor, requires_grad: bool) -> Tensor:
    x._requires_grad, x._view = requires_grad, None
    return x


def detach_(self: Tensor) -> Tensor:
    graph_break("detach_() changes a tensor's history")
    if self._view is not None:
        raise RuntimeError("a view cannot be detached in place; use detach()")
    self._grad_fn, self._output_nr, self._requires_grad = None, 0, False
    return self
