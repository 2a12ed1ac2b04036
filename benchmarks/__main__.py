"""Times a training step of each workload on the CPU, beside PyTorch eager and Inductor.

    python -m benchmarks [--group fusion] [--only rmsnorm,gpt2] [--no-inductor]

Values are checked against PyTorch first. A ratio above 1 means that tcompile is faster.
"""

import argparse
import ctypes
import statistics
import sys
from functools import partial

import numpy as np
import torch

import tcompile

from . import varied  # noqa: F401 - adds its workloads
from .timing import race
from .workloads import WORKLOADS, make_cotangent, step


def keep_freed_memory() -> None:
    """Otherwise PyTorch spends much of a step faulting in pages that glibc has just given back."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def measure(name: str, inductor: bool, dynamic: bool) -> dict[str, float]:
    steps = {}
    for peer, xp in [("tcompile", tcompile), ("eager", torch), *[("inductor", torch)] * inductor]:
        fn, args = WORKLOADS[name].make(xp, "cpu")
        with xp.no_grad():
            cotangent = make_cotangent(xp, fn(*args))
        compiled = fn if peer == "eager" else xp.compile(fn, fullgraph=True, dynamic=dynamic)
        steps[peer] = partial(step, xp, compiled, args, cotangent)
    (out, grads), (expected, expected_grads) = steps["tcompile"](), steps["eager"]()
    for ours, theirs in zip((out, *grads), (expected, *expected_grads), strict=True):
        a, b = ours.detach().float().numpy(), theirs.detach().float().numpy()
        tolerance = 3e-2 if theirs.dtype is torch.bfloat16 else 1e-4
        if not np.abs(a - b).max() <= tolerance * np.abs(b).max():
            raise SystemExit(f"{name}: tcompile's values differ from PyTorch's")
    return race(steps)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--group", choices=sorted({w.group for w in WORKLOADS.values()}))
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(WORKLOADS))
    parser.add_argument(
        "--no-inductor", action="store_true", help="it takes about 15 s a workload to build"
    )
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    options = parser.parse_args()
    if unknown := set(options.only) - set(WORKLOADS):
        parser.error(f"no workload is called {min(unknown)}; there are {', '.join(WORKLOADS)}")
    keep_freed_memory()
    ratios: dict[str, list[float]] = {}
    for name in (n for n in options.only if options.group in (None, WORKLOADS[n].group)):
        times = measure(name, not options.no_inductor, options.dynamic)
        ours = times.pop("tcompile")
        for peer, seconds in times.items():
            ratios.setdefault(peer, []).append(seconds / ours)
        shown = "".join(f"  {peer} {values[-1]:5.2f}x" for peer, values in ratios.items())
        print(f"{name:20}{ours * 1e3:9.3f} ms{shown}", flush=True)
    means = "".join(
        f"  {peer} {statistics.geometric_mean(values):5.2f}x" for peer, values in ratios.items()
    )
    print(f"{'geometric mean':32}{means}")


if __name__ == "__main__":
    main()
