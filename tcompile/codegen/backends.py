"""The back ends, and compiling a graph for one of them."""

from __future__ import annotations

import warnings
from typing import Any

from ..ir import primitives as P
from ..ir.dtypes import bfloat16, float16, float32, float64
from ..ir.graph import Graph
from ..ir.layout import CPU
from ..runtime.c_toolchain import ToolchainError
from ..runtime.counters import counts, log
from ..runtime.cpu import CExecutor
from ..runtime.devices import gpu_of
from ..runtime.memo import remembered
from ..runtime.plan import Executor, Launch, Plan
from ..runtime.precision import compiling_for
from ..runtime.threads import cores
from .c import attention as c_attention
from .c import epilogue as c_epilogue
from .c import kernel as c_kernel
from .c import matmul as c_matmul
from .c import rows as c_rows
from .numpy_plan import NumpyPlan
from .planner import plan_kernels
from .target import ChunkSizes, Target
from .triton import attention as triton_attention
from .triton import kernel as triton_kernel
from .triton import matmul as triton_matmul
from .triton import rows as triton_rows
from .triton import tiles as triton_tiles


def _triton_interpreter(launches: list[Launch], slots: int) -> Executor:
    from ..runtime.triton_interpreter import TritonInterpreter  # its imports are slow

    return TritonInterpreter(launches, slots)


TARGETS = {
    "c": Target(
        c_kernel.generate,
        {P.Matmul: c_matmul.generate, P.Scan: c_rows.scan, P.Argsort: c_rows.argsort},
        c_epilogue.generate,
        c_attention.generate,
        CExecutor,
        matmul_dtypes=(float32, float64),
        parallel_rows=16,
        chunks=32,
        joins=c_epilogue.is_worthwhile,
        holds_rows=True,
        sharers=cores,
    ),
    "triton": Target(
        triton_kernel.generate,
        {P.Scan: triton_rows.scan, P.Argsort: triton_rows.argsort},
        triton_matmul.generate,
        triton_attention.generate,
        _triton_interpreter,
        matmul_dtypes=(float16, bfloat16, float32),
        parallel_rows=128,
        chunks=512,
        widest_mixed=triton_tiles.WIDEST_MIXED,
        logits=ChunkSizes(32 << 20, 1024, 3),
    ),
}


def plan_for_gpu(graph: Graph, backend: str = "triton", mode: str | None = None) -> Any:
    from ..runtime.cuda_plan import CudaExecutor, PlacedPlan

    assert graph.placement is not None
    if backend == "c":
        raise RuntimeError(
            'the "c" back end runs CPU tensors; CUDA tensors need "auto" or "triton"'
        )
    if backend == "numpy":
        return PlacedPlan(NumpyPlan(graph, is_fallback=False), graph, CPU)
    with compiling_for(graph.placement.precision):
        plan = plan_kernels(graph, TARGETS["triton"])
    _log_kernels(plan)
    gpu = gpu_of(graph.placement.device)
    plan.executor, plan.allocate = CudaExecutor(plan.launches, gpu, mode), gpu.allocate
    return PlacedPlan(plan, graph, gpu.device)


def _log_kernels(plan: Plan) -> None:
    sources = (launch.code.source for launch in plan.launches if launch.kind != "library")
    log("kernels", lambda: "\n".join(dict.fromkeys(sources)))


def compile_graph(graph: Graph, backend: str, mode: str | None = None) -> Any:
    """A plan that is ready to be bound and run."""
    log("graphs", lambda: str(graph))
    counts["graphs_compiled"] += 1
    if graph.placement is not None and graph.placement.device is not CPU:
        return plan_for_gpu(graph, backend, mode)
    if backend == "numpy":
        return NumpyPlan(graph, is_fallback=False)
    target = TARGETS[backend]
    if backend == "c":
        written = [graph.inputs[position] for position in graph.writes]
        roles = graph.outputs, written, list(graph.writes.values()), graph.spare, *graph.stages
        plan = remembered(
            "plans", graph.inputs + graph.nodes(), roles, lambda: plan_kernels(graph, target)
        )
    else:
        plan = plan_kernels(graph, target)
    _log_kernels(plan)
    try:
        plan.executor = target.executor(plan.launches, plan.inputs + len(plan.sizes))
    except ToolchainError as error:
        _warn_once(str(error))
        return NumpyPlan(graph, is_fallback=True)
    return plan


_reasons: list[str] = []


def _warn_once(reason: str) -> None:
    if _reasons:
        return
    _reasons.append(reason)
    warnings.warn(
        f"tcompile has no working C compiler ({reason}), so compiled functions run slowly, in "
        "NumPy. Install GCC or Clang (`apt install gcc`, `xcode-select --install`), or set CC.",
        stacklevel=1,
    )
