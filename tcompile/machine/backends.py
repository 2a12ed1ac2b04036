"""The back ends' names, and what the passes that they share must know of each."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

from ..ir.dtypes import DType, bfloat16, float16, float32, float64
from ..ir.layout import CPU, Device


@dataclass(frozen=True)
class ChunkSizes:
    """The least that a chunk of a loss's logits should have. Each chunk reads the weight again."""

    nbytes: int = 8 << 20
    rows: int = 96
    rows_per_depth: float = 0.5  # times the matmul's inner size


@dataclass(frozen=True)
class Traits:
    """What passes and scheduling know of a back end: its kernels, and the sizes that suit them."""

    matmul_dtypes: tuple[DType, ...]
    parallel_rows: int  # a long reduction with fewer rows than this is done in two steps
    chunks: int  # how many chunks of rows a column reduction aims for
    shortest_chunk: int = 32  # rows
    widest_mixed: float = math.inf  # the most columns at which row and column reductions fuse
    logits: ChunkSizes = ChunkSizes()
    has_plain_matmul: bool = False  # a routine of its own, for a matmul without an epilogue
    has_convolution: bool = False  # a routine of its own, in place of the plain definition
    # A matmul takes an epilogue only within these sizes. With few rows or columns C's plain kernel
    # is quicker, and a deep product dwarfs its epilogue.
    smallest_with_epilogue: tuple[int, int] = (0, 0)
    deepest_with_epilogue: float = math.inf
    # Whether attention has whole rows of scores at hand, and shares them out among threads.
    holds_rows: bool = False
    # Whether a kernel passes values between its loops in small buffers, which stay in cache.
    works_in_cache: bool = False

    def for_cores(self, cores: int) -> Traits:
        """The same traits, with enough rows and chunks for each of a CPU's cores."""
        return replace(
            self,
            parallel_rows=max(self.parallel_rows, cores),
            chunks=max(self.chunks, 2 * cores),
            shortest_chunk=self.shortest_chunk if 2 * cores <= self.chunks else 8,
        )


TRAITS = {
    "c": Traits(
        matmul_dtypes=(float32, float64),
        parallel_rows=16,
        chunks=32,
        has_plain_matmul=True,
        has_convolution=True,
        smallest_with_epilogue=(64, 32),
        deepest_with_epilogue=768,
        holds_rows=True,
        works_in_cache=True,
    ),
    "triton": Traits(
        matmul_dtypes=(float16, bfloat16, float32),
        parallel_rows=128,
        chunks=512,
        widest_mixed=4096,  # what a program can hold in registers
        logits=ChunkSizes(32 << 20, 1024, 3),
    ),
}
_ALIASES = {"tcompile": "auto", "inductor": "auto", "eager": "numpy", "aot_eager": "numpy"}


def check_backend(name: object, what: str = "backend") -> str:
    """The back end's own name."""
    names = ["auto", *TRAITS, "numpy", *_ALIASES]
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"{what} is {name!r}; expected one of {', '.join(names)}")
    return _ALIASES.get(name, name)


def resolve_backend(name: str, device: Device = CPU) -> str:
    """What a checked name means now."""
    if name == "auto":
        name = check_backend(os.environ.get("TCOMPILE_BACKEND") or "auto", "TCOMPILE_BACKEND")
    if name != "auto":
        return name
    return "c" if device is CPU else "triton"
