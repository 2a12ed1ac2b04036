"""Shapes, strides, devices, and the interned record of a tensor's metadata."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from .dtypes import DType
from .sym import SymInt, hint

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
        device.index = None if kind != "cuda" else int(number) if colon else index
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


class Meta:
    """All that is known of a tensor but its values. Build one with `make_meta`."""

    __slots__ = ("shape", "size", "strides", "dtype", "device", "numel", "__weakref__")

    def __init__(self, shape: Shape, strides: Shape, dtype: DType, device: Device) -> None:
        if len(shape) > MAX_RANK:
            raise RuntimeError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
        self.shape = shape
        self.size = Size(shape)
        self.strides = strides
        self.dtype = dtype
        self.device = device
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

    def __repr__(self) -> str:
        return f"{self.dtype.short}{list(self.shape)}"


_INTERNED: WeakValueDictionary[tuple[Any, ...], Meta] = WeakValueDictionary()


def make_meta(shape: Sequence[int], strides: Shape | None, dtype: DType, device: Device) -> Meta:
    """Equal static metadata is one object, so that a guard on a tensor costs one `is`."""
    shape = tuple(shape)
    if strides is None:
        strides = contiguous_strides(shape)
    if SymInt in map(type, shape + strides):
        return Meta(shape, strides, dtype, device)
    key = shape, strides, dtype, device
    return _INTERNED.get(key) or _INTERNED.setdefault(key, Meta(*key))


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in shape[::-1]:
        strides.append(step)
        if type(size) is SymInt or size > 1:
            step = step * size
    return tuple(strides[::-1])


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False if each dimension steps over all that those with smaller strides reach."""
    reach = 0
    for stride, size in sorted(pair for pair in zip(strides, shape) if pair[1] > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(
        size == 1 or stride == wanted
        for size, stride, wanted in zip(shape, strides, contiguous_strides(shape))
    )


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def permuted(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple([values[dim] for dim in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Dense strides, with the dimensions lying in memory in the given order."""
    return permuted(contiguous_strides(permuted(shape, order)), inverse(order))


def strides_like(shape: Shape, order: Sequence[int], source: Meta) -> Shape:
    """`strides_in_order`, but a batch of one image has a small stride if its source's has.

    That stride moves no element, but PyTorch judges by it whether an image is channels-last.
    """
    strides = strides_in_order(shape, order)
    if len(shape) == len(source.shape) >= 4 and hint(shape[0]) == 1:
        is_inner = 0 < hint(source.strides[0]) < max(map(hint, source.strides))
        if is_inner:
            return (min(strides[1:], key=hint), *strides[1:])
    return strides


def memory_order(shape: Shape, operands: Sequence[Meta]) -> tuple[int, ...]:
    """The order in memory, outermost first, of the dimensions of a pointwise result.

    As in PyTorch, the first operand that has an opinion on two dimensions decides between them.
    """
    rank = len(shape)
    opinions = [
        [0] * (rank - len(meta.shape))
        + [0 if hint(n) == 1 else hint(s) for n, s in zip(meta.shape, meta.strides)]
        for meta in operands
    ]
    # Opinions may conflict, so this is PyTorch's very sort: by insertion, from the innermost out.
    order = list(range(rank))
    for start in reversed(range(rank - 1)):
        moving = start
        for place in range(start + 1, rank):
            pairs = ((strides[order[moving]], strides[order[place]]) for strides in opinions)
            verdict = next((a - b for a, b in pairs if a and b and a != b), 0)
            if verdict > 0:
                break
            if verdict < 0:
                order[place], order[moving] = order[moving], order[place]
                moving = place
    return tuple(order)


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
