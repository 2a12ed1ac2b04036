"""The process's switches that change which kernels are made. Graphs are compiled for each value."""

from __future__ import annotations

from typing import NamedTuple


class Settings(NamedTuple):
    """The process's switches that a compilation depends on.

    `backends.py` gives these PyTorch's names. The defaults are PyTorch's too.
    """

    matmul_precision: str = "highest"  # anything else lets a GPU multiply float32 in TF32
    convolution_tf32: bool = True
    # Whether a matmul that is split along its inner size may add the parts in 16 bits.
    float16_partial_sums: bool = True
    bfloat16_partial_sums: bool = True
    deterministic: bool = False
    deterministic_convolution: bool = False
    libraries: bool = True
    cudnn_convolution: bool = True
    cudnn_attention: bool = True
    # PyTorch's other kernels for attention. The generated one stands for all three.
    flash_attention: bool = True
    efficient_attention: bool = True
    math_attention: bool = True

    @property
    def matmul_tf32(self) -> bool:
        return self.matmul_precision != "highest"
