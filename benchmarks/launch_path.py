"""The host's time for a step on a GPU, against a driver that does nothing.

    python -m benchmarks.launch_path [--against CHECKOUT]

A step is one of `examples/gpt.py`, in bfloat16 on 8 x 1024 tokens. With `--against`, another
checkout of tcompile takes turns with this one. A real driver adds its own time for each call.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAUNCHES = "cuLaunchKernel", "cuGraphLaunch", "cublasLtMatmul"
WAITS = "cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize"


def cases(layers: int) -> dict[str, Callable[[], object]]:
    import tcompile as torch

    with torch.device("meta"):
        model = runpy.run_path(str(ROOT / "examples/gpt.py"))["GPT"](layers).bfloat16()
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    ids, targets = (torch.zeros(8, 1024, dtype=torch.int64).cuda() for _ in range(2))
    x, one = torch.ones(1024).cuda(), torch.compile(lambda x: x * 2)

    def passes(mode: str | None) -> Callable[[], None]:
        compiled, loss = torch.compile(model, mode=mode), None

        def run() -> None:
            nonlocal loss  # as in a script, it lives until the next forward has run
            optimizer.zero_grad()
            loss = compiled(ids, targets)
            loss.backward()

        return run

    def step(run: Callable[[], None]) -> None:
        run()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    plain, graphed = passes(None), passes("reduce-overhead")
    return {
        "a guarded call of one kernel": lambda: one(x),
        "forward and backward": plain,
        "forward and backward, CUDA graphs": graphed,
        "with clipping and AdamW": lambda: step(plain),
        "with clipping and AdamW, CUDA graphs": lambda: step(graphed),
    }


def serve(layers: int) -> None:
    """Answers each name that it reads with that case's least time, its launches and its waits."""
    from .null_driver import null_gpu

    with null_gpu() as calls:
        import tcompile

        launches = LAUNCHES if hasattr(tcompile.config, "libraries") else LAUNCHES[:2]
        known = cases(layers)
        print(json.dumps(list(known)), flush=True)
        for line in sys.stdin:
            case, times = known[line.strip()], []
            for _ in range(6):
                case()
            deadline = time.perf_counter() + 0.2
            while (start := time.perf_counter()) < deadline:
                case()
                times.append(time.perf_counter() - start)
            before = [sum(map(calls, names)) for names in (launches, WAITS)]
            case()
            counts = [sum(map(calls, names)) - n for names, n in zip((launches, WAITS), before)]
            print(json.dumps([min(times), *counts]), flush=True)


def start(checkout: Path, layers: int) -> subprocess.Popen[str]:
    """A process with that checkout's tcompile, and this one's benchmark."""
    code = (
        f"import sys, tcompile; sys.path.insert(0, {str(ROOT)!r}); "
        f"from benchmarks.launch_path import serve; serve({layers})"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(process: subprocess.Popen[str], case: str | None = None) -> list:
    assert process.stdin is not None and process.stdout is not None
    if case is not None:
        print(case, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit("a checkout has failed"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of tcompile")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    checkouts = [ROOT, args.against.resolve()] if args.against else [ROOT]
    processes = [start(checkout, args.layers) for checkout in checkouts]
    names = [ask(process) for process in processes][0]  # noqa: RUF015 - each must answer
    print(f"{'':38}" + "".join(f"{x.name[-10:]:>13} launches waits" for x in checkouts))
    for name in names:
        turns = [[ask(process, name) for process in processes] for _ in range(args.rounds)]
        best = [min(each) for each in zip(*turns)]
        row = "".join(f"{t * 1e6:10.1f} us {launches:8} {waits:5}" for t, launches, waits in best)
        print(f"{name:38}{row}" + (f"{best[1][0] / best[0][0]:8.1f}x" if args.against else ""))
    for process in processes:
        process.communicate()


if __name__ == "__main__":
    main()
