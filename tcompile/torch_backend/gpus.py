"""On a GPU our kernels go to PyTorch's current stream, in memory from PyTorch's allocator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from ..ir.layout import Device
from ..runtime.devices import gpu_of


def _stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _lend(index: int, nbytes: int) -> tuple[int, torch.Tensor]:
    memory = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", index))
    return memory.data_ptr(), memory


@contextmanager
def borrowing(devices: Iterable[Device]) -> Iterator[None]:
    with ExitStack() as stack:
        for device in devices:
            assert device.index is not None
            lender = partial(_lend, device.index)
            stack.enter_context(gpu_of(device).borrowing(_stream(device.index), lender))
        yield
