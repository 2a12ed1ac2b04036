"""Finds the values that can be written straight into the buffer that they would be copied to.

Those are the results of library calls and of attention, which take strides, and cats within cats.
"""

from __future__ import annotations

from bisect import bisect
from collections import Counter
from collections.abc import Collection, Iterator

from ..ir import primitives as P
from ..ir.extern import Strided
from ..ir.graph import Builder, Node, size_hint, strided
from ..ir.layout import inverse, permuted
from ..ir.primitives import Kind
from ..ir.sym import same
from ..machine.options import CompileOptions
from ..passes.primitives import Attention, Realize, before_views, is_template

# For a value that has no buffer of its own, the view of another's that shows it.
Places = dict[Node, Node]


def choose_places(nodes: list[Node], kept: Collection[Node], options: CompileOptions) -> Places:
    """The values to write straight into another's buffer. Those in `kept` need their own."""
    computed = [node for node in nodes if node.op.kind is not Kind.VIEW]
    reads = Counter(x.viewed() for node in computed for x in node.inputs)
    launched_on = {x.viewed() for node in computed if is_template(node) for x in node.inputs}
    results = sorted((x for x in computed if x.op is P.Result), key=lambda x: x.age)
    build, places = Builder(), Places()
    for node in reversed(computed):  # a cat has its place before its pieces get theirs
        if node.op not in (P.Cat, Realize):
            continue
        is_early = node.op is P.Cat and _would_raise_the_peak(node, results)
        for piece, place in pieces_of(build, node, places):
            value = piece.viewed()
            if value.op not in (P.Cat, P.Result) or value in kept or value in places:
                continue
            if is_early and value.op is P.Result:
                continue
            # Another reader would keep all of a cat in memory, for one piece.
            if value in launched_on or (reads[value] > 1 and node.op is P.Cat):
                continue
            found = before_views(build, piece, place)
            if found is not None and _can_be_written(value, found, options):
                places[value] = found
    return places


def _would_raise_the_peak(cat: Node, results: list[Node]) -> bool:
    """A cat that launches fill is in memory from the first of them on. That may add to the peak if
    something is made meanwhile that is larger than the cat, and than what the last of them reads."""
    launches = [x.viewed().inputs[0] for x in cat.inputs if x.viewed().op is P.Result]
    if not launches:
        return False
    first, last = (pick(launches, key=lambda x: x.age) for pick in (min, max))
    most = max(size_hint(x.viewed()) for x in (cat, *last.inputs))
    begin, end = (bisect(results, x.age, key=lambda x: x.age) for x in (first, cat))
    return any(size_hint(x) > most for x in results[begin:end])


def pieces_of(build: Builder, node: Node, places: Places) -> Iterator[tuple[Node, Node]]:
    """The operands of a cat or of a copy, each with the view of memory that it fills."""
    whole = places.get(node, node)
    if node.op is Realize:
        yield node.inputs[0], whole
        return
    dim, start = node.dim, 0
    for piece in node.inputs:
        yield piece, build.narrow(whole, dim, start, piece.shape[dim])
        start = start + piece.shape[dim]


def _can_be_written(value: Node, place: Node, options: CompileOptions) -> bool:
    layout = strided(place)
    if layout is None:
        return False
    steps = [stride for size, stride in zip(value.shape, layout[0]) if not same(size, 1)]
    if not steps or not same(steps[-1], 1):  # a copy in tiles transposes best
        return False
    if value.op is P.Cat:
        return True
    (launch,) = value.inputs
    if launch.op is Attention:
        is_product = launch.body.outputs[value.number].operand is not None
        return is_product and not options.traits.holds_rows
    routine = launch.routine
    return not options.reason_to_generate(routine) and routine.can_write(*as_result(value, place))


def as_result(value: Node, place: Node) -> tuple[Strided, int]:
    """A library's result in its place, with the element of the buffer at which it starts."""
    own, layout = value.inputs[0].layouts[value.number], strided(place)
    assert layout is not None
    return own._replace(strides=permuted(layout[0], inverse(own.order))), layout[1]
