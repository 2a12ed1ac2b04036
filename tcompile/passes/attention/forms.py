"""Restates, in pointwise ops and reductions, what else is done to scores on their way to a softmax.

A cat of scores and further columns, such as attention sinks, is computed piece by piece. Looking up
or adding to one column of each row, as `max(dim)` and its backward do, becomes a comparison.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT
from ...ir.graph import Builder, Graph, Node, ancestors, users_of
from ...ir.layout import with_size
from ...ir.primitives import Kind
from ...ir.sym import same, same_shape
from ..losses.find import is_by_rows
from ..simplify import scatter_one_per_row
from .find import after_exps, find_attention, from_matmuls, joined, same_size

MOST_PIECES = 4


def restated(graph: Graph) -> Graph:
    """The graph in the form that has the most attention."""
    forms = _best_forms(graph.nodes(), graph.results(), graph.logits)
    if forms is None:
        return graph
    return replace(graph.rebuilt(forms.whole), logits=set(map(forms.whole, graph.logits)))


def never_stored(forward: Sequence[Node], results: Collection[Node]) -> set[Node]:
    """What a backward should compute again, a tile at a time, and not be given."""
    forms = _best_forms(forward, results, ())
    return _fused(forward, results, ()) if forms is None else forms.fused


def _fused(nodes: Sequence[Node], results: Collection[Node], ignored: Container[Node]) -> set[Node]:
    found = find_attention(nodes, set(results), ignored)[0]
    return {node for scores in found for node in scores.layouts}


def _best_forms(
    nodes: Sequence[Node], results: Collection[Node], ignored: Collection[Node]
) -> _Forms | None:
    """Restate the candidates that then become a fused attention. None if there are none."""
    candidates = list(_candidates(nodes, ignored))
    while candidates:
        forms = _Forms(nodes, {node for each in candidates for node in each}, results, ignored)
        fused = [c for c in candidates if any(x.op is P.Exp and x in forms.fused for x in c)]
        if len(fused) == len(candidates):
            return forms
        candidates = fused
    return None


def _large_operands(node: Node) -> Sequence[Node]:
    is_short_cat = node.op is P.Cat and len(node.inputs) <= MOST_PIECES
    splits = is_short_cat and not any(same(x.numel, 0) for x in node.inputs)
    return node.inputs if splits else same_size(node)


def _candidates(nodes: Sequence[Node], ignored: Container[Node]) -> Iterator[list[Node]]:
    """What may be the scores of one attention, with the gathers and scatters that they meet."""
    unseen = from_matmuls(nodes, ignored, _large_operands)
    exps = [node for node in nodes if node.op is P.Exp and node in unseen]
    users = users_of(nodes if exps else ())
    for exp in exps:
        members = joined(exp, unseen, users, _large_operands) if exp in unseen else []
        unseen.difference_update(members)
        others = [u for x in members for u in users[x] if u.op is P.Gather and u.inputs[0] is x]
        others += [x for node in members for x in same_size(node) if x.op is P.Scatter]
        uses = {user.op for node in after_exps(members) for user in users[node]}
        if uses & {P.Matmul, P.Slice} and (others or any(x.op is P.Cat for x in members)):
            yield members + others


class _Pieces(NamedTuple):
    """The operands of a cat, and the dimension along which it joins them."""

    dim: int  # from the end, so that it survives broadcasting
    nodes: Sequence[Node]

    @property
    def sizes(self) -> list[int]:
        return [piece.shape[self.dim] for piece in self.nodes]

    def ranges(self) -> Iterator[tuple[int, int]]:
        return zip([0, *itertools.accumulate(self.sizes)], self.sizes)


class _Forms:
    """A copy of `nodes`, in which those that are `chosen` are restated."""

    def __init__(
        self,
        nodes: Sequence[Node],
        chosen: Container[Node],
        results: Collection[Node],
        ignored: Collection[Node],
    ) -> None:
        self.build, self.chosen = Builder(), chosen
        self._new: dict[Node, Node] = {}
        self._pieces: dict[Node, _Pieces] = {}  # of the new cats that move outward
        for node in nodes:
            if node.op is not P.Input:
                self.build.origin = node.origin
                self._new[node] = self._restated(node, list(map(self.whole, node.inputs)))
        ends = list(map(self.whole, results))
        given = {x for node in nodes for x in node.inputs if x not in self._new}
        copies = [node for node in ancestors(ends, given) if node not in given]
        fused = _fused(copies, ends, set(map(self.whole, ignored)))
        self.fused = {
            old
            for old, new in self._new.items()
            if new in fused or (new in self._pieces and not fused.isdisjoint(new.inputs))
        }

    def whole(self, node: Node) -> Node:
        return self._new.get(node, node)

    def _restated(self, node: Node, inputs: list[Node]) -> Node:
        if node.op is P.Cat and node in self.chosen:
            return self._cat(node.dim - len(node.shape), inputs)
        plain = self._make(node.op, inputs, *node.params)
        if node.op is P.Gather and node in self.chosen:
            return self._looked_up(node, *inputs[:2]) or plain
        if node.op is P.Scatter and node in self.chosen:
            return scatter_one_per_row(self.build, plain) or plain
        return plain

    def _cat(self, dim: int, pieces: Sequence[Node]) -> Node:
        cat = self.build(P.Cat, pieces, dim + len(pieces[0].shape))
        self._pieces[cat] = _Pieces(dim, pieces)
        return cat

    def _make(self, op: P.Primitive, inputs: Sequence[Node], *params: Any) -> Node:
        """Build a node. If an operand is a restated cat, work on its pieces where possible."""
        whole, build = self.build(op, inputs, *params), self.build
        cat = next((x for x in inputs if x in self._pieces), None)
        if cat is None:
            return whole
        pieces = self._pieces[cat]
        dim = pieces.dim + len(cat.shape)
        if op.kind is Kind.POINTWISE:
            parts = [[self._part(x, pieces.dim, *r) for x in inputs] for r in pieces.ranges()]
            return self._cat(pieces.dim, [build(op, each, *params) for each in parts])
        if op.kind is Kind.REDUCE:
            totals = [build(op, [x], *params) for x in pieces.nodes]
            (dims,) = params
            if dim in dims:
                return reduce(lambda a, b: build(P.COMBINE[op], [a, b]), totals)
            return self._cat(pieces.dim, totals)
        if op is P.Slice:
            along, start, length, step = params
            if along == dim and same(step, 1):
                return self._part(cat, pieces.dim, start, length)
        if op is P.Reshape and pieces.dim == -1 and same_shape(whole.shape[-1:], cat.shape[-1:]):
            rows = whole.shape[:-1]
            return self._cat(-1, [build(op, [x], (*rows, x.shape[-1])) for x in pieces.nodes])
        return whole

    def _part(self, x: Node, dim: int, start: int, length: int, depth: int = 4) -> Node:
        """A range of a value, or all of it if it broadcasts.

        A slice would end the attention, so this takes a cat's piece, or slices the operands, if it
        can.
        """
        if -dim > len(x.shape) or same(x.shape[dim], 1):
            return x
        if x in self._pieces and (pieces := self._pieces[x]).dim == dim:
            for piece, own in zip(pieces.nodes, pieces.ranges()):
                if same_shape(own, (start, length)):
                    return piece
        if depth and (x.op.kind is Kind.POINTWISE or x.op is P.Expand):
            inputs = [self._part(operand, dim, start, length, depth - 1) for operand in x.inputs]
            shape = with_size(x.shape, dim + len(x.shape), length)
            return self.build(x.op, inputs, *([shape] if x.op is P.Expand else x.params))
        return self.build.narrow(x, dim + len(x.shape), start, length)

    def _looked_up(self, gather: Node, x: Node, index: Node) -> Node | None:
        dim, build = gather.axes.index(None), self.build
        if x.dtype.kind != FLOAT or not is_by_rows(gather, dim) or not same(gather.shape[dim], 1):
            return None
        if peak := _sought_peak(gather, dim):
            return self.whole(peak)
        places = build(P.Iota, (), (x.shape[dim], *[1] * (len(x.shape) - dim - 1)))
        chosen, others = build(P.Equal, [places, index]), build.constant(-math.inf, x.dtype)
        return self._make(P.Max, [self._make(P.Where, [chosen, x, others])], (dim,))


def _sought_peak(gather: Node, dim: int) -> Node | None:
    """The maximum or minimum, if the gather's index is its first place, as in `max(dim)`."""
    x, node = gather.inputs
    for op in (P.CheckIndex, P.Min, P.Where, P.Or):
        if node.op is not op or (op is P.Min and node.dims != (dim,)):
            return None
        if op is P.Where and not _counts_along(node.inputs[1], node.inputs[2], x, dim):
            return None
        if op is P.Or and (node.inputs[1].op, node.inputs[1].inputs) != (P.NotEqual, (x, x)):
            return None
        node = node.inputs[0]
    peak = node.inputs[1] if node.op is P.Equal and node.inputs[0] is x else x
    is_peak = peak.op in (P.Max, P.Min) and peak.inputs == (x,) and peak.dims == (dim,)
    return peak if is_peak else None


def _counts_along(places: Node, end: Node, x: Node, dim: int) -> bool:
    shape = x.shape[dim], *[1] * (len(x.shape) - dim - 1)
    counts = (places.inputs[0] if places.op is P.Reshape else places).op is P.Iota
    ends = end.op is P.Full and same(end.fill_value, x.shape[dim])
    return counts and ends and same_shape(places.shape, shape)
