"""`torch.multiprocessing`: Python's own, and PyTorch's for the rest, such as `spawn`."""

import multiprocessing as _standard
from typing import Any

from .ops.missing import from_pytorch


def __getattr__(name: str) -> Any:
    if name in _standard.__all__:
        return getattr(_standard, name)
    return from_pytorch(__name__, name)
