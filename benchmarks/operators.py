"""Every row of the operator table at large and lopsided sizes, forward and backward, beside PyTorch.

    python -m benchmarks.operators [-k TEXT] [--ways eager compiled] [--json FILE]

It prints the CPU time on one thread and the rise of the resident memory, and last the worst rows.
It needs Linux: each row runs in a process of its own, within limits.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import gc
import json
import math
import multiprocessing
import resource
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch

import tcompile

from .entrants import Entrant
from .meters import CpuMeter

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "ops"))
from table import N, Row, gather, ints, real

ENOUGH_ELEMENTS, ENOUGH_SECONDS = 1 << 18, 0.005  # a row grows until PyTorch has either
MOST_BYTES, MOST_SECONDS = 3 << 30, 20
# For a scale, the table's free size, and what its other sizes are multiplied by.
SHAPES = {
    "long": lambda scale: (5 * scale, 1),
    "wide": lambda scale: (5, scale),
    "even": lambda scale: (5 * scale, scale),
}
TABLE, IDS = real(50_000, 128), ints(50_000, 64)
# What growing the table's inputs does not reach: large arguments, and small changes to much.
GIVEN = [
    Row(code, dict(zip("abc", inputs)))
    for code, *inputs in [
        ("a.topk(50)", real(16, 128_000)),
        ("a.topk(8)", real(8192, 128)),
        ("a.topk(20_000), a.kthvalue(999)", real(1_000_000)),
        ("a.median(1)", real(16, 128_000)),
        ("a[b] = c; a[:1]", TABLE.fixed, IDS, real(64, 128).fixed),
        ("a.index_add_(0, b, c)[:1]", TABLE.fixed, IDS, real(64, 128).fixed),
        ("a.index_copy_(0, b, c)[:1]", TABLE.fixed, IDS, real(64, 128).fixed),
        ("a.index_fill_(0, b, 0)[:1]", TABLE.fixed, IDS),
        ("a.scatter_(1, b, 0.0)[:1]", real(64, 100_000).fixed, ints(100_000, 64, 2)),
        ("a.fill_diagonal_(0)[:1]", real(2048, 2048).fixed),
        ("a.trace(), a.diag()", real(2048, 2048)),
        ("F.embedding(b, a)", real(1000, 256), ints(1000, 16_384)),
        ("F.embedding_bag(b, a)", real(1000, 128), ints(1000, 256, 256)),
        ("a @ b", real(512, 512), real(256, 512, 4)),
        ("a @ b", real(256, 2, 512), real(1, 512, 512)),
        ("torch.cdist(a, b, 1)", real(400, 128), real(400, 128)),
        ("F.bilinear(a, b, c)", real(1024, 128), real(1024, 128), real(128, 128, 128)),
        ("F.max_pool2d(a, 13, 1, 6)", real(4, 64, 20, 20)),
        ("F.avg_pool2d(a, 15, 1, 7)", real(4, 16, 64, 64)),
        ("F.avg_pool1d(a, 512, 1)", real(4, 8, 4096)),
        ("F.max_pool1d(a, 512, 1)", real(4, 8, 4096)),
        ("a.unfold(1, 512, 4).sum(2)", real(8, 16_000)),
        ("F.interpolate(a, 8, mode='bilinear')", real(8, 3, 512, 512)),
        ("F.interpolate(a, 256, mode='bicubic')", real(8, 3, 8, 8)),
        ("F.interpolate(a, 256)", real(8, 3, 32, 32)),
        ("F.scaled_dot_product_attention(a, a, a, is_causal=True)", real(1, 2, 2048, 16)),
        ("torch.multinomial(a.exp(), 4)", real(16, 128_000).fixed),
    ]
]


def scaled(row: Row, shape: str, scale: int) -> Row:
    free, factor = SHAPES[shape](scale)

    def sizes(given: tuple) -> tuple:
        return tuple(free if n == N else n * factor if n > 1 else n for n in given)

    return replace(row, inputs={k: replace(x, shape=sizes(x.shape)) for k, x in row.inputs.items()})


def tensors_in(result: object) -> list:
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if hasattr(result, "requires_grad") else []


def step_of(row: Row, library, compiled: bool = False):
    """A function that runs the row and its backward, and gives the size of its largest tensor."""
    inputs, function = row.arguments(library, "float32"), row.function(library)
    function = tcompile.compile(function) if compiled else function
    trained = [x for x in inputs if x.requires_grad]

    def step() -> int:
        outputs = tensors_in(function(*inputs))
        roots = [y for y in outputs if y.requires_grad]
        if roots and trained and row.order:
            library.autograd.grad(roots, trained, [y.detach() for y in roots], allow_unused=True)
        return max((x.numel() for x in inputs + outputs), default=0)

    return step


def seconds_of(step) -> float:
    began = time.thread_time()  # under a limit, the process's own clock moves only in ticks
    step()
    return time.thread_time() - began


def shapes_of(row: Row) -> list[str]:
    """Those that differ for it."""
    sizes = {n for x in row.inputs.values() for n in x.shape if n != 1}
    if N not in sizes:
        return ["wide"] if sizes else []
    return list(SHAPES) if len(sizes) > 1 else ["long"]


def grown(row: Row, shape: str) -> Row | None:
    """None if PyTorch refuses the row in this shape, or if it does not grow."""
    if shape == "given":
        return row
    scale, last = 1, 0
    while True:
        larger = scaled(row, shape, scale)
        try:
            step = step_of(larger, torch)
            elements = step()
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        if elements >= ENOUGH_ELEMENTS or (scale > 1 and seconds_of(step) > ENOUGH_SECONDS):
            return larger
        if scale > 1 << 18:
            return None
        scale *= 8 if scale > 1 and elements < min(16 * last, ENOUGH_ELEMENTS >> 8) else 2
        last = elements


def measure(row: Row, shape: str, ways: list[str], send) -> None:
    warnings.simplefilter("ignore")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS,) * 2)
    if (row := grown(row, shape)) is None:
        return
    send(("inputs", [x.shape for x in row.inputs.values()]))
    for way in ("torch", *ways):
        try:
            step = step_of(row, torch if way == "torch" else tcompile, way == "compiled")
            first = seconds_of(step)
            nbytes = CpuMeter().peak_bytes(Entrant(way, step, None))
            is_plain = way == "eager" and first > 0.1  # so slow that once is enough
            send((way, (first if is_plain else seconds_of(step), nbytes)))
        except MemoryError:
            continue


def run(row: Row, shape: str, ways: list[str]) -> dict | None:
    """A way that passes a limit has infinite figures."""
    results, theirs = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=measure, args=(row, shape, ways, theirs.send))
    process.start()
    process.join()
    found = {}
    while results.poll():
        found.update([results.recv()])
    failed = dict.fromkeys(ways, (math.inf, math.inf))
    return {"code": row.code, "shape": shape, **failed, **found} if "torch" in found else None


def ratios(result: dict, way: str) -> tuple[float, float]:
    """Of time and of memory. Less than half a millisecond, or 2 MB, counts as that much."""
    pairs = zip(result[way], result["torch"], (5e-4, 2e6))
    return tuple(max(ours, least) / max(theirs, least) for ours, theirs, least in pairs)


def line(result: dict, ways: list[str]) -> str:
    seconds, nbytes = result["torch"]
    ours = "".join("  {} {:6.1f}x {:5.1f}x".format(way, *ratios(result, way)) for way in ways)
    return (
        f"{1e3 * seconds:6.1f} ms {nbytes / 1e6:5.0f} MB{ours}  {result['code']} {result['inputs']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", nargs="+", default=[""], help="only rows with one of these texts")
    parser.add_argument("--ways", nargs="+", choices=["eager", "compiled"])
    parser.add_argument("--shapes", nargs="+", choices=["given", *SHAPES])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    ways, results = options.ways or ["eager", "compiled"], []
    torch.set_num_threads(1)
    tcompile.set_num_threads(1)
    for library in (torch, tcompile):  # what is imported on first use, once and not in each process
        step_of(
            Row("a.sum(0)", {"a": real(2, 2)}), library, library is tcompile and "compiled" in ways
        )()
    gc.freeze()  # or each process would copy the pages that its collector visits
    cases = [(row, shape) for row in gather()[0] for shape in shapes_of(row)]
    for row, shape in [(row, "given") for row in GIVEN] + cases:
        is_wanted = shape in (options.shapes or [shape]) and any(x in row.code for x in options.k)
        if is_wanted and (result := run(row, shape, ways)):
            results.append(result)
            print(line(result, ways), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results))
    for way in ways:
        for place, what in enumerate(("time", "memory")):
            ranked = sorted(results, key=lambda result: -ratios(result, way)[place])
            middle = ratios(ranked[len(ranked) // 2], way)[place]
            print(
                f"\n{way} {what}: the median of {len(ranked)} is {middle:.1f}x, and the worst are"
            )
            print(*(line(result, [way]) for result in ranked[:15]), sep="\n")


if __name__ == "__main__":
    main()
