"""Checks and times tcompile on this machine's NVIDIA GPU, the most telling stages first.

    python -m benchmarks.gpu_check [--out FOLDER] [--seconds N]

It installs nothing, and needs numpy, ml_dtypes, rich, triton, torch and pytest. Results are written
as they come. A fault on the GPU ends its process, so another takes up the work that is left.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import tcompile

from .workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 555
MOST_PROCESSES = 12  # each has a CUDA context, of some hundreds of megabytes
FIRST_TESTS = (
    "tests/libraries/test_cublas_steps.py",
    "tests/libraries/test_through_pytorch.py",
    "tests/triton/test_cuda_tensors.py",
    "tests/triton/test_kernels.py",
    "tests/attention/test_attention.py",
    "tests/codegen/test_epilogues.py",
    "tests/pytorch/test_backend_gpu.py",
)


def idle_shares(row: dict[str, Any]) -> str:
    sides = {side: found["idle"] for side, found in row["sides"].items() if "idle" in found}
    return ", ".join(f"{idle:.1%} with {side}" for side, idle in sides.items()) or "unknown"


def gpu_test_files() -> list[str]:
    """Only those that use a GPU's fixtures: others import packages that need not be here."""
    uses = re.compile(r"def test_\w+\([^)]*\b(on_cuda|cuda|anywhere)\b")
    found = [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if uses.search(path.read_text("utf-8"))
    ]
    return list(dict.fromkeys([*FIRST_TESTS, *(str(path.relative_to(ROOT)) for path in found)]))


class Check:
    """Each stage has its own share of the time, or what is left. It adds to the summary."""

    def __init__(self, out: Path, scratch: Path, seconds: float) -> None:
        self.summary: list[str] = []
        self._out, self._log, self._shown = out, out / "log.txt", 0
        self._seconds, self._end = seconds, time.monotonic() + seconds
        self._taken = scratch / "taken"  # see tests/gpus.py
        self._env = {"TCOMPILE_CACHE_DIR": str(scratch / "cache"), **os.environ}
        self._env |= {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
        self._taken.mkdir()
        out.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")

    def test(self, stage: str, share: float, processes: int, *arguments: str) -> bool:
        """The tests that no earlier stage has begun. Whether all of them ran."""
        earlier, end = set(self._taken.iterdir()), self._end_of(share)
        env = {"TESTS_NEED_GPU": "1", "TESTS_TAKEN": str(self._taken), "OMP_NUM_THREADS": "1"}
        command = "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", "-m", "gpu", *arguments
        codes = self._run(command, end, env, processes, restarts=4 * processes)
        records = [path.read_text().splitlines() for path in set(self._taken.iterdir()) - earlier]
        outcomes = {name: _outcome(phases) for name, *phases in filter(None, records)}
        counts = ", ".join(f"{n} {word}" for word, n in sorted(Counter(outcomes.values()).items()))
        details = [
            f"{word}: {name}"
            for name, word in sorted(outcomes.items())
            if word in ("failed", "unfinished")
        ]
        self._report(stage, "failed" in outcomes.values() or any(codes), codes, counts, details)
        return None not in codes

    def measure(self, stage: str, share: float, names: list[str], *arguments: str) -> None:
        end, left, rows, codes = self._end_of(share), names, {}, []
        while left and None not in codes:
            path = self._out / f"{stage}{f'-{len(codes) + 1}' if codes else ''}.json"
            path.unlink(missing_ok=True)
            given = f"--only={','.join(left)}", f"--json={path}", *arguments
            codes += self._run(("-m", "benchmarks", *given), end)
            with suppress(FileNotFoundError, json.JSONDecodeError):
                rows |= json.loads(path.read_text())["workloads"]
            before, left = left, [name for name in left if name not in rows]
            if left == before and None not in codes:
                rows[left.pop(0)] = {"failed": f"its process ended with {codes[-1]}"}
        details = [
            f"{name}: {row['failed'].splitlines()[0]}"
            for name, row in rows.items()
            if "failed" in row
        ]
        counts = f"{len(rows) - len(details)} of {len(names)} measured"
        self._report(stage, any(codes) or bool(details), codes, counts, details)

    def time_steps(self, stage: str, share: float, *arguments: str) -> None:
        """Whole training steps. The sides may compile until only the time for the turns is left."""
        end, path, rows = self._end_of(share), self._out / f"{stage}.json", {}
        path.unlink(missing_ok=True)
        given = f"--json={path}", f"--compile-seconds={0.8 * (end - time.monotonic())}"
        codes = self._run(("-m", "benchmarks.steps", *given, *arguments), end)
        with suppress(FileNotFoundError, json.JSONDecodeError):
            rows = json.loads(path.read_text())["workloads"]
        details = [
            f"{name}: {row['failed'].splitlines()[0]}"
            if "failed" in row
            else f"{name}: {row['ratio']:.2f}x; the GPU is idle {idle_shares(row)}"
            for name, row in rows.items()
        ]
        counts = f"{sum('ratio' in row for row in rows.values())} measured"
        self._report(stage, any(codes), codes, counts, details)

    def calibrate(self, stage: str, share: float) -> None:
        path = self._out / "chips.json"
        codes = self._run(("-m", "benchmarks.calibrate", f"--out={path}"), self._end_of(share))
        self._report(stage, any(codes), codes, path.name if codes == [0] else "", [])

    def _end_of(self, share: float) -> float:
        return min(time.monotonic() + share * self._seconds, self._end)

    def _run(
        self, command: tuple, end: float, env: dict | None = None, count: int = 1, restarts: int = 0
    ) -> list[int | None]:
        """Each process's exit status, or None if time ran out. One that crashes is replaced."""

        def start() -> subprocess.Popen:
            with self._log.open("ab") as log:
                return subprocess.Popen(
                    [sys.executable, *command], cwd=ROOT, env=self._env | (env or {}),
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0,
                )  # fmt: skip

        if time.monotonic() >= end:
            return [None]
        running, codes = [start() for _ in range(count)], []
        try:
            while running and time.monotonic() < end:
                time.sleep(0.1)
                for process in [each for each in running if each.poll() is not None]:
                    running.remove(process)
                    codes.append(process.returncode)
                    if process.returncode < 0 and (restarts := restarts - 1) >= 0:
                        running.append(start())
                self._show_log()
        finally:
            for process in running:
                os.killpg(process.pid, signal.SIGKILL)
            for process in running:  # the next stage wants the GPU to itself
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(min(self._end + 5 - time.monotonic(), 5), 0))
        return codes + [None] * len(running)

    def _show_log(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._shown)
            print(log.read().decode(errors="replace"), end="", flush=True)
            self._shown = log.tell()

    def _report(self, stage: str, failed: bool, codes: list, counts: str, details: list) -> None:
        verdict = "FAILED" if failed else "out of time" if None in codes else "passed"
        self.summary += [
            f"{stage}: {verdict} ({counts or 'none ran'})",
            *(f"  {x}" for x in details),
        ]
        (self._out / "summary.txt").write_text("\n".join(self.summary) + "\n")


def _outcome(phases: list[str]) -> str:
    """From those of a test's setup, call and teardown."""
    for word in ("failed", "skipped"):
        if word in phases:
            return word
    return "passed" if len(phases) == 3 else "unfinished"


def run_stages(check: Check, out: Path) -> bool:
    """Whole steps come first, as they are what users run. Later stages get what time is left."""

    def measure(stage: str, share: float, groups: str, peers: str, *more: str) -> None:
        names = [name for name, each in WORKLOADS.items() if each.group in groups.split()]
        check.measure(stage, share, names, "--device=cuda", "--cold", f"--peers={peers}", *more)

    processes, files = min(len(os.sched_getaffinity(0)), MOST_PROCESSES), gpu_test_files()
    check.time_steps("steps", 0.42)
    check.calibrate("costs", 0.07)
    is_sampled = check.test("sample", 0.18, processes, *files)
    check.time_steps("steps-as-back-end", 0.25, "--ours=backend")
    check.time_steps("steps-with-graphs", 0.2, "--mode=reduce-overhead")
    measure("fusion", 0.28, "fusion", "eager,inductor", f"--chart={out / 'fusion.svg'}")
    measure("against-eager", 0.2, "block small model", "eager")
    measure("attention", 0.2, "attention", "flex,cudnn")
    check.test("sweep", 0.18, processes, "--long", *files)
    measure("blocks", 1, "block small", "inductor,inductor_graphs,chunker,liger,flex,cudnn")
    measure("models", 1, "model", "inductor")
    measure("others", 1, "fusion", "liger,jax")
    return is_sampled and not any(": FAILED" in line for line in check.summary)


def main() -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="by default, %(default)s")
    options = parser.parse_args()
    try:
        print(tcompile.cuda.get_device_name())
    except tcompile.cuda.CudaError as error:
        return str(error)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stages end too
    with tempfile.TemporaryDirectory(prefix="tcompile-", ignore_cleanup_errors=True) as scratch:
        out = options.out.resolve()
        check = Check(out, Path(scratch), options.seconds)
        passed = run_stages(check, out)
    print("", *check.summary, sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
