"""An NVIDIA GPU: its streams, events, copies and kernels.

Work goes to the thread's current stream. At first that is CUDA's null stream, as in PyTorch.
"""

from __future__ import annotations

import atexit
import ctypes
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from ...ir.layout import Device
from ...machine.chips import nvidia_chip
from ..bounded import BoundedDict
from ..locks import brief_lock
from ..plan import Check
from ..triton.function import TritonFunction
from ..triton.toolchain import build, build_all
from . import driver as cu
from . import inventory
from .checks import ErrorWords, report_at_exit
from .kernel import LoadedKernel
from .memory import Allocator, DeviceBlock, ForeignBlock
from .pinned import LARGEST_KEPT, PinnedPool

if TYPE_CHECKING:
    from .libraries import GpuLibraries

_STREAMS = 32  # for each priority; later ones are these again, so that their heaps stay in use


class Lender(Protocol):
    """Another library, such as PyTorch, whose memory our kernels use.

    Its users wait for the GPU through it and not through us, so it also watches the error words.
    """

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        """An address, and the object that keeps the memory there."""

    def empty_cache(self) -> None: ...

    def watch(self, checks: Sequence[Check]) -> tuple[int, Callable[[], None]]:
        """The address of an error word for each check, and what to call after the last launch."""


opened: dict[int, Gpu] = {}
_opening = threading.Lock()
atexit.register(lambda: report_at_exit(list(opened.values())))


def count() -> int:
    """The number of GPUs. It raises if there is no working driver."""
    return cu.system_driver().get("cuDeviceGetCount")


def usable_count() -> int:
    """The number of GPUs, or 0 if all are too old. It starts the driver only where NVML cannot tell."""
    known = None if opened else inventory.count_without_driver()
    return inventory.count_by_driver(cu.system_driver()) if known is None else known


def describe(index: int) -> inventory.Description:
    """What kind of GPU this is, even if it is too old to use. It takes no memory there."""
    return inventory.describe(cu.system_driver(), index)


def open_gpu(index: int) -> Gpu:
    if index not in opened:
        with _opening:
            if index not in opened:
                opened[index] = Gpu(cu.system_driver(), index)
    return opened[index]


class _OfThread(threading.local):
    """A thread's current stream on one GPU, and the library that lends it memory, if any."""

    stream = 0
    lender: Lender | None = None


class Gpu:
    """One GPU in this process: its context, streams, memory and loaded kernels.

    `with gpu:` makes its context current, and keeps other threads from submitting work.
    """

    def __init__(self, driver: cu.Driver, index: int = 0) -> None:
        about = inventory.describe(driver, index)
        self.name, self.capability = about.name, about.capability
        major, minor = about.capability
        if about.capability < inventory.OLDEST:
            raise cu.CudaError(f"{self.name} has compute capability {major}.{minor}; 8.0 is needed")
        self.chip = nvidia_chip(10 * major + minor, about.shared_bytes, about.units)
        self.device, self.ordinal = Device("cuda", index), driver.get("cuDeviceGet", index)
        self.total_bytes, self.l2_bytes = about.total_bytes, about.l2_bytes
        self.driver, self.lock, self.current = driver, brief_lock(), _OfThread()
        self.memory, self.pinned = Allocator(self), PinnedPool(self)
        self.error_words = ErrorWords(self)
        self.plans = BoundedDict[Any, Any](20_000)  # of eager operators and of users' launches
        self.graph_nodes = weakref.WeakKeyDictionary[Any, int]()  # how many each CUDA graph has
        self.context = driver.get("cuDevicePrimaryCtxRetain", self.ordinal)
        self._kernels: dict[TritonFunction, LoadedKernel] = {}
        self._streams: defaultdict[int, list[int]] = defaultdict(list)
        self._turns = itertools.count()
        self._has_one_stream = True  # so far, all work has gone to the null stream
        self._has_uploaded = False  # with that stream alone, and so without waiting
        self._peers: set[Gpu] = set()  # those that it has copied from
        self._capturing_stream: int | None = None
        # CUDA refuses to wait for a whole context while any thread captures one of its streams.
        self.capturing_lock = brief_lock()
        self._garbage: list[tuple[str, int]] = []

    # The context belongs to the thread, and other libraries choose their GPU by it. So it is put back.

    def __enter__(self) -> cu.Driver:
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        self.lock.acquire()
        return self.driver

    def __exit__(self, *error: object) -> None:
        self.lock.release()
        self.driver.get("cuCtxPopCurrent_v2")

    def call(self, name: str, *arguments: object) -> None:
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            self.driver.call(name, *arguments)
        finally:
            self.driver.get("cuCtxPopCurrent_v2")

    def get(self, name: str, *arguments: object) -> Any:
        with self as driver:
            while self._garbage:
                driver.call(*self._garbage.pop())
            return driver.get(name, *arguments)

    def destroy_with(self, owner: object, function: str, handle: int) -> None:
        """Destroy a driver's handle some time after `owner` has gone.

        It waits because a finalizer is no place to call the driver.
        """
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

    def wait_until_idle(self) -> None:
        with self.capturing_lock:
            self.call("cuCtxSynchronize")

    def synchronize(self) -> None:
        """Wait for all its work, and raise any error that a kernel has found."""
        self.wait_until_idle()
        self.error_words.raise_any()

    def set_stream(self, stream: int) -> None:
        if stream:
            self._expect_other_streams()
        self.current.stream = stream

    def _expect_other_streams(self) -> None:
        """Get ready for a second stream, which may read what `upload` has sent so far.

        From now on an upload must wait.
        """
        if self._has_one_stream:
            with self.lock:
                if self._has_uploaded:
                    self.call("cuStreamSynchronize", 0)
                self._has_one_stream = False

    def new_stream(self, priority: int = 0) -> int:
        self._expect_other_streams()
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
        """A stream that runs nothing, and only records library calls. It needs the GPU's lock."""
        if self._capturing_stream is None:
            flags = cu.CU_STREAM_NON_BLOCKING
            self._capturing_stream = self.get("cuStreamCreateWithPriority", flags, 0)
        return self._capturing_stream

    @contextmanager
    def borrowing(self, stream: int, lender: Lender | None = None) -> Iterator[None]:
        """In this block and thread, work goes to another library's stream, in memory that it lends."""
        current = self.current
        before = current.stream, current.lender
        self.set_stream(stream)
        current.lender = lender
        try:
            yield
        finally:
            current.stream, current.lender = before

    def mark(self, stream: int, flags: int = cu.CU_EVENT_DISABLE_TIMING) -> Event:
        event = Event(self, flags)
        event.record(stream)
        return event

    def milliseconds(self, work: Callable[[], object]) -> float:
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
        address, owner = current.lender.allocate(nbytes)
        return ForeignBlock(self, address, nbytes, owner)

    def free_and_total(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def empty_cache(self) -> None:
        self.memory.empty_cache()
        self.pinned.empty_cache()

    # Copies

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        """Copy from the host, so that every stream may read the result.

        As in PyTorch, the host's memory is free to change on return. While there is only one stream,
        that takes no wait.
        """
        with self.lock:
            self.stage_upload(address, host_address, nbytes)
            if self._has_one_stream:
                self._has_uploaded = True
                return
        self.call("cuStreamSynchronize", self.current.stream)

    def stage_upload(self, address: int, host_address: int, nbytes: int) -> None:
        """Copy from the host, for the current stream only.

        The host's memory is free to change on return.
        """
        if nbytes > LARGEST_KEPT:
            self.start_upload(address, host_address, nbytes)
            self.call("cuStreamSynchronize", self.current.stream)
        elif nbytes:
            self._refuse_capture()
            staging = self.pinned.allocate(nbytes)
            ctypes.memmove(staging.address, host_address, nbytes)
            self.start_upload(address, staging.address, nbytes)
            staging.copied_on(self)

    def start_upload(self, address: int, host_address: int, nbytes: int) -> None:
        """Start a copy from the host, on the current stream.

        Page-locked memory is read later. Other memory has been read on return, for which the driver
        waits for the stream if there is more than 64 KB.
        """
        self._refuse_capture()
        self.call("cuMemcpyHtoDAsync_v2", address, host_address, nbytes, self.current.stream)

    def _refuse_capture(self) -> None:
        if self.is_capturing():  # each replay would read the host's address again
            raise RuntimeError(
                "a CUDA graph is being captured, and cannot hold a copy from the CPU: "
                "tcompile makes one for each CPU tensor, and for the keys of random numbers"
            )

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        if nbytes:
            self.start_download(host_address, address, nbytes)
            self.call("cuStreamSynchronize", self.current.stream)

    def start_download(self, host_address: int, address: int, nbytes: int) -> None:
        self.call("cuMemcpyDtoHAsync_v2", host_address, address, nbytes, self.current.stream)

    def copy(self, address: int, source: Gpu, source_address: int, nbytes: int) -> None:
        stream = self.current.stream
        if nbytes and source is self:
            self.call("cuMemcpyDtoDAsync_v2", address, source_address, nbytes, stream)
        elif nbytes:  # it follows the source's earlier work, and precedes its later work
            self._reach(source)
            self.wait(stream, source.mark(source.current.stream))
            ends = address, self.context, source_address, source.context
            self.call("cuMemcpyPeerAsync", *ends, nbytes, stream)
            source.wait(source.current.stream, self.mark(stream))

    def _reach(self, source: Gpu) -> None:
        """Turn peer access on, where there is any. Without it, copies pass through the host."""
        if source in self._peers:
            return
        self._peers.add(source)
        if self.get("cuDeviceCanAccessPeer", self.ordinal, source.ordinal):
            try:
                self.call("cuCtxEnablePeerAccess", source.context, 0)
            except cu.CudaError as error:
                if error.code == cu.CUDA_ERROR_TOO_MANY_PEERS:
                    return
                if error.code != cu.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
                    raise
            source.memory.share_with(self.ordinal)

    def wait(self, stream: int, event: Event) -> None:
        self.call("cuStreamWaitEvent", stream, event.handle, 0)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self.call("cuMemsetD8Async", address, byte, nbytes, self.current.stream)

    # Kernels

    @cached_property
    def libraries(self) -> GpuLibraries:
        from .libraries import GpuLibraries  # it is built on this module

        return GpuLibraries(self)

    def kernel(self, function: TritonFunction) -> LoadedKernel:
        """The function, built and loaded on first use.

        What it promises of its arguments' alignment must hold for those that it is launched with.
        """
        if function not in self._kernels:
            self._kernels[function] = LoadedKernel(self, build(function, self.chip))
        return self._kernels[function]

    def build_kernels(self, functions: Iterable[TritonFunction]) -> None:
        """Build those that are new on all cores, so that `kernel` is quick for each."""
        new = [x for x in dict.fromkeys(functions) if x not in self._kernels]
        if new:
            build_all(new, self.chip)

    def launch(self, function: TritonFunction, programs: int, arguments: Sequence[Any]) -> None:
        kernel = self.kernel(function.promised(arguments))
        with self:
            kernel.launch(self.current.stream, programs, arguments)


class Event:
    """A CUDA event: a point in a stream, which can be waited for and timed."""

    def __init__(self, gpu: Gpu, flags: int) -> None:
        self.gpu, self.handle = gpu, gpu.get("cuEventCreate", flags)
        gpu.destroy_with(self, "cuEventDestroy_v2", self.handle)

    def record(self, stream: int) -> None:
        self.gpu.call("cuEventRecord", self.handle, stream)

    def is_done(self) -> bool:
        return self.gpu.is_done("cuEventQuery", self.handle)

    def synchronize(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)

    def wait(self) -> None:
        """Wait for the event, and raise any error that a kernel has found."""
        self.synchronize()
        self.gpu.error_words.raise_any()

    def milliseconds_to(self, end: Event) -> float:
        return self.gpu.get("cuEventElapsedTime", self.handle, end.handle)
