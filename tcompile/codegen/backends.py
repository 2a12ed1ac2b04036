"""Compiles a graph to a plan that is ready to run, on the CPU or on a GPU."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..ir import primitives as P
from ..ir.extern import Layouts, Routine, stand_in
from ..ir.graph import Graph, Node
from ..ir.layout import CPU, Device
from ..ir.lines import check_lines
from ..ir.user import UserRoutine, user_routine
from ..machine.backends import TRAITS, resolve_backend
from ..machine.chips import CHIPS
from ..machine.options import CompileOptions, Libraries
from ..machine.processor import this_processor
from ..machine.settings import Settings
from ..runtime.counters import counts, is_logged, log
from ..runtime.cpu.threads import cores
from ..runtime.cpu.toolchain import ToolchainError
from ..runtime.devices import gpu_of
from ..runtime.memo import remembered
from ..runtime.plan import Executable, Executor, Plan
from ..runtime.user_steps import WithUserSteps
from .numpy_plan import NumpyPlan
from .planner import plan_kernels
from .targets import target_of

if TYPE_CHECKING:
    from ..runtime.cuda.device import Gpu
    from ..runtime.cuda.executor import CudaExecutor
    from ..runtime.cuda.library_step import Bind


def resolved(options: CompileOptions, device: Device, settings: Settings) -> CompileOptions:
    """The options with their back end and chip, for a graph that runs on `device`."""
    if options.target is not None:
        backend = "c" if options.target == "cpu" else "triton"
        chip = CHIPS[options.target]
    else:
        backend = resolve_backend(options.backend, device)
        if device is not CPU and backend == "c":
            raise RuntimeError(
                'the "c" back end runs CPU tensors; CUDA tensors need "auto" or "triton"'
            )
        if device is not CPU and backend != "numpy":
            chip = gpu_of(device).chip
        else:  # Triton's interpreter runs what an H100 would
            chip = CHIPS["sm_90" if backend == "triton" else "cpu"]
            settings = settings._replace(convolution_tf32=False)  # that switch is for CUDA tensors
    traits = TRAITS["c" if backend == "numpy" else backend]
    if chip.vendor == "cpu":
        chip = replace(chip, units=cores(), processor=this_processor())
        traits = traits.for_cores(chip.units)
    libraries = Libraries()
    if settings.libraries and chip.vendor == "cuda" and options.target is not None:
        libraries = Libraries(cublas=True, cudnn=True, sliding_windows=not options.under_pytorch)
    elif settings.libraries and chip.vendor == "cuda" and device is not CPU:
        libraries = gpu_of(device).libraries.available(options.under_pytorch)
    return replace(
        options, backend=backend, settings=settings, chip=chip, traits=traits, libraries=libraries
    )


def with_libraries_for(nodes: Sequence[Node], options: CompileOptions) -> CompileOptions:
    """The options without the libraries that no plan of these nodes could call, which stay unloaded."""
    wanted = {node.routine.library for node in nodes if node.op is P.Extern} - {"user"}
    if wanted or any(node.op is P.Matmul for node in nodes):  # plain definitions have matmuls
        wanted.add("cublas")
    given = options.libraries
    cublas, cudnn = "cublas" in wanted and given.cublas, "cudnn" in wanted and given.cudnn
    return replace(options, libraries=Libraries(cublas, cudnn, cudnn and given.sliding_windows))


def compile_graph(graph: Graph, options: CompileOptions) -> Executable:
    """Plan the graph and build its kernels. For a report's `target` nothing is built, or can run."""
    if options.target is not None:
        return plan_kernels(graph, options)
    log("graphs", lambda: str(graph))
    counts["graphs_compiled"] += 1
    if graph.placement is not None and graph.placement.device is not CPU:
        return plan_for_gpu(graph, options)
    if options.backend == "numpy":
        return NumpyPlan(graph, is_fallback=False)
    plan = _cached_plan(graph, options)
    executor, slots = target_of(options).executor, plan.inputs + len(plan.sizes)
    try:
        if any(launch.kind == "user" for launch in plan.launches):
            plan.executor = WithUserSteps(plan.launches, slots, executor)
        else:
            plan.executor = executor(plan.launches, slots)
    except ToolchainError as error:
        _warn_once(str(error))
        return NumpyPlan(graph, is_fallback=True)
    return plan


def built_parts(executable: Executable) -> tuple[Plan, Executor | CudaExecutor | None] | None:
    """Its plan and what runs that, for tools that look inside. The NumPy back end has neither."""
    from ..runtime.cuda.executor import CudaExecutor
    from ..runtime.cuda.placement import PlacedPlan

    inner = executable.inner if isinstance(executable, PlacedPlan) else executable
    if isinstance(inner, CudaExecutor):
        return inner.plan, inner
    return (inner, inner.executor) if isinstance(inner, Plan) else None


def plan_for_gpu(graph: Graph, options: CompileOptions) -> Executable:
    from ..runtime.cuda.placement import PlacedPlan  # only GPUs need it

    assert graph.placement is not None
    if options.backend == "numpy":
        return PlacedPlan(NumpyPlan(graph, is_fallback=False), graph, CPU)
    gpu = gpu_of(graph.placement.device)
    return PlacedPlan(_executor(graph, options, gpu), graph, gpu.device)


def _executor(graph: Graph, options: CompileOptions, gpu: Gpu) -> CudaExecutor:
    from ..runtime.cuda.executor import CudaExecutor  # only GPUs need it

    def generate(routine: Routine, operands: Layouts, results: Layouts) -> Bind:
        plain = replace(options.for_routine(routine), libraries=Libraries(), mode=None)
        return _executor(stand_in(routine, operands, results), plain, gpu).bind

    return CudaExecutor(_cached_plan(graph, options), graph, gpu, options, generate)


def _cached_plan(graph: Graph, options: CompileOptions) -> Plan:
    """The graph's plan, from the cache if an equal graph was planned with these options."""
    nodes = graph.inputs + graph.nodes()
    written = [graph.inputs[n] for n in graph.writes]
    options = with_libraries_for(nodes, options)

    def run() -> Plan:
        if graph.placement is not None and graph.placement.device is not CPU:
            from ..runtime.triton.toolchain import expect_builds  # only GPUs need it

            expect_builds()
        return plan_kernels(graph, options)

    if is_logged("kernels"):  # a stored plan's comments may quote another program's lines
        plan = run()
        sources = (launch.source for launch in plan.launches if launch.source)
        log("kernels", lambda: "\n".join(dict.fromkeys(sources)))
        return plan
    roles = graph.outputs, written, list(graph.writes.values()), graph.spare, *graph.stages
    lines = check_lines(graph)
    shared_lines = list(map(lines.index, lines))  # a plan knows a check's line by its place
    plan = remembered("plans", nodes, roles, run, (options, shared_lines))
    if any(launch.kind == "user" for launch in plan.launches):
        routines = {x.number: x for x in map(user_routine, nodes) if x is not None}
        for launch in plan.launches:
            if isinstance(launch.code, UserRoutine):  # a stored plan has none of the user's code
                launch.code = routines[launch.code.number]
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
