"""Compiles a graph to a launch plan: its kernels, and the life of each buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir.graph import Graph, Node, ancestors, size_hint
from ..runtime.memory import ALIGNMENT, LARGE
from ..runtime.plan import Address, Launch, Phase, Plan
from .fusion import Scheduler
from .lower import lower
from .prepare import prepare
from .roots import Role, Root, own_buffers
from .target import Target

SMALL = 1 << 14  # temporaries up to this many bytes share one allocation
Step = tuple[Launch, Sequence[Node]]  # with the buffers that it is given


def plan_kernels(graph: Graph, target: Target) -> Plan:
    """The plan has no executor yet: its kernels are source, and nothing has been built."""
    graph = prepare.apply(graph, target)
    outputs, writes = own_buffers(graph)
    scheduler = Scheduler(outputs, writes, target)
    stored = {*outputs, *writes}
    for root, group in scheduler.group_of.items():
        stored.update(
            r.buffer
            for r in root.needs
            if scheduler.group_of[r] is not group and r.buffer in root.reads
        )
    steps: list[Step] = []
    for group in scheduler.groups:
        node, role = group.roots[0].buffer, group.roots[0].role
        if role is Role.TEMPLATE:
            steps.append(
                (target.templates[node.op](node), [*(x.viewed() for x in node.inputs), node])
            )
        else:
            kernel = lower(group.roots, group.count, group.columns, scheduler.realized, stored)
            launch = target.kernel(kernel)
            launch.bytes_read, launch.bytes_written = kernel.traffic()
            launch.flops = kernel.flops()
            steps.append((launch, kernel.buffers))
        steps[-1][0].nodes = steps[-1][0].nodes or _computed_by(group.roots, scheduler.realized)
    return _lay_out(graph.inputs, outputs, steps)


def _computed_by(roots: Sequence[Root], realized: set[Node]) -> list[Node]:
    """The roots' buffers, and all that is inlined in them."""
    own = [root.buffer for root in roots]
    operands = [x for r in roots for x in (r.value.inputs if r.value is r.buffer else [r.value])]
    return [*(node for node in ancestors(operands, realized) if node not in realized), *own]


def _lay_out(inputs: list[Node], outputs: list[Node], steps: list[Step]) -> Plan:
    """Give each buffer a slot, and end a phase wherever a large one can be let go."""
    sizes: list[Any] = [0]  # the first allocated slot holds all the small temporaries
    shared, kept = len(inputs), set(outputs)
    addresses: dict[Node, Address] = {node: (slot, 0) for slot, node in enumerate(inputs)}
    last_use = {buffer: number for number, (_, buffers) in enumerate(steps) for buffer in buffers}
    phases = [Phase(0, 0, [], [])]

    def place(buffer: Node) -> Address:
        if buffer in addresses:
            return addresses[buffer]
        if buffer not in kept and isinstance(buffer.nbytes, int) and buffer.nbytes <= SMALL:
            addresses[buffer] = shared, sizes[0]
            sizes[0] += -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        else:
            addresses[buffer] = shared + len(sizes), 0
            sizes.append(buffer.nbytes)
            phases[-1].allocate.append(addresses[buffer][0])
        return addresses[buffer]

    freed = 0
    for number, (launch, buffers) in enumerate(steps):
        if freed >= LARGE:
            phases.append(Phase(number, number, [], []))
            freed = 0
        launch.buffers = [place(buffer) for buffer in buffers]
        phases[-1].end = number + 1
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == number and buffer not in kept and addresses[buffer][0] != shared:
                phases[-1].release.append(addresses[buffer][0])
                freed += size_hint(buffer)
    output_slots = [place(buffer)[0] for buffer in outputs]
    if sizes[0]:
        phases[0].allocate.append(shared)
    return Plan(len(inputs), sizes, output_slots, [launch for launch, _ in steps], phases)
