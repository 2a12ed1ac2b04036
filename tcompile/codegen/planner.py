"""Compiles a graph to a launch plan: passes, then steps, then source, then memory."""

from __future__ import annotations

from dataclasses import replace

from ..ir import primitives as P
from ..ir.extern import defined
from ..ir.graph import Builder, Graph, Node, Note, Origin, extract
from ..ir.lines import check_lines
from ..ir.routines import AttentionForward, MatrixProduct
from ..machine.options import CompileOptions, Libraries
from ..passes.pipeline import run_passes
from ..runtime.plan import Check, Launch, Plan, Rival
from ..runtime.triton.function import TritonFunction
from ..schedule.buffers import lay_out
from ..schedule.bundle import bundled
from ..schedule.constants import pass_numbers
from ..schedule.gather import gathered
from ..schedule.kernel import Kernel, Write
from ..schedule.stages import Planned, plan_stages
from ..schedule.step import ExternCall, Step
from ..schedule.steps import schedule
from ..schedule.tiled import Tiled
from .library import library_launch
from .targets import target_of


def plan_kernels(graph: Graph, options: CompileOptions) -> Plan:
    """Compile a graph to a plan of printed kernels. Nothing is built yet, so it has no executor."""
    notes = list(graph.notes)
    steps, outputs = _all_steps(graph, options, notes)
    printed: dict[int, Launch] = {}
    launches = [_launch(step, options, printed) for step in steps]
    plan = lay_out(graph.inputs, outputs, steps, launches)
    plan.notes = notes
    lines = check_lines(graph)
    for step, launch in zip(steps, plan.launches):
        if isinstance(launch.code, TritonFunction) and launch.code.can_fail:
            launch.checks = _checks(step, lines)
    return plan


def plan_memory(graph: Graph, options: CompileOptions) -> Plan:
    """The same plan with no kernel printed, which is enough to find its peak."""
    steps, outputs = _all_steps(graph, options, [])
    return lay_out(graph.inputs, outputs, steps, [Launch("", "c", None) for _ in steps])


def _all_steps(graph: Graph, options: CompileOptions, notes: list[Note]) -> Planned:
    target = target_of(options)
    steps, outputs = plan_stages(graph, options, lambda stage: _steps(stage, options, notes))
    pass_numbers(steps)
    if target.arguments_of is not None:
        steps = gathered(steps, graph, outputs, options.costs, target.arguments_of)
        steps = bundled(steps, options.costs, target.arguments_of)
    return steps, outputs


def _checks(step: Step, lines: list[Origin | None]) -> list[Check]:
    kernel = step.job.kernel if isinstance(step.job, Tiled) else step.job
    assert isinstance(kernel, Kernel)
    checks = []
    for expr in kernel.checks():
        size, _, error = expr.params if expr.op is P.CheckIndex else (None, None, RuntimeError)
        checks.append(
            Check(error, size, lines.index(expr.origin) if expr.origin in lines else None)
        )
    return checks


def _steps(
    graph: Graph, options: CompileOptions, notes: list[Note], may_pad: bool = True
) -> Planned:
    """Run the passes, and schedule. An external node that no library takes gets its plain steps."""
    graph = run_passes(replace(graph, notes=notes), options)
    notes[:] = graph.notes
    scheduled, outputs = schedule(graph, options, may_pad)
    steps = []
    for step in scheduled:
        node = _extern_of(step)
        if node is None:
            steps.append(step)
        elif reason := options.reason_to_generate(routine := node.routine):
            notes.append(Note(routine.library, reason, node.origin))
            steps += _plain_steps(node, step, options.for_routine(routine))
        else:
            steps.append(step)
            if isinstance(routine, AttentionForward):
                notes.append(Note("attention", None, node.origin))
    return steps, outputs


def _extern_of(step: Step) -> Node | None:
    return step.job.node if isinstance(step.job, ExternCall) else None


def _plain_steps(node: Node, step: Step, options: CompileOptions) -> list[Step]:
    """The steps of an external node's plain definition, on that node's buffers."""
    build = Builder()
    build.origin = node.origin
    given = {x.viewed(): x.viewed().strides for x in node.inputs}
    graph = extract(dict(given), defined(build, node.routine, node.inputs, node.layouts))
    steps, outputs = _steps(graph, options, [], may_pad=False)
    real = dict(zip([*graph.inputs, *outputs], [*given, *step.written]))
    return [replace(each.on(real), options=options) for each in steps]


def _launch(step: Step, options: CompileOptions, printed: dict[int, Launch]) -> Launch:
    """Print a step. Steps that do the same work share their job, which is printed once."""
    if id(step.job) not in printed:
        printed[id(step.job)] = _printed(step, options)
    written = [place for place, x in enumerate(step.buffers) if x in step.written]
    return replace(printed[id(step.job)], nodes=step.nodes, written=written)


def _printed(step: Step, options: CompileOptions) -> Launch:
    target, options = target_of(options), step.options or options
    if isinstance(step.job, ExternCall):
        launch = library_launch(step.job)
        if options.tunes:
            launch.rivals = _generated_rivals(step.job, step, options)
    else:
        launch = target.print(step, options, None)
        launch.reprint = lambda names: target.print(step, options, names)
        launch.job = step.job
    return launch


def _generated_rivals(call: ExternCall, step: Step, options: CompileOptions) -> list[Rival]:
    """Generated kernels to time against a library's matmul.

    There are some only if its plain definition is one launch on the same buffers.
    """
    node, (layout, _) = call.node, call.results[0]
    if not isinstance(node.routine, MatrixProduct) or layout is not node.layouts[0]:
        return []
    plain, *more = _plain_steps(node, step, replace(options, libraries=Libraries()))
    if more or not isinstance(plain.job, Tiled):
        return []
    if step.reuse:  # the result takes the addend's memory
        for store in plain.job.stores:
            store.write = Write.IN_PLACE
    launch = _printed(plain, options)
    places = list(map([*(x.viewed() for x in node.inputs), *step.written].index, plain.buffers))
    others = (rival._replace(places=places) for rival in launch.rivals)
    return [Rival(launch.code_as(TritonFunction), launch.scalars, places), *others]
