"""Copies of real tensors' values between the host and GPUs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir.layout import CPU, Device, Meta, make_meta
from ..runtime import devices
from ..runtime.memory import array_at
from .state import state
from .storage import Storage
from .tensor import Tensor, make_tensor


def finish_batch() -> None:
    """Submit what the running operator has asked of a GPU so far."""
    if state.batch is not None:
        state.batch.run()


def moved(x: Tensor, device: Device) -> Tensor:
    """A copy with the same strides, and no history."""
    finish_batch()
    meta, address = x._meta, x._address()
    nbytes = meta.span() * meta.dtype.itemsize
    there = make_meta(meta.shape, meta.strides, meta.dtype, device)
    if device is CPU:  # not from the pool, which would keep a whole checkpoint's memory
        array = np.empty(nbytes, np.uint8)
        devices.copy(CPU, array.ctypes.data, meta.device, address, nbytes)
        return make_tensor(there, Storage(array))
    block = devices.copied(device, meta.device, address, nbytes, x._storage.owner)
    return make_tensor(there, Storage(block, block.address))


def on_host(x: Tensor) -> Any:
    """An array to read: over the tensor's own memory, or over a copy of a GPU's."""
    return (moved(x, CPU) if x._meta.device.type == "cuda" else x)._numpy()


def laid_out(x: Tensor, meta: Meta) -> Any:
    """New memory, beside `x`, that has its values with the strides of `meta`."""
    nbytes = meta.span() * meta.dtype.itemsize
    block = devices.allocate(CPU, nbytes)
    array_at(block.address, meta)[...] = on_host(x)
    return block if x.device is CPU else devices.copied(x.device, CPU, block.address, nbytes)
