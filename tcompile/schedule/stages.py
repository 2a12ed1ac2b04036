"""Plans the stages of a graph apart, so that no pass can share what a later one is to compute again."""

from __future__ import annotations

from collections.abc import Callable

from ..ir.graph import Graph, Node, ancestors, extract
from ..ir.layout import Shape
from ..machine.options import CompileOptions
from ..passes.sums import peaks_of_repeated_sums
from .step import Step

Planned = tuple[list[Step], list[Node]]  # with the buffers of the outputs


def plan_stages(graph: Graph, options: CompileOptions, plan: Callable[[Graph], Planned]) -> Planned:
    """Plan each of the graph's stages as a graph of its own, with `plan`, and join their steps."""
    if not graph.stages:
        return plan(graph)
    at_hand = {node: node.strides for node in graph.inputs}
    parts: list[tuple[list[Node], list[Node], Graph]] = []
    last_reader: dict[Node, int] = {}
    repeated: set[Node] = set()

    def add_part(wanted: list[Node], outputs: list[Node], writes: dict[int, Node]) -> None:
        computed = [x for x in ancestors([*outputs, *writes.values()], at_hand) if x not in at_hand]
        peaks = peaks_of_repeated_sums(computed, options)
        given: dict[Node, Shape | None] = {x: at_hand[x] for x in at_hand if x not in peaks}
        parts.append((list(given), wanted, extract(given, outputs, writes, late=repeated)))

    for values in graph.stages:
        wanted = [node for node in dict.fromkeys(values) if node not in at_hand]
        add_part(wanted, wanted, {})
        repeated.update(ancestors(wanted, at_hand))
        at_hand |= {node: node.strides for node in wanted}
    # An output that an earlier stage has made needs no copy, unless it comes twice.
    first_place = {node: place for place, node in reversed(list(enumerate(graph.outputs)))}
    made = {first_place[n]: n for _, wanted, _ in parts for n in wanted if n in first_place}
    rest = [node for place, node in enumerate(graph.outputs) if place not in made]
    add_part([], rest, graph.writes)
    for number, (given, _, part) in enumerate(parts):
        used = set(ancestors(part.results()))
        last_reader |= {node: number for node, own in zip(given, part.inputs) if own in used}

    lasting = {*graph.inputs, *made.values()}.difference(graph.spare)
    buffers = {node: node for node in graph.inputs}
    steps = []
    for number, (given, wanted, part) in enumerate(parts):
        pairs = list(zip(given, part.inputs))
        part.spare = [own for n, own in pairs if n not in lasting and last_reader.get(n) == number]
        real = {own: buffers[node] for node, own in pairs}
        own_steps, outputs = plan(part)
        steps += [step.on(real) for step in own_steps]
        buffers.update(zip(wanted, outputs))
    last = iter(outputs)
    return steps, [buffers[made[n]] if n in made else next(last) for n in range(len(graph.outputs))]
