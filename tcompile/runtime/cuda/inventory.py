"""Which GPUs the machine has, found without taking memory on any.

Once the driver has started, a forked process cannot use CUDA. So GPUs are counted through NVML,
NVIDIA's management library, where that can tell.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache
from typing import Any, NamedTuple

from . import driver as cu

OLDEST = (8, 0)  # the compute capability that generated kernels need


class Description(NamedTuple):
    """What the driver says of one GPU."""

    name: str
    capability: tuple[int, int]
    total_bytes: int
    shared_bytes: int  # the most that one block may ask for
    units: int
    l2_bytes: int


@cache
def describe(driver: cu.Driver, index: int) -> Description:
    count = driver.get("cuDeviceGetCount")
    if not 0 <= index < count:
        raise cu.CudaError(f"there is no GPU {index}: the driver sees {count}")
    device, name = driver.get("cuDeviceGet", index), ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), device)
    major, minor, *sizes = (
        driver.get("cuDeviceGetAttribute", attribute, device)
        for attribute in (
            cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            cu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            cu.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            cu.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        )
    )
    total_bytes = driver.get("cuDeviceTotalMem_v2", device)
    return Description(name.value.decode(), (major, minor), total_bytes, *sizes)


class Machine(NamedTuple):
    """What NVML knows. It sees every GPU, whatever CUDA_VISIBLE_DEVICES says."""

    capabilities: list[tuple[int, int]]
    cuda_version: int  # of the driver: 12040 for 12.4


def ask_nvml(library: Any) -> Machine | None:
    """The machine's GPUs as NVML describes them.

    It gives None if any call fails, as some do for a GPU that is split into instances.
    """
    if library.nvmlInit_v2():
        return None
    try:
        count, version, handle, major, minor = c_uint(), c_int(), c_void_p(), c_int(), c_int()
        if library.nvmlDeviceGetCount_v2(byref(count)):
            return None
        if library.nvmlSystemGetCudaDriverVersion(byref(version)):
            return None
        capabilities = []
        for index in range(count.value):
            if library.nvmlDeviceGetHandleByIndex_v2(index, byref(handle)):
                return None
            if library.nvmlDeviceGetCudaComputeCapability(handle, byref(major), byref(minor)):
                return None
            capabilities.append((major.value, minor.value))
        return Machine(capabilities, version.value)
    finally:
        library.nvmlShutdown()


@cache
def machine() -> Machine | None:
    try:
        return ask_nvml(ctypes.CDLL("libnvidia-ml.so.1"))
    except OSError:
        return None


def _visible(total: int) -> int | None:
    """How many of them CUDA_VISIBLE_DEVICES shows. None if it is more than distinct numbers."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return total
    entries = listed.split(",") if listed else []
    if len(set(entries)) < len(entries) or not all(
        e.removeprefix("-").isdecimal() for e in entries
    ):
        return None
    # The list ends at the first number that names no GPU.
    return next((n for n, e in enumerate(entries) if not 0 <= int(e) < total), len(entries))


def count_without_driver() -> int | None:
    """The visible GPUs, or 0 if all of the machine's are too old. None if only the driver can say."""
    found = machine()
    if found is None:
        return None
    is_usable = any(capability >= OLDEST for capability in found.capabilities)
    return _visible(len(found.capabilities)) if is_usable else 0


@cache
def count_by_driver(driver: cu.Driver) -> int:
    """The visible GPUs, or 0 if they are all too old."""
    count = driver.get("cuDeviceGetCount")
    return count if any(describe(driver, n).capability >= OLDEST for n in range(count)) else 0


def cuda_version() -> str:
    """The newest CUDA that the driver runs, such as "12.4"."""
    found = machine()
    number = cu.system_driver().get("cuDriverGetVersion") if found is None else found.cuda_version
    return f"{number // 1000}.{number % 1000 // 10}"
