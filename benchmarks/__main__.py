"""Times a training step of each workload on the CPU, beside PyTorch eager, Inductor and JAX.

    python -m benchmarks [--group fusion,small] [--only rmsnorm] [--json FILE] [--chart FILE.svg]

Values are checked against PyTorch first. A ratio above 1 means that tcompile is faster. JAX takes
part where it is installed. The other modules here are benchmarks too: python -m benchmarks.start
"""

import argparse
import ctypes
import json
import statistics
import sys
from pathlib import Path

import numpy as np

from .chart import bar_chart
from .contestants import add_choice_of_workloads, chosen_workloads, has_jax_twin, training_step
from .timing import race

PEERS = ("eager", "inductor", "jax")


def keep_freed_memory() -> None:
    """Otherwise the peers spend much of a step faulting in pages that glibc has just given back."""
    if sys.platform == "linux":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for setting, value in ((mmap_max, 0), (trim_threshold, -1), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def check(name: str, result: tuple, expected: tuple) -> None:
    for ours, theirs in zip((result[0], *result[1]), (expected[0], *expected[1]), strict=True):
        a, b = ours.detach().float().numpy(), theirs.detach().float().numpy()
        tolerance = 3e-2 if theirs.element_size() == 2 else 1e-4
        if not np.abs(a - b).max() <= tolerance * np.abs(b).max():
            raise SystemExit(f"{name}: tcompile's values differ from PyTorch's")


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    contestants = [
        "tcompile",
        "eager",
        *["inductor"] * options.inductor,
        *["whole", "jax"] * has_jax_twin(name),
    ]
    steps = {
        contestant: training_step(contestant, name, options.dynamic) for contestant in contestants
    }
    for ours in {"tcompile", "whole"} & set(steps):
        check(name, steps[ours](), steps["eager"]())
    times = race(steps)
    ratios = {
        peer: times[peer] / times["whole" if peer == "jax" else "tcompile"]
        for peer in PEERS
        if peer in times
    }
    return {"ms": 1e3 * times["tcompile"], **ratios, "fastest": min(ratios.values())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_choice_of_workloads(parser)
    parser.add_argument(
        "--no-inductor", dest="inductor", action="store_false", help="it is slow to build"
    )
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    names = chosen_workloads(options)
    if not names:
        parser.error("no workload is in both --group and --only")
    keep_freed_memory()
    rows = {}
    for name in names:
        rows[name] = row = measure(name, options)
        ratios = "".join(
            f"  {peer} {row[peer]:5.2f}x" for peer in (*PEERS, "fastest") if peer in row
        )
        print(f"{name:22}{row['ms']:9.3f} ms{ratios}", flush=True)
    fastest = {name: row["fastest"] for name, row in rows.items()}
    print(
        f"geometric mean against the fastest peer: {statistics.geometric_mean(fastest.values()):.2f}x"
    )
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if options.chart:
        options.chart.write_text(
            bar_chart("Speed of a training step against the fastest peer", fastest)
        )


if __name__ == "__main__":
    main()
