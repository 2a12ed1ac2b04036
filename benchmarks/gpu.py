"""Times the kernels of a training step on an NVIDIA GPU, beside PyTorch eager and Inductor.

    python -m benchmarks.gpu [--group fusion,block] [--dtype bfloat16] [--json FILE]

Values are checked against PyTorch in float32 first. Times are medians by the device's clock, with
the L2 cache overwritten before each run. tcompile's time is that of its forward and backward launch
plans, with inputs already on the GPU; PyTorch's is that of a whole call.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tcompile
from tcompile.runtime.cuda_device import Gpu
from tcompile.runtime.cuda_driver import CudaError, system_driver
from tcompile.runtime.plan import Plan

from .staging import staged_on
from .workloads import WORKLOADS, make_cotangent, step

TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # of the norm of the difference, to the norm
Work = Callable[[], Any]


class Clock:
    """Its scratch memory is several times the L2 cache."""

    def __init__(self, gpu: Gpu, scratch_bytes: int = 1 << 29, runs: int = 15) -> None:
        self.gpu, self._scratch, self._runs = gpu, gpu.allocate(scratch_bytes), runs

    def ours(self, work: Work) -> float:
        times = []
        for _ in range(1 + self._runs):
            self.gpu.fill(self._scratch.address, 1, self._scratch.nbytes)
            times.append(self.gpu.milliseconds(work))
        return statistics.median(times[1:])

    def pytorch(self, work: Work) -> float:
        scratch, times = torch.empty(self._scratch.nbytes, dtype=torch.uint8, device="cuda"), []
        for _ in range(1 + self._runs):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            scratch.fill_(1)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return statistics.median(times[1:])

    def copy_bytes_per_ms(self) -> float:
        """Counting the bytes read and the bytes written."""
        other = self.gpu.allocate(self._scratch.nbytes)
        copy = partial(self.gpu.copy, other.address, self._scratch.address, other.nbytes)
        return 2 * other.nbytes / self.ours(copy)


def converted(tensors: Any, change: Callable[[Any], Any]) -> list[Any]:
    return [change(x.detach()).requires_grad_(x.requires_grad) for x in tensors]


def as_dtype(xp: Any, dtype: str, x: Any) -> Any:
    return x.to(getattr(xp, dtype)) if x.is_floating_point() else x


def measure(
    clock: Clock, name: str, size: str, dtype: str, peers: dict[str, Any], device: str = "cuda"
) -> dict[str, Any]:
    """`peers` has, for each name, what to wrap PyTorch's function in."""
    theirs, args = WORKLOADS[name].make(torch, size)
    args = converted(args, lambda x: as_dtype(torch, dtype, x.to(device)))
    exact = converted(args, partial(as_dtype, torch, "float32"))
    with torch.no_grad():
        seed = make_cotangent(torch, theirs(*exact))
    cotangent = as_dtype(torch, dtype, seed.to(device))
    expected = step(torch, theirs, exact, cotangent.float())

    row: dict[str, Any] = {"workload": name, "dtype": dtype, "ms": 0.0, "bytes": 0, "launches": 0}

    def watch(plan: Plan, run: Work) -> None:
        row["ms"] += clock.ours(run)
        row["bytes"] += sum(launch.bytes_read + launch.bytes_written for launch in plan.launches)
        row["launches"] += len(plan.launches)

    ours, given = WORKLOADS[name].make(tcompile, size)
    *given, seed = converted(
        [*given, tcompile.from_numpy(seed.numpy())], partial(as_dtype, tcompile, dtype)
    )
    with staged_on(clock.gpu, watch):
        got = step(tcompile, tcompile.compile(ours, backend="triton", fullgraph=True), given, seed)
    clock.gpu.empty_cache()
    errors = [
        (torch.from_numpy(a.detach().float().numpy()).to(device) - b).norm() / b.norm()
        for a, b in zip((got[0], *got[1]), (expected[0].detach(), *expected[1]), strict=True)
    ]
    row["error"] = torch.stack(errors).max().item()
    if not row["error"] < TOLERANCE[dtype]:
        raise AssertionError(f"wrong values: the relative error is {row['error']:.1e}")
    for peer, wrap in peers.items():
        row[f"{peer}_ms"] = clock.pytorch(partial(step, torch, wrap(theirs), args, cotangent))
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--group", default="fusion", help="of fusion, block, model and small")
    parser.add_argument("--dtype", default="bfloat16", choices=TOLERANCE)
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--json", type=Path, help="a file that is rewritten after each workload")
    options = parser.parse_args()
    names = [name for name, w in WORKLOADS.items() if w.group in options.group.split(",")]
    if not names:
        parser.error(f"no workload is in the group {options.group!r}")
    try:
        clock = Clock(Gpu(system_driver()))
    except CudaError as error:
        parser.exit(1, f"{error}\n")
    peers: dict[str, Any] = {"eager": lambda fn: fn}
    if not options.no_inductor:
        peers["inductor"] = partial(torch.compile, fullgraph=True, dynamic=False)
    limit, rows = clock.copy_bytes_per_ms(), []
    print(f"{clock.gpu.name} copies {limit / 1e6:,.0f} GB/s. Above 1x, tcompile is faster.")
    for name in names:
        try:
            row = measure(clock, name, "gpu", options.dtype, peers)
        except Exception as error:  # the others are still worth the machine's time
            traceback.print_exc()
            row = {"workload": name, "failed": repr(error)}
            print(f"{name:20}FAILED", flush=True)
        else:
            row["share_of_copy"] = row["bytes"] / row["ms"] / limit
            ratios = "".join(f"  {peer} {row[f'{peer}_ms'] / row['ms']:.2f}x" for peer in peers)
            print(f"{name:20}{row['ms']:8.3f} ms  {row['share_of_copy']:4.0%}{ratios}", flush=True)
        rows.append(row)
        torch.cuda.empty_cache()
        tcompile.empty_cache()
        if options.json:
            results = {"gpu": clock.gpu.name, "copy_bytes_per_ms": limit, "rows": rows}
            options.json.write_text(json.dumps(results, indent=1))
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
