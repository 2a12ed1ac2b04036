"""The long mode: `python -m tests.fuzz FIRST LAST` tries those seeds, and shrinks what fails.

Each block of seeds runs in a process of its own, so a crash or a hang is reported like any other failure.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
from collections import Counter

os.environ.setdefault("TCOMPILE_VERIFY", "1")

import torch
import triton.language  # noqa: F401 - once, and not in each block

from .compare import UNSTABLE, WAYS, build_together, compare
from .generate import generate
from .nested import generate_nested
from .shrink import shrink

BLOCK = 50
PATIENCE = 180  # seconds, after which a program is taken to hang


def report(seed, program, found):
    def fails(smaller):
        return (compare(smaller, [found.way]) or ())[:2] == found[:2]

    small = shrink(program, fails)
    found = compare(small, [found.way]) or found
    print(f"FAILED seed {seed}, {found.way}, {found.kind}\n{small}\n{found.details}", flush=True)


def run_block(seeds, generate, ways, verdicts):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    programs = [generate(seed) for seed in seeds]
    if "c" in ways:
        build_together(programs)
    for seed, program in zip(seeds, programs):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        found = compare(program, ways)
        faulthandler.cancel_dump_traceback_later()
        verdict = "clean" if found is None else UNSTABLE if found.kind == UNSTABLE else "failed"
        if verdict == "failed":
            report(seed, program, found)
        verdicts.put(verdict)


def run_apart(seeds, generate, ways):
    """A verdict for each seed, up to one that ends the process."""
    context = multiprocessing.get_context("fork")
    queue, verdicts = context.SimpleQueue(), []
    child = context.Process(target=run_block, args=(seeds, generate, ways, queue), daemon=True)
    child.start()
    child.join()
    while not queue.empty():
        verdicts.append(queue.get())
    if not verdicts and len(seeds) > 1:  # it may have ended while all were being built together
        return [verdict for seed in seeds for verdict in run_apart([seed], generate, ways)]
    if len(verdicts) < len(seeds):
        seed = seeds[len(verdicts)]
        print(f"FAILED seed {seed}, exit code {child.exitcode}\n{generate(seed)}", flush=True)
        verdicts.append("failed")
    return verdicts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--ways", nargs="+", default=WAYS, help="eager, pytorch, or back ends")
    parser.add_argument("--nested", action="store_true", help="put programs under transforms")
    asked, counts = parser.parse_args(), Counter(clean=0, unstable=0, failed=0)
    seed, make = asked.first, generate_nested if asked.nested else generate
    asked.ways = [way for way in asked.ways if not (asked.nested and way == "pytorch")]
    torch.set_num_threads(1)  # its OpenMP pool hangs in a forked child
    with tempfile.TemporaryDirectory(prefix="tcompile-fuzz-") as folder:
        os.environ["TCOMPILE_CACHE_DIR"] = folder
        compare(make(0), asked.ways)  # each block inherits the imports and the thread pool
        while seed <= asked.last:
            counts.update(
                run_apart(range(seed, min(seed + BLOCK, asked.last + 1)), make, asked.ways)
            )
            seed = asked.first + counts.total()
            tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
            print(
                f"seeds {asked.first} to {seed - 1}: {tally}; {sum(os.times()[:4]):.0f} CPU-seconds",
                flush=True,
            )
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
