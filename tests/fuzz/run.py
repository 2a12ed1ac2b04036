"""Runs a program on tcompile. It needs no PyTorch."""

from contextlib import ExitStack
from unittest.mock import patch

import tcompile

# The sizes from which kernels are split, streamed, looped or done in place, brought within reach.
MINIATURE = {
    "codegen.buffers": {"SMALL": 0, "LARGE": 1},
    "codegen.prepare": {"LONG_ROW": 128, "SHORT_COLUMN": 4},
    "codegen.c_schedule": {
        "TASK_COST": 256, "STREAMING_BYTES": 0, "LONG_STREAM": 16, "LONG_BLOCK": 32,
        "LONGEST_KEPT_ROW": 32, "WORTH_OVERLAPPING": 0,
    },
    "codegen.triton_tiles": {"WIDEST_ROW": 32},
    "codegen.triton_rows": {"BLOCK": 32},
    "runtime.memo": {"_compiler_version": lambda: "miniature"},  # so that no other plan is taken
}  # fmt: skip


def ours(program, way):
    function = program.function(tcompile)
    if way == "eager":
        return function
    whole = program.backward != "inside"  # a backward that starts at an argument is a break
    return tcompile.compile(function, backend=way, fullgraph=whole, **program.options)


def run(program, function):
    with ExitStack() as patches:
        for module, values in MINIATURE.items() if program.miniature else ():
            patches.enter_context(patch.multiple(f"tcompile.{module}", **values))
        return program.run(tcompile, function)
