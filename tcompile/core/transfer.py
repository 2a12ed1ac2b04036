"""Copies of real tensors' values between the host and GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..ir.layout import CPU, Device, Meta, make_meta
from ..runtime import devices
from ..runtime.memory import Buffer, array_at, bytes_at
from .state import state
from .storage import DownloadingStorage, Storage
from .tensor import Tensor, make_tensor

if TYPE_CHECKING:
    from ..runtime.cuda.device import Event
    from ..runtime.cuda.pinned import PinnedBlock


def submit_gpu_work() -> None:
    """Submit what the running operator has asked of a GPU so far."""
    if state.gpu_work is not None:
        state.gpu_work.run()


def copy_to(x: Tensor, device: Device) -> Tensor:
    """A copy on the device, with the same strides and no history."""
    submit_gpu_work()
    meta, address = x._meta, x._address()
    nbytes = meta.span_bytes()
    there = make_meta(meta.shape, meta.strides, meta.dtype, device)
    if device is CPU:  # not from the pool, which would keep a whole checkpoint's memory
        array = np.empty(nbytes, np.uint8)
        devices.copy(CPU, array.ctypes.data, meta.device, address, nbytes)
        return make_tensor(there, Storage(array))
    block = devices.copied(device, meta.device, address, nbytes, x._storage.owner)
    return make_tensor(there, Storage(block, block.address))


def start_copy_to(x: Tensor, device: Device) -> Tensor:
    """As `copy_to`, but the host does not wait for a copy between it and a GPU."""
    submit_gpu_work()
    meta, address, owner = x._meta, x._address(), x._storage.owner
    nbytes = meta.span_bytes()
    there = make_meta(meta.shape, meta.strides, meta.dtype, device)
    if not nbytes or (device is CPU) == (meta.device is CPU):
        return copy_to(x, device)
    if device is CPU:
        block = x._storage.gpu_block.gpu.pinned.allocate(nbytes)
        event = start_download(block, block.address, x)
        return make_tensor(
            there, DownloadingStorage(bytes_at(block.address, nbytes, block), event.wait)
        )
    if (pinned := devices.pinned_block(owner)) is None:
        target = devices.copied(device, CPU, address, nbytes, non_blocking=True)
    else:
        target = devices.allocate(device, nbytes)
        target.gpu.start_upload(target.address, address, nbytes)
        pinned.copied_on(target.gpu)
    return make_tensor(there, Storage(target, target.address))


def start_download(block: PinnedBlock, address: int, x: Tensor) -> Event:
    """Copy a GPU tensor's memory to an address in the block. It has arrived after the event."""
    submit_gpu_work()
    source, owner = x._address(), x._storage.gpu_block
    owner.gpu.start_download(address, source, x._meta.span_bytes())
    owner.use_on(owner.gpu.current.stream)
    event = block.copied_on(owner.gpu)
    block.is_filling = True
    return event


def on_host(x: Tensor) -> np.ndarray:
    """An array to read: over the tensor's own memory, or over a copy of a GPU's."""
    return (copy_to(x, CPU) if x._meta.device.type == "cuda" else x)._numpy()


def laid_out(x: Tensor, meta: Meta) -> Buffer:
    """New memory on the device of `x`, with its values in the strides of `meta`."""
    nbytes = meta.span_bytes()
    block = devices.allocate(CPU, nbytes)
    array_at(block.address, meta)[...] = on_host(x)
    return block if x.device is CPU else devices.copied(x.device, CPU, block.address, nbytes)
