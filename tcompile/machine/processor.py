"""A CPU's registers and caches, and the sizes that follow from them."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
PANEL_BYTES = 64 << 10  # every packed panel of a matmul divides this


@dataclass(frozen=True)
class Processor:
    """A CPU's vectors and caches.

    The defaults are those of a small x86 core with AVX2. `runtime/cpu/c/processor.h` is C's view.
    """

    vector_bytes: int = 32
    registers: int = 16  # for vectors
    second_cache: int = 512 << 10  # bytes, for each core
    last_cache: int = 32 << 20  # bytes, which the cores share

    @property
    def lanes(self) -> int:
        """How many float32s a register holds."""
        return self.vector_bytes // 4

    @property
    def tile_rows(self) -> int:
        """The rows of a matmul's tile, which is two vectors wide and takes three quarters of the
        registers.
        """
        return self.registers * 3 // 8

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that tell the C compiler of it."""
        return (f"-DWIDEST_VECTOR={self.vector_bytes}",)

    @property
    def block_bytes(self) -> int:
        """The most of an operand that stays in the core's own cache while the others pass by."""
        half = min(max(self.second_cache // 2, 128 << 10), 1 << 20)
        return half // PANEL_BYTES * PANEL_BYTES

    def should_stream(self, nbytes: int) -> bool:
        """Whether a kernel that moves so much would only flush the cache with its results."""
        return 4 * nbytes > 3 * self.last_cache


@cache
def features() -> str:
    """The instruction sets of this machine, as the system lists them."""
    try:
        with open("/proc/cpuinfo") as info:
            return next(line for line in info if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.processor()


def _cache_sizes() -> dict[int, int]:
    """Bytes by level. Empty where the system does not tell."""
    try:
        return {
            int((each / "level").read_text()): int((each / "size").read_text().strip("K\n")) << 10
            for each in _CACHES.glob("index*")
        }
    except (OSError, ValueError):
        return {}


@cache
def this_processor() -> Processor:
    flags, sizes, usual = set(features().split()), _cache_sizes(), Processor()
    if flags >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}:
        vector_bytes, registers = 64, 32
    elif platform.machine() in ("aarch64", "arm64"):
        vector_bytes, registers = 16, 32
    else:  # C narrows the vectors of an older processor by itself
        vector_bytes, registers = usual.vector_bytes, usual.registers
    second = sizes.get(2) or usual.second_cache
    return Processor(vector_bytes, registers, second, sizes.get(3) or usual.last_cache)
