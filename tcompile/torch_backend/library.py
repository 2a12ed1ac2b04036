"""cuDNN through PyTorch's operators, for machines that have PyTorch and not cuDNN's front end.

The operators make their own results, so each is copied once.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..ir.extern import Strided
from ..ir.routines import AttentionForward, in_pytorch
from ..runtime.cuda.calls import Argument, At, NativeCall
from ..runtime.cuda.cudnn import check_known_faults, version_name
from ..runtime.cuda.device import Gpu
from ..runtime.cuda.provider import LibraryError, LibraryMissing, Problem, Refused
from . import library_calls
from .tensors import THEIR_DTYPES


class ThroughPytorch:
    """A provider of cuDNN's calls that makes them through PyTorch's operators."""

    def __init__(self, gpu: Gpu) -> None:
        if not torch.backends.cudnn.is_available():
            raise LibraryMissing("this PyTorch was built without cuDNN")
        self.device, self._version = _device(gpu), torch.backends.cudnn.version()
        self._chip = gpu.chip
        self.name = f"{version_name(self._version)} through PyTorch {torch.__version__}"

    def plan(self, problem: Problem) -> _Operator:
        check_known_faults(problem, self._version, self._chip)
        if isinstance(problem.routine, AttentionForward) and problem.routine.window is not None:
            raise Refused("PyTorch's operator has no sliding window")
        return _Operator(problem, self.device)


def _device(gpu: Gpu) -> torch.device:
    return torch.device("cuda", gpu.device.index)


class _Operator:
    """A library call that is made through one of PyTorch's operators.

    It runs on PyTorch's current stream, which is the one that our kernels have borrowed.
    """

    workspace_bytes = 0
    can_be_captured = False

    def __init__(self, problem: Problem, device: torch.device) -> None:
        name, self._places, self._keywords = in_pytorch(*problem[:3])
        self._function, self._device = getattr(library_calls, name), device
        self._layouts = [
            (x, x.meta.span() * x.dtype.itemsize) for x in (*problem.operands, *problem.results)
        ]

    def _tensor(self, address: int, layout: Strided, nbytes: int) -> torch.Tensor:
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, nbytes)
        blank = torch.empty(0, dtype=THEIR_DTYPES[layout.dtype], device=self._device)
        return blank.set_(storage, 0, layout.shape, layout.strides)

    def calls(self, addresses: Sequence[At], workspace: Argument, stream: At) -> list[NativeCall]:
        return []

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        tensors = [self._tensor(addresses[n], *self._layouts[n]) for n in self._places]
        try:
            self._function(*tensors, **self._keywords)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise LibraryError(str(error).partition("\n")[0]) from error
