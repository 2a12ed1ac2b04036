"""One NVIDIA GPU: its stream, its memory, and the executor that launches plans on it.

All work goes to one stream, in order. So memory can be handed out again the moment that Python
lets go of it: whatever uses it next runs after whatever used it last.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from . import cuda_driver as cu
from .plan import Launch
from .triton_toolchain import Binary, Chip, TritonFunction, build

_SHARED_WITHOUT_ASKING = 48 << 10
_SLOTS = {"i32": "i4x", "i64": "q", "fp64": "d"}  # eight bytes each; pointers are "Q"


class DeviceBlock:
    """GPU memory that returns to its pool when the last reference to it goes."""

    __slots__ = ("address", "nbytes", "_pool")

    def __init__(self, address: int, nbytes: int, pool: list[int]) -> None:
        self.address, self.nbytes, self._pool = address, nbytes, pool

    def __del__(self) -> None:
        self._pool.append(self.address)


class Gpu:
    def __init__(self, driver: cu.Driver, index: int = 0) -> None:
        count = driver.get("cuDeviceGetCount")
        if not 0 <= index < count:
            raise cu.CudaError(f"there is no GPU {index}: the driver sees {count}")
        device, name = driver.get("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), device)
        major, minor, shared = (
            driver.get("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                cu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.name, self.chip = name.value.decode(), Chip("cuda", 10 * major + minor, 32, shared)
        if major < 8:
            raise cu.CudaError(f"{self.name} has compute capability {major}.{minor}; 8.0 is needed")
        self.reserved_bytes = 0
        self._driver = driver
        self._context = driver.get("cuDevicePrimaryCtxRetain", device)
        self._stream = self._enter().get("cuStreamCreate", cu.CU_STREAM_NON_BLOCKING)
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._kernels: dict[TritonFunction, _Kernel] = {}
        self._lock = threading.RLock()

    def _enter(self) -> cu.Driver:
        """The current context belongs to the thread, and another library may have changed it."""
        self._driver.call("cuCtxSetCurrent", self._context)
        return self._driver

    def synchronize(self) -> None:
        self._enter().call("cuStreamSynchronize", self._stream)

    def milliseconds(self, work: Callable[[], Any]) -> float:
        """How long the stream takes over what `work` puts on it, by the device's clock."""
        start, end = (self._enter().get("cuEventCreate", 0) for _ in range(2))
        try:
            self._driver.call("cuEventRecord", start, self._stream)
            work()
            self._enter().call("cuEventRecord", end, self._stream)
            self.synchronize()
            return self._driver.get("cuEventElapsedTime", start, end)
        finally:
            for event in (start, end):
                self._driver.call("cuEventDestroy_v2", event)

    # Memory

    def allocate(self, nbytes: int) -> DeviceBlock:
        """Only blocks of equal size are shared, so round with `memory.size_class` first."""
        nbytes = max(nbytes, 1)
        with self._lock:
            pool = self._free[nbytes]
            return DeviceBlock(pool.pop() if pool else self._reserve(nbytes), nbytes, pool)

    def _reserve(self, nbytes: int) -> int:
        for _ in range(2):
            try:
                address = self._enter().get("cuMemAlloc_v2", nbytes)
            except cu.CudaError as error:
                if error.code != cu.CUDA_ERROR_OUT_OF_MEMORY:
                    raise
                self.empty_cache()
            else:
                self.reserved_bytes += nbytes
                return address
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._driver.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        raise cu.CudaError(
            f"CUDA out of memory: {nbytes:,} bytes were asked for. {self.name} has {free.value:,} "
            f"free of {total.value:,}, and tcompile is using {self.allocated_bytes:,}.",
            cu.CUDA_ERROR_OUT_OF_MEMORY,
        )

    @property
    def allocated_bytes(self) -> int:
        with self._lock:
            return self.reserved_bytes - sum(size * len(pool) for size, pool in self._free.items())

    def empty_cache(self) -> None:
        with self._lock:
            idle = [(n, pool.pop()) for n, pool in self._free.items() for _ in range(len(pool))]
            self.synchronize()  # kernels may still be using them
            for nbytes, address in idle:
                self._driver.call("cuMemFree_v2", address)
                self.reserved_bytes -= nbytes

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self._transfer("cuMemcpyHtoDAsync_v2", address, host_address, nbytes)

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        self._transfer("cuMemcpyDtoHAsync_v2", host_address, address, nbytes)

    def _transfer(self, function: str, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._enter().call(function, destination, source, nbytes, self._stream)
            self.synchronize()  # the host's memory is the caller's again

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self._enter().call("cuMemcpyDtoDAsync_v2", destination, source, nbytes, self._stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._enter().call("cuMemsetD8Async", address, byte, nbytes, self._stream)

    # Kernels

    def launch(self, function: TritonFunction, programs: int, arguments: Sequence[Any]) -> None:
        """Builds the kernel on first use, once for each pattern of aligned arguments."""
        if not 0 < programs < 2**31:
            raise ValueError(f"a launch has between 1 and 2**31 - 1 programs, not {programs:,}")
        function = function.promised(arguments)
        if function not in self._kernels:
            self._kernels[function] = _Kernel(self._enter(), build(function, self.chip))
        self._kernels[function].launch(self._enter(), self._stream, programs, arguments)


class _Kernel:
    def __init__(self, driver: cu.Driver, binary: Binary) -> None:
        function = binary.function
        try:
            module = driver.get("cuModuleLoadData", binary.image)
        except cu.CudaError as error:
            if error.code not in (cu.CUDA_ERROR_INVALID_IMAGE, cu.CUDA_ERROR_NO_BINARY_FOR_GPU):
                raise
            version = driver.get("cuDriverGetVersion")
            raise cu.CudaError(
                f"{error}. The driver, which is for CUDA {version // 1000}.{version % 1000 // 10}, "
                "may be too old for this Triton's binaries: update it, or install triton==3.6.*",
                error.code,
            ) from None
        self._handle = driver.get("cuModuleGetFunction", module, function.name.encode())
        self._threads, self._shared = 32 * function.warps, binary.shared_bytes
        if self._shared > _SHARED_WITHOUT_ASKING:
            attribute = cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self._handle, attribute, self._shared)
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        slots = ["Q" if kind[0] == "*" else _SLOTS[kind] for _, kind in function.signature]
        self._layout = struct.Struct("<" + "".join(slots) + "QQ")
        self._values = (ctypes.c_uint64 * (len(slots) + 2))()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(self._values))(
            *range(first, first + self._layout.size, 8)
        )
        self._lock = threading.Lock()  # the driver has copied the values when the launch returns

    def launch(
        self, driver: cu.Driver, stream: int, programs: int, arguments: Sequence[Any]
    ) -> None:
        sizes = programs, 1, 1, self._threads, 1, 1, self._shared
        with self._lock:
            self._layout.pack_into(self._values, 0, *arguments, 0, 0)
            driver.call("cuLaunchKernel", self._handle, *sizes, stream, self._pointers, None)


class CudaExecutor:
    """Runs a plan whose pointers are a GPU's. It waits only for kernels that can report an error."""

    backend = "triton"

    def __init__(self, launches: Sequence[Launch], gpu: Gpu) -> None:
        for launch in launches:
            if launch.kind != "triton":
                raise NotImplementedError(f"there is no GPU kernel for this {launch.name}")
        self._launches, self._gpu = launches, gpu

    def prepare(self, scalars: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        return scalars

    def run(
        self, prepared: list[tuple[Any, ...]], pointers: list[int], begin: int, end: int
    ) -> int:
        gpu, errors = self._gpu, ctypes.c_int32()
        for launch, (programs, *scalars) in zip(self._launches[begin:end], prepared[begin:end]):
            if not programs:
                continue
            buffers = [pointers[slot] + offset for slot, offset in launch.buffers]
            if not launch.code.can_fail:
                gpu.launch(launch.code, programs, launch.code.arguments(buffers, 0, scalars))
                continue
            word = gpu.allocate(4)
            gpu.fill(word.address, 0, 4)
            gpu.launch(launch.code, programs, launch.code.arguments(buffers, word.address, scalars))
            gpu.download(ctypes.addressof(errors), word.address, 4)
            if errors.value:
                break
        return errors.value
