"""Chooses which forward values the backward is given; it computes the others again.

The choice is a minimum cut through the forward's values, in seconds: the traffic of saving a value,
against that of computing it again in the kernel that wants it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir import primitives as P
from ...ir.graph import Node, ancestors, can_fuse, size_hint
from ...ir.primitives import Kind
from ...machine.costs import Costs
from ...machine.options import CompileOptions
from ...passes.attention.find import compared_peaks, from_matmuls
from ...passes.attention.forms import never_stored
from ...runtime.memo import remembered
from .joint import JointGraph
from .mincut import SINK, SOURCE, UNCUTTABLE, Network

# What saving a value costs, in passes over its bytes. The extra tenth breaks ties in favour of
# values that are in memory anyway.
HELD_ANYWAY = 1.0  # an input or an output: it is only read
STORED_ANYWAY = 1.1  # the forward writes it, and would then have freed it
NOT_STORED = 2.1  # it would have stayed in registers: a write and a read
COPIED = 3.1  # a read and a write for the copy, and then a read
TICK = 1e-18  # seconds. Capacities are whole numbers, so that equal cuts compare equal.
_LAUNCHES = (P.Matmul, P.GroupedMatmul, P.Extern)  # they read their operands from memory


def choose_saved(joint: JointGraph, options: CompileOptions) -> list[Node]:
    """The forward's values to save. The answer is kept on disk, for the next process."""
    sources, forward, gradients = joint.sources, joint.forward, joint.gradients
    in_forward = set(forward)
    backward = [node for node in ancestors(gradients, in_forward) if node not in in_forward]
    nodes = list(dict.fromkeys([*sources, *forward, *backward]))
    costs = options.costs

    def run() -> list[int]:
        saved = set(_cut(joint, backward, costs))
        return [place for place, node in enumerate(nodes) if node in saved]

    groups = sources, joint.overwritten, joint.never_saved, joint.never_repeated, joint.copied
    roles = [[node for node in nodes if node in group] for group in (*groups, joint.kept_anyway)]
    roles += [list(joint.results), list(forward), list(gradients)]
    return [nodes[place] for place in remembered("partitions", nodes, roles, run, costs)]


def peaks_of_repeated_products(computed: Sequence[Node]) -> set[Node]:
    """The maxima that a backward must compute again, even if they are at hand as outputs.

    It compares them with products that it computes again, whose last bits may differ.
    """
    return compared_peaks(computed, from_matmuls(computed, ()))


def _cut(joint: JointGraph, backward: Sequence[Node], costs: Costs) -> list[Node]:
    """Build the flow network, and cut it.

    Each value that could be saved is an arc, from its entry vertex to its exit, and cutting that arc
    saves it. An arc from SOURCE to its entry has the price of computing it again, and its operands'
    exits lead to its entry. The values that the backward reads lead to SINK.
    """
    sources, overwritten, results = joint.sources, joint.overwritten, joint.results
    forward, gradients = joint.forward, joint.gradients
    in_forward = set(forward)
    wanted = [x for node in backward for x in node.inputs if x in in_forward]
    wanted += [node for node in gradients if node in in_forward]
    candidates = ancestors(wanted, sources)
    stored = _stored_by_forward(forward, sources)
    held = {*sources, *results}.difference(overwritten)
    # A matmul reads its operands from memory, so computing one again saves no traffic.
    multiplied = {x.viewed() for node in backward if node.op in _LAUNCHES for x in node.inputs}

    # Attention's scores are computed again inside its kernels, though they come from matmuls.
    scores = never_stored(forward, set(results))
    again = scores | compared_peaks(backward, scores)
    stored -= again

    entry = {node: 2 + 2 * number for number, node in enumerate(candidates)}  # its exit is next
    network = Network(2 + 2 * len(candidates))
    for node, vertex in entry.items():
        if node in joint.never_saved:
            for x in set(node.inputs):
                network.connect(entry[x] + 1, vertex)
            network.connect(vertex, vertex + 1)
            continue
        if node in joint.never_repeated:
            network.connect(SOURCE, vertex)
        can_repeat = node not in sources and (can_fuse(node) or node.op is P.Cat or node in again)
        if not can_repeat or (node in multiplied and node in stored):
            network.connect(SOURCE, vertex)
        else:
            for x in set(node.inputs):
                network.connect(entry[x] + 1, vertex)
            if ticks := round(costs.repeat(node) / TICK):
                network.connect(SOURCE, vertex, ticks)
        if node in joint.kept_anyway:
            passes = 0.0
        elif node in joint.copied:
            passes = COPIED
        elif node in held:
            passes = HELD_ANYWAY
        else:
            passes = STORED_ANYWAY if node in stored else NOT_STORED
        is_view = node.op.kind is Kind.VIEW and node not in sources
        ticks = round(costs.traffic(passes) / TICK) * size_hint(node) + 1
        network.connect(vertex, vertex + 1, UNCUTTABLE if is_view else ticks)
    for node in set(wanted):
        network.connect(entry[node] + 1, SINK)
    behind = network.sink_side()
    return [node for node, vertex in entry.items() if vertex not in behind and vertex + 1 in behind]


def _stored_by_forward(forward: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """The values that fusion cannot keep out of memory, as a user is beyond some matmul."""
    stage: dict[Node, int] = {}
    stored = set()
    for node in forward:
        operands = () if node in sources else node.inputs
        stage[node] = max((stage[x] for x in operands), default=0) + (node.op in _LAUNCHES)
        if node not in sources and not can_fuse(node):
            stored.add(node)
        for x in operands:
            base = x.viewed()
            # What is made from inputs alone, such as a mask, is mostly inlined in each stage.
            if base not in sources and (
                node.op in _LAUNCHES or 0 < stage.get(base, 0) < stage[node]
            ):
                stored.add(base)
    return stored
