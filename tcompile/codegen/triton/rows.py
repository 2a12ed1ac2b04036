"""Sorts and selections as Triton. They work on the rows of a contiguous tensor, one to a program."""

from __future__ import annotations

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, DType
from ...ir.graph import Node
from ...ir.sym import hint
from ...runtime.plan import Launch
from ...runtime.triton.function import TritonFunction
from ..arguments import rows_launch
from .scalar import pointer_type
from .tiles import power_of_two

BLOCK = 1024
FEW = 64  # so many elements are quicker to pick one by one than by their bound

_HEAD = """import triton
import triton.language as tl


@triton.jit
def key_of(x):
    # An integer that is smaller for what comes earlier.
{key}


@triton.jit
def {name}({pointers}, n, k):
    row = tl.program_id(0).to(tl.int64)
    x += row * n
    out += row * k
    lane = tl.arange(0, {block}).to(n.dtype)
"""

_FLOAT_KEY = """\
    bits = x.to({whole}, bitcast=True)
    size = bits & {highest}
    key = tl.where(x != x, {highest}, tl.where(bits < 0, -size, size))"""

_ALL = """\
    for start in range(0, n, {block}):
        tl.store(out + start + lane, start + lane, start + lane < n)
"""

# A bitonic network whose every comparison puts the earlier element first, so that it needs no
# padding to a power of two. Ties go by position, which makes it stable.
_SORT = """\
    half = tl.full((), 1, n.dtype)
    while half < k:
        gap = half
        while gap > 0:
            tl.debug_barrier()
            for start in range(0, k, {block}):
                here = start + lane
                there = here ^ tl.where(gap == half, 2 * gap - 1, gap)
                paired = (here < there) & (there < k)
                first = tl.load(out + here, paired, other=0)
                second = tl.load(out + there, paired, other=0)
                a = key_of(tl.load(x + first, paired, other=0))
                b = key_of(tl.load(x + second, paired, other=0))
                swap = paired & tl.where(a == b, second < first, b < a)
                tl.debug_barrier()
                tl.store(out + here, second, swap)
                tl.store(out + there, first, swap)
            gap = gap // 2
        half = half * 2
"""

# Each round finds the earliest element after the last one that was found.
_ONE_BY_ONE = """\
    bound = tl.full((), {lowest}, {whole})
    found = tl.full((), -1, n.dtype)
    for rank in range(0, k):
        best = tl.full([{block}], {highest}, {whole})
        place = tl.zeros([{block}], n.dtype) + n
        for start in range(0, n, {block}):
            here = start + lane
            key = key_of(tl.load(x + here, here < n, other=0))
            is_left = (here < n) & tl.where(key == bound, here > found, key > bound)
            is_better = is_left & ((key < best) | (place == n))
            best = tl.where(is_better, key, best)
            place = tl.where(is_better, here, place)
        bound = tl.min(best, 0)
        found = tl.min(tl.where(best == bound, place, n), 0)
        tl.store(out + rank, found)
"""

# The key that has a rank, bit by bit, and the number of keys before it.
_BOUND = """\
    rank = {rank}
    bound = tl.full((), {lowest}, {whole})
    ahead = tl.zeros((), n.dtype)
    for bit in range(0, {bits}):
        trial = bound + (tl.full((), 1, {whole}) << ({bits} - 1 - bit))
        counts = tl.zeros([{block}], n.dtype)
        for start in range(0, n, {block}):
            inside = start + lane < n
            key = key_of(tl.load(x + start + lane, inside, other=0))
            counts += (inside & (key < trial)).to(n.dtype)
        count = tl.sum(counts, 0)
        bound = tl.where(count <= rank, trial, bound)
        ahead = tl.where(count <= rank, count, ahead)
    before = tl.zeros((), n.dtype)
    ties = ahead
    for start in range(0, n, {block}):
        here = start + lane
        key = key_of(tl.load(x + here, here < n, other=0))
        is_tied = (here < n) & (key == bound)
        tied_rank = ties + tl.cumsum(is_tied.to(n.dtype), 0) - 1
        ties += tl.sum(is_tied.to(n.dtype), 0)
"""

_AT_BOUND = """\
        tl.store(out + 0 * lane, here, is_tied & (tied_rank == rank))
"""

_UP_TO_BOUND = """\
        tl.store(out + tied_rank, here, is_tied & (tied_rank <= rank))
        is_ahead = (here < n) & (key < bound)
        tl.store(out + before + tl.cumsum(is_ahead.to(n.dtype), 0) - 1, here, is_ahead)
        before += tl.sum(is_ahead.to(n.dtype), 0)
"""


def _key(dtype: DType, descending: bool, whole: str, highest: int) -> str:
    key = _FLOAT_KEY if dtype.kind == FLOAT else "    key = x.to({whole})"
    result = "~key" if descending else "key"
    return f"{key.format(whole=whole, highest=highest)}\n    return {result}"


def generate(node: Node) -> Launch:
    """The launch of an `Argsort`, a `TopK` or a `Kth`, put together from the templates above."""
    x, count = node.inputs[0], node.shape[-1]
    length, bits = x.shape[-1], max(8 * x.dtype.itemsize, 32)
    pointers = {"x": pointer_type(x.dtype), "out": "*i64"}
    if node.op is P.Kth:
        body, pointers = _BOUND + _AT_BOUND, {"x": pointers["x"], "ranks": "*i64", "out": "*i64"}
    elif node.op is P.Argsort:
        body = _ALL + _SORT
    else:
        body = _ONE_BY_ONE if hint(count) <= FEW else _BOUND + _UP_TO_BOUND + _SORT
    block = max(min(power_of_two(hint(length)), BLOCK), 32)
    whole, highest = f"tl.int{bits}", 2 ** (bits - 1) - 1
    source = (_HEAD + body).format(
        name=node.op.name,
        pointers=", ".join(pointers),
        key=_key(x.dtype, node.op is not P.Kth and node.descending, whole, highest),
        rank="tl.load(ranks + row)" if node.op is P.Kth else "k - 1",
        block=block,
        bits=bits,
        whole=whole,
        highest=highest,
        lowest=-highest - 1,
    )
    size = "i32" if length < 2**30 else "i64"
    # One warp reduces a short row without a barrier.
    warps = 4 if node.op is P.Argsort or block > 256 else 1
    signature = (*pointers.items(), ("n", size), ("k", size))
    code = TritonFunction(node.op.name, source, signature, (), warps)
    return rows_launch(node, "triton", code, (node.numel // count, length, count))
