"""Runs a program on real PyTorch, eagerly, and compiled, and says where they differ."""

import random
import traceback
import warnings
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tcompile
from tcompile.runtime.cpu import executor as cpu
from tcompile.runtime.cpu import toolchain as c_toolchain

from .generate import is_valid
from .program import FLOATS
from .run import runner

WAYS = ("eager", "c", "triton")
# Relative to a tensor's largest entry, or to 1, by the least precise type in the program.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
UNSTABLE = "unstable"


class Difference(NamedTuple):
    way: str
    kind: str  # shrinking keeps this the same
    details: str


def flattened(value, path=""):
    """Each leaf by its path. A tensor gives its description, and its values."""
    if isinstance(value, dict | tuple | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {p: x for key, item in items for p, x in flattened(item, f"{path}/{key}").items()}
    if not hasattr(value, "requires_grad"):
        return {path: (repr(value), np.zeros(0))}
    dtype, x = str(value.dtype).rpartition(".")[2], value.detach().cpu()
    values = np.array((x.float() if dtype == "bfloat16" else x).numpy())
    return {path: (f"{dtype}{list(value.shape)}", values)}


def error(got, expected):
    """Infinite for any difference in integers, NaNs or infinities."""
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(got, expected) else np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    a, b = got[finite].astype(np.float64), expected[finite].astype(np.float64)
    return np.nan_to_num(np.abs(a - b).max(initial=0), nan=np.inf) / np.abs(b).max(initial=1)


class Precision(TorchDispatchMode):
    """Notes the float types that PyTorch computes in. Given a seed, it also rounds differently."""

    def __init__(self, seed=None):
        super().__init__()
        self.dtypes, self.noise = {"float64"}, seed and random.Random(seed).uniform(1e3, 1e4)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.dtypes.add(str(result.dtype).removeprefix("torch."))
            if self.noise and not op.is_view and not op._schema.is_mutable:
                # A function of the value, so that ties stay ties.
                x, step = result.double(), 2 * torch.finfo(result.dtype).eps
                wobble = (x.frexp().mantissa * self.noise * (1e9 if step < 1e-9 else 1)).sin()
                result.copy_(x * (1 + step * wobble.nan_to_num(0)))
        return result


class Oracle:
    def __init__(self, program):
        self.program = program
        with Precision() as precision:
            self.expected = self._run()
        self.tolerance = TOLERANCE[max(precision.dtypes, key=FLOATS.index)]

    def _run(self):
        return flattened(self.program.run(torch, self.program.function(torch)))

    def _spread(self, path):
        """How far PyTorch's own result moves when each operator rounds a little differently."""
        errors = []
        for seed in range(1, 13):
            with Precision(seed):
                noisy = self._run()
            errors.append(error(noisy[path][1], self.expected[path][1]))
        return max(errors)

    def judge(self, way, seen):
        got, verdict = flattened(seen), None
        described = [{path: text for path, (text, _) in x.items()} for x in (got, self.expected)]
        if described[0] != described[1]:
            ours, theirs = (set(x.items()) for x in described)
            return Difference(way, "types", f"{sorted(ours - theirs)}, not {sorted(theirs - ours)}")
        for path, (_, expected) in self.expected.items():
            found = error(got[path][1], expected)
            if found > self.tolerance:
                if found > 2 * self._spread(path):
                    shown = f"{got[path][1].ravel()[:8]}\nnot {expected.ravel()[:8]}"
                    return Difference(way, "values", f"{path} is off by {found:.2g}:\n{shown}")
                verdict = Difference(way, UNSTABLE, path)
        return verdict


def calls(program):
    """A program with symbolic sizes is called again with other sizes, if it can be."""
    other = program.resized(lambda n: n + 2 * (n > 1))
    return [program, other] if program.options.get("dynamic") and is_valid(other) else [program]


def compare(program, ways=WAYS):
    """The first difference from PyTorch, or None. A real one goes before an unstable one."""
    oracles, unstable = [Oracle(call) for call in calls(program)], None
    for way in ways:
        run, fallbacks = runner(program, way), tcompile.stats()["fallbacks"]
        for oracle in oracles:
            try:
                seen = run(oracle.program)
            except Exception as raised:
                return Difference(way, type(raised).__name__, traceback.format_exc(-4))
            found = oracle.judge(way, seen)
            if found and found.kind != UNSTABLE:
                return found
            unstable = unstable or found
        if tcompile.stats()["fallbacks"] != fallbacks:
            return Difference(way, "fallback", "some of it ran as no kernel")
    return unstable


def build_together(programs):
    """Fill the cache with the programs' C kernels, since starting a compiler costs more than one.

    A rehearsal without a compiler collects them. Its errors will come again in the real run.
    """
    wanted = []

    def collect(functions, *rest):
        wanted.extend(functions)
        raise c_toolchain.ToolchainError("this is a rehearsal")

    with patch.object(cpu, "load", collect), warnings.catch_warnings(action="ignore"):
        for program in programs:
            run = runner(program, "c")
            try:
                for call in calls(program):
                    run(call)
            except Exception:
                continue
    try:
        c_toolchain.load(wanted, 1)
    except RuntimeError:
        return
