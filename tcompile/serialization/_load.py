"""`load`: finds a file's format, checks its sizes, and reads the storages that its pickle names."""

from __future__ import annotations

import errno
import io
import os
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..capture.compile import disable
from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ir.layout import META, Device
from ..ops.convert import wrap
from ..ops.creation import empty
from . import _safetensors
from ._names import Unreadable
from ._unpickle import Fetch, Unpickler

MAX_EXPANSION = 100  # of a compressed archive; PyTorch itself writes none
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_PIECE = 1 << 24

Unpickle = Callable[[Any, Fetch], Any]
Place = Callable[[Callable[[], Any], DType, str, int], Tensor]


def _check_fits(nbytes: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > memory:
        raise Unreadable(
            f"it holds {nbytes:,} bytes, and this machine has {memory:,} of memory. mmap=True "
            "reads only what is used"
        )


def _read(file: Any, nbytes: int) -> Any:
    memory = np.empty(nbytes, np.uint8)
    view, done = memory.data, 0
    while done < nbytes:
        count = file.readinto(view[done : done + _PIECE])
        if not count:
            raise Unreadable("it is truncated")
        done += count
    return memory


class _Archive:
    def __init__(self, file: Any, size: int, mmap: bool) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise Unreadable("it is truncated or damaged: its zip directory is missing") from None
        self._file, self._size = file, size
        self._mapped = np.asarray(np.memmap(file, np.uint8, "c")) if mmap else None
        names = self._zip.namelist()
        pickles = sorted((name for name in names if name.endswith("/data.pkl")), key=len)
        if not pickles:
            raise Unreadable("it is a zip archive, but not a checkpoint: it has no data.pkl")
        folder = pickles[0].removesuffix("data.pkl")
        self._records = {
            n.removeprefix(folder): self._zip.getinfo(n) for n in names if n.startswith(folder)
        }
        if "constants.pkl" in self._records:
            raise Unreadable("it is a TorchScript program; save its state_dict with PyTorch")
        total = sum(info.file_size for info in self._records.values())
        if total > max(size * MAX_EXPANSION, 1 << 26):
            raise Unreadable(f"it has {size:,} bytes, and claims to hold {total:,}")
        if not mmap:
            _check_fits(total)
        if "byteorder" in self._records and bytes(self.read("byteorder")) != b"little":
            raise Unreadable("it was saved on a big-endian machine")

    def read(self, name: str, nbytes: int | None = None) -> Any:
        info = self._records.get(name)
        if info is None:
            raise Unreadable(f"its record {name:.80} is missing")
        if nbytes not in (None, info.file_size):
            raise Unreadable(
                f"its record {name} has {info.file_size:,} bytes, and claims {nbytes:,}"
            )
        if info.compress_type != zipfile.ZIP_STORED:
            with self._zip.open(info) as record:
                return _read(record, info.file_size)
        self._file.seek(info.header_offset + 26)  # to the lengths of the name and the extra field
        start = info.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))
        if start + info.file_size > self._size:
            raise Unreadable(f"it is truncated: its record {name} runs past the end")
        if self._mapped is not None and nbytes is not None and start % 8 == 0:
            return self._mapped[start : start + nbytes]
        self._file.seek(start)
        memory = _read(self._file, info.file_size)
        if info.CRC and zlib.crc32(memory) != info.CRC:  # PyTorch can be told to write none
            raise Unreadable(f"it is damaged: its record {name} fails its checksum")
        return memory


def _load_archive(archive: _Archive, unpickle: Unpickle, place: Place) -> Any:
    def fetch(key: str, dtype: DType, location: str, count: int) -> Tensor:
        return place(
            lambda: archive.read(f"data/{key}", count * dtype.itemsize), dtype, location, count
        )

    return unpickle(io.BytesIO(archive.read("data.pkl")), fetch)


def _load_legacy(file: Any, size: int, unpickle: Unpickle, place: Place) -> Any:
    """Read the format from before PyTorch 1.6.

    It has three pickles of headers, the object's, one of keys, and then the storages.
    """
    sizes: dict[str, int] = {}

    def measure(key: str, dtype: DType, location: str, count: int) -> Tensor:
        sizes[key] = count * dtype.itemsize
        return empty(count, dtype=dtype, device=META)

    for _ in range(3):
        unpickle(file, measure)
    beginning = file.tell()
    unpickle(file, measure)  # the storages can only be found once their sizes are known
    keys, starts = unpickle(file, measure), {}
    end = file.tell()
    for key in keys:
        starts[key], end = end + 8, end + 8 + sizes[key]  # each follows its length
    if end > size:
        raise Unreadable(f"it is truncated: it has {size:,} bytes, and needs {end:,}")
    _check_fits(sum(sizes.values()))

    def read(key: str) -> Any:
        back = file.tell()
        file.seek(starts[key])
        memory = _read(file, sizes[key])
        file.seek(back)
        return memory

    file.seek(beginning)
    result = unpickle(file, lambda key, *about: place(lambda: read(key), *about))
    file.seek(end)
    return result


def _placer(map_location: Any) -> Place:
    if isinstance(map_location, str):
        map_location = Device(map_location)
    if not (isinstance(map_location, Device | Mapping | None) or callable(map_location)):
        raise TypeError(f"map_location is a device, a dict or a function, not {map_location!r}")

    def place(read: Callable[[], Any], dtype: DType, location: str, count: int) -> Tensor:
        if map_location is META:
            return empty(count, dtype=dtype, device=META)
        storage = wrap(read().view(dtype.numpy))
        if isinstance(map_location, Mapping):
            location = str(map_location.get(location, location))
        elif isinstance(map_location, Device):
            location = str(map_location)
        elif map_location is not None and (moved := map_location(storage, location)) is not None:
            return moved
        try:
            return storage.to(location)
        except (RuntimeError, AssertionError) as error:
            raise Unreadable(
                f'its tensors cannot go to {location:.40} ({error}); pass map_location="cpu"'
            ) from None

    return place


def _load(file: Any, unpickle: Unpickle, place: Place, mmap: bool) -> Any:
    start = file.tell()
    head = file.read(64)
    size = file.seek(0, os.SEEK_END)
    file.seek(start)
    if head.startswith(b"PK\x03\x04"):
        return _load_archive(_Archive(file, size, mmap), unpickle, place)
    if mmap:
        raise Unreadable("mmap=True needs a checkpoint in the zip format")
    if head.startswith(pickle.PROTO) and _LEGACY_MAGIC in head:
        return _load_legacy(file, size, unpickle, place)
    if head[8:9] == b"{":
        _check_fits(size)
        return {
            name: place(x._numpy, x.dtype, "cpu", x.numel()).view(x.shape)
            for name, x in _safetensors.load(file.read()).items()
        }
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    raise Unreadable(
        f"it is not a checkpoint: it begins with {head[:16]!r}" if head else "it is empty"
    )


@disable
def load(
    f: Any,
    map_location: Any = None,
    pickle_module: object = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str = "utf-8",
) -> Any:
    """Read a checkpoint of tcompile's or PyTorch's, or safetensors, from a path or a binary file.

    No code from the file runs. `weights_only=False` also admits tcompile's own objects, and modules,
    dataclasses, named tuples and enums whose classes the program has imported.
    """
    if pickle_module not in (None, pickle):
        raise NotImplementedError("load takes no pickle_module, which could run code from the file")
    is_path = isinstance(f, str | bytes | os.PathLike)
    if not is_path and not (hasattr(f, "readinto") and f.seekable()):
        raise AttributeError(
            f"load reads a path, or a binary file that can seek; not this {type(f).__name__}"
        )
    if mmap and not is_path:
        raise ValueError("mmap=True needs a path")
    place = _placer(map_location)

    def unpickle(file: Any, fetch: Fetch) -> Any:
        return Unpickler(file, fetch, weights_only is not False, encoding).load()

    with open(f, "rb") if is_path else nullcontext(f) as file:
        name = getattr(file, "name", "the file")
        try:
            return _load(file, unpickle, place, bool(mmap))
        except Unreadable as reason:
            raise Unreadable(f"cannot load {name}: {reason}") from None
        except Exception as error:  # a damaged pickle can fail in any way
            is_ours = getattr(error, "errno", None) in (None, errno.EINVAL)  # a seek to nowhere
            if isinstance(error, ImportError) or not is_ours:
                raise
            raise Unreadable(
                f"cannot load {name}: it is truncated or damaged ({error!r:.200})"
            ) from error
