"""PyTorch's choice among its attention kernels. Here there are cuDNN's and the generated one."""

from __future__ import annotations

import enum
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ...ops.missing import missing_names
from ...ops.switches import sdp_kernel
from . import flex_attention

__all__ = ["SDPBackend", "flex_attention", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3


def sdpa_kernel(
    backends: SDPBackend | list[SDPBackend], set_priority: bool = False
) -> AbstractContextManager[None]:
    """As `backends.cuda.sdp_kernel`. If cuDNN is among them, it comes first in any order."""
    chosen = backends if isinstance(backends, list) else [backends]
    for backend in chosen:
        if not isinstance(backend, SDPBackend):
            raise AssertionError(f"expected an SDPBackend or a list of them, not {backend!r}")
    return sdp_kernel(
        enable_flash=SDPBackend.FLASH_ATTENTION in chosen,
        enable_math=SDPBackend.MATH in chosen,
        enable_mem_efficient=SDPBackend.EFFICIENT_ATTENTION in chosen,
        enable_cudnn=SDPBackend.CUDNN_ATTENTION in chosen,
    )


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
