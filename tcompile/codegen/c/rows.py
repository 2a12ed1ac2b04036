"""Scans and sorts as C. Each works on the rows of a contiguous tensor, one row to a unit."""

from __future__ import annotations

from ...ir import primitives as P
from ...ir.dtypes import FLOAT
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

_SCAN = """\
        {wide} total = x[0];
        out[0] = x[0];
        for (i64 j = 1; j < n; j++) out[j] = total = {combine};"""

_COMBINE = {
    P.Sum: "total + x[j]",
    P.Prod: "total * x[j]",
    P.Max: "x[j] > total || x[j] != x[j] ? x[j] : total",
    P.Min: "x[j] < total || x[j] != x[j] ? x[j] : total",
}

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


def _launch(node: Node, body: str, scratch: int) -> Launch:
    length, given = node.shape[-1], node.inputs[0].dtype.short
    source = _FRAME.format(symbol=SYMBOL, given=given, made=node.dtype.short, body=body)
    grain = max(ELEMENTS_A_TASK // hint(length), 1)
    return rows_launch(node, "c", CFunction(source), (node.numel // length, grain, scratch, length))


def scan(node: Node) -> Launch:
    wide = "f64" if node.dtype.kind == FLOAT else node.dtype.short  # as in eager
    return _launch(node, _SCAN.format(wide=wide, combine=_COMBINE[node.params[0]]), 0)


def argsort(node: Node) -> Launch:
    low, high = ("left", "right") if node.params[0] else ("right", "left")
    body = _MERGE_SORT.format(given=node.inputs[0].dtype.short, low=low, high=high)
    return _launch(node, body, 8 * node.shape[-1])
