"""The memory behind tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ..ir.graph import Node
from ..ir.layout import Meta
from ..runtime.locks import COMPILING
from ..runtime.memory import Buffer, array_at
from ..runtime.ownership import OWN, references

if TYPE_CHECKING:
    from ..capture.eager_gpu import GpuWork
    from ..runtime.cuda.memory import DeviceBlock, ForeignBlock


class Promise(NamedTuple):
    """Stands for GPU memory that the running operator will fill: see `capture/eager_gpu.py`."""

    work: GpuWork
    slots: dict[tuple[Meta, int], int]  # of each view, by its metadata and offset


class Reader(Protocol):
    """Needs a storage's present values later, and copies them only if they are about to change."""

    def keep_values_of(self, storage: Storage) -> None: ...


Owner = np.ndarray | Buffer | Promise | Node | None


class Storage:
    """The memory that a tensor shares with its views and its detached aliases.

    Its `owner` is one of these:

        an array or a Buffer  keeps the memory alive
        a Promise             while a GPU operator has yet to submit its work
        a graph's Node        in a fake tensor's storage: its current value
        None                  on the meta device, and while the values wait for a tape
    """

    __slots__ = ("owner", "version", "readers", "is_shared", "_address", "__weakref__")

    def __init__(self, owner: Owner, address: int | None = None) -> None:
        self.owner = owner
        self.version = 0  # counts writes, so that autograd notices a saved tensor's change
        self.readers: list[weakref.ref[Reader]] | None = None
        self.is_shared = False  # whether another library has been given the memory, or gave it
        self._address = address

    @property
    def storage(self) -> Storage:
        """A storage counts writes itself, and so serves wherever a `VersionCounter` does."""
        return self

    @property
    def is_fake(self) -> bool:
        return isinstance(self.owner, Node)

    @property
    def node(self) -> Node:
        """The owner of a fake tensor's storage."""
        assert isinstance(self.owner, Node)
        return self.owner

    @property
    def gpu_block(self) -> DeviceBlock | ForeignBlock:
        """The owner of a GPU tensor's storage, once it has an address."""
        return self.owner  # type: ignore[return-value]

    def address(self) -> int:
        if self._address is None:
            if type(self.owner) is Promise:
                self.owner.work.run()
                return self.address()
            if not isinstance(self.owner, np.ndarray):  # a block comes with its address
                raise RuntimeError(
                    "this tensor has no values: it is on the meta device, or the compiled call "
                    "that was to compute it failed"
                )
            self._address = self.owner.ctypes.data
        return self._address

    def array(self, meta: Meta, offset: int) -> np.ndarray:
        """A NumPy view of the memory, from the element at `offset`."""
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

    def add_reader(self, reader: Reader) -> None:
        """Have `reader.keep_values_of(storage)` called before the next write."""
        if self.is_shared and self.is_exposed():  # a write through NumPy would give no warning
            reader.keep_values_of(self)
            return
        alive = [ref for ref in self.readers or () if ref() is not None]
        self.readers = [*alive, weakref.ref(reader)]

    def before_write(self) -> None:
        """Let the readers copy the values. Raises if the memory is read-only."""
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
        array: object = self.owner.base
        while isinstance(array, np.ndarray):
            if references(array) - OWN > 1:  # beside the view that led here
                return True
            array = array.base
        return array is not None


class DownloadingStorage(Storage):
    """Host memory that a copy from a GPU is filling. Its first use waits for that."""

    __slots__ = ("_wait",)

    def __init__(self, owner: np.ndarray, wait: Callable[[], None]) -> None:
        super().__init__(owner)
        self._wait = wait

    def address(self) -> int:
        if self._address is None:
            self._wait()
        return super().address()


_OWNER = vars(Storage)["owner"]  # the slot that `LazyStorage.owner` hides


class LazyStorage(Storage):
    """A storage whose values are computed at the first use of its memory. Then it is a plain one."""

    __slots__ = ()

    @staticmethod
    def defer(storage: Storage, compute: Callable[[], Buffer]) -> None:
        """Turn a plain storage into an unread one."""
        _OWNER.__set__(storage, compute)
        storage._address, storage.__class__ = None, LazyStorage

    @property
    def pending(self) -> Callable[[], Buffer]:
        return _OWNER.__get__(self)

    @property
    def owner(self) -> Owner:  # type: ignore[override]
        self.address()
        return self.owner

    def address(self) -> int:
        with COMPILING:
            if type(self) is LazyStorage:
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
