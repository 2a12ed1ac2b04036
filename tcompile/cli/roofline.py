"""The least time that a kernel could take, from its traffic, its arithmetic and a data sheet."""

from __future__ import annotations

from typing import NamedTuple


class Machine(NamedTuple):
    name: str
    bytes_per_second: float
    flops_per_second: float  # float32, without tensor cores
    half_matmul_flops_per_second: float

    def estimate(self, nbytes: int, flops: int, source: str, types: set[str]) -> tuple[float, str]:
        """Seconds, and which of "memory" and "compute" sets them."""
        rate = self.flops_per_second
        if "tl.dot(" in source and {"*fp16", "*bf16"} & types:
            rate = self.half_matmul_flops_per_second
        elif 'precision="tf32"' in source:
            rate = self.half_matmul_flops_per_second / 2
        return max((nbytes / self.bytes_per_second, "memory"), (flops / rate, "compute"))


MACHINES = {
    "cpu": Machine("a nominal CPU", 50e9, 500e9, 500e9),
    "sm_80": Machine("A100 SXM 80 GB", 2.04e12, 19.5e12, 312e12),
    "sm_90": Machine("H100 SXM", 3.35e12, 67e12, 990e12),
    "sm_100": Machine("B200", 8e12, 75e12, 2250e12),
    "gfx942": Machine("MI300X", 5.3e12, 163e12, 1307e12),
}
