"""PyTorch's choice among its attention kernels. There is one here, so the choice changes nothing."""

from __future__ import annotations

import contextlib
import enum
from typing import TYPE_CHECKING

from ..ops.missing import missing_names

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3


def sdpa_kernel(
    backends: SDPBackend | list[SDPBackend], set_priority: bool = False
) -> contextlib.nullcontext[None]:
    for backend in backends if isinstance(backends, list) else [backends]:
        if not isinstance(backend, SDPBackend):
            raise AssertionError(f"expected an SDPBackend or a list of them, not {backend!r}")
    return contextlib.nullcontext()


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
