"""PyTorch tensors whose values are computed when an operator first reads them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch._ops import OpOverload
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from ..aot.node import LazyResult
from ..core.storage import Storage
from ..ir.layout import Meta
from ..runtime.devices import home_of
from .gpus import borrowing
from .memory import hand_over
from .tensors import (
    THEIR_DTYPES,
    copy_in_layout,
    meta_of,
    owner_for,
    tensor_behind,
    tensor_maker,
    their_device,
)

_SAME_VALUES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


class Later:
    """A tensor that is computed once, when it is first asked for."""

    def __init__(self, compute: Callable[[], torch.Tensor]) -> None:
        self._compute: Callable[[], torch.Tensor] | None = compute
        self._lock = threading.RLock()

    @property
    def is_computed(self) -> bool:
        return self._compute is None

    def get(self) -> torch.Tensor:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._compute is not None:
                self._value, self._compute = self._compute(), None
        return self._value


def _on_plain(name: str) -> Callable[..., Any]:
    """A method that works on the plain tensor, for one that refuses subclasses or uses no operator."""

    @torch.compiler.disable
    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.plain().requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


class LazyTensor(torch.Tensor):
    """A tensor that has no memory until it is read. From then on operators take it as any other."""

    later: Later
    _has_memory = False

    @staticmethod
    def __new__(cls, later: Later, meta: Meta, offset: int = 0) -> LazyTensor:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.strides,
            offset,
            dtype=THEIR_DTYPES[meta.dtype],
            device=their_device(meta.device),
        )
        self.later = later
        return self

    def __init__(self, later: Later, meta: Meta, offset: int = 0) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(
        cls,
        operator: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if operator in _SAME_VALUES and not args[0].later.is_computed:
            return LazyTensor(args[0].later, meta_of(args[0]), args[0].storage_offset())
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, LazyTensor):
                x._take_memory()
        with torch._C._DisableTorchDispatch():
            return operator(*args, **kwargs or {})

    def _take_memory(self) -> None:
        if not self._has_memory:
            values = self.later.get()
            # Below autograd, so that it counts as no write.
            with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                self.set_(values)
            self._has_memory = True

    @torch.compiler.disable
    def plain(self) -> torch.Tensor:
        """A plain tensor over the same memory, with no history."""
        self._take_memory()
        with torch._C._DisableTorchDispatch():
            return torch.Tensor.detach(self)

    # Dynamo traces a subclass only if it can take it apart. This has it trace a plain tensor.
    contents = property(plain)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["contents"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], *_: object) -> torch.Tensor:
        stand_in = parts["contents"]
        # Dynamo takes the stand-in of a view apart once more, for tensors that the view depends on.
        stand_in.__tensor_flatten__ = lambda: ([], None)
        return stand_in

    def __repr__(self, *, tensor_contents: str | None = None) -> str:
        return torch.Tensor.__repr__(self.view_as(self), tensor_contents=tensor_contents)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return torch.Tensor.__deepcopy__(self.plain() if self.is_leaf else self, memo)

    numpy, tolist, data_ptr = map(_on_plain, ("numpy", "tolist", "data_ptr"))
    untyped_storage, share_memory_ = map(_on_plain, ("untyped_storage", "share_memory_"))
    __array__, __dlpack__, __reduce_ex__ = map(
        _on_plain, ("__array__", "__dlpack__", "__reduce_ex__")
    )


class _Snapshot:
    """A tensor's values as they are now, whatever is written to it later.

    PyTorch tells no one of a write. But it can share memory until the first, and copy it then.
    """

    alive: ClassVar[weakref.WeakSet[_Snapshot]] = weakref.WeakSet()

    def __init__(self, x: torch.Tensor) -> None:
        self.is_trained, x, meta = x.requires_grad, x.detach(), meta_of(x)
        storage = x.untyped_storage()
        # NumPy may hold a storage that is not resizable, and all of a storage would be copied.
        can_share = storage.resizable() and storage.nbytes() <= 2 * meta.span() * x.itemsize
        try:
            self.tensor = torch._lazy_clone(x) if can_share else copy_in_layout(x, meta)
        except RuntimeError:  # the memory is not its allocator's: a mapped file's, for one
            self.tensor = copy_in_layout(x, meta)
        _watch_optimizers()
        self.alive.add(self)


@functools.cache
def _watch_optimizers() -> None:
    """Whichever side is written to first gets new memory. Better the snapshot than a parameter,
    whose address a CUDA graph may hold."""

    @torch.compiler.disable
    def before_step(*_: object) -> None:
        for snapshot in list(_Snapshot.alive):
            if snapshot.is_trained:
                snapshot.tensor.data_ptr()  # which counts as a write

    register_optimizer_step_pre_hook(before_step)


def _address_to_read(x: torch.Tensor) -> int:
    start = torch._C._data_address(x)
    return start and start + x.storage_offset() * x.itemsize


def address_getter() -> Callable[[torch.Tensor], int]:
    """The function that gives the address of a tensor that is only read.

    `data_ptr` is quicker, but would end a snapshot's sharing.
    """
    return _address_to_read if _Snapshot.alive else torch.Tensor.data_ptr


def lazy_result(
    result: LazyResult, meta: Meta, offset: int, seen: dict[Storage, torch.Tensor]
) -> LazyTensor:
    """PyTorch's tensor for a result that has not been computed yet.

    `seen` has a tensor over each of the call's other results.
    """
    snapshots = {}
    for place, (owner, _, storage, _) in enumerate(result.buffers):
        tensor = tensor_behind(owner) if storage is None else seen.get(storage)
        if tensor is not None:
            snapshots[place] = _Snapshot(tensor), home_of(owner)
            result.buffers[place] = None

    def compute() -> torch.Tensor:
        for place, (snapshot, device) in snapshots.items():
            x = snapshot.tensor
            result.buffers[place] = owner_for(x, device), _address_to_read(x), None, 0
        with borrowing([meta.device] if meta.device.type == "cuda" else []):
            block = result()
        storage = Storage(block, block.address)
        hand_over(storage)
        return tensor_maker(meta, offset).over(storage.owner, storage.address())

    return LazyTensor(Later(compute), meta, offset)
