"""On a GPU our kernels go to PyTorch's current stream, in memory from PyTorch's allocator, and
draw from PyTorch's generator for that GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from ..aot.node import BufferRef
from ..ir.layout import CPU, Device
from ..runtime.cuda.driver import OutOfMemoryError
from ..runtime.cuda.memory import ForeignBlock
from ..runtime.devices import gpu_of
from ..runtime.plan import Check

_KEY_LIMIT = 2**63 - 1


def capability_of(device: Device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device.index)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _lend(index: int, nbytes: int) -> tuple[int, torch.Tensor]:
    memory = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", index))
    return memory.data_ptr(), memory


def _error_words(index: int, count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int64, device=torch.device("cuda", index))


class _PyTorch:
    """Our `Lender` for one GPU."""

    def __init__(self, index: int) -> None:
        self._index = index

    def allocate(self, nbytes: int) -> tuple[int, torch.Tensor]:
        return _lend(self._index, nbytes)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def watch(self, checks: Sequence[Check]) -> tuple[int, Callable[[], None]]:
        """Error words for these checks, and what to call after the last launch.

        PyTorch's waits are not ours to see. So a failure is a device-side assertion, as in eager.
        """
        words = _error_words(self._index, len(checks))

        def assert_all() -> None:
            for check, is_fine in zip(checks, words.logical_not()):
                torch._assert_async(is_fine, check.summary())

        return words.data_ptr(), assert_all


def _draw(index: int, count: int) -> torch.Tensor:
    return torch.randint(_KEY_LIMIT, (count,), device=torch.device("cuda", index))


def random_keys(device: Device, count: int) -> list[BufferRef]:
    """Draw keys from the device's own generator. They stay there, so a CUDA graph can capture the
    draw.
    """
    if device.index is None or device is CPU:
        array = torch.randint(_KEY_LIMIT, (count,), device="cpu").numpy()
        first = array.ctypes.data
        return [(array, first + 8 * n, None, 0) for n in range(count)]
    keys = _draw(device.index, 2 * count)  # every second one is aligned as kernels prefer
    owner = ForeignBlock(gpu_of(device), keys.data_ptr(), 0, keys)
    return [(owner, owner.address + 16 * n, None, 0) for n in range(count)]


@contextmanager
def borrowing(devices: Iterable[Device]) -> Iterator[None]:
    with ExitStack() as stack:
        for device in devices:
            assert device.index is not None
            stream, lender = _stream(device.index), _PyTorch(device.index)
            stack.enter_context(gpu_of(device).borrowing(stream, lender))
        try:
            yield
        except OutOfMemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from error
