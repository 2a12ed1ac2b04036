"""Carries batches between processes: small things through a socket, large arrays in shared memory.

That memory is a file without a name, whose descriptor is sent. The system frees it when nothing
maps it any more, however the processes end.
"""

from __future__ import annotations

import ctypes
import errno
import io
import mmap
import os
import pickle
import socket
import struct
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import IO, Any

import numpy as np

from ...core.storage import Storage
from ...core.tensor import Tensor, make_tensor
from ...ir.dtypes import DType
from ...ir.layout import CPU, Shape, make_meta
from ...ops.convert import make_subclass
from ...runtime.memory import bytes_at

LARGE = 256 * 1024  # the bytes from which an array is shared
# A message is its large arrays, and then its pickle. Before each stands its size, and a count: for
# the pickle, how many of the arrays before it are its own, since a message may be given up halfway.
_HEADER, _ARRAY = struct.Struct("qq"), -1


class Channel:
    """One end of a `socketpair`. One thread may send while another receives."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        _channels.add(self)

    def send(self, value: Any) -> None:
        """Send a value. If it cannot be pickled, the channel stays usable."""
        count, pickled = 0, io.BytesIO()

        def keeps_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            nonlocal count
            data = buffer.raw()
            if data.nbytes >= LARGE:
                self._share(data)
                count += 1
            return data.nbytes < LARGE

        _Pickler(pickled, protocol=5, buffer_callback=keeps_in_pickle).dump(value)
        self._socket.sendall(_HEADER.pack(pickled.tell(), count) + pickled.getbuffer())

    def _share(self, data: memoryview) -> None:
        with _nameless_file() as file:
            file.write(data)
            file.flush()
            socket.send_fds(self._socket, [_HEADER.pack(data.nbytes, _ARRAY)], [file.fileno()])

    def receive(self) -> Any:
        """Raises `ConnectionError` once either end has hung up. Any other error spoils one message."""
        arrays, problem = [], None
        while True:
            header, files, *_ = socket.recv_fds(self._socket, _HEADER.size, 1)
            size, count = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
            if count != _ARRAY:
                break
            try:
                arrays.append(_mapped(files, size))
            except OSError as error:
                problem = error
        pickled = self._read(size)
        if problem is not None:
            raise problem
        return pickle.loads(pickled, buffers=arrays[len(arrays) - count :])

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest)
            if count == 0:
                raise ConnectionResetError("the other process has hung up")
            rest = rest[count:]
        return data

    def hang_up(self) -> None:
        """End the connection. Unlike `close`, it wakes the threads that wait at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def _close_all() -> None:
    """Close all channels in a forked child, whose copies would hide their owners' deaths."""
    for channel in _channels:
        channel.close()


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_all)


# Tensors


class _Pickler(pickle.Pickler):
    """A tensor's own way of being pickled would copy its memory on arrival, and may lose its strides."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if not value.is_leaf:
            raise RuntimeError("a tensor's history cannot go to another process; detach() it")
        if value.device is not CPU:
            return NotImplemented
        dense = value if value._meta.is_dense() else value.detach().clone()
        data = pickle.PickleBuffer(bytes_at(dense._address(), dense.nbytes, dense))
        layout = dense._meta.shape, dense._meta.strides, dense.dtype
        return _rebuilt, (type(value), data, *layout, value.requires_grad), vars(value) or None


def _rebuilt(
    cls: type[Tensor], data: Any, shape: Shape, strides: Shape, dtype: DType, requires_grad: bool
) -> Tensor:
    storage = Storage(np.frombuffer(data, np.uint8))
    plain = make_tensor(make_meta(shape, strides, dtype, CPU), storage)
    return make_subclass(cls, plain, requires_grad)


# Shared memory. Python's `mmap` keeps a descriptor open, so a list of batches would use them all up.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        return open(os.memfd_create("tcompile-batch"), "wb")
    return tempfile.TemporaryFile()


class _Mapping:
    def __init__(self, file: int, size: int) -> None:
        # Private, so that a worker that is forked later cannot write to a batch of its parent.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, file, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), f"a batch's {size:,} bytes cannot be mapped")
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False


def _mapped(files: list[int], size: int) -> Any:
    """The bytes of the file that came with a header, which is then closed."""
    if not files:
        raise OSError(errno.EMFILE, "this process has too many open files to receive a batch")
    try:
        mapping = _Mapping(files[0], size)
    finally:
        os.close(files[0])
    return bytes_at(mapping.address, size, mapping)
