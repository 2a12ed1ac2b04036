"""Shapes, strides, devices, and the interned record of a tensor's metadata."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from .dtypes import DType
from .sym import SymInt, hint, same_shape

Shape = tuple[int, ...]  # inside the compiler, any of these may be a SymInt
MAX_RANK = 32


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Size:
        return Size(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return f"tcompile.Size({list(self)})"


class Device:
    """Where a tensor lives: "cpu", "cuda[:N]" or "meta". Equal devices are one object."""

    __slots__ = ("type", "index")
    type: str
    index: int | None

    def __new__(cls, type: str | Device, index: int | None = None) -> Device:
        if isinstance(type, Device):
            return type
        kind, colon, number = str(type).partition(":")
        if kind not in ("cpu", "cuda", "meta") or (colon and not number.isdigit()):
            raise RuntimeError(f'unknown device {type!r}: expected "cpu", "cuda[:N]" or "meta"')
        device = object.__new__(cls)
        device.type = kind
        if kind != "cuda":
            device.index = None
        else:
            device.index = int(number) if colon else index
        return _DEVICES.setdefault(str(device), device)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)


_DEVICES: dict[str, Device] = {}
CPU, META = Device("cpu"), Device("meta")


class Level(int):
    """Tells one call of `vmap` or `jvp` from the others. Unlike an int, it never becomes a symbol."""

    __slots__ = ()


class BatchDim(NamedTuple):
    """A dimension that a `vmap` hides from the function that it calls."""

    level: Level
    size: int
    stride: int


Batch = tuple[BatchDim, ...]  # in the order of their levels


class Meta:
    """All that is known of a tensor but its values. Build one with `make_meta`.

    With a `batch`, the rest describes one sample: see `core/batching.py`.
    """

    __slots__ = ("shape", "size", "strides", "dtype", "device", "batch", "numel", "__weakref__")

    def __init__(
        self, shape: Shape, strides: Shape, dtype: DType, device: Device, batch: Batch = ()
    ) -> None:
        if len(shape) > MAX_RANK:
            raise RuntimeError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
        self.shape = shape
        self.size = Size(shape)
        self.strides = strides
        self.dtype = dtype
        self.device = device
        self.batch = batch
        self.numel = math.prod(shape)
        if type(self.numel) is int and self.numel >= 2**63:
            raise RuntimeError(f"a tensor of shape {list(shape)} has 2^63 elements or more")

    def is_contiguous(self) -> bool:
        return is_contiguous(self.shape, self.strides)

    def lies_in_order(self, order: Sequence[int]) -> bool:
        """Whether it is contiguous once its dimensions are permuted so."""
        return is_contiguous(permuted(self.shape, order), permuted(self.strides, order))

    def is_dense(self) -> bool:
        """Whether the elements fill one range of memory, each in a place of its own."""
        return self.lies_in_order(memory_order(self.shape, [self]))

    def span(self) -> int:
        """The number of elements from the first in memory to the last."""
        if self.numel == 0:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    def span_bytes(self) -> int:
        return self.span() * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype.short}{list(self.shape)}"


_INTERNED: WeakValueDictionary[tuple[Any, ...], Meta] = WeakValueDictionary()


def make_meta(
    shape: Sequence[int], strides: Shape | None, dtype: DType, device: Device, batch: Batch = ()
) -> Meta:
    """The metadata with these fields.

    Equal static metadata is one object, so that a guard on a tensor costs one `is`.
    """
    shape = tuple(shape)
    if strides is None:
        strides = contiguous_strides(shape)
    if SymInt in map(type, sum(batch, shape + strides) if batch else shape + strides):
        return Meta(shape, strides, dtype, device, batch)
    key = shape, strides, dtype, device, batch
    return _INTERNED.get(key) or _INTERNED.setdefault(key, Meta(*key))


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in shape[::-1]:
        strides.append(step)
        if type(size) is SymInt or size > 1:
            step = step * size
    return tuple(strides[::-1])


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """Whether two of the elements might be at one address.

    False if each dimension steps over all that those with smaller strides reach.
    """
    reach = 0
    for stride, size in sorted(pair for pair in zip(strides, shape) if pair[1] > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether the strides are row-major.

    It works from the innermost dimension out, so that a stride that equals a product by chance costs
    no guard.
    """
    dims = zip(shape[::-1], strides[::-1], contiguous_strides(shape)[::-1])
    return 0 in shape or all(size == 1 or stride == wanted for size, stride, wanted in dims)


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def permuted(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple([values[dim] for dim in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Dense strides, with the dimensions lying in memory in the given order."""
    return permuted(contiguous_strides(permuted(shape, order)), inverse(order))


def channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def _sorted_dims(shape: Shape, opinions: Sequence[Sequence[int]]) -> Shape:
    """The dimensions, outermost first. The first strides that tell two of them apart decide.

    Opinions may conflict, so this is PyTorch's very sort: by insertion, from the innermost out.
    """

    def lies_outside(dim: int, other: int) -> bool | None:
        for strides in opinions:
            if strides[dim] == 0 or strides[other] == 0:
                continue
            if strides[dim] != strides[other]:
                return strides[dim] > strides[other]
            if shape[dim] < shape[other]:
                return False
        return None

    order = list(range(len(shape)))
    for start in reversed(range(len(shape) - 1)):
        moving = start
        for place in range(start + 1, len(shape)):
            verdict = lies_outside(order[moving], order[place])
            if verdict:
                break
            if verdict is not None:
                order[place], order[moving] = order[moving], order[place]
                moving = place
    return tuple(order)


def memory_order(shape: Shape, operands: Sequence[Meta]) -> Shape:
    """The order, outermost first, in which loops over these operands follow memory.

    It goes by the symbols' present values, so it is for choices that are right either way.
    """
    opinions = [
        [0] * (len(shape) - len(meta.shape))
        + [0 if hint(n) == 1 else hint(s) for n, s in zip(meta.shape, meta.strides)]
        for meta in operands
    ]
    return _sorted_dims(tuple(map(hint, shape)), opinions)


def result_order(shape: Shape, operands: Sequence[Meta]) -> Shape:
    """The order in memory, outermost first, that PyTorch gives a result that follows its operands.

    Unless it is broadcast, a dimension of size 1 has a say too. What depends on symbols is guarded.
    """
    if all(same_shape(meta.strides, contiguous_strides(meta.shape)) for meta in operands):
        return tuple(range(len(shape)))
    opinions = []
    for meta in operands:
        new = len(shape) - len(meta.shape)
        dims = zip(meta.shape, meta.strides, shape[new:])
        opinions.append([0] * new + [0 if n == 1 and full != 1 else s for n, s, full in dims])
    return _sorted_dims(shape, opinions)


def pointwise_order(shape: Shape, operands: Sequence[Meta | None]) -> Shape:
    """The order in memory of a pointwise result. An operand that is None is a number.

    It is `result_order`, except that operands of one shape and memory format give that format.
    """
    tensors = [meta for meta in operands if meta is not None]
    rank = len(shape)
    are_alike = len(tensors) == len(operands) and all(len(meta.shape) == rank for meta in tensors)
    # Without a size of 1 the sort says the same, and needs fewer guards.
    if are_alike and 1 in shape and all(meta.shape == shape for meta in tensors):
        if all(meta.is_contiguous() for meta in tensors):
            return tuple(range(rank))
        if rank == 4 and all(meta.lies_in_order(channels_last_order(4)) for meta in tensors):
            return channels_last_order(4)
    return result_order(shape, tensors)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if result[dim] is size or size == 1:
                continue
            if result[dim] == 1:
                result[dim] = size
            elif result[dim] != size:
                listed = " and ".join(str(list(s)) for s in shapes)
                raise RuntimeError(f"shapes {listed} do not broadcast: dimension {dim} differs")
    return tuple(result)


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Strides that show the same memory in the target shape, or None if that takes a copy."""
    if is_contiguous(shape, strides):
        return contiguous_strides(target)
    runs: list[list[int]] = []  # [elements, stride] of each evenly spaced run, innermost first
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    result, run, taken = [], 0, 1
    for size in reversed(target):
        if size != 1 and taken == runs[run][0]:
            run, taken = run + 1, 1
        result.append(runs[run][1] * taken)
        taken = taken * size
        if taken > runs[run][0]:
            return None
    return tuple(reversed(result))
