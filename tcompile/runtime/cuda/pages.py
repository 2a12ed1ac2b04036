"""A long run of a GPU's addresses, behind which memory is mapped a page at a time."""

from __future__ import annotations

from contextlib import suppress
from ctypes import byref
from typing import TYPE_CHECKING

from . import driver as cu

if TYPE_CHECKING:
    from .device import Gpu


def _properties(gpu: Gpu) -> cu.AllocationProperties:
    return cu.AllocationProperties(
        type=cu.CU_MEM_ALLOCATION_TYPE_PINNED,
        location=cu.Location(cu.CU_MEM_LOCATION_TYPE_DEVICE, gpu.ordinal),
    )


def smallest_page(gpu: Gpu) -> int:
    """The smallest page that the GPU can map, in bytes: 2 MB on today's GPUs."""
    can_map = cu.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    if not gpu.get("cuDeviceGetAttribute", can_map, gpu.ordinal):
        raise cu.CudaError(
            f"{gpu.name} lacks CUDA's virtual memory management, which tcompile's allocator needs. "
            "On a virtual GPU, turn unified memory on; or use torch.compile(backend='tcompile'), "
            "which takes its memory from PyTorch."
        )
    minimum = cu.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return gpu.get("cuMemGetAllocationGranularity", byref(_properties(gpu)), minimum)


class Pages:
    """A reserved range of a GPU's addresses, and which of its pages have memory behind them."""

    def __init__(self, gpu: Gpu, page_bytes: int) -> None:
        self._gpu, self.page_bytes = gpu, page_bytes
        # Addresses cost nothing, and with twice the memory a long free range is always left.
        self._is_mapped = bytearray(2 * gpu.total_bytes // page_bytes + 1)
        self.start = gpu.get("cuMemAddressReserve", len(self._is_mapped) * page_bytes, 0, 0, 0)
        self.end = self.start + len(self._is_mapped) * page_bytes

    def first_missing(self, start: int, end: int) -> int | None:
        """The address of the first page under this range that has no memory."""
        first, last = start - self.start, end - 1 - self.start
        page = self._is_mapped.find(0, first // self.page_bytes, last // self.page_bytes + 1)
        return None if page < 0 else self.start + page * self.page_bytes

    def mapped_within(self, start: int, end: int) -> list[int]:
        """The addresses of the pages that lie wholly in this range, and have memory."""
        size = self.page_bytes
        pages = range(-((self.start - start) // size), (end - self.start) // size)
        return [self.start + page * size for page in pages if self._is_mapped[page]]

    def map(self, address: int, readers: list[int]) -> None:
        """Put memory behind the page at this address.

        `readers` are the ordinals of the GPUs that may use it.
        """
        gpu, size = self._gpu, self.page_bytes
        handle = gpu.get("cuMemCreate", size, byref(_properties(gpu)), 0)
        try:
            try:
                gpu.call("cuMemMap", address, size, 0, handle, 0)
            finally:
                gpu.call("cuMemRelease", handle)  # the memory now lasts as long as its mapping
            self.allow(address, readers)
        except BaseException:  # after an interrupt, there is no telling whether it was mapped
            with suppress(cu.CudaError):
                self.unmap(address)
            raise
        self._is_mapped[(address - self.start) // size] = 1

    def allow(self, address: int, readers: list[int]) -> None:
        places = [cu.Location(cu.CU_MEM_LOCATION_TYPE_DEVICE, ordinal) for ordinal in readers]
        rights = [cu.Access(place, cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE) for place in places]
        array = (cu.Access * len(rights))(*rights)
        self._gpu.call("cuMemSetAccess", address, self.page_bytes, array, len(rights))

    def unmap(self, address: int) -> None:
        """Give the page's memory back to the driver.

        No work that is under way may use it: the driver does not wait.
        """
        self._is_mapped[(address - self.start) // self.page_bytes] = 0
        self._gpu.call("cuMemUnmap", address, self.page_bytes)
