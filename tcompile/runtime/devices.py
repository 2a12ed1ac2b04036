"""Memory on any device, and copies between devices. CUDA's code is imported on first use."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ir.layout import CPU, Device
from . import memory
from .memory import Block, Buffer, bytes_at, size_class

if TYPE_CHECKING:
    from .cuda.device import Gpu
    from .cuda.inventory import Description
    from .cuda.pinned import PinnedBlock


@cache
def _cuda() -> Any:
    from .cuda import device as cuda_device

    return cuda_device


def gpu_of(device: Device) -> Gpu:
    """The GPU behind a device. If the machine has none, the error says what to do."""
    return _cuda().open_gpu(device.index)


def home_of(owner: object) -> Device:
    """Where the memory that this object owns lies."""
    gpu = getattr(owner, "gpu", None)
    return CPU if gpu is None else gpu.device


def allocate(device: Device, nbytes: int) -> Any:
    """A `Buffer` of the device's own class: a GPU's also has `gpu` and `use_on`."""
    return Block(size_class(nbytes)) if device is CPU else gpu_of(device).allocate(nbytes)


def copy(device: Device, address: int, source: Device, source_address: int, nbytes: int) -> None:
    """Copy bytes between devices, in the order of each GPU's current stream.

    The host's memory is ready on return.
    """
    if device is CPU and source is CPU:
        ctypes.memmove(address, source_address, nbytes)
    elif device is CPU:
        gpu_of(source).download(address, source_address, nbytes)
        gpu_of(source).error_words.raise_any()
    elif source is CPU:
        gpu_of(device).upload(address, source_address, nbytes)
    else:
        gpu_of(device).copy(address, gpu_of(source), source_address, nbytes)


def copied(
    device: Device,
    source: Device,
    address: int,
    nbytes: int,
    owner: Any = None,
    non_blocking: bool = False,
) -> Buffer:
    """New memory on `device`, with these bytes. `owner` learns that a stream reads them.

    With `non_blocking`, a copy from the host is ready only for the current stream.
    """
    block = allocate(device, nbytes)
    if source is CPU:
        wait_for_downloads(owner)
    if non_blocking and source is CPU and device is not CPU:
        gpu_of(device).stage_upload(block.address, address, nbytes)
    else:
        copy(device, block.address, source, address, nbytes)
    if source is not CPU and owner is not None:
        owner.use_on(owner.gpu.current.stream)
    return block


def pinned_block(owner: Any) -> PinnedBlock | None:
    """The page-locked memory that an array, or another owner, lies in."""
    while (inner := getattr(owner, "base", None)) is not None:
        owner = inner
    return owner if getattr(owner, "is_page_locked", False) else None


def wait_for_downloads(owner: object) -> None:
    """Wait for copies into this host memory, before it is read on its way to a GPU.

    PyTorch leaves that to the stream, so its users do not synchronise between a copy to page-locked
    memory and the copy back.
    """
    if (pinned := pinned_block(owner)) is not None:
        pinned.wait_until_filled()


def host_bytes(device: Device, address: int, nbytes: int) -> Any:
    """Bytes to read in NumPy: the host's memory itself, or a copy of a GPU's."""
    if device is CPU:
        return bytes_at(address, nbytes)
    array = np.empty(nbytes, np.uint8)
    copy(CPU, array.ctypes.data, device, address, nbytes)
    return array


def gpu_count() -> int:
    """The number of GPUs: 0 if there is no working driver, or no GPU that is new enough."""
    try:
        return _cuda().usable_count()
    except RuntimeError:
        return 0


def describe_gpu(index: int) -> Description:
    return _cuda().describe(index)


def is_usable_gpu(index: int) -> bool:
    try:
        return describe_gpu(index).capability >= _cuda().inventory.OLDEST
    except RuntimeError:
        return False


def opened_gpus() -> list[Gpu]:
    is_loaded = f"{__package__}.cuda.device" in sys.modules
    return list(_cuda().opened.values()) if is_loaded else []


def empty_cache() -> None:
    """Give the memory that is cached, and not in use, back to the system, on every device."""
    memory.empty_cache()
    for gpu in opened_gpus():
        gpu.empty_cache()
