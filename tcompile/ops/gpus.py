"""Asking about GPUs, and choosing one. It is in this room so that `compile` follows it without a break."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..core.state import graph_break, note_side_effect, state
from ..ir.layout import Device
from ..runtime.devices import describe_gpu, gpu_count, gpu_of, is_usable_gpu, opened_gpus
from .arguments import DeviceLike

if TYPE_CHECKING:
    from ..runtime.cuda.device import Gpu


def gpu_index(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return state.gpu if device is None else device
    device = Device(device)
    if device.type != "cuda":
        raise ValueError(f"expected a CUDA device, not {device}")
    return state.gpu if device.index is None else device.index


def named_gpu(device: DeviceLike, why: str | None = None) -> Gpu:
    """The GPU that `device` means.

    Give `why` if the caller depends on the order of work. Under `compile` that is a graph break.
    """
    if why:
        graph_break(f"cuda.{why} depends on the work that was submitted before it")
    return gpu_of(Device("cuda", gpu_index(device)))


def device_count() -> int:
    return gpu_count()


def is_available() -> bool:
    """Whether tensors can go to "cuda". If not, `init()` raises with the reason."""
    return is_usable_gpu(state.gpu)


def init() -> None:
    named_gpu(None)


def is_initialized() -> bool:
    note_side_effect("it asks whether CUDA is initialized")
    return bool(opened_gpus())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available()


def is_tf32_supported() -> bool:
    return is_available()


def get_arch_list() -> list[str]:
    """Kernels are built for the GPUs that are there, so these are theirs."""
    usable = filter(is_usable_gpu, range(gpu_count()))
    return [f"sm_{major}{minor}" for major, minor in sorted({*map(get_device_capability, usable)})]


def current_device() -> int:
    describe_gpu(state.gpu)  # raises if there is none
    return state.gpu


def set_device(device: DeviceLike) -> None:
    """Choose this thread's GPU. A negative index changes nothing."""
    index = gpu_index(device)
    if index >= 0 and describe_gpu(index) and index != state.gpu:
        graph_break("the current GPU changes")
        state.gpu = index


class device:
    """In this block, "cuda" means the given GPU."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = -1 if device is None else gpu_index(device)

    def __enter__(self) -> None:
        self._before = state.gpu
        set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        if self.idx >= 0:
            set_device(self._before)


def get_device_name(device: DeviceLike = None) -> str:
    return describe_gpu(gpu_index(device)).name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    return describe_gpu(gpu_index(device)).capability


def get_device_properties(device: DeviceLike = None) -> Any:
    gpu = describe_gpu(gpu_index(device))
    return SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.total_bytes,
        multi_processor_count=gpu.units,
        L2_cache_size=gpu.l2_bytes,
        shared_memory_per_block_optin=gpu.shared_bytes,
        warp_size=32,
    )


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all the work on all of a GPU's streams."""
    named_gpu(device, "synchronize()").synchronize()
