"""An NVIDIA GPU: its streams, events, copies and kernels.

Work goes to the thread's current stream. At first that is CUDA's null stream, as in PyTorch.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...ir.layout import Device
from ...machine.chips import nvidia_chip
from ..locks import brief_lock
from ..memory import bytes_at
from ..triton.function import TritonFunction
from ..triton.toolchain import Binary, build
from . import driver as cu
from . import inventory
from .memory import Allocator, DeviceBlock, ForeignBlock

if TYPE_CHECKING:
    from .libraries import GpuLibraries

_SHARED_WITHOUT_ASKING = 48 << 10
_UNKNOWN_IMAGE = (
    cu.CUDA_ERROR_INVALID_IMAGE,
    cu.CUDA_ERROR_NO_BINARY_FOR_GPU,
    cu.CUDA_ERROR_INVALID_SOURCE,
)
_STREAMS = 32  # for each priority; later ones are these again, so that their pools stay in use
_SLOTS = {"i32": "i4x", "i64": "q", "fp64": "d"}  # eight bytes each; pointers are "Q"

# From a number of bytes to an address, and the object that keeps the memory there.
Lender = Callable[[int], tuple[int, Any]]

opened: dict[int, Gpu] = {}
_opening = threading.Lock()


def count() -> int:
    """Raises if there is no working driver."""
    return cu.system_driver().get("cuDeviceGetCount")


def usable_count() -> int:
    """0 if all are too old. It starts the driver only where NVML cannot tell."""
    known = None if opened else inventory.count_without_driver()
    return inventory.count_by_driver(cu.system_driver()) if known is None else known


def describe(index: int) -> inventory.Description:
    """Also of a GPU that is too old. It takes no memory on it."""
    return inventory.describe(cu.system_driver(), index)


def open_gpu(index: int) -> Gpu:
    if index not in opened:
        with _opening:
            if index not in opened:
                opened[index] = Gpu(cu.system_driver(), index)
    return opened[index]


class _OfThread(threading.local):
    stream = 0
    lender: Lender | None = None
    empty_lenders_cache: Callable[[], None] | None = None


class Gpu:
    """`with gpu:` makes its context current, and keeps other threads from submitting work."""

    def __init__(self, driver: cu.Driver, index: int = 0) -> None:
        about = inventory.describe(driver, index)
        self.name, self.capability = about.name, about.capability
        major, minor = about.capability
        if about.capability < inventory.OLDEST:
            raise cu.CudaError(f"{self.name} has compute capability {major}.{minor}; 8.0 is needed")
        self.chip = nvidia_chip(10 * major + minor, about.shared_bytes, about.units)
        self.device, device = Device("cuda", index), driver.get("cuDeviceGet", index)
        self.total_bytes, self.l2_bytes = about.total_bytes, about.l2_bytes
        self.driver, self.lock, self.current = driver, brief_lock(), _OfThread()
        self.memory = Allocator(self)
        self.plans: dict[Any, Any] = {}  # of eager operators
        self._context = driver.get("cuDevicePrimaryCtxRetain", device)
        self._kernels: dict[TritonFunction, Kernel] = {}
        self._streams: defaultdict[int, list[int]] = defaultdict(list)
        self._turns = itertools.count()
        self._error_word: int | None = None
        self._capturing_stream: int | None = None
        self._garbage: list[tuple[str, int]] = []

    # The context belongs to the thread, and other libraries choose their GPU by it. So it is put back.

    def __enter__(self) -> cu.Driver:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        self.lock.acquire()
        return self.driver

    def __exit__(self, *error: object) -> None:
        self.lock.release()
        self.driver.get("cuCtxPopCurrent_v2")

    def call(self, name: str, *arguments: Any) -> None:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            self.driver.call(name, *arguments)
        finally:
            self.driver.get("cuCtxPopCurrent_v2")

    def get(self, name: str, *arguments: Any) -> Any:
        with self as driver:
            while self._garbage:
                driver.call(*self._garbage.pop())
            return driver.get(name, *arguments)

    def destroy_with(self, owner: Any, function: str, handle: int) -> None:
        """Some time after `owner` has gone: a finalizer is no place to call the driver."""
        weakref.finalize(owner, self._garbage.append, (function, handle))

    def is_done(self, query: str, handle: int) -> bool:
        try:
            self.call(query, handle)
        except cu.CudaError as error:
            if error.code != cu.CUDA_ERROR_NOT_READY:
                raise
            return False
        return True

    # Streams

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def new_stream(self, priority: int = 0) -> int:
        with self.lock:
            made = self._streams[priority]
            if len(made) == _STREAMS:
                return made[next(self._turns) % _STREAMS]
            made.append(self.get("cuStreamCreateWithPriority", cu.CU_STREAM_NON_BLOCKING, priority))
            return made[-1]

    def is_capturing(self) -> bool:
        """Whether the current stream records its work into a CUDA graph, as in `torch.cuda.graph`."""
        stream, status = self.current.stream, ctypes.c_int()
        if stream:  # the null stream cannot be captured
            self.call("cuStreamIsCapturing", stream, ctypes.byref(status))
        return bool(status.value)

    def capturing_stream(self) -> int:
        """One that runs nothing: it only records library calls. Whoever holds the lock may use it."""
        if self._capturing_stream is None:
            flags = cu.CU_STREAM_NON_BLOCKING
            self._capturing_stream = self.get("cuStreamCreateWithPriority", flags, 0)
        return self._capturing_stream

    @contextmanager
    def borrowing(
        self,
        stream: int,
        lender: Lender | None = None,
        empty_cache: Callable[[], None] | None = None,
    ) -> Iterator[None]:
        """In this block and thread, work goes to another library's stream, in memory that it lends."""
        current = self.current
        before = current.stream, current.lender, current.empty_lenders_cache
        current.stream, current.lender, current.empty_lenders_cache = stream, lender, empty_cache
        try:
            yield
        finally:
            current.stream, current.lender, current.empty_lenders_cache = before

    def mark(self, stream: int, flags: int = cu.CU_EVENT_DISABLE_TIMING) -> Event:
        event = Event(self, flags)
        event.record(stream)
        return event

    def milliseconds(self, work: Callable[[], Any]) -> float:
        """How long the current stream takes over what `work` puts on it, by the device's clock."""
        start, end = Event(self, 0), Event(self, 0)
        start.record(self.current.stream)
        work()
        end.record(self.current.stream)
        end.synchronize()
        return start.milliseconds_to(end)

    # Memory

    def allocate(self, nbytes: int) -> DeviceBlock | ForeignBlock:
        current = self.current
        if current.lender is None:
            return self.memory.allocate(nbytes, current.stream)
        address, owner = current.lender(nbytes)
        return ForeignBlock(self, address, nbytes, owner)

    def error_word(self) -> int:
        """Where kernels report errors. Whoever holds the lock may use it."""
        if self._error_word is None:
            self._error_word = self.memory.with_room("cuMemAlloc_v2", 4)
        return self._error_word

    def free_and_total(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def pinned_bytes(self, nbytes: int) -> Any:
        """An array in page-locked host memory, which copies to and from a GPU faster."""
        owner, nbytes = Pinned(), max(nbytes, 8)
        address = self.get("cuMemHostAlloc", nbytes, cu.CU_MEMHOSTALLOC_PORTABLE)
        self.destroy_with(owner, "cuMemFreeHost", address)
        return bytes_at(address, nbytes, owner)

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        """It has arrived on return, as in PyTorch, so any stream may read it."""
        if nbytes:
            self.start_upload(address, host_address, nbytes)
            self.call("cuStreamSynchronize", self.current.stream)

    def start_upload(self, address: int, host_address: int, nbytes: int) -> None:
        """The driver has read pageable memory on return, but reads page-locked memory later."""
        if self.is_capturing():  # each replay would read the host's address again
            raise RuntimeError(
                "a CUDA graph is being captured, and cannot hold a copy from the CPU: "
                "tcompile makes one for each CPU tensor, and for the keys of random numbers"
            )
        self.call("cuMemcpyHtoDAsync_v2", address, host_address, nbytes, self.current.stream)

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        if nbytes:
            self.call("cuMemcpyDtoHAsync_v2", host_address, address, nbytes, self.current.stream)
            self.call("cuStreamSynchronize", self.current.stream)

    def copy(self, address: int, source: Gpu, source_address: int, nbytes: int) -> None:
        stream = self.current.stream
        if nbytes and source is self:
            self.call("cuMemcpyDtoDAsync_v2", address, source_address, nbytes, stream)
        elif nbytes:  # it follows the source's earlier work, and precedes its later work
            self.wait(stream, source.mark(source.current.stream))
            ends = address, self._context, source_address, source._context
            self.call("cuMemcpyPeerAsync", *ends, nbytes, stream)
            source.wait(source.current.stream, self.mark(stream))

    def wait(self, stream: int, event: Event) -> None:
        self.call("cuStreamWaitEvent", stream, event.handle, 0)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self.call("cuMemsetD8Async", address, byte, nbytes, self.current.stream)

    # Kernels

    @cached_property
    def libraries(self) -> GpuLibraries:
        from .libraries import GpuLibraries  # it is built on this module

        return GpuLibraries(self)

    def kernel(self, function: TritonFunction) -> Kernel:
        """Built on first use. The function's promises must be those that its arguments keep."""
        if function not in self._kernels:
            self._kernels[function] = Kernel(self, build(function, self.chip))
        return self._kernels[function]

    def launch(self, function: TritonFunction, programs: int, arguments: Sequence[Any]) -> None:
        kernel = self.kernel(function.promised(arguments))
        with self:
            kernel.launch(self.current.stream, programs, arguments)


class Pinned:
    is_page_locked = True


class Event:
    def __init__(self, gpu: Gpu, flags: int) -> None:
        self.gpu, self.handle = gpu, gpu.get("cuEventCreate", flags)
        gpu.destroy_with(self, "cuEventDestroy_v2", self.handle)

    def record(self, stream: int) -> None:
        self.gpu.call("cuEventRecord", self.handle, stream)

    def is_done(self) -> bool:
        return self.gpu.is_done("cuEventQuery", self.handle)

    def synchronize(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)

    def milliseconds_to(self, end: Event) -> float:
        return self.gpu.get("cuEventElapsedTime", self.handle, end.handle)


class Kernel:
    """Its methods need `with gpu:`. The driver copies the arguments before it returns."""

    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        function, self._call, self._name = binary.function, gpu.driver.call, binary.function.name
        try:  # a driver that loads lazily does the work in the second call
            module = gpu.memory.with_room("cuModuleLoadData", binary.image)
            self._handle = gpu.memory.with_room("cuModuleGetFunction", module, self._name.encode())
        except cu.CudaError as error:
            if error.code not in _UNKNOWN_IMAGE:
                raise
            version = gpu.driver.get("cuDriverGetVersion")
            raise cu.CudaError(
                f"{error}. The driver, which is for CUDA {version // 1000}.{version % 1000 // 10}, "
                "may be too old for this Triton's binaries: update it, or name an older ptxas in "
                "TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH",
                error.code,
            ) from None
        self._block = 32 * function.warps, 1, 1, binary.shared_bytes
        if binary.shared_bytes > _SHARED_WITHOUT_ASKING:
            attribute = cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            gpu.call("cuFuncSetAttribute", self._handle, attribute, binary.shared_bytes)
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        slots = ["Q" if kind[0] == "*" else _SLOTS[kind] for _, kind in function.signature]
        self._pack = struct.Struct("<" + "".join(slots)).pack_into
        self._values = (ctypes.c_uint64 * (len(slots) + 2))()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(self._values))(
            *range(first, first + 8 * len(self._values), 8)
        )

    def _take(self, programs: int, arguments: Sequence[Any]) -> None:
        if not 0 < programs < 2**31:
            raise ValueError(f"a launch has between 1 and 2**31 - 1 programs, not {programs:,}")
        self._pack(self._values, 0, *arguments)

    def launch(self, stream: int, programs: int, arguments: Sequence[Any]) -> None:
        self._take(programs, arguments)
        sizes = programs, 1, 1, *self._block
        try:
            self._call("cuLaunchKernel", self._handle, *sizes, stream, self._pointers, None)
        except cu.CudaError as error:  # with CUDA_LAUNCH_BLOCKING=1, this is the one at fault
            error.add_note(f"The kernel was {self._name}, with {programs:,} programs.")
            raise

    def node(self, programs: int, arguments: Sequence[Any]) -> cu.KernelNode:
        """The same launch, for a CUDA graph. It holds until this kernel's next use."""
        self._take(programs, arguments)
        return cu.KernelNode(self._handle, programs, 1, 1, *self._block, self._pointers)
