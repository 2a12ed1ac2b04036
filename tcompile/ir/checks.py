"""Keeps the errors that eager raises for values which no result of a graph needs."""

from __future__ import annotations

from collections.abc import Sequence

from . import primitives as P
from .graph import Builder, Node, ancestors
from .primitives import Kind
from .sym import same, same_shape


def extra_checks(build: Builder, fallible: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """A small result for each fallible node of which kernels might skip some elements."""
    fallible = [node for node in fallible if not _is_safe(node)]
    whole = _computed_whole(results) if fallible else set()
    skipped = [node for node in fallible if node not in whole]
    return [build(P.Max, [node], tuple(range(len(node.shape)))) for node in skipped]


def checks_among(outputs: Sequence[Node]) -> list[Node]:
    """The outputs that `extra_checks` may have made, whatever the passes have done to them since."""
    small = [x for x in outputs if same(x.numel, 1) and not x.dtype.is_floating_point]
    checked: set[Node] = set()
    for node in ancestors(small):
        if node.op in P.FALLIBLE or not checked.isdisjoint(node.inputs):
            checked.add(node)
    return [x for x in small if x in checked]


def _is_safe(node: Node) -> bool:
    if same(node.numel, 0) or node.dtype.is_floating_point:
        return True
    divisor = node.inputs[-1]
    return node.op is not P.CheckIndex and divisor.op is P.Full and divisor.fill_value != 0


def _computed_whole(results: Sequence[Node]) -> set[Node]:
    """The nodes of which every element is certain to be computed."""
    nodes, whole = ancestors(results), set(results)
    addressed = _addressed(nodes)
    summed = {node.inputs[0] for node in nodes if node.op is P.Sum}
    for node in reversed(nodes):
        is_inlined = node.op.kind in (Kind.POINTWISE, Kind.VIEW) or node.op in (P.Gather, P.Cat)
        if (is_inlined and node not in whole) or same(node.numel, 0):
            continue
        if node.op is P.Gather:
            whole.update(node.inputs[1:] if node.inputs[0] in addressed else ())
        elif node.op is P.Scatter and node in summed:  # a sum may not care where the values went
            whole.update(node.inputs[:2])
        elif node.op not in (P.Slice, P.Window):
            whole.update(node.inputs)
    return whole


def _addressed(nodes: list[Node]) -> set[Node]:
    """The nodes that a kernel cannot read without each of their coordinates."""
    found = set()
    for node in nodes:
        if node.op is P.Input:
            needs_all = not any(same(stride, 0) for stride in node.strides)
        elif node.op.kind is Kind.POINTWISE:
            needs_all = any(x in found and same_shape(x.shape, node.shape) for x in node.inputs)
        elif node.op.kind is Kind.VIEW:
            needs_all = node.op is not P.Expand and node.inputs[0] in found
        else:
            needs_all = node.op not in (P.Full, P.Gather)
        if needs_all:
            found.add(node)
    return found
