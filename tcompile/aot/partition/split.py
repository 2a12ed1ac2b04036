"""Cuts a backward graph in two: one part for the inputs' gradients, and one for the weights'.

The matmuls that only weights need go to the second part. What lies between those and the first part
is divided by a minimum cut, so that the second part is handed the fewest bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.graph import Graph, Node, ancestors, can_fuse, extract, size_hint, strided, users_of
from ...ir.layout import Shape
from ...ir.primitives import Kind
from ...machine.options import CompileOptions
from ...passes.attention.forms import never_stored
from ...passes.losses.find import find_losses
from .mincut import SINK, SOURCE, UNCUTTABLE, Network

# The work that is worth putting off. A scatter is an embedding's gradient.
_POSTPONED = (P.Matmul, P.GroupedMatmul, P.Extern, P.Scatter)


class Parts(NamedTuple):
    """A backward graph in two parts. The numbers are places among the whole's inputs and outputs."""

    first: Graph  # from all the inputs, to the `early` outputs and then the `handed` values
    second: Graph  # from the `reread` inputs and then the `handed` values, to the `late` outputs
    early: list[int]
    late: list[int]
    reread: list[int]
    handed: list[Node]  # of the whole graph


def split_graph(
    graph: Graph, urgent: Collection[int], weights: Collection[int], options: CompileOptions
) -> Parts:
    """The first part gives the `urgent` outputs, and any other that costs least to finish there,
    such as a bias's gradient. The inputs in `weights` stay in memory whatever is kept."""
    nodes, outputs = graph.nodes(), graph.outputs
    if graph.writes:  # the second part might need what a user's kernel has written over
        return Parts(graph, Graph([], []), list(range(len(outputs))), [], [], [])
    in_first, fused = _first_part(graph, [outputs[place] for place in urgent], options)
    postponed: set[Node] = set()
    for node in nodes:
        if node not in in_first and (node.op in _POSTPONED or postponed.intersection(node.inputs)):
            postponed.add(node)

    # The second part may compute a value again only where that fuses into a kernel that it has.
    fixed = {*graph.inputs, *fused}
    fixed.update(x for x in nodes if not (can_fuse(x) or x.op is P.Cat or x in postponed))
    others = [x for place, x in enumerate(outputs) if place not in urgent]
    cut = _cheapest_cut(others, postponed, fixed, {graph.inputs[place] for place in weights})

    def is_finished(output: Node) -> bool:
        if output.op.kind is Kind.VIEW and output not in cut:
            return output.op in (P.Reshape, P.Permute) and is_finished(output.inputs[0])
        return output in cut

    early = [place for place, x in enumerate(outputs) if place in urgent or is_finished(x)]
    late = sorted(set(range(len(outputs))).difference(early))
    read = set(ancestors([outputs[place] for place in late], cut)) & cut
    reread = [place for place, x in enumerate(graph.inputs) if x in read]
    handed = [x for x in nodes if x in read]

    passed = [graph.inputs[place] for place in reread]
    private = {*graph.spare, *handed}
    first = _part(graph, graph.inputs, early, handed, private.difference(passed), ())
    second = _part(graph, passed + handed, late, [], private, in_first)
    return Parts(first, second, early, late, reread, handed)


def _first_part(
    graph: Graph, urgent: Sequence[Node], options: CompileOptions
) -> tuple[set[Node], set[Node]]:
    """All that the first part must compute, and of that what is fused attention or a chunked loss.

    Scores and logits exist only a piece at a time. So once the first part computes some, it
    finishes all their uses: the second would have to multiply them out again.
    """
    nodes = graph.nodes()
    unstored = never_stored(nodes, set(graph.outputs))
    for loss in find_losses(nodes, graph.outputs):
        if not (loss.obstacle or loss.too_small(options.traits.logits, loss.passes - 1)):
            unstored.update(loss.made_from)
    users, needed, fused = users_of(nodes), set[Node](), set[Node]()
    stack = list(urgent)
    while stack:
        node = stack.pop()
        if node in needed:
            continue
        needed.add(node)
        stack += node.inputs
        if node in unstored:
            fused.update([node, *users[node]])
            stack += users[node]
    return needed, fused


def _cheapest_cut(
    results: Sequence[Node], postponed: set[Node], fixed: set[Node], free: set[Node]
) -> set[Node]:
    """The values from which `results` are computed, none of them `postponed`, and none behind one
    that is `fixed`. Of equal cuts it takes the last, which leaves the least to compute twice."""
    nodes = [x for x in ancestors(results, fixed) if x not in postponed]
    entry = {node: 2 + 2 * number for number, node in enumerate(nodes)}  # its exit is next
    network = Network(2 + 2 * len(nodes))
    for node, vertex in entry.items():
        if node in fixed:
            network.connect(SOURCE, vertex)
        else:
            for x in set(node.inputs):
                network.connect(entry[x] + 1, vertex)
        network.connect(vertex, vertex + 1, 0 if node in free else _price(node, node in fixed))
    wanted = {*results, *(x for user in postponed for x in user.inputs)}
    for node in wanted.difference(postponed):
        network.connect(entry[node] + 1, SINK)
    behind = network.sink_side()
    return {node for node, vertex in entry.items() if vertex not in behind and vertex + 1 in behind}


def _price(node: Node, is_fixed: bool) -> int:
    """What handing a value to the second part costs: its bytes, and 1 to prefer few values to many."""
    if node.op.kind is not Kind.VIEW or is_fixed:
        return size_hint(node) + 1
    if strided(node) is None and strided(node.inputs[0]) is not None:  # it is a copy anyway
        return size_hint(node) + 1
    # Any other view would be copied just for this, which pays only for a small piece.
    return 2 * size_hint(node) + 1 if node.op is P.Slice else UNCUTTABLE


def _part(
    whole: Graph,
    inputs: Sequence[Node],
    places: Sequence[int],
    handed: Sequence[Node],
    spare: Collection[Node],
    repeated: Collection[Node],
) -> Graph:
    """The graph from `inputs` to the whole's outputs at `places`, and to `handed`."""
    leaves: dict[Node, Shape | None] = {x: x.strides for x in inputs}
    outputs = [*(whole.outputs[place] for place in places), *handed]
    computed = set(ancestors(outputs, leaves)).difference(leaves)
    stages = [own for stage in whole.stages if (own := [x for x in stage if x in computed])]
    graph = extract(leaves, outputs, late=repeated, stages=stages)
    graph.spare = [own for x, own in zip(inputs, graph.inputs) if x in spare]
    assert whole.placement is not None
    homes = whole.placement.outputs
    graph.placement = whole.placement._replace(outputs=tuple([homes[place] for place in places]))
    return graph
