"""Times a training step of each workload, beside PyTorch eager, Inductor and other peers.

    python -m benchmarks [--device cuda] [--group fusion,small] [--json FILE] [--chart FILE.svg]

Values are checked against PyTorch in float32 first. A ratio above 1 means that tcompile is faster.
A peer takes part where it is installed and applies. "limit" is the share of the measured rate of
copying, or of a large matmul, whichever is higher, that tcompile's launches reach.
The other modules here are benchmarks too: python -m benchmarks.start
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tcompile
from tcompile.runtime import events

from .chart import bar_chart
from .contestants import add_choice_of_workloads, chosen_workloads
from .entrants import OURS, PEERS, Contest, Entrant, Setting
from .meters import CpuMeter, GpuMeter
from .timing import restart_with_equal_memory
from .workloads import WORKLOADS

Row = dict[str, Any]


def relative_error(result: tuple, expected: tuple) -> float:
    """The largest, over the output and the gradients, of the difference's norm to the norm."""
    errors = []
    for got, wanted in zip((result[0], *result[1]), (expected[0], *expected[1]), strict=True):
        if isinstance(got, tcompile.Tensor):
            got = torch.from_dlpack(got.detach().to(wanted.device.type))
        elif not isinstance(got, torch.Tensor):
            got = torch.from_numpy(np.array(got, np.float32))
        difference = got.detach().to(wanted.device).float() - wanted
        errors.append(difference.norm() / wanted.norm().clamp(min=1e-30))
    return torch.stack(errors).max().item()


def measure(contest: Contest, meter: Any, peers: list[str], limits: dict[str, float]) -> Row:
    """Raises if tcompile fails or is wrong. A peer that does is noted, and left out."""
    peers = [peer for peer in peers if contest.has(peer)]
    expected, entrants, results, plans = contest.reference(), {}, {}, []
    is_half = contest.their_seed.element_size() == 2 or contest.their_args[0].element_size() == 2

    def checked_step(entrant: Entrant) -> tuple[float, float | None]:
        """Its seconds, and its error if that can be known."""
        tcompile.manual_seed(0)
        start, result = time.perf_counter(), entrant.step()
        meter.synchronize()
        seconds = time.perf_counter() - start
        draws_others = contest.is_random and entrant.library != "tcompile"
        return seconds, None if draws_others else relative_error(result, expected)

    eager_error = checked_step(contest.entrant("eager"))[1] or 0
    tolerance = max(3e-2 if is_half else 1e-4, 2 * eager_error)
    if WORKLOADS[contest.name].group == "vision":
        tolerance = max(tolerance, 1e-2)  # rounding takes some ReLU's input across zero

    torch.cuda.empty_cache()  # the reference's memory, which tcompile's allocator cannot take

    def note_plan(event: events.CompilerEvent) -> None:
        if who == "tcompile" and "region" in event.facts:
            plans.append(event.facts["region"].plan)

    for who in dict.fromkeys(["tcompile", *(PEERS[peer] for peer in peers), *peers]):
        try:
            entrant = contest.entrant(who)
            with events.listening(note_plan):  # CUDA graphs take over after the first calls
                steps = [checked_step(entrant) for _ in range(4 if "graphs" in who else 1)]
            for _, off in steps:
                if off is not None and not off <= tolerance:
                    raise AssertionError(f"{who}'s values are off by {off:.1e}")
            found = {"first_call_s": steps[0][0], "error": steps[-1][1]}
            # A replay's memory is in a pool of its own, which PyTorch's counters do not show.
            found["peak_bytes"] = None if who == "inductor_graphs" else meter.peak_bytes(entrant)
        except Exception as error:
            if who in OURS:
                raise
            results[who] = {"failed": f"{type(error).__name__}: {error}"[:500]}
        else:
            entrants[who], results[who] = entrant, found
    expected = None  # its memory
    for who, times in meter.times(entrants).items():
        results[who] |= times
    ms, launches = results["tcompile"]["ms"], [x for plan in plans for x in plan.launches]
    ratios = {p: results[p]["ms"] / results[PEERS[p]]["ms"] for p in peers if p in entrants}
    moved = sum(launch.work.nbytes for launch in launches)
    return {
        "entrants": results,
        "ratios": ratios | ({"fastest": min(ratios.values())} if ratios else {}),
        "launches": len(launches),
        "share_of_bandwidth": moved / ms / limits["bytes_per_ms"],
        "share_of_flops": sum(launch.work.flops for launch in launches)
        / ms
        / limits["flops_per_ms"],
    }


HEADING = (
    f"{'':22}{'forward':>9}{'backward':>9} ms{'peak MB':>9}{'compile':>8}{'limit':>6}  against"
)


def table_line(name: str, row: Row) -> str:
    if "failed" in row:
        return f"{name:22}FAILED: {row['failed']}"
    ours, share = row["entrants"]["tcompile"], max(row["share_of_bandwidth"], row["share_of_flops"])
    peak = "" if ours["peak_bytes"] is None else f"{ours['peak_bytes'] / 1e6:.1f}"
    peers = [f"{peer} {ratio:.2f}x" for peer, ratio in row["ratios"].items()]
    peers += [f"{peer} did not run" for peer, x in row["entrants"].items() if "failed" in x]
    return (
        f"{name:22}{ours['forward_ms']:9.3f}{ours['backward_ms']:9.3f}{peak:>12}"
        f"{ours['first_call_s']:7.1f}s{share:6.0%}  {'  '.join(peers)}"
    )


def run(names: list[str], setting: Setting, meter: Any, options: argparse.Namespace) -> bool:
    """Whether every workload ran, and was right. The files are written again after each."""
    sizes = {"tiny": (1 << 12, 16), "cpu": (1 << 28, 2048), "gpu": (1 << 30, 8192)}[setting.size]
    limits = meter.limits(
        setting.dtype or "float32", setting.torch_device or setting.device, *sizes
    )
    print(
        f"{meter.name} copies {limits['bytes_per_ms'] / 1e6:,.1f} GB/s, and multiplies "
        f"{limits['flops_per_ms'] / 1e6:,.0f} GFLOP/s.\n{HEADING}"
    )
    rows: dict[str, Row] = {}
    fastest: dict[str, float] = {}
    for name in names:
        try:
            rows[name] = measure(Contest(name, setting), meter, options.peers, limits)
        except Exception as error:  # the others are still worth the machine's time
            traceback.print_exc()
            rows[name] = {"failed": f"{type(error).__name__}: {error}"[:500]}
        print(table_line(name, rows[name]), flush=True)
        if "fastest" in rows[name].get("ratios", {}):
            fastest[name] = rows[name]["ratios"]["fastest"]
        if options.json:
            about = {"machine": meter.name, "torch": torch.__version__, "cold": options.cold}
            report = {**about, **vars(setting), "limits": limits, "workloads": rows}
            options.json.write_text(json.dumps(report, indent=1))
        if options.chart and fastest:
            title = "Speed of a training step against the fastest peer"
            options.chart.write_text(bar_chart(title, fastest))
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        tcompile.empty_cache()
    if fastest:
        mean = statistics.geometric_mean(fastest.values())
        print(f"geometric mean against the fastest peer: {mean:.2f}x")
    return not any("failed" in row for row in rows.values())


def parse(arguments: list[str] | None = None) -> tuple[list[str], argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_choice_of_workloads(parser)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), help="by default, a GPU if there is one")
    add("--size", choices=("tiny", "cpu", "gpu"), help="by default, the device's")
    add("--dtype", choices=("float32", "bfloat16"), help="by default, bfloat16 on a GPU")
    add("--peers", default=",".join(PEERS), help="of %(default)s")
    add("--no-inductor", action="store_true", help="it is slow to build")
    add("--dynamic", action="store_true", help="compile with symbolic sizes")
    add("--cold", action="store_true", help="start every compiler with an empty disk cache")
    add("--json", type=Path)
    add("--chart", type=Path)
    options = parser.parse_args(arguments)
    options.peers = [peer for peer in options.peers.split(",") if peer]
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"there is no peer {min(unknown)!r}; choose from {', '.join(PEERS)}")
    if options.no_inductor:
        options.peers = [p for p in options.peers if "inductor" not in p and p != "chunker"]
    if not chosen_workloads(options):
        parser.error("no workload is in both --group and --only")
    return chosen_workloads(options), options


def main() -> int | str:
    names, options = parse()
    device = options.device or ("cuda" if tcompile.cuda.is_available() else "cpu")
    if device == "cpu":
        setting, meter = (
            Setting("cpu", options.size or "cpu", options.dtype, options.dynamic),
            CpuMeter(),
        )
    else:
        setting = Setting(
            "cuda", options.size or "gpu", options.dtype or "bfloat16", options.dynamic
        )
        try:
            meter = GpuMeter()
        except tcompile.cuda.CudaError as error:
            return str(error)
        if not torch.cuda.is_available():
            return "the peers need a build of PyTorch with CUDA"
    with tempfile.TemporaryDirectory() as empty:
        for name in ("TCOMPILE", "TORCHINDUCTOR", "TRITON") if options.cold else ():
            os.environ[f"{name}_CACHE_DIR"] = os.path.join(empty, name)
        return int(not run(names, setting, meter, options))


if __name__ == "__main__":
    restart_with_equal_memory()
    sys.exit(main())
