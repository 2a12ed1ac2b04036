"""`torch.accelerator`: the GPU under names that do not say whose it is. Here it is always CUDA."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .cuda import current_device as current_device_index
from .cuda import (
    current_stream,
    device_count,
    empty_cache,
    is_available,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)
from .cuda import device as device_index
from .cuda import set_device as set_device_index
from .ir.layout import Device
from .ops.missing import missing_names

__all__ = [
    "current_accelerator", "current_device_index", "current_stream", "device_count", "device_index",
    "empty_cache", "is_available", "max_memory_allocated", "max_memory_reserved",
    "memory_allocated", "memory_reserved", "memory_stats", "reset_peak_memory_stats",
    "set_device_index", "set_stream", "synchronize",
]  # fmt: skip


def current_accelerator(check_available: bool = False) -> Device | None:
    """The CUDA device, or None without a GPU.

    With `check_available`, the driver is started to see that it works.
    """
    return Device("cuda") if (is_available() if check_available else device_count()) else None


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
