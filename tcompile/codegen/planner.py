"""Compiles a graph to a launch plan: its kernels, and the life of each buffer."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import primitives as P
from ..ir.graph import Graph, Node, ancestors
from ..runtime.plan import Note, Plan
from .attention.lower import lower_attention
from .attention.rewrite import fuse_attention
from .buffers import Step, lay_out, store_in_place
from .chunks import chunk_losses
from .epilogue import join_matmuls, lower_joined, matmuls_of
from .fusion import Group, Scheduler
from .lower import lower
from .order import low_peak_order
from .prepare import prepare
from .primitives import Attention
from .prologue import fuse_prologues
from .roots import Role, Root, own_buffers
from .stages import Planned, plan_stages
from .target import Target
from .triton.bundle import bundled


def plan_kernels(graph: Graph, target: Target) -> Plan:
    """The plan has no executor yet: its kernels are source, and nothing has been built."""
    notes: list[Note] = list(graph.notes)
    steps, outputs = plan_stages(graph, lambda stage: _plan_stage(stage, target, notes))
    if all(step.launch.kind == "triton" for step in steps):
        steps = bundled(steps)
    plan = lay_out(graph.inputs, outputs, steps)
    plan.notes = notes
    return plan


def _plan_stage(graph: Graph, target: Target, notes: list[Note]) -> Planned:
    graph, logits = chunk_losses(graph, target.logits, notes)
    lasting = set(graph.inputs).difference(graph.spare)
    graph = fuse_prologues(fuse_attention(graph, logits, target, notes), target)
    graph = prepare.apply(graph, target)
    outputs, writes = own_buffers(graph)
    scheduler = Scheduler(outputs, writes, target)
    join_matmuls(scheduler)
    lasting.update(outputs)
    stored = {*outputs, *writes}
    for root, group in scheduler.group_of.items():
        stored.update(
            r.buffer
            for r in root.needs
            if scheduler.group_of[r] is not group and r.buffer in root.reads
        )
    computed = {group: _computed_by(group.roots, scheduler.realized) for group in scheduler.groups}
    groups = low_peak_order(scheduler, stored, lasting, computed.__getitem__)
    last_reader = {b: group for group in groups for root in group.roots for b in root.reads}
    steps = []
    for group in groups:
        read = {b for root in group.roots for b in root.reads if b in stored or b.op is P.Input}
        dying = {b for b in read - lasting if last_reader[b] is group}
        step = _step(group, scheduler, stored, dying)
        step.launch.nodes = step.launch.nodes or computed[group]
        steps.append(step)
    return steps, outputs


def _step(group: Group, scheduler: Scheduler, stored: set[Node], dying: set[Node]) -> Step:
    """`dying` are the buffers that nothing reads afterwards."""
    node, target = group.roots[0].buffer, scheduler.target
    if node.op is Attention:
        tiled, buffers = lower_attention(
            node, {r.buffer.params[2]: r.buffer for r in group.roots[1:]}
        )
        launch = target.attention(tiled)
        launch.nodes = [*node.params[0].graph.nodes(), *(root.buffer for root in group.roots)]
        return Step(launch, buffers)
    if (matmuls := matmuls_of(group)) and (len(group.roots) > 1 or node.op not in target.templates):
        tiled = lower_joined(group, scheduler.realized, stored)
        operands = {x.viewed() for matmul in matmuls for x in matmul.inputs}
        reuse = store_in_place(tiled.kernel, dying.difference(operands, matmuls))
        return Step(target.matmul(tiled), tiled.buffers, reuse)
    if group.roots[0].role is Role.TEMPLATE:
        return Step(target.templates[node.op](node), [*(x.viewed() for x in node.inputs), node])
    kernel = lower(group.roots, group.count, group.columns, scheduler.realized, stored)
    reuse = store_in_place(kernel, dying)
    launch = target.kernel(kernel)
    launch.bytes_read, launch.bytes_written = kernel.traffic()
    launch.flops = kernel.flops()
    return Step(launch, kernel.buffers, reuse)


def _computed_by(roots: Sequence[Root], realized: set[Node]) -> list[Node]:
    """The roots' buffers, and all that is inlined in them."""
    own = [root.buffer for root in roots]
    operands = [x for r in roots for x in (r.value.inputs if r.value is r.buffer else [r.value])]
    return [*(node for node in ancestors(operands, realized) if node not in realized), *own]
