"""`torch.cuda`: devices, streams, events and memory statistics."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from .amp import _cuda as amp
from .core.state import graph_break, note_side_effect, state
from .core.tensor import Tensor
from .ir.layout import Device
from .ops import legacy as _legacy
from .ops import nvtx
from .ops import random as _random
from .ops.arguments import DeviceLike
from .ops.gpus import (
    current_device,
    device,
    device_count,
    get_arch_list,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    set_device,
    synchronize,
)
from .ops.gpus import gpu_index as _index
from .ops.gpus import named_gpu as _gpu
from .ops.missing import missing_names
from .runtime.cuda import device as _runtime
from .runtime.cuda import driver as _cu
from .runtime.cuda.driver import CudaError, OutOfMemoryError
from .runtime.devices import describe_gpu as _describe
from .runtime.devices import opened_gpus as _opened_gpus

sys.modules[f"{__name__}.amp"] = amp  # for `from tcompile.cuda.amp import autocast`
sys.modules[f"{__name__}.nvtx"] = nvtx

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "CudaError", "DoubleTensor",
    "Event", "ExternalStream", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor",
    "OutOfMemoryError", "ShortTensor", "Stream", "amp", "current_device", "current_stream",
    "default_stream", "device", "device_count", "empty_cache", "get_arch_list",
    "get_device_capability", "get_device_name", "get_device_properties", "get_rng_state",
    "get_rng_state_all", "init", "initial_seed", "ipc_collect", "is_available", "is_bf16_supported",
    "is_current_stream_capturing", "is_initialized", "is_tf32_supported", "manual_seed",
    "manual_seed_all", "max_memory_allocated", "max_memory_reserved", "mem_get_info",
    "memory_allocated", "memory_reserved", "memory_stats", "memory_summary", "nvtx",
    "reset_max_memory_allocated", "reset_peak_memory_stats", "seed", "seed_all", "set_device",
    "set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all", "set_stream", "stream",
    "synchronize",
]  # fmt: skip

BFloat16Tensor = _legacy.on_cuda(_legacy.BFloat16Tensor)
BoolTensor = _legacy.on_cuda(_legacy.BoolTensor)
ByteTensor = _legacy.on_cuda(_legacy.ByteTensor)
CharTensor = _legacy.on_cuda(_legacy.CharTensor)
DoubleTensor = _legacy.on_cuda(_legacy.DoubleTensor)
FloatTensor = _legacy.on_cuda(_legacy.FloatTensor)
HalfTensor = _legacy.on_cuda(_legacy.HalfTensor)
IntTensor = _legacy.on_cuda(_legacy.IntTensor)
LongTensor = _legacy.on_cuda(_legacy.LongTensor)
ShortTensor = _legacy.on_cuda(_legacy.ShortTensor)


# Streams and events


class Stream:
    """A queue of work on one GPU. A lower `priority` goes first."""

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        gpu = _gpu(device, "Stream()")
        self.device, self.priority = gpu.device, priority
        self.cuda_stream = gpu.new_stream(priority)
        self._outer: list[Any] = []

    @property
    def device_index(self) -> int | None:
        return self.device.index

    def __cuda_stream__(self) -> tuple[int, int]:
        """For CuPy and cuda-python: the protocol's version, and the handle."""
        return 0, self.cuda_stream

    def synchronize(self) -> None:
        gpu = _gpu(self.device, "Stream.synchronize()")
        gpu.call("cuStreamSynchronize", self.cuda_stream)
        gpu.error_words.raise_any()

    def query(self) -> bool:
        return _gpu(self.device, "Stream.query()").is_done("cuStreamQuery", self.cuda_stream)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def __enter__(self) -> Stream:
        self._outer.append((state.gpu, current_stream(self.device)))
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        index, before = self._outer.pop()
        set_stream(before)
        set_device(index)

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Stream) and other.cuda_stream == self.cuda_stream
        return same and other.device is self.device  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.cuda_stream, self.device))

    def __repr__(self) -> str:
        return f"<tcompile.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    """Another library's stream, by its handle. That library must keep it alive."""

    def __init__(self, stream_ptr: int, device: DeviceLike = None) -> None:
        self.device, self.cuda_stream = _gpu(device).device, stream_ptr
        self.priority, self._outer = 0, []


def current_stream(device: DeviceLike = None) -> Stream:
    note_side_effect("it asks for the current stream")
    return ExternalStream(_gpu(device).current.stream, device)


def default_stream(device: DeviceLike = None) -> Stream:
    return ExternalStream(0, device)


def is_current_stream_capturing() -> bool:
    """Whether another library is recording this stream's work into a CUDA graph."""
    note_side_effect("it asks whether the current stream is being captured")
    gpu = _opened(None)
    return gpu is not None and gpu.is_capturing()


def set_stream(stream: Stream | None) -> None:
    """Make the stream this thread's current one, and its GPU too."""
    if stream is not None:
        _gpu(stream.device, "set_stream()").set_stream(stream.cuda_stream)
        set_device(stream.device)


def stream(stream: Stream | None) -> Any:
    """In this block, work goes to the given stream."""
    if stream is None:
        return contextlib.nullcontext()
    return ExternalStream(stream.cuda_stream, stream.device)


class Event:
    """A point in a stream's work. It belongs to the GPU on which it is first recorded."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("events cannot be shared between processes")
        self._flags = 0 if enable_timing else _cu.CU_EVENT_DISABLE_TIMING
        self._flags |= _cu.CU_EVENT_BLOCKING_SYNC if blocking else 0
        self._event: _runtime.Event | None = None

    @property
    def device(self) -> Device | None:
        return None if self._event is None else self._event.gpu.device

    @property
    def cuda_event(self) -> int:
        """The event's handle, which is 0 until it is first recorded."""
        return 0 if self._event is None else self._event.handle

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        gpu = _gpu(stream.device, "Event.record()")
        self._event = self._event or _runtime.Event(gpu, self._flags)
        if self._event.gpu is not gpu:
            raise RuntimeError(f"this event is {self.device}'s, and the stream is {gpu.device}'s")
        self._event.record(stream.cuda_stream)

    def wait(self, stream: Stream | None = None) -> None:
        """The stream's later work waits for this event; the host does not."""
        stream = stream or current_stream()
        if self._event is not None:
            _gpu(stream.device, "Event.wait()").wait(stream.cuda_stream, self._event)

    def query(self) -> bool:
        note_side_effect("it asks whether an event has happened")
        return self._event is None or self._event.is_done()

    def synchronize(self) -> None:
        note_side_effect("it waits for an event")
        if self._event is not None:
            self._event.wait()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`."""
        if (self._flags | end_event._flags) & _cu.CU_EVENT_DISABLE_TIMING:
            raise ValueError("both events must be made with enable_timing=True")
        if self._event is None or end_event._event is None:
            raise ValueError("both events must be recorded first")
        if not (self.query() and end_event.query()):
            raise RuntimeError("both events must have happened; call synchronize() first")
        return self._event.milliseconds_to(end_event._event)


# Memory


def _opened(device: DeviceLike) -> _runtime.Gpu | None:
    """The GPU, if it is in use. As in PyTorch, a question takes no memory on one that is not."""
    index = _index(device)
    return next((gpu for gpu in _opened_gpus() if gpu.device.index == index), None)


def _memory(device: DeviceLike) -> Any:
    graph_break("cuda's memory statistics depend on the work that was submitted before")
    gpu = _opened(device)
    return None if gpu is None else gpu.memory


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """The allocator's statistics, under PyTorch's names. It has only some of them."""
    memory = _memory(device)
    if memory is None:
        return {}
    return {
        "allocated_bytes.all.current": memory.allocated,
        "allocated_bytes.all.peak": memory.most_allocated,
        "reserved_bytes.all.current": memory.reserved,
        "reserved_bytes.all.peak": memory.most_reserved,
        "num_alloc_retries": memory.retries,
        "num_ooms": memory.failures,
    }


def memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    _describe(_index(device))  # raises if there is no such GPU
    if (memory := _memory(device)) is not None:
        memory.most_allocated, memory.most_reserved = memory.allocated, memory.reserved


reset_max_memory_allocated = reset_peak_memory_stats  # the older name


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """A table of `memory_stats`, which is as short as PyTorch's abbreviated one either way."""
    rows = [f"{name:<30}{value:>18,}" for name, value in memory_stats(device).items()]
    return "\n".join([f"tcompile's memory on cuda:{_index(device)}", *(rows or ["none"])])


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Reserving more than this share of the GPU's memory raises `OutOfMemoryError`."""
    if not isinstance(fraction, float):
        raise TypeError(f"the fraction must be a float, not {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction must be in [0, 1], not {fraction}")
    gpu = _gpu(device, "set_per_process_memory_fraction()")
    gpu.memory.limit = int(fraction * gpu.total_bytes)


def ipc_collect() -> None:
    """Does nothing. PyTorch frees GPU memory that it has shared with other processes here."""


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The GPU's free and total bytes."""
    return _gpu(device, "mem_get_info()").free_and_total()


def empty_cache() -> None:
    """Give the GPUs' cached memory back to the driver."""
    note_side_effect("it empties the cache of GPU memory")
    for gpu in _opened_gpus():
        gpu.empty_cache()


# Random numbers. One generator serves every device, so that a seed gives the same values on each.


def manual_seed(seed: int) -> None:
    """`tcompile.manual_seed`. With no GPU it does nothing, as in PyTorch."""
    seed = int(seed)
    if device_count():
        _random.manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def seed() -> None:
    """`tcompile.seed`. With no GPU it does nothing."""
    if device_count():
        _random.seed()


seed_all = seed


def initial_seed() -> int:
    current_device()  # raises if there is no GPU
    return _random.initial_seed()


def get_rng_state(device: DeviceLike = "cuda") -> Tensor:
    _describe(_index(device))
    return _random.default_generator._state_for("cuda")


def set_rng_state(new_state: Tensor, device: DeviceLike = "cuda") -> None:
    _describe(_index(device))
    _random.set_rng_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [_random.default_generator._state_for("cuda") for _ in range(device_count())]


def set_rng_state_all(new_states: list[Tensor]) -> None:
    for new_state in new_states:
        _random.set_rng_state(new_state)


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
