"""The cost model: how many seconds a piece of work should take on one chip.

Inlining, the choice between a library and a fused kernel, the partitioner, the memory budget and
the reports all ask here. The figures are in `chips.json`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import primitives as P
from ..ir.dtypes import DType, float64
from ..ir.graph import Node, operand_bytes
from ..ir.primitives import Kind
from ..ir.sym import hint

ELEMENT_BYTES = 4  # choices for one element are made as for a float32


class Work(NamedTuple):
    """What one launch has to do."""

    bytes_read: int = 0
    bytes_written: int = 0
    flops: int = 0
    multiplies: DType | None = None  # the type of its matmuls' operands, if it has matmuls
    flops_skipped: int = 0  # of those, for tiles that a mask is known to remove

    @property
    def nbytes(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class Costs:
    """One chip's rates. Its methods give seconds, unless they say otherwise."""

    bytes_per_second: float  # to and from main memory
    cached_bytes_per_second: float  # for a small value that a kernel reads over and over
    instructions_per_second: float  # each on one element, as `Primitive.cost` counts them
    flops_per_second: float  # float32, without tensor cores
    half_matmul_flops_per_second: float
    double_matmul_flops_per_second: float
    # The shares of those rates that a large matmul reaches.
    library_efficiency: float
    generated_efficiency: float
    unaligned_efficiency: float  # the library's, if rows do not start at multiples of 16 bytes
    launch_seconds: float

    def traffic(self, nbytes: float) -> float:
        return nbytes / self.bytes_per_second

    def instructions(self, count: float) -> float:
        return count / self.instructions_per_second

    def is_cheaper_to_repeat(self, instructions: int, *, stays_cached: bool) -> bool:
        """Whether computing an element again beats storing it and loading it."""
        rate = self.cached_bytes_per_second if stays_cached else self.bytes_per_second
        return instructions * rate <= 2 * ELEMENT_BYTES * self.instructions_per_second

    def is_launch_bound(self, nbytes: int) -> bool:
        """Whether starting a kernel takes longer than its traffic."""
        return self.traffic(nbytes) <= self.launch_seconds

    def matmul_rate(self, dtype: DType, *, tf32: bool, in_library: bool) -> float:
        """FLOPs a second."""
        if dtype.is_half:
            peak = self.half_matmul_flops_per_second
        elif dtype is float64:
            peak = self.double_matmul_flops_per_second
        else:
            peak = self.half_matmul_flops_per_second / 2 if tf32 else self.flops_per_second
        return peak * (self.library_efficiency if in_library else self.generated_efficiency)

    def launch(self, work: Work, *, tf32: bool, in_library: bool) -> tuple[float, str]:
        """A launch's seconds, and which of "memory" and "compute" sets them."""
        rate = self.flops_per_second
        if work.multiplies is not None:
            rate = self.matmul_rate(work.multiplies, tf32=tf32, in_library=in_library)
        seconds, bound = max(
            (self.traffic(work.nbytes), "memory"),
            ((work.flops - work.flops_skipped) / rate, "compute"),
        )
        return self.launch_seconds + seconds, bound

    def node(self, node: Node) -> float:
        """The seconds to compute a value from its operands. Only what cannot fuse pays for its
        traffic.
        """
        if node.op.kind in (Kind.VIEW, Kind.SOURCE) or node.op is P.Result:
            return 0.0
        if node.op is P.Extern:
            return self.launch(extern_work(node), tf32=False, in_library=True)[0]
        if node.op in (P.Matmul, P.GroupedMatmul):
            flops = 2 * hint(node.inputs[0].numel * node.shape[-1])
            rate = self.matmul_rate(node.inputs[0].dtype, tf32=False, in_library=True)
            return flops / rate + self.store_and_load(node)
        elements = (node.inputs[0] if node.op.kind is Kind.REDUCE else node).numel
        return self.instructions(hint(elements) * node.op.cost)

    def repeat(self, node: Node) -> float:
        """The seconds that computing a value again adds to a kernel that fuses it.

        Such a kernel reads and writes at least an element for each, and computes while it waits.
        """
        if node.op.kind is not Kind.POINTWISE:
            return 0.0
        each = self.instructions(node.op.cost) - self.traffic(2 * ELEMENT_BYTES)
        return max(each, 0.0) * hint(node.numel)

    def store_and_load(self, node: Node) -> float:
        return self.traffic(2 * hint(node.nbytes))


def extern_work(node: Node) -> Work:
    routine, results = node.routine, node.layouts
    operands = [tuple(map(hint, x.shape)) for x in node.inputs]
    shapes = [tuple(map(hint, x.shape)) for x in results]
    flops = routine.flops(operands, shapes)
    return Work(
        operand_bytes(node),
        sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, results)),
        flops,
        node.inputs[0].dtype if node.inputs else None,
        int(flops * routine.skipped_share(operands)),
    )
