"""A sort as C. It works on the rows of a contiguous tensor, one row to a unit."""

from __future__ import annotations

from ...ir.graph import Node
from ...ir.sym import hint
from ...runtime.cpu.toolchain import SYMBOL, CFunction
from ...runtime.plan import Launch
from ..arguments import rows_launch

ELEMENTS_A_TASK = 1 << 14

_FRAME = """#include "vector.h"

int {symbol}(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {{
    const i64 n = scalars[0];
    for (i64 row = begin; row < end; row++) {{
        const {given} *x = (const {given} *)buffers[0] + row * n;
        {made} *out = ({made} *)buffers[1] + row * n;
{body}
    }}
    return 0;
}}"""

_MERGE_SORT = """\
        i64 *from = out, *to = (i64 *)scratch;
        for (i64 j = 0; j < n; j++) from[j] = j;
        for (i64 run = 1; run < n; run *= 2) {{
            for (i64 start = 0; start < n; start += 2 * run) {{
                const i64 middle = least(start + run, n), stop = least(start + 2 * run, n);
                i64 left = start, right = middle, k = start;
                while (left < middle && right < stop) {{
                    const {given} a = x[from[{low}]], b = x[from[{high}]];
                    const int overtakes = (a < b) | ((b != b) & (a == a)); /* NaN is the largest */
                    to[k++] = from[overtakes ? right : left];
                    right += overtakes, left += !overtakes;
                }}
                while (left < middle) to[k++] = from[left++];
                while (right < stop) to[k++] = from[right++];
            }}
            i64 *merged = to;
            to = from, from = merged;
        }}
        if (from != out) __builtin_memcpy(out, from, n * sizeof *out);"""


def argsort(node: Node) -> Launch:
    length, given = node.shape[-1], node.inputs[0].dtype.short
    low, high = ("left", "right") if node.params[0] else ("right", "left")
    body, scratch = _MERGE_SORT.format(given=given, low=low, high=high), 8 * length
    source = _FRAME.format(symbol=SYMBOL, given=given, made=node.dtype.short, body=body)
    grain = max(ELEMENTS_A_TASK // hint(length), 1)
    return rows_launch(node, "c", CFunction(source), (node.numel // length, grain, scratch, length))
