"""Host memory for compiled code. Freed blocks are reused: fresh pages cost more than most kernels."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections import defaultdict
from typing import Any

import numpy as np

from ..ir.layout import Meta

ALIGNMENT = 64
LARGE = 1 << 18  # from here on a block is mapped on its own, so that freeing it really frees it
_HUGE_PAGE = 2 << 20
_SLACK = 64 << 20

Region = tuple[int, Any]  # an address, and the object that owns the memory there
_free: defaultdict[int, list[Region]] = defaultdict(list)
_stagger = itertools.count()
_busiest = 0  # the most bytes that were in use at any miss
_reserved = 0


class Block:
    """Memory that returns to the pool when the last reference to it goes."""

    __slots__ = ("address", "nbytes", "_region", "_pool")
    is_own = True  # no other library can see the memory without holding the block

    def __init__(self, nbytes: int) -> None:
        """`nbytes` comes from `size_class`."""
        pool = _free[nbytes]
        try:
            region = pool.pop()
        except IndexError:
            region = _reserve(nbytes)
        self.address = region[0]
        self.nbytes = nbytes
        self._region = region
        self._pool = pool

    def __del__(self) -> None:
        try:  # noqa: SIM105 - this runs for every buffer, and `suppress` is slow
            self._pool.append(self._region)
        except AttributeError:  # the allocation failed
            pass

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return _interface(self.address, self.nbytes)


def size_class(nbytes: int) -> int:
    """Rounded up by at most a sixteenth, so that nearby sizes share blocks."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 5, 0))
    return max(-(-nbytes // step), 1) * step


def _reserve(nbytes: int) -> Region:
    global _busiest, _reserved
    if nbytes < LARGE:
        array = np.empty(nbytes + ALIGNMENT, np.uint8)
        return -(-array.ctypes.data // ALIGNMENT) * ALIGNMENT, array
    idle = sum(size * len(pool) for size, pool in list(_free.items()) if size >= LARGE)
    _busiest = max(_busiest, _reserved - idle + nbytes)
    if _reserved + nbytes > 2 * _busiest + _SLACK:  # sizes keep changing; the old ones are dead
        _release()
    huge = nbytes >= 2 * _HUGE_PAGE
    boundary = _HUGE_PAGE if huge else mmap.PAGESIZE
    try:
        mapping = mmap.mmap(-1, nbytes + boundary + mmap.PAGESIZE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"tcompile cannot allocate {nbytes:,} bytes") from error
    base = np.frombuffer(mapping, np.uint8).ctypes.data
    start = -base % boundary
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # Linux only, and only advice
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // _HUGE_PAGE * _HUGE_PAGE)
    _reserved += nbytes
    # Buffers that begin at the same place in a page would compete for the same cache sets.
    return base + start + next(_stagger) * 9 * ALIGNMENT % 4096, mapping


def _release() -> None:
    global _reserved
    for size, pool in list(_free.items()):
        _reserved -= size * len(pool) * (size >= LARGE)
        pool.clear()


def empty_cache() -> None:
    """Give the memory that is cached, and not in use, back to the system."""
    global _busiest
    _release()
    _busiest = 0


def _interface(address: int, nbytes: int) -> dict[str, Any]:
    return {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


class _Borrowed:
    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.__array_interface__ = _interface(address, nbytes)
        self.base = owner  # named as in NumPy, so that a chain of bases leads to the owner


def bytes_at(address: int, nbytes: int, owner: Any = None) -> Any:
    """A NumPy view of raw memory, which keeps `owner` alive."""
    return np.asarray(_Borrowed(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


def array_at(address: int, meta: Meta, owner: Any = None) -> Any:
    """The same, with a tensor's dtype, shape and strides."""
    itemsize = meta.dtype.itemsize
    memory = bytes_at(address, meta.span() * itemsize, owner)
    return np.ndarray(meta.shape, meta.dtype.numpy, memory, 0, [s * itemsize for s in meta.strides])
