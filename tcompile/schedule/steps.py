"""Turns a graph that has been through the passes into steps, in the order in which they run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..ir import primitives as P
from ..ir.extern import result_of
from ..ir.graph import Builder, Graph, Node, ancestors, size_hint
from ..ir.sym import same
from ..machine.options import CompileOptions
from ..passes.primitives import Attention
from .attention import lower_attention
from .buffers import SMALL, store_in_place
from .epilogue import join_matmuls, lower_joined, matmuls_of
from .fusion import Group, Scheduler
from .lower import lower
from .order import low_peak_order
from .outline import OutlineCache, outline
from .places import Places, as_result
from .revise import best_schedule
from .roots import Role, Root, own_buffers, scatters_in_place
from .stages import Planned
from .step import ExternCall, Step
from .updates import Updates


def schedule(graph: Graph, options: CompileOptions, may_pad: bool = True) -> Planned:
    """The graph's steps in order, and the buffers of its outputs.

    With `may_pad`, an output's buffer may be a little longer than the output.
    """
    updated = scatters_in_place(graph)
    outputs, writes = own_buffers(graph, may_pad)
    scheduler = best_schedule(outputs, writes, options, updated)
    join_matmuls(scheduler)
    lasting = set(graph.inputs).difference(graph.spare).union(outputs, updated)

    stored = {*outputs, *writes, *updated}
    for root, group in scheduler.group_of.items():
        stored.update(
            r.buffer
            for r in root.needs
            if scheduler.group_of[r] is not group and r.buffer in root.reads
        )

    computed = {group: _computed_by(group.roots, scheduler.realized) for group in scheduler.groups}
    groups = low_peak_order(scheduler, stored, lasting, computed.__getitem__)
    last_reader = {b: group for group in groups for root in group.roots for b in root.reads}
    # An input changes only once every index has been checked.
    updates = Updates({} if scheduler.checks else writes, lambda x: schedule(x, options, False))
    shared, begun = OutlineCache[Step](), set[Node]()
    for group in groups:
        read = {b for root in group.roots for b in root.reads if b in stored or b.op is P.Input}
        read_last = {b for b in read if last_reader[b] is group}
        dying = read_last - lasting
        step = _shared_step(shared, group, scheduler, stored, dying, begun, computed[group])
        updates.add(step, dying, read_last)
        begun.update(step.written)
    steps = updates.finished(outputs)
    return [step.on(updated) for step in steps] if updated else steps, outputs


def _shared_step(
    shared: OutlineCache[Step],
    group: Group,
    scheduler: Scheduler,
    stored: set[Node],
    dying: set[Node],
    begun: set[Node],
    nodes: list[Node],
) -> Step:
    """`_step`, with the job of an earlier group if that does the same work."""
    first = group.roots[0].buffer
    is_template = group.roots[0].role is Role.TEMPLATE and not matmuls_of(group)
    if first.op is Attention:
        is_template = False
        nodes = [*first.body.graph.nodes(), *(root.value for root in group.roots)]
    make = partial(_step, group, scheduler, stored, dying, begun, nodes)
    if is_template or any(node.op in P.FALLIBLE for node in nodes):  # an error names its own node
        return make()
    sizes, marks = (group.count, group.columns), (stored, dying, begun)
    work = outline(group.roots, scheduler.realized, scheduler.places, sizes, marks)
    step, own = shared.get(work, make)
    return replace(step.on(own), nodes=nodes)


def _step(
    group: Group,
    scheduler: Scheduler,
    stored: set[Node],
    dying: set[Node],
    begun: set[Node],
    nodes: list[Node],
) -> Step:
    """Lower a group to its step.

    `dying` are the buffers that nothing reads afterwards, `begun` those that earlier steps have
    written to, and `nodes` what the group computes.
    """
    node, places = group.roots[0].buffer, scheduler.places
    if node.op in (Attention, P.Extern):
        results = {root.value.number: root.value for root in group.roots[1:]}
        if node.op is P.Extern:
            return _extern_step(node, results, places, dying, nodes)
        tiled, buffers = lower_attention(node, {n: places.get(x, x) for n, x in results.items()})
        return Step(tiled, buffers, tiled.written, nodes)
    matmuls = matmuls_of(group)
    is_plain = len(group.roots) == 1 and node.op is P.Matmul
    if matmuls and not (is_plain and scheduler.options.traits.has_plain_matmul):
        tiled = lower_joined(group, scheduler, stored)
        operands = {x.viewed() for matmul in matmuls for x in matmul.inputs}
        reuse = store_in_place(tiled.kernel, dying.difference(operands, matmuls), begun)
        return Step(tiled, tiled.buffers, tiled.written, nodes, reuse)
    if group.roots[0].role is Role.TEMPLATE:
        return Step(node, [*(x.viewed() for x in node.inputs), node], [node], nodes)
    kernel = lower(group.roots, group.count, group.columns, scheduler.realized, places, stored)
    return Step(kernel, kernel.buffers, kernel.written, nodes, store_in_place(kernel, dying, begun))


def _extern_step(
    node: Node, wanted: dict[int, Node], places: Places, dying: set[Node], nodes: list[Node]
) -> Step:
    """The step of an external node. It writes all of its results, wanted or not."""
    routine, layouts = node.routine, node.layouts
    results = [wanted.get(n) or result_of(Builder(), node, n) for n in range(len(layouts))]
    operands = [x.viewed() for x in node.inputs]
    reuse = {}
    for result, operand in routine.updates.items():
        new, old = results[result], operands[operand]
        is_free = old in dying and operands.count(old) == 1 and size_hint(old) > SMALL
        if is_free and new not in places and same(old.nbytes, new.nbytes):
            reuse[new] = old
    placed = [
        as_result(x, places[x]) if x in places else (own, 0) for x, own in zip(results, layouts)
    ]
    written = [places.get(x, x).viewed() for x in results]
    return Step(ExternCall(node, placed), [*operands, *written], written, nodes, reuse)


def _computed_by(roots: Sequence[Root], realized: set[Node]) -> list[Node]:
    """The roots' buffers, and all that is inlined in them."""
    own = [root.buffer for root in roots]
    operands = [x for r in roots for x in (r.value.inputs if r.value is r.buffer else [r.value])]
    return [*(node for node in ancestors(operands, realized) if node not in realized), *own]
