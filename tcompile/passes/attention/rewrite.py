"""Replaces each attention in a graph by launches that never store its scores.

What an attention's sinks can compute side by side is one launch. A sink that waits for another, as
a backward in the same graph waits for its forward, is at a later stage, and computes scores again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...ir import primitives as P
from ...ir.dtypes import DType, float16
from ...ir.graph import Builder, Graph, Node, Note, ancestors
from ...ir.primitives import Kind
from ...ir.sym import ceil_div, hint, same, same_shape
from ...machine.options import CompileOptions
from ..primitives import addressable, half_operands
from ..softmax import is_at_most_one, quotient
from . import axes
from .axes import CannotFuse, Dim, Layout
from .body import Live, Output, launch_of
from .find import Scores, Sink, find_attention, interrupted, keeps_elements
from .forms import restated
from .skip import live_scores

Stage = tuple[Scores, int]


def fuse_attention(graph: Graph, options: CompileOptions) -> Graph:
    graph = restated(graph)
    notes, logits = list(graph.notes), graph.logits
    nodes = graph.nodes()
    found, missed = find_attention(nodes, set(graph.results()), logits)
    told = {note.origin for note in missed} | {scores.anchor.origin for scores in found}
    notes += missed + [note for note in interrupted(nodes, logits) if note.origin not in told]
    while found:
        rewrite = _Rewrite(graph, nodes, found, options)
        try:
            graph = rewrite.run()
            break
        except CannotFuse as obstacle:
            found.remove(rewrite.current)
            notes.append(Note("attention", str(obstacle), rewrite.current.anchor.origin))
    notes += [Note("attention", None, scores.anchor.origin) for scores in found]
    return replace(graph, notes=notes)


class _Rewrite:
    """Copies a graph, with launches in place of the attentions that were found in it.

    `owner` has the attention of each score, and `exports` the nodes that each stage's launch
    computes. If `run` raises `CannotFuse`, `current` is the attention at fault.
    """

    def __init__(
        self, graph: Graph, nodes: list[Node], found: list[Scores], options: CompileOptions
    ) -> None:
        self.graph, self.nodes, self.options, self.current = graph, nodes, options, found[0]
        self.build = Builder()
        self.new = {node: node for node in graph.inputs}
        self.owner = {node: scores for scores in found for node in scores.layouts}
        self.within = dict(self.owner)  # and the values of rows, which come from reductions
        self.stage: dict[Node, Stage] = {}
        self.exports: dict[Stage, list[Node]] = defaultdict(list)
        self._assign_stages({node: scores for scores in found for node in scores.sinks})

    def _assign_stages(self, sinks: dict[Node, Scores]) -> None:
        """Give a stage to each sink, and to each value of an attention that is needed outside it.

        Stages count in twos, which leaves room for a launch that goes down the columns.
        """
        ready: dict[Node, int] = defaultdict(int)
        escaping = {node.viewed() for node in self.graph.results()}
        for node in self.nodes:
            scores = self.within.get(node) or sinks.get(node)
            if scores is None and (keeps_elements(node) or node.op is P.Expand):
                of_rows = (self.within.get(x) for x in node.inputs if x not in self.owner)
                scores = next(filter(None, of_rows), None)
                if scores is not None:
                    self.within[node] = scores
            for x in node.inputs:
                is_operand = node.op is P.Matmul and (node not in sinks or x not in self.owner)
                leaves = x in self.within and (self.within[x] is not scores or is_operand)
                ready[node] = max(ready[node], ready[x] + 2 * leaves)
                if x in self.owner and (leaves or (node not in self.owner and node not in sinks)):
                    escaping.add(x.viewed())
            if node in sinks:
                scores = sinks[node]
                later = scores.sinks[node] is Sink.DOWN and not self.options.traits.holds_rows
                self.stage[node] = scores, ready[node] + later
                if scores.summed(node) == (scores.column,) and node.op is not P.Matmul:
                    self.within[node] = scores
                else:
                    ready[node] += 2
        if not self.options.traits.holds_rows:  # or each would be a launch
            for x in filter(self._is_worked_out_from_totals, escaping):
                self.stage[x] = self.within[x], ready[x]
        self.stage |= {x: (self.owner[x], ready[x]) for x in self.owner if x in escaping}
        for node in sorted(self.stage, key=lambda node: node.age):
            self.exports[self.stage[node]].append(node)

    def _is_worked_out_from_totals(self, node: Node) -> bool:
        return node in self.within and node not in self.stage and bool(self.total_behind(node))

    def total_behind(self, node: Node) -> Node | None:
        """For a value such as a log-sum-exp, which is pointwise in reductions along rows that lie
        alike, one of those."""
        if node in self.owner or node not in self.within:
            return None
        if node.op.kind is not Kind.POINTWISE:
            return node if node.op.kind is Kind.REDUCE else None
        totals = [self.total_behind(x) for x in node.inputs if x.op is not P.Full]
        if not all(x is not None and same_shape(x.shape, node.shape) for x in totals):
            return None
        scores = self.within[node]
        layouts = {scores.layout(x.inputs[0]) for x in totals if x and x in scores.sinks}
        is_alike = len(layouts) == 1 and all(x in scores.sinks for x in totals)
        return totals[0] if is_alike else None

    def run(self) -> Graph:
        for node in self.nodes:
            if node in self.stage or node not in self.within:
                self.outside(node)
        return self.graph.rebuilt(self.outside)

    def __contains__(self, node: object) -> bool:
        return node in self.new or node in self.stage

    def outside(self, wanted: Node) -> Node:
        """The new graph's node for one of the old graph. It builds any launch that this needs."""
        if wanted in self.new:
            return self.new[wanted]
        for node in ancestors([wanted], self):
            if node in self.new:
                continue
            if node in self.stage:
                self.new |= _Launch(self, self.stage[node]).results()
            else:
                self.new[node] = self.build.copy(node, [self.new[x] for x in node.inputs])
        return self.new[wanted]


class _Launch:
    """Builds the launch for one stage of one attention, on `[*batch, row, column]`."""

    def __init__(self, rewrite: _Rewrite, stage: Stage) -> None:
        self.rewrite, self.stage, self.scores = rewrite, stage, stage[0]
        self.build, self.options = rewrite.build, rewrite.options
        self.matmul_dtypes = rewrite.options.traits.matmul_dtypes

    def results(self) -> dict[Node, Node]:
        """Build the launch, and return the new node for each old one that it computes."""
        exports, build = self.rewrite.exports[self.stage], self.build
        self.order: tuple[Dim, ...] = ()
        while self.order != self.scores.order:  # until no operand splits the batch further
            self.order = self.scores.order
            self.shape = tuple(dim.size for dim in self.order)
            self.parts = self._parts(exports)
            self.own: set[Node] = set()
            self._inside: dict[tuple[Node, Layout], Node] = {}
            try:
                outputs = [self._output(node) for node in exports]
            except _Split:
                continue
        build.origin = self.scores.anchor.origin
        anchor, live = self.scores.anchor, Live()
        exp = self._inside.get((anchor, self.scores.layout(anchor)))
        if exp is not None or not self.scores.is_softmax:
            exp = exp if self.scores.is_softmax else None
            holds_rows = self.options.traits.holds_rows
            live = live_scores(build, exp, outputs, self.own, self.shape, holds_rows)
        launch = launch_of(
            build,
            self.own.__contains__,
            self.shape,
            self.parts,
            self.scores.are_compared,
            outputs,
            live,
        )
        made = []
        for number, (node, output) in enumerate(zip(exports, outputs)):
            build.origin = node.origin
            made.append(build(P.Result, [launch], output.shape, output.dtype, number))
        return {each[0]: self._finished(*each) for each in zip(exports, outputs, made)}

    def _parts(self, exports: list[Node]) -> int:
        """How many threads must share each matrix's rows."""
        kinds = [self.scores.sinks.get(node) for node in exports]
        tiles = [node for node, kind in zip(exports, kinds) if kind is Sink.TILES]
        summed = {dim for node in tiles for dim in self.scores.summed(node)}
        tasks = math.prod(hint(dim.size) for dim in self.order[:-2] if dim not in summed)
        wanted = self.options.attention_threads * (1 if Sink.DOWN in kinds else 2)
        return max(min(ceil_div(wanted, tasks), hint(self.scores.row.size) // 48), 1)

    # Into the launch

    def _make(self, op: P.Primitive, inputs: Sequence[Node], *params: object) -> Node:
        node = self.build(op, inputs, *params)
        self.own.add(node)
        return node

    def _cast(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype is dtype else self._make(P.Cast, [node], dtype)

    def _multiplied_as(self, dtype: DType) -> DType:
        if dtype not in self.matmul_dtypes and dtype.wide not in self.matmul_dtypes:
            raise self._obstacle(f"this target has no matmul for {dtype}")
        return dtype if dtype in self.matmul_dtypes else dtype.wide

    def _obstacle(self, reason: str) -> CannotFuse:
        self.rewrite.current = self.scores
        return CannotFuse(reason)

    def _is_inside(self, node: Node) -> bool:
        rewrite = self.rewrite
        earlier = node.op.kind is Kind.REDUCE and rewrite.stage.get(node) != self.stage
        return rewrite.within.get(node) is self.scores and not earlier

    def _value(self, node: Node, layout: Layout) -> Node:
        key = node, axes.refined(layout)
        if key not in self._inside:
            inside = self._is_inside(node)
            self._inside[key] = self._compute(*key) if inside else self._leaf(*key, self.order)
        return self._inside[key]

    def _compute(self, node: Node, layout: Layout) -> Node:
        if node.op is P.Matmul:
            return self._product(node, layout)
        if node.op.kind is Kind.REDUCE:
            if layout != self._reduced_layout(node):
                raise self._obstacle("a row's total is used in another row")
            return self._reduction(node)
        try:
            layouts = [axes.of_operand(node, layout, x) for x in node.inputs]
        except CannotFuse as obstacle:
            raise self._obstacle(str(obstacle)) from None
        inputs = [self._value(*pair) for pair in zip(node.inputs, layouts)]
        if node.op.kind is Kind.VIEW:
            return inputs[0]
        self.build.origin = node.origin
        inside = not self.own.isdisjoint(inputs)
        return (self._make if inside else self.build)(node.op, inputs, *node.params)

    def _scores(self, node: Node) -> Node:
        return self._value(node, self.scores.layout(node))

    def _reduction(self, node: Node) -> Node:
        term = self._scores(node.inputs[0])
        if node.dtype.is_half and self.scores.summed(node) != (self.scores.column,):
            term = self._cast(term, node.dtype.wide)
        self.build.origin = node.origin
        return self._make(node.op, [term], (len(self.order) - 1,))

    def _reduced_layout(self, node: Node) -> Layout:
        return axes.broadcast(self.scores.layout(node.inputs[0]), node)

    def _leaf(self, node: Node, layout: Layout, order: Sequence[Dim]) -> Node:
        """A value from outside the launch, arranged in `order`.

        Looking through views finds what only broadcasts, such as heads that share their keys.
        """
        while node.op in (P.Reshape, P.Permute, P.Expand) and node not in self.rewrite.within:
            try:
                node, layout = node.inputs[0], axes.of_operand(node, layout, node.inputs[0])
            except CannotFuse:
                break
        if self.order != self.scores.order:
            raise _Split
        if node.op is P.Full:
            return self.build.constant(node.fill_value, node.dtype)
        return axes.arranged(self.build, self.rewrite.outside(node), layout, order)

    def _matrix(self, node: Node, layout: Layout, sides: tuple[Dim, Dim]) -> Node:
        """An operand of a matmul, with the whole batch before its two `sides`."""
        order, dtype = (*self.order[:-2], *sides), self._multiplied_as(node.dtype)
        matrix = self._leaf(node, layout, order)
        if dtype is not node.dtype:
            matrix = self._widened(matrix, dtype)
        shape = tuple(dim.size for dim in order)
        whole = self.build(P.Expand, [matrix], shape)
        return (
            whole
            if whole.op is P.Full
            else self.build(P.Expand, [addressable(self.build, matrix)], shape)
        )

    def _widened(self, node: Node, dtype: DType) -> Node:
        if node.op not in (P.Reshape, P.Permute):
            return self.build(P.Cast, [node], dtype)
        return self.build(node.op, [self._widened(node.inputs[0], dtype)], *node.params)

    def _features(self, size: int) -> tuple[Dim, tuple[Dim, ...]]:
        """The dimension of a head's features, and its entry in a layout."""
        dim = Dim(size)
        dim.may_split = False
        return dim, () if same(size, 1) else (dim,)

    def _product(self, node: Node, layout: Layout) -> Node:
        a, b = half_operands(Builder(), node, self.matmul_dtypes) or node.inputs
        *batch, left, right = layout
        depth, entry = self._features(a.shape[-1])
        pairs = [(a, (*batch, left, entry)), (b, (*batch, entry, right))]
        queries, keys = pairs if right == (self.scores.column,) else pairs[::-1]
        operands = [
            self._matrix(*queries, (self.scores.row, depth)),
            self._matrix(*keys, (depth, self.scores.column)),
        ]
        self.build.origin = node.origin
        return self._cast(self._make(P.Matmul, operands, node.dtype.wide), node.dtype)

    def _output(self, node: Node) -> Output:
        """The launch's `Output` for a node that this stage exports."""
        scores, sink = self.scores, self.scores.sinks.get(node)
        if sink is None and node not in scores.layouts:
            value = self._value(node, self._layout_of_export(node))
            return Output(Sink.ROWS, value, None, (*self.shape[:-1], 1), node.dtype)
        if sink is None:
            return Output(Sink.TILES, self._scores(node), None, self.shape, node.dtype)
        if sink is Sink.ROWS:
            total = self._reduction(node)
            return Output(sink, total, None, (*self.shape[:-1], 1), total.dtype)
        source = next(x for x in node.inputs if x in scores.layouts)
        term, summed = self._scores(source), scores.summed(node)
        if sink is Sink.TILES:
            shape = tuple(1 if dim in summed else dim.size for dim in self.order)
            return Output(sink, self._cast(term, node.dtype.wide), None, shape, node.dtype.wide)
        along, other = self.order[:-3:-1] if sink is Sink.ACROSS else self.order[-2:]
        dtype = self._multiplied_as(source.dtype)
        if node.op is P.Matmul:
            operand = self._other_operand(node, source, along)
        else:
            operand = self.build(P.Full, (), (*self.shape[:-1], 1), dtype, 1)
        sweeps = sink is Sink.ACROSS and not self.options.traits.holds_rows
        term, divisor = (sweeps and self._without_divisor(term, dtype)) or (term, None)
        shape = (*self.shape[:-2], other.size, operand.shape[-1])
        if sink is Sink.DOWN:
            shape = (self.parts, *shape)
        is_final = len(summed) == 1
        is_final &= sink is Sink.ACROSS or self.parts == 1
        is_final &= node.dtype is source.dtype
        stored = dtype if is_final else dtype.wide
        return Output(sink, self._cast(term, dtype), operand, shape, stored, divisor)

    def _other_operand(self, matmul: Node, source: Node, along: Dim) -> Node:
        (a, b), (*batch, left, right) = matmul.inputs, self.scores.layout(source)
        width, entry = self._features(matmul.shape[-1 if source is a else -2])
        operand = (b, (*batch, right, entry)) if source is a else (a, (*batch, entry, left))
        return self._matrix(*operand, (along, width))

    def _without_divisor(self, term: Node, dtype: DType) -> tuple[Node, Node] | None:
        """The term's weights and their row's total, if the division by that can be put off.

        Dividing by a row's total can wait until after the matmul in `dtype`, which saves a sweep.

        The weights are scaled down to add up to at most 1, or their sum of values could overflow.
        """
        if term not in self.own:
            return None
        weights, total = quotient(term) or (term, None)
        if weights.op is P.Exp and total is not None and total in self.own:
            of_rows = same(total.shape[-1], 1) and not term.dtype.is_half
            if not (of_rows and is_at_most_one(weights)):
                return None
            if dtype is float16:  # it is summed in float32, and has no digits to spare
                return weights, total
            length = self.scores.column.size
            scale = 0.5 ** (length - 1).bit_length() if isinstance(length, int) else 1 / length
            factor = self.build.constant(scale, weights.dtype)
            return self._make(P.Mul, [weights, factor]), self._make(P.Mul, [total, factor])
        for place in {P.Mul: (0, 1), P.Div: (0,), P.Cast: (0,)}.get(term.op, ()):
            if term.dtype.kind == term.inputs[place].dtype.kind and (
                split := self._without_divisor(term.inputs[place], dtype)
            ):
                inputs = [split[0] if n == place else x for n, x in enumerate(term.inputs)]
                return self._make(term.op, inputs, *term.params), split[1]
        return None

    # Out of it

    def _layout_of_export(self, node: Node) -> Layout:
        """The layout of an exported value that is no sink."""
        total = self.rewrite.total_behind(node)
        return self.scores.layout(node) if total is None else self._reduced_layout(total)

    def _finished(self, node: Node, output: Output, result: Node) -> Node:
        """The exported node's value, from the launch's `result` for it.

        It finishes any reduction that the launch left, and restores the node's dtype and shape.
        """
        build, scores, order = self.build, self.scores, self.order
        build.origin = node.origin
        if node not in scores.sinks:
            return axes.restored(build, result, order, self._layout_of_export(node), node.shape)
        if output.operand is not None:
            width, entry = self._features(output.shape[-1])
            across = output.sink is Sink.ACROSS
            order = (
                (*order[:-1], width) if across else (Dim(self.parts), *order[:-2], order[-1], width)
            )
        if node.op is P.Matmul:
            is_left = node.inputs[0] in scores.layouts
            *batch, left, right = scores.layout(node.inputs[not is_left])
            layout = (*batch, left, entry) if is_left else (*batch, entry, right)
        else:
            layout = self._reduced_layout(node)
        kept = {dim for dims in layout for dim in dims}
        rest = tuple(
            n for n, d in enumerate(order) if d not in kept and not same(result.shape[n], 1)
        )
        if rest:
            result = build(node.op if node.op.kind is Kind.REDUCE else P.Sum, [result], rest)
        return axes.restored(build, build.cast(result, node.dtype), order, layout, node.shape)


class _Split(Exception):
    """A dimension of the batch has been split in two, so the launch must be built again."""
