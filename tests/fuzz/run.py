"""Runs a program on tcompile. It needs no PyTorch."""

import re
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import tcompile
from tcompile.codegen.targets import TARGETS
from tcompile.machine.backends import TRAITS, ChunkSizes

# The sizes from which kernels are split, streamed, looped or done in place, brought within reach.
MINIATURE = {
    "schedule.buffers": {"SMALL": 0, "LARGE": 1},
    "passes.simplify": {"LONG_ROW": 128, "SHORT_COLUMN": 4},
    "passes.sums": {"LARGE": 32, "SHORTEST": 4, "HELD": 32, "SWEPT": 64, "TALL": 8},
    "schedule.revise": {"LARGE": 32, "SHORTEST_STRETCH": 2},
    "codegen.c.schedule": {
        "TASK_COST": 256, "LONG_STREAM": 16, "LONG_BLOCK": 32,
        "LONGEST_KEPT_ROW": 32, "WORTH_OVERLAPPING": 0,
    },
    "aot.lazy": {"LEAST_BYTES": 64},
    "machine.processor.Processor": {"should_stream": lambda self, nbytes: True},
    "passes.convolution": {"SHORTEST_PIECE": 8},
    "codegen.c.convolution": {"MOST_POSITIONS": 20, "WIDEST_BLOCK": 8},
    "passes.attention.skip": {"SHORTEST": 8},
    "passes.scatters": {"_pays": lambda scatter, options: True},
    "codegen.triton.tiles": {"WIDEST_ROW": 32},
    "codegen.triton.rows": {"BLOCK": 32},
    "machine.tiling": {"SHORTEST_PIECE": 16, "PIECE_STEP": 16, "_best_pieces": lambda whole: 3},
    "runtime.memo": {"compiler_version": lambda: "miniature"},  # so that no other plan is taken
}  # fmt: skip


def ours(program, way, **options):
    function = program.function(tcompile)
    if way == "eager":
        return function
    # A backward that starts at an argument is a break, and so are hooks and edges.
    breaks = program.backward == "inside" or program.mentions("hooked", "edges_of")
    whole = not (breaks or program.writes_in_a_checkpoint())
    return tcompile.compile(function, backend=way, fullgraph=whole, **program.options | options)


def runner(program, way, xp=tcompile, make=ours):
    """A function that runs the program, at the sizes of the one that it is given."""
    compiled = make(program, way)

    def run(call, retries=3):
        nonlocal compiled
        try:
            with miniature() if program.miniature else nullcontext():
                return call.run(xp, compiled, may_split=way != "dynamo")
        except ValueError as refusal:  # a budget that is too low is refused with one that is not
            least = re.search(r"The least that can is ([\d,]+) bytes", str(refusal))
            if not least or not retries:
                raise
        compiled = make(program, way, memory_budget=int(least[1].replace(",", "")))
        return run(call, retries - 1)

    return run


def last_alternatives():
    """Each Triton kernel takes the form that it has for a chip with the least room."""

    target = TARGETS["triton"]

    def print_last(*arguments):
        launch = target.print(*arguments)
        return replace(launch, code=(launch.code, *getattr(launch.code, "alternatives", ()))[-1])

    return patch.dict(TARGETS, triton=replace(target, print=print_last))


@contextmanager
def miniature():
    small = {"logits": ChunkSizes(64, 6, 0), "shortest_chunk": 4}
    traits = {name: replace(x, **small) for name, x in TRAITS.items()}
    with patch.dict(TRAITS, traits), last_alternatives(), ExitStack() as patches:
        for module, values in MINIATURE.items():
            patches.enter_context(patch.multiple(f"tcompile.{module}", **values))
        yield
