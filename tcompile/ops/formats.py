"""How a tensor lies in memory: formats, strides of one's own choice, and changes of shape in place."""

from __future__ import annotations

import enum
import gc
from collections.abc import Callable, Sequence
from typing import Any

from ..autograd import enable_grad
from ..autograd._internal import check_history_may_change, is_recorded
from ..core.dispatch import op
from ..core.state import graph_break
from ..core.tensor import Tensor, alias, counter_of, make_tensor
from ..core.transfer import submit_gpu_work
from ..ir.dtypes import DType, uint8
from ..ir.layout import Shape, make_meta, memory_order
from ..runtime.ownership import OWN, references
from . import convert, shape
from .arguments import checked_dtype, new_shape
from .creation import zeros

__all__ = [
    "as_strided", "channels_last", "channels_last_3d", "contiguous_format", "layout",
    "memory_format", "preserve_format", "strided",
]  # fmt: skip


class _Named(enum.Enum):
    def __repr__(self) -> str:
        return f"tcompile.{self.name}"

    __str__ = __repr__


class layout(_Named):
    strided = enum.auto()


class memory_format(_Named):
    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


strided = layout.strided
contiguous_format, preserve_format, channels_last, channels_last_3d = memory_format
_ORDERS = {channels_last: (0, 2, 3, 1), channels_last_3d: (0, 2, 3, 4, 1)}


def _order(x: Tensor, format: memory_format) -> Shape:
    if not isinstance(format, memory_format):
        raise TypeError(f"expected a memory format such as tcompile.channels_last, not {format!r}")
    return _ORDERS.get(format, tuple(range(x.ndim)))


def is_contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> bool:
    if memory_format is contiguous_format:
        return self._meta.is_contiguous()
    order = _order(self, memory_format)
    return len(order) == self.ndim and self._meta.lies_in_order(order)


def in_format(x: Tensor, format: memory_format) -> Tensor:
    order = _order(x, format)
    if len(order) != x.ndim:
        raise RuntimeError(f"{format} needs a tensor of {len(order)} dimensions, not {x.ndim}")
    if format is preserve_format or is_contiguous(x, format):
        return x
    return x._copy_in_order(order)


def contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    return (
        convert.contiguous(self)
        if memory_format is contiguous_format
        else in_format(self, memory_format)
    )


@op
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view, made of windows over the input's own elements."""
    sizes = new_shape([size])
    if len(sizes) != len(stride) or any(step < 0 for step in stride) or (storage_offset or 0) < 0:
        raise RuntimeError(
            f"as_strided cannot give the sizes {list(size)} the strides {list(stride)} at offset {storage_offset}"
        )
    start = 0 if storage_offset is None else storage_offset - input.storage_offset()
    spans = [(n - 1) * step for n, step in zip(sizes, stride)]
    if 0 in sizes:
        return input.reshape(-1)[:0].view(sizes)
    if not input._meta.is_dense() or start < 0 or start + sum(spans) >= input.numel():
        raise NotImplementedError(
            "as_strided can show only its input's own elements, and those must lie without gaps"
        )
    x = input.permute(memory_order(input.shape, [input._meta])).view(-1)[start:]
    for dim, (n, step) in enumerate(zip(sizes, stride)):
        x = x[..., : sum(spans[dim:]) + 1].unfold(-1, sum(spans[dim + 1 :]) + 1, max(step, 1))
        x = x.expand(*sizes[:dim], n, -1)
    result = x[..., 0]
    # The strides of dimensions of size 1 too.
    result._meta = make_meta(sizes, tuple(stride), x.dtype, x.device, result._meta.batch)
    return result


@op
def view_bits(x: Tensor, dtype: DType) -> Tensor:
    """The same memory, read as another dtype."""
    if dtype is x.dtype:
        return x.view(x.shape)
    graph_break("a view as another dtype reads a tensor's bits")
    sizes, strides, old, new = x._meta.shape, x._meta.strides, x.dtype.itemsize, dtype.itemsize
    between = [dim.stride for dim in x._meta.batch]  # one sample and the next
    if old != new:
        if (
            not sizes
            or strides[-1] != 1
            or any(n * old % new for n in (sizes[-1], x._offset, *strides[:-1], *between))
        ):
            raise RuntimeError(
                f"{x._meta} with strides {list(strides)} cannot be viewed as {dtype}"
            )
        sizes, strides = (
            (*sizes[:-1], sizes[-1] * old // new),
            (*[n * old // new for n in strides[:-1]], 1),
        )
    batch = tuple([dim._replace(stride=dim.stride * old // new) for dim in x._meta.batch])
    result = make_tensor(
        make_meta(sizes, strides, dtype, x.device, batch), x._storage, x._offset * old // new
    )
    result._flags, result._counter = x._flags, x._counter
    return result


def view(
    self: Tensor,
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    dtype: DType | None = None,
) -> Tensor:
    if dtype is not None or (sizes and isinstance(sizes[0], DType)):
        return view_bits(self, checked_dtype(dtype or sizes[0], self.dtype))
    return shape.view(self, *sizes) if size is None else shape.view(self, size)


# In place


def _views_of(x: Tensor) -> list[Tensor]:
    """A tensor keeps no list of its views. The search is slow, but one with a lone storage needs none."""
    storage = x._storage
    if x._view is not None or references(storage) - OWN == 1:
        return []
    sharing = gc.get_referrers(storage)
    return [
        y for y in sharing if isinstance(y, Tensor) and y._view is not None and y._view.base is x
    ]


@op
def _become_view(x: Tensor, name: str, args: tuple[object, ...], kwargs: dict[str, Any]) -> Tensor:
    """The tensor's old self lives on unseen, as the base of its new self and of its views."""
    graph_break(f"{name}_() changes a tensor's shape in place")
    if is_recorded(x):
        check_history_may_change(x)
    if x._is_tracked and x.is_leaf:
        x.data = getattr(x, name)(*args, **kwargs)
        counter_of(x).version += 1
        return x
    old = alias(x)
    old._requires_grad, old._grad_fn, old._output_nr, old._view = (
        x._is_tracked,
        x._grad_fn,
        x._output_nr,
        x._view,
    )
    with enable_grad():
        new = getattr(old, name)(*args, **kwargs)
    for other in _views_of(x):
        other._view = other._view._replace(base=old)  # type: ignore[union-attr]
    x._meta, x._offset, x._array, x._view = new._meta, new._offset, new._array, new._view
    x._grad_fn, x._output_nr, x._dual = new._grad_fn, new._output_nr, new._dual
    counter_of(x).version += 1
    return x


def reshaping_in_place(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: object, **kwargs: object) -> Tensor:
        return _become_view(self, name, args, kwargs)

    method.__name__ = method.__qualname__ = f"{name}_"
    return method


def _grow(x: Tensor, nbytes: int) -> None:
    """Sees to it that the storage has this many bytes. All its tensors follow it to new memory."""
    storage = x._storage
    sharing = [y for y in gc.get_referrers(storage) if isinstance(y, Tensor)]
    used = max((y._offset + y._meta.span()) * y.element_size() * bool(y.numel()) for y in sharing)
    if nbytes <= used or x.is_meta:
        return
    if storage.is_exposed():
        raise RuntimeError("this tensor shares its memory with another library, so it cannot grow")
    storage.before_write()
    memory = zeros(nbytes, dtype=uint8, device=x.device)
    memory[:used] = make_tensor(make_meta((used,), None, uint8, x.device), storage)
    submit_gpu_work()  # a GPU must be given the old address for that copy
    storage._address, storage.owner = memory._address(), memory._storage.owner
    for y in sharing:
        y._array = None


@op
def resize_(self: Tensor, *sizes: int | Sequence[int]) -> Tensor:
    """The tensor shows its memory in another shape. Memory that no tensor showed has zeros."""
    self._check_not_batched("resize_() moves a tensor's elements in memory")
    graph_break("resize_() changes a tensor's shape in place")
    meta = make_meta(new_shape(sizes), None, self.dtype, self.device)
    if meta.shape == self.shape:
        return self
    if self.requires_grad:
        raise RuntimeError("a tensor that requires grad cannot be resized")
    if meta.numel > self.numel() or not self.is_contiguous():
        _grow(self, (self._offset + meta.numel) * self.element_size())
    for other in _views_of(self):
        other._view = None
    self._meta, self._array, self._view, self._accumulator = meta, None, None, None
    counter_of(self).version += 1
    return self


def resize_as_(self: Tensor, the_template: Tensor) -> Tensor:
    return resize_(self, the_template.shape)
