"""Times whole training steps beside Inductor, and shows the slowest kernels of each side.

    python -m benchmarks.steps [--only gpt2,bert] [--ours backend] [--mode MODE] [--json FILE]

A step is the compiled model under bfloat16 autocast, its backward, and fused AdamW. "tcompile" is
our own tensors, and "backend" is PyTorch's with `torch.compile(backend="tcompile")`. A ratio above
1 means that we are faster. Every side has a process. They compile at once, and then take turns.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import tcompile
from tcompile.runtime.devices import gpu_of

from .models import MODELS, make

OURS = "tcompile", "backend"
CHECKED_STEPS, TIMED_STEPS, ROUNDS, SHOWN_KERNELS = 4, 10, 3, 10
TOLERANCE = 0.02  # of a loss
PATIENCE = 60  # seconds, for a side that has compiled
Row = dict[str, Any]


class Trainer:
    """One side's model, optimizer and batch."""

    def __init__(self, name: str, side: str, size: str, device: str, mode: str = "default") -> None:
        self._is_ours = side in OURS
        self._xp = xp = tcompile if side == "tcompile" else torch
        self._device, (self._model, self._batch) = device, make(xp, name, size, device)
        self._optimizer = xp.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)
        if side == "backend":
            from tcompile.torch_backend import backend

            self._model = torch.compile(self._model, backend=backend, mode=mode)
        elif side != "eager":
            self._model = xp.compile(self._model, mode=mode)

    def step(self) -> Any:
        with self._xp.autocast(self._device, dtype=self._xp.bfloat16):
            loss = self._model(*self._batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def wait(self) -> None:
        if self._device == "cuda":
            self._xp.cuda.synchronize()

    def start(self) -> Row:
        began, losses = time.perf_counter(), [self.step().item()]
        found = {"first_step_s": time.perf_counter() - began, "losses": losses}
        losses += [self.step().item() for _ in range(CHECKED_STEPS - 1)]
        if self._device == "cuda":
            self._xp.cuda.reset_peak_memory_stats()
            self.step()
            found["peak_bytes"] = self._xp.cuda.max_memory_allocated()
            self._xp.cuda.empty_cache()  # for the sides that are still compiling
            if self._is_ours:
                found["missing"] = gpu_of(tcompile.device("cuda", 0)).libraries.missing
        return found

    def time(self) -> Row:
        """By the wall clock, so a host that cannot keep the GPU busy counts."""
        self.step()
        self.wait()
        began = time.perf_counter()
        for _ in range(TIMED_STEPS):
            self.step()
        self.wait()
        return {"ms": 1e3 * (time.perf_counter() - began) / TIMED_STEPS}

    def profile(self) -> Row:
        """CUPTI sees every kernel of the process, so PyTorch's profiler serves both sides."""
        kind, spent, calls = self._device.upper(), Counter[str](), Counter[str]()
        activity = getattr(torch.profiler.ProfilerActivity, kind)
        with torch.profiler.profile(activities=[activity]) as profiler:
            self.step()
            self.wait()
        intervals = []
        for event in profiler.events():
            if event.device_type.name == kind and not event.is_user_annotation:
                spent[event.name] += event.time_range.elapsed_us() / 1e3
                calls[event.name] += 1
                intervals.append((event.time_range.start, event.time_range.end))
        kernels = [{"name": x, "ms": ms, "calls": calls[x]} for x, ms in spent.most_common()]
        return {"kernels": kernels, "busy_ms": covered(intervals) / 1e3}


def covered(intervals: list[tuple[float, float]]) -> float:
    """The length of their union, since kernels on two streams may overlap."""
    total, reach = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, reach), 0)
        reach = max(reach, end)
    return total


def idle_share(found: Row) -> float:
    """Of a timed step. The profiled one gives only the busy time, as profiling slows the host."""
    return max(1 - found["busy_ms"] / found["ms"], 0)


def serve(pipe: Connection, *arguments: str) -> None:
    """Calls the trainer's methods as they are asked for."""
    torch.backends.cudnn.benchmark = True
    try:
        trainer = Trainer(*arguments)
        while True:
            pipe.send(getattr(trainer, pipe.recv())())
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failed": f"{type(error).__name__}: {error}"[:500]})


class Side:
    """A trainer in a process of its own, where a fault on the GPU harms no other."""

    def __init__(self, *arguments: str) -> None:
        context, self.found = multiprocessing.get_context("spawn"), Row()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, *arguments))
        self._process.start()
        theirs.close()
        self._pipe.send("start")

    def listen(self, seconds: float) -> None:
        try:
            is_in_time = self._pipe.poll(max(seconds, 0))
            answer = self._pipe.recv() if is_in_time else {"failed": "it ran out of time"}
        except (EOFError, ConnectionError):
            answer = {"failed": "its process ended"}
        if "ms" in answer:
            answer["ms"] = min(answer["ms"], self.found.get("ms", answer["ms"]))
        self.found |= answer
        if "failed" in answer:
            self.close()

    def ask(self, method: str) -> None:
        if "failed" not in self.found:
            self._pipe.send(method)
            self.listen(PATIENCE)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def judged(sides: dict[str, Row]) -> Row:
    """Ours come first, and then the peer's results."""
    (ours, theirs), row = sides.values(), Row(sides=sides)
    for found in (ours, theirs):
        if "busy_ms" in found:
            found["idle"] = idle_share(found)
    if "ms" not in ours or "ms" not in theirs:
        failures = [f"{side}: {x['failed']}" for side, x in sides.items() if "ms" not in x]
        return row | {"failed": "; ".join(failures)}
    pairs = zip(ours["losses"], theirs["losses"], strict=True)
    if not all(abs(a - b) <= TOLERANCE * abs(b) for a, b in pairs):
        return row | {"failed": f"the losses are {ours['losses']}, not {theirs['losses']}"}
    return row | {"ratio": theirs["ms"] / ours["ms"]}


def show(name: str, row: Row) -> None:
    print(f"\n{name}:", f"FAILED: {row['failed']}" if "failed" in row else f"{row['ratio']:.2f}x")
    for side, found in row["sides"].items():
        if "ms" not in found:
            continue
        kernels = found.get("kernels", [])
        print(
            f"  {side}: {found['ms']:.2f} ms a step, {found['first_step_s']:.0f} s the first;",
            f"{sum(x['ms'] for x in kernels):.2f} ms in {sum(x['calls'] for x in kernels)} kernels;",
            f"idle {found['idle']:.1%} of the time" if "idle" in found else "not profiled",
        )
        for library, reason in found.get("missing", {}).items():
            print(f"    without {library}: {reason}")
        for x in kernels[:SHOWN_KERNELS]:
            print(f"  {x['ms']:9.3f} ms {x['calls']:4}x  {x['name'][:100]}")


def run(options: argparse.Namespace) -> bool:
    """Whether every model ran, with the peer's losses. The file is written again after each."""
    deadline, rows = time.monotonic() + options.compile_seconds, dict[str, Row]()
    machine = tcompile.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    settings = options.size, options.device, options.mode
    everyone = {
        name: {x: Side(name, x, *settings) for x in (options.ours, options.peer)}
        for name in options.only
    }
    processes = [side for sides in everyone.values() for side in sides.values()]
    try:
        for side in processes:
            side.listen(deadline - time.monotonic())
        for name, sides in everyone.items():
            for method in ["time"] * ROUNDS + ["profile"]:
                for side in sides.values():
                    side.ask(method)
            for side in sides.values():
                side.close()
            rows[name] = judged({who: side.found for who, side in sides.items()})
            show(name, rows[name])
            if options.json:
                report = {"machine": machine, "torch": torch.__version__, "workloads": rows}
                options.json.write_text(json.dumps(report, indent=1))
    finally:
        for side in processes:
            side.close()
    if ratios := [row["ratio"] for row in rows.values() if "ratio" in row]:
        mean = statistics.geometric_mean(ratios)
        print(f"\ngeometric mean of {len(ratios)} against {options.peer} on {machine}: {mean:.2f}x")
    return len(ratios) == len(rows)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=lambda text: text.split(","), default=list(MODELS), help=", ".join(MODELS))
    add("--ours", choices=OURS, default="tcompile")
    add("--peer", choices=("inductor", "eager"), default="inductor")
    add("--mode", default="default", help="of `compile`, on both sides")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--size", choices=("gpu", "tiny"), default="gpu")
    add("--compile-seconds", type=float, default=900, help="a side that needs more is left out")
    add("--json", type=Path)
    options = parser.parse_args(arguments)
    if unknown := set(options.only) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    return options


if __name__ == "__main__":
    try:
        sys.exit(int(not run(parse())))
    except tcompile.cuda.CudaError as error:
        sys.exit(str(error))
