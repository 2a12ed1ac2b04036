"""A sort as Triton. It works on the rows of a contiguous tensor, one row to a program."""

from __future__ import annotations

from ...ir.graph import Node
from ...ir.sym import hint
from ...runtime.plan import Launch
from ...runtime.triton.function import TritonFunction
from ..arguments import rows_launch
from .scalar import pointer_type
from .tiles import power_of_two

BLOCK = 1024

_HEAD = """import triton
import triton.language as tl


@triton.jit
def {name}(x, out, n):
    x += tl.program_id(0).to(tl.int64) * n
    out += tl.program_id(0).to(tl.int64) * n
    lane = tl.arange(0, {block}).to(tl.int64)
"""

# A bitonic network whose every comparison puts the earlier element first, so that it needs no
# padding to a power of two. Ties go by position, which makes it stable.
_SORT = """\
    for start in range(0, n, {block}):
        tl.store(out + start + lane, start + lane, start + lane < n)
    half = tl.full((), 1, tl.int64)
    while half < n:
        gap = half
        while gap > 0:
            tl.debug_barrier()
            for start in range(0, n, {block}):
                here = start + lane
                there = here ^ tl.where(gap == half, 2 * gap - 1, gap)
                paired = (here < there) & (there < n)
                first = tl.load(out + here, paired, other=0)
                second = tl.load(out + there, paired, other=0)
                a = tl.load(x + {low}, paired, other=0)
                b = tl.load(x + {high}, paired, other=0)
                tied = (a == b) | ((a != a) & (b != b))
                swap = paired & tl.where(tied, second < first, (a < b) | (b != b))
                tl.debug_barrier()
                tl.store(out + here, second, swap)
                tl.store(out + there, first, swap)
            gap = gap // 2
        half = half * 2
"""


def argsort(node: Node) -> Launch:
    length, name = node.shape[-1], node.op.name
    low, high = ("first", "second") if node.params[0] else ("second", "first")
    block = max(min(power_of_two(hint(length)), BLOCK), 32)
    source = (_HEAD + _SORT).format(name=name, block=block, low=low, high=high)
    pointers = ("x", pointer_type(node.inputs[0].dtype)), ("out", pointer_type(node.dtype))
    code = TritonFunction(name, source, (*pointers, ("n", "i64")), ())
    return rows_launch(node, "triton", code, (node.numel // length, length))
