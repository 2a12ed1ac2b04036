"""`save`: a pickle that uses PyTorch's names, and each storage's bytes, in a zip archive."""

from __future__ import annotations

import io
import itertools
import os
import pickle
import struct
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..capture.compile import disable
from ..core.tensor import Tensor, make_tensor
from ..ir.dtypes import DType, uint8
from ..ir.layout import META, Device, Size, make_meta
from ..nn import Buffer, Parameter
from ..ops.complex import ComplexTensor
from ..ops.formats import layout, memory_format
from ..runtime.alias import TorchVersion
from ..runtime.atomic import replacing
from . import _safetensors
from ._names import STORAGE_CLASSES

ALIGNMENT = 64  # of each record in the file, so that it can be mapped into memory
_PIECE = 1 << 24


class _Name:
    """A name in PyTorch, which is written without importing it."""

    def __init__(self, module: str, name: str) -> None:
        self.opcode = pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def __call__(self, *args: object) -> None:
        raise NotImplementedError  # pickle wants a callable, and never calls it


class _Blank:
    """An integer that is filled in once every tensor has been seen."""

    position: int


class _Use(NamedTuple):
    tensor: Tensor
    offset: _Blank
    length: _Blank  # of the elements in the storage's record


class _StorageId(NamedTuple):
    fields: tuple[Any, ...]


_CLASSES = {
    Tensor: _Name("torch", "Tensor"),
    Parameter: _Name("torch.nn.parameter", "Parameter"),
    Size: _Name("torch", "Size"),
    Device: _Name("torch", "device"),
}


class _Pickler(pickle._Pickler):
    """The pickler in C can only name what it can import, so this is the one in Python."""

    def __init__(self, protocol: int) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, protocol)
        self.protocol = pickle.HIGHEST_PROTOCOL if protocol < 0 else protocol
        self.keys: dict[tuple[int, DType], str] = {}
        self.uses: dict[str, list[_Use]] = defaultdict(list)

    def pickled(self, obj: object) -> bytes:
        self.buffer.write(pickle.PROTO + bytes([self.protocol]))
        self.save(obj)  # `dump` would add frames, which move the blanks
        self.buffer.write(pickle.STOP)
        for uses in self.uses.values():
            start, end = _extent(uses)
            for tensor, offset, count in uses:
                self._fill(offset, tensor._offset - start if tensor.numel() else 0)
                self._fill(count, end - start)
        return self.buffer.getvalue()

    def _fill(self, blank: _Blank, value: int) -> None:
        self.buffer.seek(blank.position)
        self.buffer.write(value.to_bytes(8, "little"))

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        if isinstance(obj, DType | memory_format):
            obj = _Name("torch", obj.name)
        elif isinstance(obj, type):
            obj = _CLASSES.get(obj, obj)
        elif isinstance(obj, TorchVersion):
            obj = str(obj)
        if isinstance(obj, _Name):
            self.buffer.write(obj.opcode)
        elif isinstance(obj, _Blank):
            obj.position = self.buffer.tell() + 2
            self.buffer.write(pickle.LONG1 + b"\x08" + bytes(8))
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def persistent_id(self, obj: object) -> Any:
        return obj.fields if type(obj) is _StorageId else None

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Size):
            return Size, (tuple(obj),)
        if isinstance(obj, Device):
            return Device, (obj.type,) if obj.index is None else (obj.type, obj.index)
        if isinstance(obj, layout):
            return _Name("torch.serialization", "_get_layout"), (f"torch.{obj.name}",)
        if not isinstance(obj, Tensor):
            return NotImplemented
        if isinstance(obj, ComplexTensor):
            return self._plain(_as_stored(obj))
        if isinstance(obj, Parameter):
            parts: tuple[Any, ...] = obj.detach(), obj.requires_grad, OrderedDict()
            if vars(obj):
                return _Name("torch._utils", "_rebuild_parameter_with_state"), (*parts, vars(obj))
            return _Name("torch._utils", "_rebuild_parameter"), parts
        rebuild, arguments = self._plain(obj)
        if type(obj) is Tensor and not vars(obj):
            return rebuild, arguments
        cls, attributes = type(obj), vars(obj)
        if cls is Buffer:  # in PyTorch, a plain tensor with a mark
            cls, attributes = Tensor, attributes | {"_is_buffer": True}
        parts = rebuild, cls, arguments, attributes
        return _Name("torch._tensor", "_rebuild_from_type_v2"), parts

    def _plain(self, x: Tensor) -> tuple[_Name, tuple[Any, ...]]:
        shown = tuple(x.shape), x.stride(), x.requires_grad
        if x.device is META:
            return _Name("torch._utils", "_rebuild_meta_tensor_no_storage"), (x.dtype, *shown)
        key = self.keys.setdefault((id(x._storage), x.dtype), str(len(self.keys)))
        use = _Use(x, _Blank(), _Blank())
        self.uses[key].append(use)
        kind = _Name("torch", STORAGE_CLASSES[x.dtype])
        storage = _StorageId(("storage", kind, key, str(x.device), use.length))
        return _Name("torch._utils", "_rebuild_tensor_v2"), (
            storage,
            use.offset,
            *shown,
            OrderedDict(),
        )


def _as_stored(z: ComplexTensor) -> Tensor:
    """A copy, as a plain tensor of the complex dtype. Only its bytes may be read."""
    copied: Any = z.detach().clone()
    stored = make_tensor(copied._meta, copied._pairs._storage)
    stored._requires_grad = z.requires_grad
    return stored


def _extent(uses: list[_Use]) -> tuple[int, int]:
    """The elements of a storage, from the first that a saved tensor shows to the last."""
    tensors = [use.tensor for use in uses if use.tensor.numel()]
    start = min((x._offset for x in tensors), default=0)
    return start, max((x._offset + x._meta.span() for x in tensors), default=0)


def _records(obj: object, protocol: int) -> Iterator[tuple[str, Any]]:
    pickler = _Pickler(protocol)
    yield "data.pkl", pickler.pickled(obj)
    yield "byteorder", b"little"
    for key, uses in pickler.uses.items():
        (start, end), x = _extent(uses), uses[0].tensor
        size = x.dtype.itemsize
        meta = make_meta(((end - start) * size,), None, uint8, x.device)
        yield f"data/{key}", make_tensor(meta, x._storage, start * size).cpu()._numpy()
    yield "version", b"3\n"


class _Stream:
    """Counts from the archive's start and cannot seek, so any file object gets the same bytes."""

    def __init__(self, file: Any) -> None:
        self._file, self._written = file, 0

    def write(self, data: Any) -> int:
        left = memoryview(data)
        while left:  # a raw file may take only a part
            taken = self._file.write(left)
            left = left[len(left) if taken is None else taken :]
        self._written += len(data)
        return len(data)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        self._file.flush()


def _write(obj: object, file: Any, protocol: int) -> None:
    stream: Any = _Stream(file)
    records = _records(obj, protocol)
    first = next(records)  # what cannot be pickled fails before a byte is written
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in itertools.chain([first], records):
            info = zipfile.ZipInfo(f"archive/{name}")
            large = len(data) >= 1 << 30
            # The fixed header, the name, the padding's own header, and ZIP64's sizes.
            header = 30 + len(info.filename) + 4 + 20 * large
            padding = -(stream.tell() + header) % ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as record:
                for start in range(0, len(data), _PIECE):
                    record.write(memoryview(data)[start : start + _PIECE])


@disable
def save(
    obj: Any,
    f: Any,
    pickle_module: object = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write a checkpoint to a path or a binary file. At a path, an earlier one is safe until the end.

    A path that ends in `.safetensors` gets that format, which holds a dict of tensors.
    """
    if pickle_module is not pickle:
        raise NotImplementedError("save supports no pickle_module but the standard one")
    if not _use_new_zipfile_serialization:
        raise NotImplementedError(
            "save writes only the zip format, which PyTorch 1.6 and later read"
        )
    if pickle_protocol in (0, 1):
        raise ValueError("pickle_protocol must be at least 2")
    if not isinstance(f, str | bytes | os.PathLike):
        if not hasattr(f, "write"):
            raise AttributeError(
                f"save writes to a path or a binary file, not a {type(f).__name__}"
            )
        return _write(obj, f, pickle_protocol)
    if os.fsdecode(f).endswith(".safetensors"):
        return _safetensors.save_file(obj, f)
    with replacing(f) as path, open(path, "wb") as file:
        _write(obj, file, pickle_protocol)
