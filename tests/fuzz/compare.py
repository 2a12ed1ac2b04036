"""Runs a program on real PyTorch, eagerly, and compiled, and says where they differ."""

import random
import re
import traceback
import warnings
import zlib
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tcompile
from tcompile.runtime.cpu import executor as cpu
from tcompile.runtime.cpu import toolchain as c_toolchain
from tcompile.torch_backend import backend
from tcompile.torch_backend.nodes import hint

from .generate import is_valid
from .program import FLOATS
from .run import runner

WAYS = ("eager", "c", "triton", "pytorch")  # the last is `torch.compile`, with our back end
# Relative to a tensor's largest entry, or to 1, by the least precise type in the program.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
UNSTABLE = "unstable"
DOCUMENTED = ("register_hook", "tensors share memory")  # of the back end's fallbacks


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
    text = f"{dtype}{list(value.shape)}"
    if re.fullmatch(r"/outputs/\d+", path) and value.numel():
        text += f" strides {[step for size, step in zip(value.shape, value.stride()) if size > 1]}"
    return {path: (text, values)}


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
            is_fresh = not (op.is_view or op._schema.is_mutable or result._is_zerotensor())
            if self.noise and is_fresh:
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
        self._noisy = []
        self.tolerance = TOLERANCE[max(precision.dtypes, key=FLOATS.index)]

    def _run(self):
        return flattened(self.program.run(torch, self.program.function(torch)))

    def _spread(self, path):
        """How far PyTorch's own result moves when each operator rounds a little differently."""
        while len(self._noisy) < 12:
            with Precision(len(self._noisy) + 1):
                self._noisy.append(self._run())
        return max(error(noisy[path][1], self.expected[path][1]) for noisy in self._noisy)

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


def as_dynamo_predicts(module, examples):
    """A back end of PyTorch's own operators, which checks the strides that Dynamo expects of them."""
    fakes = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
    expected = [list(map(hint, x.stride())) if torch.is_tensor(x) else None for x in fakes]
    is_first = True  # later calls may have other sizes

    def run(*arguments):
        nonlocal is_first
        results = module(*arguments)
        for x, strides in zip(results, expected):
            if is_first and strides and x.numel():
                assert all(a == b for n, a, b in zip(x.shape, x.stride(), strides) if n > 1)
        is_first = False
        return results

    return run


def under_pytorch(program, way, **options):
    """Most programs run in NumPy there, since the other ways have tried their kernels."""
    torch.compiler.reset()
    options = program.options | options
    dynamic = options.pop("dynamic", False)
    if way == "dynamo":
        return torch.compile(program.function(torch), backend=as_dynamo_predicts, dynamic=dynamic)
    options["backend"] = "numpy" if zlib.crc32(program.source().encode()) % 8 else "c"
    return torch.compile(program.function(torch), backend=backend, dynamic=dynamic, options=options)


def steps(way, oracles):
    """A compiled function's later calls take other paths than its first. The back end sees its
    first write only in the fourth of five steps, so that it cannot have learnt of it."""
    if way not in ("pytorch", "dynamo"):
        return oracles[:1] * (2 if way == "c" else 1) + oracles[1:]
    first, program = oracles[0], oracles[0].program
    quiet = first if program.without_writes() == program else Oracle(program.without_writes())
    return [quiet, quiet, quiet, first, *oracles]


def compare_way(program, way, oracles):
    is_pytorchs = way in ("pytorch", "dynamo")
    run = runner(program, way, torch, under_pytorch) if is_pytorchs else runner(program, way)
    fallbacks, unstable = tcompile.stats()["fallbacks"], None
    for oracle in steps(way, oracles):
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                seen = run(oracle.program)
        except Exception as raised:
            return Difference(way, type(raised).__name__, traceback.format_exc(-4))
        found = oracle.judge(way, seen)
        if found and found.kind != UNSTABLE:
            return found
        unstable = unstable or found
        reasons = [str(each.message) for each in warned if "tcompile: " in str(each.message)]
        if any(not any(known in reason for known in DOCUMENTED) for reason in reasons):
            return Difference(way, "fallback", "\n".join(reasons))
    may_fall_back = is_pytorchs or program.writes_in_a_checkpoint()
    if tcompile.stats()["fallbacks"] != fallbacks and not may_fall_back:
        return Difference(way, "fallback", "some of it ran as no kernel")
    return unstable


def compare(program, ways=WAYS):
    """The first difference from PyTorch, or None. A real one goes before an unstable one."""
    oracles, unstable = [Oracle(call) for call in calls(program)], None
    for way in ways:
        if way == "pytorch" and program.backward == "inside":
            continue  # Dynamo ends its graph at `grad`, so that is a backward outside
        found = compare_way(program, way, oracles)
        if found and way == "pytorch" and compare_way(program, "dynamo", oracles):
            found = found._replace(kind=UNSTABLE)  # Dynamo differs from eager without us too
        if found and found.kind != UNSTABLE:
            return found
        unstable = unstable or found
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
