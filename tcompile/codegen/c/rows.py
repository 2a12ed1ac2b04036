"""Sorts and selections as C. They work on the rows of a contiguous tensor, one row to a unit."""

from __future__ import annotations

from ...ir import primitives as P
from ...ir.graph import Node
from ...ir.sym import hint
from ...runtime.cpu.toolchain import SYMBOL, CFunction
from ...runtime.plan import Launch
from ..arguments import rows_launch

ELEMENTS_A_TASK = 1 << 14

_FRAME = """#include "vector.h"
#define LESS(a, b) (((a) < (b)) | (((b) != (b)) & ((a) == (a)))) /* NaN is the largest */
#define BEFORE(a, b) {before}

int {symbol}(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {{
    typedef {given} T;
    const i64 n = scalars[0], k = scalars[1];
    for (i64 row = begin; row < end; row++) {{
        const T *x = (const T *)buffers[0] + row * n;
        i64 *out = (i64 *)buffers[{last}] + row * k;
{body}
    }}
    return 0;
}}
#undef BEFORE"""

_MERGE_SORT = """\
        i64 *from = out, *to = (i64 *)scratch;
        for (i64 j = 0; j < n; j++) from[j] = j;
        for (i64 run = 1; run < n; run *= 2) {
            for (i64 start = 0; start < n; start += 2 * run) {
                const i64 middle = least(start + run, n), stop = least(start + 2 * run, n);
                i64 left = start, right = middle, next = start;
                while (left < middle && right < stop) {
                    const int overtakes = BEFORE(x[from[right]], x[from[left]]);
                    to[next++] = from[overtakes ? right : left];
                    right += overtakes, left += !overtakes;
                }
                while (left < middle) to[next++] = from[left++];
                while (right < stop) to[next++] = from[right++];
            }
            i64 *merged = to;
            to = from, from = merged;
        }
        if (from != out) __builtin_memcpy(out, from, n * sizeof *out);"""

_HEAP = """\
        /* The first k so far are a heap, with the last of them on top. */
#define LATER(i, j) (BEFORE(x[j], x[i]) | (!BEFORE(x[i], x[j]) & ((i) > (j))))
#define SINK(place, from, size) { \\
            const i64 sinking = place; \\
            i64 hole = from; \\
            for (i64 child; (child = 2 * hole + 1) < (size); hole = child) { \\
                child += child + 1 < (size) && LATER(out[child + 1], out[child]); \\
                if (LATER(sinking, out[child])) break; \\
                out[hole] = out[child]; \\
            } \\
            out[hole] = sinking; }
        for (i64 j = k - 1; j >= 0; j--) SINK(j, j, k)
        T bound = x[out[0]];
        for (i64 j = k; j < n; j++) {
            if (!BEFORE(x[j], bound)) continue;
            SINK(j, 0, k)
            bound = x[out[0]];
        }
        for (i64 size = k - 1; size > 0; size--) {
            const i64 top = out[0];
            SINK(out[size], 0, size)
            out[size] = top;
        }"""

_QUICKSELECT = """\
        /* Each round keeps one side of a pivot, in its order, so that ties go by place. */
        i64 *left = (i64 *)scratch, count = n, rank = ((const i64 *)buffers[1])[row];
        for (i64 j = 0; j < n; j++) left[j] = j;
        for (u64 random = 1;; random = random * 6364136223846793005u + 1442695040888963407u) {
            const T pivot = x[left[((random >> 24) + count / 2) % count]];
            i64 below = 0, above = 0, kept = 0;
            for (i64 j = 0; j < count; j++)
                below += LESS(x[left[j]], pivot), above += LESS(pivot, x[left[j]]);
            const int side = (rank >= count - above) - (rank < below);
            for (i64 j = 0; j < count; j++) {
                const i64 place = left[kept] = left[j];
                kept += LESS(pivot, x[place]) - LESS(x[place], pivot) == side;
            }
            rank -= side < 0 ? 0 : side > 0 ? count - above : below;
            count = kept;
            if (side == 0) break;
        }
        *out = left[rank];"""

_BODIES = {P.Argsort: _MERGE_SORT, P.TopK: _HEAP, P.Kth: _QUICKSELECT}


def generate(node: Node) -> Launch:
    length, count = node.inputs[0].shape[-1], node.shape[-1]
    source = _FRAME.format(
        symbol=SYMBOL,
        given=node.inputs[0].dtype.short,
        before="LESS(b, a)" if node.op is not P.Kth and node.descending else "LESS(a, b)",
        last=len(node.inputs),
        body=_BODIES[node.op],
    )
    grain = max(ELEMENTS_A_TASK // hint(length), 1)
    scratch = 0 if node.op is P.TopK else 8 * length
    scalars = node.numel // count, grain, scratch, length, count
    return rows_launch(node, "c", CFunction(source), scalars)
