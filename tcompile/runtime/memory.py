"""Host memory for compiled code. Freed blocks are reused: fresh pages cost more than most kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..ir.layout import Meta
from . import arena

ALIGNMENT = 64
# From here on a block comes from an arena; smaller ones wait in a pool for each size.
LARGE = 1 << 18
# Beyond this many bytes, the pools are emptied rather than grown. Sizes that keep changing would
# else each leave a step's worth of blocks behind.
MOST_IDLE = 256 << 20

Allocation = tuple[Any, ...]  # an address, and then whatever owns the memory there
_free: defaultdict[int, list[Allocation]] = defaultdict(list)
other_caches: list[Callable[[], None]] = []  # each empties a cache of host memory


class Buffer(Protocol):
    """Memory that lasts as long as this object does: the CPU's, a GPU's, or PyTorch's."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


Allocate = Callable[[int], Buffer]  # from a number of bytes


class Block:
    """Memory that returns to the pool when the last reference to it goes."""

    __slots__ = ("address", "nbytes", "_allocation", "_pool")
    is_own = True  # no other library can see the memory without holding the block

    def __init__(self, nbytes: int) -> None:
        """`nbytes` comes from `size_class`."""
        pool: list[Any] = _free[nbytes]
        try:
            allocation = pool.pop()
        except IndexError:
            allocation = _reserve(nbytes)
            pool = pool if nbytes < LARGE else arena.returned
        self.address = allocation[0]
        self.nbytes = nbytes
        self._allocation = allocation
        self._pool = pool

    def __del__(self) -> None:
        try:  # noqa: SIM105 - this runs for every buffer, and `suppress` is slow
            self._pool.append(self._allocation)
        except AttributeError:  # the allocation failed
            pass

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return _interface(self.address, self.nbytes)


def size_class(nbytes: int) -> int:
    """The size of the block for so many bytes: rounded up, so that nearby sizes share blocks.

    It adds at most a sixteenth, or what the alignment takes.
    """
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 5, 0))
    return max(-(-nbytes // step), 1) * step


def _reserve(nbytes: int) -> Allocation:
    if nbytes >= LARGE:
        return arena.reserve(nbytes)
    if sum(size * len(pool) for size, pool in list(_free.items())) > MOST_IDLE:
        _empty_pools()
    array = np.empty(nbytes + ALIGNMENT, np.uint8)
    return -(-array.ctypes.data // ALIGNMENT) * ALIGNMENT, array


def _empty_pools() -> None:
    for pool in list(_free.values()):
        pool.clear()


def empty_cache() -> None:
    """Give the memory that is cached, and not in use, back to the system."""
    _empty_pools()
    arena.release()
    for empty in other_caches:
        empty()


def _interface(address: int, nbytes: int) -> dict[str, Any]:
    return {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


class _Borrowed:
    """Shows raw memory to NumPy, and keeps its owner alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.__array_interface__ = _interface(address, nbytes)
        self.base = owner  # named as in NumPy, so that a chain of bases leads to the owner


def bytes_at(address: int, nbytes: int, owner: object = None) -> Any:
    """A NumPy view of raw memory, which keeps `owner` alive."""
    return np.asarray(_Borrowed(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


def array_at(address: int, meta: Meta, owner: object = None) -> Any:
    """A NumPy view of raw memory, with a tensor's dtype, shape and strides."""
    itemsize = meta.dtype.itemsize
    memory = bytes_at(address, meta.span() * itemsize, owner)
    return np.ndarray(meta.shape, meta.dtype.numpy, memory, 0, [s * itemsize for s in meta.strides])
