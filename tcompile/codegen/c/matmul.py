"""A launch of the packed matmul in `runtime/cpu/c/matmul.c`."""

from __future__ import annotations

import math
from functools import cache

from ...ir.dtypes import DType, float32
from ...ir.graph import Node, operand_bytes, strided
from ...ir.sym import ceil_div, hint, same
from ...machine.costs import Work
from ...runtime.cpu.toolchain import CFunction, bundled
from ...runtime.plan import Launch

SHARE_ROWS, SHARE_COLUMNS = 6, 32
SCRATCH_BYTES = 257 * 1024
PARALLEL_PRODUCTS = 1 << 18  # fewer multiplications than this are not worth a second thread


@cache
def library(dtype: DType) -> CFunction:
    flags = f"-DT={'float' if dtype is float32 else 'double'}", "-ffp-contract=fast"
    return CFunction(bundled("matmul.c"), flags, alone=True)


def generate(node: Node) -> Launch:
    *batch, m, n = node.shape
    depth = node.inputs[0].shape[-1]
    a, b = map(strided, node.inputs)
    assert a is not None and b is not None
    # Threads that share out the rows each pack all of B. With columns, each reads all of A, which
    # needs no packing if its rows are contiguous.
    by_columns = hint(n) * (4 if same(a[0][-1], 1) else 1) >= hint(m) and hint(n) > SHARE_COLUMNS
    strips = ceil_div(n, SHARE_COLUMNS) if by_columns else ceil_div(m, SHARE_ROWS)
    units = math.prod(batch) * strips
    products = node.numel * depth
    grain = units if isinstance(products, int) and products < PARALLEL_PRODUCTS else 0
    scalars = [units, grain, SCRATCH_BYTES, m, n, depth, int(by_columns)]
    scalars += [a[1], *a[0][-2:], b[1], *b[0][-2:], len(batch)]
    scalars += [number for dim in zip(batch, a[0], b[0]) for number in dim]
    work = Work(operand_bytes(node), hint(node.nbytes), 2 * hint(products), node.dtype)
    return Launch("matmul", "library", library(node.dtype), tuple(scalars), work)
