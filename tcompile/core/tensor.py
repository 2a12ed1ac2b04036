"""Tensor: its state, and what can be asked of it. The operators are added by `ops/methods.py`."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from ..ir.dtypes import DType
from ..ir.layout import Device, Meta, Shape, Size
from ..ir.primitives import Primitive
from .state import graph_break, state
from .storage import Storage, VersionCounter, Versioned

if TYPE_CHECKING:
    import weakref

    import numpy as np

    from ..autograd._internal import AccumulateGrad, Dual, Hooks, Node
    from ..capture.tape import TapeSlot
    from ..ops.methods import TensorMethods
else:
    TensorMethods = object

ViewStep = tuple[Primitive, tuple[Any, ...]]  # a view primitive and its parameters
# The chain of the view that a view was taken from, or None, and the steps from there.
ViewChain = tuple["ViewChain | None", tuple[ViewStep, ...]]

INFERENCE = 1  # made in inference mode


class ViewMaker(NamedTuple):
    """What made a view and gave it a history of its own, as `split` or a custom Function does."""

    name: str
    is_function: bool = False  # then the gradient need not be that of a view


class View(NamedTuple):
    """How a tensor shows part of another, for autograd to follow in-place changes to either."""

    base: Tensor
    chain: ViewChain
    history: Node | None  # the base's grad_fn when the view's own was worked out
    version: int  # and the version then
    tracked: bool = True  # False if it was made with gradients off
    locked: ViewMaker | None = None  # set if its history cannot be worked out from `steps`

    @property
    def steps(self) -> tuple[ViewStep, ...]:
        """The steps from the base. They are stored as a chain, so that making a view is O(1)."""
        groups = []
        chain: ViewChain | None = self.chain
        while chain is not None:
            chain, steps = chain
            groups.append(steps)
        return tuple([step for steps in reversed(groups) for step in steps])


class Tensor(TensorMethods):
    """An array that records how it was computed. Make one with `tcompile.tensor` and its kin."""

    # The internal interface. Every package may use these fields, and the methods below that start
    # with an underscore. They have one only to keep them out of the user's way.
    __slots__ = (
        *("_meta", "_storage", "_offset", "_array", "_flags", "_counter", "_view"),
        *("_requires_grad", "_grad_fn", "_output_nr", "_grad", "_accumulator", "_hooks", "_dual"),
        *("_pending", "_fake_steps", "__dict__", "__weakref__"),
    )
    if TYPE_CHECKING:
        # Memory
        _meta: Meta  # shape, strides, dtype and device. Equal ones are one object.
        _storage: Storage
        _offset: int  # of its first element in the storage, in elements
        _array: np.ndarray | None  # a NumPy view of it, made on first use by `_numpy()`
        _flags: int  # 0 or INFERENCE
        _counter: VersionCounter | None  # None where the storage counts its writes
        _view: View | None  # None unless autograd knows it as a view of another tensor
        # Autograd. For a view, the first three may be stale until `_follow_base()` is called.
        _requires_grad: bool
        _grad_fn: Node | None  # the node that made it. None for a leaf.
        _output_nr: int  # which of that node's outputs it is
        _grad: Tensor | None
        _accumulator: weakref.ref[AccumulateGrad] | None  # a leaf's node, while a graph holds it
        _hooks: Hooks | None  # a leaf's hooks. Those of any other tensor are on its node.
        _dual: Dual | None  # where its tangents of forward mode are
        # Compiling
        _pending: TapeSlot | None  # where it is on a tape, while it has no values yet
        # For a fake: the views that lead from its storage's node to its value.
        _fake_steps: tuple[ViewStep, ...]

    __array_priority__ = 1000

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("__torch_function__", "__torch_dispatch__"):
            if name in vars(cls):
                raise NotImplementedError(
                    f"{cls.__name__}.{name} is not supported: nothing would call it"
                )

    @property
    def shape(self) -> Size:
        return self._meta.size

    @property
    def dtype(self) -> DType:
        return self._meta.dtype

    @property
    def device(self) -> Device:
        return self._meta.device

    @property
    def ndim(self) -> int:
        return len(self._meta.shape)

    @property
    def is_cuda(self) -> bool:
        return self._meta.device.type == "cuda" or state.imagined_gpu is not None

    @property
    def is_meta(self) -> bool:
        return self._meta.device.type == "meta"

    @property
    def nbytes(self) -> int:
        return self._meta.numel * self._meta.dtype.itemsize

    def dim(self) -> int:
        return len(self._meta.shape)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        return self._meta.size if dim is None else self._meta.shape[self._existing_dim(dim)]

    @overload
    def stride(self, dim: None = None) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Shape | int:
        return self._meta.strides if dim is None else self._meta.strides[self._existing_dim(dim)]

    def _existing_dim(self, dim: int) -> int:
        if not self._meta.shape:
            raise IndexError(f"dimension {dim} was asked of a tensor with no dimensions")
        return wrap_dim(dim, len(self._meta.shape))

    def numel(self) -> int:
        return self._meta.numel

    def element_size(self) -> int:
        return self._meta.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self._meta.dtype.is_floating_point

    def is_inference(self) -> bool:
        return bool(self._flags & INFERENCE)

    def storage_offset(self) -> int:
        graph_break("storage_offset() depends on where the tensor lies in memory")
        return self._offset

    def get_device(self) -> int:
        index = self._meta.device.index
        return -1 if index is None else index

    def data_ptr(self) -> int:
        graph_break("data_ptr() needs the tensor's memory")
        return self._address()

    def __len__(self) -> int:
        if not self._meta.shape:
            raise TypeError("len() of a tensor with no dimensions")
        return self._meta.shape[0]

    def __hash__(self) -> int:
        return id(self)

    # Autograd's state

    @property
    def _is_tracked(self) -> bool:
        """Whether a gradient can be sent to it."""
        view = self._view
        if view is not None and view.locked and view.tracked:  # only using it can be an error
            return self._requires_grad or view.base._requires_grad
        if view is not None:
            self._follow_base()
        return self._requires_grad

    @property
    def requires_grad(self) -> bool:
        view = self._view
        if view is None:
            return self._requires_grad
        # As in PyTorch, a view made with gradients off shows its base's flag, but gets no gradient.
        shows_base = not view.tracked and not self._flags & INFERENCE
        return self._is_tracked or (shows_base and view.base._requires_grad)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    @property
    def grad_fn(self) -> Node | None:
        graph_break("grad_fn needs the real autograd graph")
        if self._view is not None:
            self._follow_base()
        return self._grad_fn

    @property
    def output_nr(self) -> int:
        return 0 if self.grad_fn is None else self._output_nr

    @property
    def is_leaf(self) -> bool:
        return not self._is_tracked or self._grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f".grad takes a tensor or None, not {type(value).__name__}")
            if value.shape != self.shape or value.dtype is not self.dtype:
                raise RuntimeError(f"a {self._meta} tensor cannot have a {value._meta} gradient")
            if value.device is not self.device:
                raise RuntimeError(
                    f"a tensor on {self.device} cannot have a gradient on {value.device}"
                )
            if value is self:
                raise RuntimeError("a tensor cannot be its own gradient")
        if state.tape is not None:
            state.tape.before_grad_changes(self)
        self._grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def _base(self) -> Tensor | None:
        graph_break("_base needs the real autograd graph")
        return None if self._view is None else self._view.base

    @property
    def _version(self) -> int:
        graph_break("_version counts writes that have really happened")
        return counter_of(self).version

    if TYPE_CHECKING:

        def _follow_base(self) -> None:
            """Bring a view's history up to date. Defined in dispatch.py, since it replays views."""

    # Memory

    def _check_not_batched(self, need: str) -> None:
        if self._meta.batch:
            raise RuntimeError(
                f"vmap: {need}. This tensor stands for a whole batch of samples, so that can be "
                "done only with what the mapped function returns."
            )

    def _address(self) -> int:
        """The address of its first element. A tape that has yet to compute it is run first."""
        if self._meta.batch:
            self._check_not_batched("a tensor's memory is needed")
        if self._pending is not None:
            self._pending.tape.interrupt("another thread needs a tensor's values")
        return self._storage.address() + self._offset * self._meta.dtype.itemsize

    def _numpy(self) -> np.ndarray:
        """An array over the same memory. The caller has seen to it that no write is pending."""
        if self._array is None:
            self._address()
            self._array = self._storage.array(self._meta, self._offset)
        return self._array


Number = bool | int | float  # while tracing, it may be a symbol that acts as one
Operand = Tensor | Number

_new = object.__new__


def make_tensor(
    meta: Meta,
    storage: Storage,
    offset: int = 0,
    array: np.ndarray | None = None,
    cls: type[Tensor] = Tensor,
) -> Tensor:
    """A leaf over this storage. `array`, if given, must be a NumPy view of the same elements."""
    tensor = _new(cls)
    tensor._meta = meta
    tensor._storage = storage
    tensor._offset = offset
    tensor._array = array
    tensor._flags = tensor._output_nr = 0
    tensor._requires_grad = False
    tensor._grad_fn = tensor._view = tensor._grad = tensor._dual = None
    tensor._accumulator = tensor._hooks = tensor._pending = tensor._counter = None
    tensor._fake_steps = ()
    return tensor


def alias(tensor: Tensor, cls: type[Tensor] = Tensor) -> Tensor:
    """The same memory, without history. For real and fake tensors; a pending one needs `detach`."""
    result = make_tensor(tensor._meta, tensor._storage, tensor._offset, tensor._array, cls)
    result._flags, result._counter, result._dual = tensor._flags, tensor._counter, tensor._dual
    result._pending, result._fake_steps = tensor._pending, tensor._fake_steps
    return result


def counter_of(tensor: Tensor) -> Versioned:
    """What holds the tensor's version."""
    return tensor._counter or tensor._storage


def wrap_dim(dim: int, rank: int) -> int:
    """A dimension counted from the front. A tensor with no dimensions takes 0 and -1."""
    dim, bound = operator.index(dim), max(rank, 1)
    if not -bound <= dim < bound:
        raise IndexError(f"dimension {dim} is out of range: expected {-bound} to {bound - 1}")
    return dim % bound
