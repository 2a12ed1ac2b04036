"""Compiles a graph to a launch plan: passes, then steps, then source, then memory."""

from __future__ import annotations

from dataclasses import replace

from ..ir.graph import Graph
from ..machine.options import CompileOptions
from ..passes.pipeline import run_passes
from ..runtime.plan import Launch, Plan
from ..schedule.buffers import lay_out
from ..schedule.bundle import bundled
from ..schedule.stages import Planned, plan_stages
from ..schedule.step import Step
from ..schedule.steps import schedule
from .targets import target_of


def plan_kernels(graph: Graph, options: CompileOptions) -> Plan:
    """The plan has no executor yet: its kernels are source, and nothing has been built."""
    target, notes = target_of(options), list(graph.notes)

    def plan_stage(stage: Graph) -> Planned:
        stage = run_passes(replace(stage, notes=notes), options)
        notes[:] = stage.notes
        return schedule(stage, options)

    steps, outputs = plan_stages(graph, plan_stage)
    if target.arguments_of is not None:
        steps = bundled(steps, options.costs, target.arguments_of)
    plan = lay_out(graph.inputs, outputs, steps, [_printed(step, options) for step in steps])
    plan.notes = notes
    return plan


def _printed(step: Step, options: CompileOptions) -> Launch:
    target = target_of(options)
    launch = target.print(step, options, None)
    launch.nodes = step.nodes
    launch.written = [place for place, x in enumerate(step.buffers) if x in step.written]
    if options.target is not None:
        launch.reprint = lambda names: target.print(step, options, names).code
    return launch
