"""Makes the backward of a generated attention cheaper, with what its forward has found.

It works on the joint graph, before the cut. Nodes are redefined as equal ones, so whatever it does
not recognise, and every higher derivative, still has the plain definition.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, float64
from ...ir.graph import Builder, Node, Users, ancestors, users_of
from ...ir.primitives import Kind
from ...ir.sym import Symbolic, same, same_shape
from ...machine.options import CompileOptions
from ..primitives import before_widening
from ..softmax import is_at_most_one, quotient
from . import axes
from .axes import CannotFuse, Layout
from .find import Scores, Sink, find_attention
from .matrices import factors, features, mixed_in, width_of

MODERATE = 1e3  # a larger number in the scores could take a log-sum-exp's digits


class GeneratedAttention:
    """Rewrites the attentions of one forward, and of each of its backward passes."""

    def __init__(self, options: CompileOptions) -> None:
        # Where a thread holds whole rows, a second sweep over them multiplies nothing again.
        self._sweeps = not options.traits.holds_rows and options.backend != "numpy"
        self._outputs: dict[Node, Node] = {}  # each matmul that a backward reads, by its weights
        self._log_sum_exps: dict[Node, Node] = {}  # by the softmax's quotient
        self._is_cut = False

    def statistics(self) -> list[tuple[Node, Node]]:
        """Pairs of some weights, and the statistic of them that the backward reads.

        A statistic is the attention's output, or a log-sum-exp.
        """
        return [*self._outputs.items(), *self._log_sum_exps.items()]

    def take(self, results: Sequence[Node], backward_start: int | None) -> None:
        """Rewrite each attention that leads to these results.

        The backward's nodes begin at the age `backward_start`. With None there is no separate backward.
        """
        if not self._sweeps:
            return
        nodes = ancestors([*results, *self._outputs.values()])
        found = [each for each in find_attention(nodes, set(results))[0] if len(each.products) > 1]
        for scores in found:
            for sink, kind in scores.sinks.items():
                output = _sum_by_output(scores, sink, self._outputs) if kind is Sink.ROWS else None
                if (
                    output is not None
                    and backward_start is not None
                    and output.age < backward_start
                ):
                    self._outputs.setdefault(scores.operand_of(output), output)
        if found and backward_start is not None:
            users = users_of(ancestors([*results, *self._outputs.values()]))
            for scores in found:
                self._use_log_sum_exp(scores, users, backward_start)

    def take_backward(self, gradients: Sequence[Node], backward_start: int) -> None:
        """Rewrite a backward that was traced after the cut. It can read only what has been saved."""
        if self._outputs or self._log_sum_exps:
            self._is_cut = True
            self.take(gradients, backward_start)

    def _use_log_sum_exp(self, scores: Scores, users: Users, backward_start: int) -> None:
        """The backward's weights become `exp(x - log_sum_exp)`: one saved value, and no division."""
        softmax = _softmax_in(scores, backward_start)
        if softmax is None or not _has_moderate_scores(softmax.x, scores):
            return
        later = _backward_users(softmax.weights, scores, users, backward_start)
        parts = softmax.shift, softmax.total, *softmax.weights.inputs
        # If the backward has other uses for these parts, they would be saved too.
        others = [u for x in parts for u in users[x] if u.age > backward_start]
        if not later:
            return
        if softmax.weights not in self._log_sum_exps:
            if others or self._is_cut:
                return
            build = Builder(before=softmax.weights)
            logarithm = build(P.Log, [softmax.total])
            self._log_sum_exps[softmax.weights] = build(P.Add, [softmax.shift, logarithm])
        build = Builder(before=later[0])
        build.origin = softmax.weights.origin
        shifted = build(P.Sub, [softmax.x, self._log_sum_exps[softmax.weights]])
        new = {softmax.weights: build(P.Exp, [shifted])}
        for node in _derived(softmax.weights, scores, backward_start)[1:]:
            build.origin = node.origin
            new[node] = build.copy(node, [new.get(x, x) for x in node.inputs])
        for node in later:
            node.replace_inputs([new.get(x, x) for x in node.inputs])


# The log-sum-exp


class _Softmax(NamedTuple):
    """The nodes of a softmax: `weights` is `exp(x - shift) / total`."""

    weights: Node
    x: Node
    shift: Node
    total: Node


def _softmax_in(scores: Scores, backward_start: int) -> _Softmax | None:
    """`exp(x - shift) / total` in the forward, where no weight is above 1 and the total is theirs."""
    for node in scores.layouts:
        exp, total = (quotient(node) if node.age < backward_start else None) or (node, node)
        if exp.op is not P.Exp or exp is node or not is_at_most_one(exp) or node.dtype.is_half:
            continue
        summed = total
        if total.op is P.Where and total.inputs[1].op is P.Full:  # 1, for a row that sees nothing
            summed = total.inputs[2] if same(total.inputs[1].fill_value, 1) else total
        x, shift = exp.inputs[0].inputs
        if summed.op is P.Sum and summed.inputs[0] is exp and same_shape(shift.shape, total.shape):
            return _Softmax(node, x, shift, total)
    return None


def _has_moderate_scores(x: Node, scores: Scores) -> bool:
    """Whether the scores are small enough for a log-sum-exp.

    Beside a huge shift, the total's logarithm is lost: a row that a large number masks all through
    would get weights of 1. So this takes only half operands, and masks of -inf.
    """
    outside = {each for node in scores.layouts for each in node.inputs} - scores.layouts.keys()
    for node in ancestors([x], outside):
        if node.op is P.Matmul and node in scores.layouts:
            if not before_widening(Builder(), node.inputs[0]).dtype.is_half:
                return False
        elif node in scores.layouts and node.op not in (P.Mul, P.Div):
            added = [each.viewed() for each in node.inputs if each in outside]
            if not all(_is_moderate(each) for each in added if each.dtype.kind == FLOAT):
                return False
    return True


def _is_moderate(node: Node) -> bool:
    if node.op is P.Where:
        return all(_is_moderate(x.viewed()) for x in node.inputs[1:])
    value = node.fill_value if node.op is P.Full else math.nan
    return not isinstance(value, Symbolic) and (value == -math.inf or abs(value) < MODERATE)


def _derived(weights: Node, scores: Scores, backward_start: int) -> list[Node]:
    """The weights, and the forward's scores that are made of them, oldest first."""
    found = {weights: None}
    for node in sorted(scores.layouts, key=lambda node: node.age):
        if node.age < backward_start and not found.keys().isdisjoint(node.inputs):
            found[node] = None
    return list(found)


def _backward_users(weights: Node, scores: Scores, users: Users, backward_start: int) -> list[Node]:
    derived = _derived(weights, scores, backward_start)
    return sorted(
        {u for x in derived for u in users[x] if u.age > backward_start}, key=lambda u: u.age
    )


# The sum along a row of the weights times their gradients


def _sum_by_output(scores: Scores, sink: Node, saved: Mapping[Node, Node]) -> Node | None:
    """Redefines `sum(weights * (grad @ values.mT))` as `sum(grad * (weights @ values))`, which takes
    no sweep over the scores. It returns that second matmul, the attention's output.

    `saved` has the outputs that earlier backwards have read, by their weights.
    """
    if sink.op is not P.Sum or scores.summed(sink) != (scores.column,):
        return None
    term = _Monomial(scores, sink.inputs[0])
    outputs = [x for x, kind in scores.sinks.items() if kind is Sink.ACROSS]
    for slopes in (x for x in scores.products if term.powers.get(x) == 1):
        for output in outputs:
            if output.age > slopes.age or not same(width_of(scores, output), _depth(slopes)):
                continue
            build, width = Builder(), features(_depth(slopes))
            grad, values = factors(build, scores, slopes, width)
            mixed, layout = mixed_in(build, scores, output, width)
            rest = term.over(_Monomial(scores, scores.operand_of(output)), slopes)
            if rest is None or not mixed.is_same(values):
                continue
            build, order, wide = Builder(before=sink), (*scores.order[:-1], width), sink.dtype.wide
            result = saved.get(scores.operand_of(output), output)
            pair = grad.arranged(build, order), axes.arranged(build, result, layout, order)
            products = build(P.Mul, [build.cast(x, wide) for x in pair])
            total = build(P.Sum, [products], (len(order) - 1,))
            for op, factor in rest.factors(build, order):
                total = build(op, [total, build.cast(factor, wide)])
            own = axes.broadcast(scores.layout(sink.inputs[0]), sink)
            sink.redefine(
                axes.restored(build, build.cast(total, sink.dtype), order, own, sink.shape)
            )
            return output
    return None


def _depth(product: Node) -> int:
    return product.inputs[0].shape[-1]


class _Factor(NamedTuple):
    """A value from outside the scores, or the zeros that a condition puts among them."""

    node: Node
    layout: Layout
    keeps_where: bool | None = None  # for a condition


class _Monomial:
    """A value among the scores as a number times powers of other values, with rounding left aside."""

    def __init__(self, scores: Scores, node: Node | None = None) -> None:
        self._scores, self.number = scores, 1.0
        self.powers = Counter[Any]()  # by a node of the scores, or a `_Factor`
        if node is not None:
            self._multiply(node, scores.layout(node), 1)

    def _multiply(self, node: Node, layout: Layout, power: int) -> None:
        is_member = node in self._scores.layouts
        try:
            layouts = [axes.of_operand(node, layout, x) for x in node.inputs if _is_plain(node)]
        except CannotFuse:
            layouts = []
        operands = list(zip(node.inputs, layouts))
        is_cast = node.op is P.Cast and node.dtype.kind == node.inputs[0].dtype.kind == FLOAT
        if operands and (is_cast or node.op.kind is Kind.VIEW):
            self._multiply(*operands[0], power)
        elif node.op is P.Full and _is_number(node) and node.fill_value:
            self.number *= float(node.fill_value) ** power
        elif is_member and node.op in (P.Mul, P.Div, P.Neg) and operands:
            self.number *= -1 if node.op is P.Neg else 1
            for place, operand in enumerate(operands):
                self._multiply(*operand, -power if node.op is P.Div and place else power)
        elif is_member and node.op is P.Where and power > 0 and (kept := _kept_arm(node)):
            condition = _Factor(operands[0][0], axes.refined(operands[0][1]), kept == 1)
            self.powers[condition] = 1  # twice is the same as once
            self._multiply(*operands[kept], power)
        else:
            self.powers[node if is_member else _Factor(node, axes.refined(layout))] += power

    def over(self, weights: _Monomial, slopes: Node) -> _Monomial | None:
        """This monomial divided by `weights` and `slopes`, or None if that varies along a row."""
        rest = _Monomial(self._scores)
        rest.number = self.number / weights.number
        for key in (self.powers.keys() | weights.powers.keys()) - {slopes}:
            own, other = self.powers[key], weights.powers[key]
            if own == other:
                continue
            # To take out a factor that only the weights have would divide by it, and it may be 0.
            if not isinstance(key, _Factor) or own * other < 0 or abs(own) < abs(other):
                return None
            dims = axes.flat(dim for dims in key.layout for dim in dims)
            if key.keeps_where is not None or self._scores.column in dims:
                return None
            rest.powers[key] = own - other
        return rest

    def factors(self, build: Builder, order: Sequence[axes.Dim]) -> list[tuple[P.Primitive, Node]]:
        """Its factors, each with the primitive that applies it."""
        found = []
        for factor, power in sorted(self.powers.items(), key=lambda item: item[0].node.age):
            node = axes.arranged(build, factor.node, factor.layout, order)
            found += [(P.Mul if power > 0 else P.Div, node)] * abs(power)
        if not math.isclose(self.number, 1):
            found.append((P.Mul, build.constant(self.number, float64)))
        return found


def _is_plain(node: Node) -> bool:
    return node.op.kind is Kind.POINTWISE or node.op in (P.Reshape, P.Permute, P.Expand)


def _is_number(node: Node) -> bool:
    return not isinstance(node.fill_value, Symbolic) and math.isfinite(node.fill_value)


def _kept_arm(where: Node) -> int | None:
    """The place of the operand that is not zero, if the other one is."""
    for kept, other in ((1, 2), (2, 1)):
        zero = where.inputs[other].viewed()
        if zero.op is P.Full and _is_number(zero) and zero.fill_value == 0:
            return kept
    return None
