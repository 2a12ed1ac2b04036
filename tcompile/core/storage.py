"""The memory behind tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ir.layout import Meta
from ..runtime.locks import COMPILING
from ..runtime.memory import array_at
from ..runtime.ownership import other_holders


class Promise(NamedTuple):
    """Stands for GPU memory that the running operator will fill: see `capture/eager_gpu.py`."""

    batch: Any
    slots: dict[tuple[Meta, int], int]  # of each view, by its metadata and offset


class Storage:
    """Shared by a tensor, its views and its detached aliases.

    `owner` keeps the memory alive: an array, or a block. It is None on the meta device, and while
    the values are pending. In a fake tensor's storage, it is the node of the current value.
    """

    __slots__ = ("owner", "version", "readers", "is_shared", "_address", "__weakref__")

    def __init__(self, owner: Any, address: int | None = None) -> None:
        self.owner = owner
        self.version = 0
        self.readers: list[weakref.ref[Any]] | None = None
        self.is_shared = False  # whether another library has been given the memory, or gave it
        self._address = address

    @property
    def storage(self) -> Storage:
        """A storage counts writes itself, and so serves wherever a `VersionCounter` does."""
        return self

    def address(self) -> int:
        if self._address is None:
            if type(self.owner) is Promise:
                self.owner.batch.run()
                return self.address()
            if self.owner is None:
                raise RuntimeError(
                    "this tensor has no values: it is on the meta device, or the compiled call "
                    "that was to compute it failed"
                )
            self._address = self.owner.ctypes.data
        return self._address

    def array(self, meta: Meta, offset: int) -> Any:
        if meta.device.type == "cuda":
            raise TypeError(
                f"can't convert {meta.device} device type tensor to numpy; copy it with cpu() first"
            )
        array = array_at(self.address() + offset * meta.dtype.itemsize, meta, self.owner)
        array.flags.writeable = self.is_writable()
        return array

    def is_writable(self) -> bool:
        return type(self.owner) is not np.ndarray or self.owner.flags.writeable

    def allocation(self) -> int:
        """Equal for storages that may overlap, as when one array is wrapped twice."""
        owner = self.owner
        while (inner := getattr(owner, "base", None)) is not None:
            owner = inner
        return id(self if owner is None else owner)

    def warn_of_writes(self, reader: Any) -> None:
        """Have `reader.keep_values_of(storage)` called before the next write."""
        if self.is_shared and self.is_exposed():  # a write through NumPy would give no warning
            reader.keep_values_of(self)
            return
        alive = [ref for ref in self.readers or () if ref() is not None]
        self.readers = [*alive, weakref.ref(reader)]

    def before_write(self) -> None:
        readers, self.readers = self.readers or (), None
        for ref in readers:
            if (reader := ref()) is not None:
                reader.keep_values_of(self)
        if not self.is_writable():
            raise RuntimeError("this tensor wraps a read-only NumPy array; clone() it to change it")

    def is_exposed(self) -> bool:
        """Whether NumPy code may hold the memory now, and so change it unseen."""
        if not self.is_shared:
            return False
        if type(self.owner) is not np.ndarray or self.owner.base is None:
            return True
        # After `from_numpy`, the owner is our own view of the user's array.
        array: Any = self.owner.base
        while isinstance(array, np.ndarray):
            if other_holders(array) > 1:  # beside the view that led here
                return True
            array = array.base
        return array is not None


class Arriving(Storage):
    """Host memory that a copy from a GPU is filling. Its first use waits for that."""

    __slots__ = ("_wait",)

    def __init__(self, owner: Any, wait: Callable[[], None]) -> None:
        super().__init__(owner)
        self._wait = wait

    def address(self) -> int:
        if self._address is None:
            self._wait()
        return super().address()


_OWNER = vars(Storage)["owner"]  # the slot that `Unread.owner` hides


class Unread(Storage):
    """A storage whose values are computed at the first use of its memory. Then it is a plain one."""

    __slots__ = ()

    @staticmethod
    def defer(storage: Storage, compute: Callable[[], Any]) -> None:
        """`compute` gives a block."""
        storage.owner, storage._address, storage.__class__ = compute, None, Unread

    @property
    def pending(self) -> Any:
        return _OWNER.__get__(self)

    @property
    def owner(self) -> Any:
        self.address()
        return self.owner

    def address(self) -> int:
        with COMPILING:
            if type(self) is Unread:
                block = self.pending()
                _OWNER.__set__(self, block)
                self._address = block.address
                self.__class__ = Storage  # type: ignore[assignment]
        return self.address()


class VersionCounter:
    """Counts the writes through some of a storage's tensors apart, as for `.data` and its views."""

    __slots__ = ("storage", "version")

    def __init__(self, storage: Storage, version: int = 0) -> None:
        self.storage, self.version = storage, version


Versioned = Storage | VersionCounter
