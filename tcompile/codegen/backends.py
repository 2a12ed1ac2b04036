"""The back ends by name, and compiling a graph for one of them."""

from __future__ import annotations

import os
import warnings
from functools import cache

from ..ir import primitives as P
from ..ir.dtypes import bfloat16, float16, float32, float64
from ..ir.graph import Graph, Node
from ..runtime.c_toolchain import ToolchainError
from ..runtime.counters import counts, log
from ..runtime.cpu import CExecutor
from ..runtime.plan import Executor, Launch, Plan
from . import c_kernel, c_matmul, c_rows, triton_kernel, triton_matmul, triton_rows, triton_tiles
from .planner import plan_kernels, plan_numpy
from .target import Target

_ALIASES = {"inductor": "auto", "eager": "numpy", "aot_eager": "numpy"}
_NAMES = ("auto", "c", "triton", "numpy")


def _triton_supports(node: Node) -> bool:
    if node.op is P.Scatter and node.params[1] is not None:  # what atomics can do
        return node.dtype.itemsize >= 4
    return True


def _triton_interpreter(launches: list[Launch], slots: int) -> Executor:
    from ..runtime.triton_interpreter import TritonInterpreter  # its imports are slow

    return TritonInterpreter(launches, slots)


TARGETS = {
    "c": Target(
        c_kernel.generate,
        {P.Matmul: c_matmul.generate, P.Scan: c_rows.scan, P.Argsort: c_rows.argsort},
        CExecutor,
        lambda node: True,
        matmul_dtypes=(float32, float64),
        parallel_rows=16,
        chunks=32,
    ),
    "triton": Target(
        triton_kernel.generate,
        {
            P.Matmul: triton_matmul.generate,
            P.Scan: triton_rows.scan,
            P.Argsort: triton_rows.argsort,
        },
        _triton_interpreter,
        _triton_supports,
        matmul_dtypes=(float16, bfloat16, float32),
        parallel_rows=128,
        chunks=512,
        widest_mixed=triton_tiles.WIDEST_MIXED,
    ),
}


def check_backend(name: object, what: str = "backend") -> str:
    known = _ALIASES.get(name, name) if isinstance(name, str) else None
    if known not in _NAMES:
        raise ValueError(f"{what} is {name!r}; expected one of {', '.join([*_NAMES, *_ALIASES])}")
    assert known is not None
    return known


def resolve_backend(name: str) -> str:
    """What a checked name means now."""
    if name == "auto":
        name = check_backend(os.environ.get("TCOMPILE_BACKEND") or "auto", "TCOMPILE_BACKEND")
    return "c" if name == "auto" else name


def compile_graph(graph: Graph, backend: str) -> Plan:
    """A plan that is ready to run."""
    log("graphs", lambda: str(graph))
    counts["graphs_compiled"] += 1
    if backend == "numpy":
        plan = plan_numpy(graph)
        plan.is_fallback = False
        return plan
    plan = plan_kernels(graph, TARGETS[backend])
    try:
        plan.executor = TARGETS[backend].executor(plan.launches, plan.inputs + len(plan.sizes))
    except ToolchainError as error:
        _warn_once(str(error))
        return plan_numpy(graph)
    return plan


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"tcompile has no working C compiler ({reason}), so compiled functions run slowly, in "
        "NumPy. Install GCC or Clang (`apt install gcc`, `xcode-select --install`), or set CC.",
        stacklevel=1,
    )
