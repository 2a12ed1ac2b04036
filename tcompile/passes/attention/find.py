"""Finds attention by its dataflow: a softmax between matmuls, in a forward or in a backward.

The scores are all the values, as large as the softmax, that are joined to it by pointwise ops and
views and that come from a matmul: a product. They end in reductions and in other matmuls: the sinks.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Container, Sequence

from ...ir import primitives as P
from ...ir.dtypes import FLOAT
from ...ir.graph import Node, Note, Users, users_of
from ...ir.primitives import Kind
from ...ir.sym import hint, same, same_shape
from ..softmax import shifted_exp
from .axes import CannotFuse, Dim, Layout, flat, fresh, of_operand, of_user, refined

DEEPEST = 256  # the size of a head; beyond it, computing scores again costs more than it saves
FEWEST_ROWS, FEWEST_COLUMNS = 16, 32
# With no softmax, both sides of the scores must be longer than GROWTH times the size of a head,
# and than FEWEST_WITHOUT_SOFTMAX.
GROWTH, FEWEST_WITHOUT_SOFTMAX = 4, 128
MOST_PRODUCTS = 6
LONG = 1024

Operands = Callable[[Node], Sequence[Node]]  # those through which scores pass to a node


class Sink(enum.Enum):
    """The ways in which values leave an attention's scores."""

    ROWS = "a reduction along each row"
    ACROSS = "a matmul that sums along the rows"
    DOWN = "a matmul or a sum that adds the rows up"
    TILES = "the scores themselves, or their sum over some of the batch"


def is_short(length: int, least: int) -> bool:
    """Whether the length is below the least that is worth fusing.

    For a symbolic length this adds a guard, or the graph would also serve very long ones.
    """
    return hint(length) < least and length < LONG


def keeps_elements(node: Node) -> bool:
    return node.op.kind is Kind.POINTWISE or node.op in (P.Reshape, P.Permute)


def same_size(node: Node) -> list[Node]:
    operands = node.inputs if keeps_elements(node) else ()
    return [x for x in operands if x.numel is node.numel or hint(x.numel) == hint(node.numel)]


def _compares(node: Node) -> bool:
    is_comparison = node.op in (P.Equal, P.NotEqual, P.Less, P.LessEqual)
    return is_comparison and all(x.op is not P.Full for x in node.inputs)


def _unexpanded(node: Node) -> Node:
    return node.inputs[0] if node.op is P.Expand else node


def _softmax_dim(exp: Node, users: Users, multiplied: Container[Node]) -> int | None:
    """The dimension along which an exp is shifted by one number, or divided by one, or summed."""
    wide = [dim for dim, size in enumerate(exp.shape) if not same(size, 1)]
    masked = [u for u in users[exp] if u.op in (P.Mul, P.Where) and same_shape(u.shape, exp.shape)]
    masked = [u for u in masked if sum(x in multiplied for x in u.inputs) == 1]
    uses = [(x, user) for x in (exp, *masked) for user in users[x]]
    pairs = [x for x in exp.inputs if x.op is P.Sub]
    pairs += [user for x, user in uses if user.op is P.Div and user.inputs[0] is x]
    for pair in pairs:
        shape = _unexpanded(pair.inputs[1]).shape
        missing = [d for d in wide if len(shape) == len(pair.shape) and same(shape[d], 1)]
        if len(missing) == 1 and len(shape) == len(exp.shape):
            return missing[0]
    sums = [user.dims for _, user in uses if user.op is P.Sum]
    if sums and len(sums[0]) == 1 and sums[0][0] in wide:
        return sums[0][0]
    # The backward of one that is divided only after the matmul has none of these.
    readers = [x for _, user in uses for x in (users[user] if user.op is P.Permute else [user])]
    return wide[-1] if wide and any(x.op is P.Matmul for x in readers) else None


class Scores:
    """The scores of one attention: their nodes and layouts, their products and their sinks.

    `order` has the batch's dimensions, then the row, then the column.
    """

    def __init__(self, anchor: Node, dim: int, members: list[Node], users: Users) -> None:
        """`anchor` is the softmax's exp, or else the weights, and `dim` is its column."""
        self.is_softmax = anchor.op is P.Exp
        self.anchor = anchor
        self.products = [node for node in members if node.op is P.Matmul]
        self.layouts: dict[Node, Layout] = {anchor: fresh(anchor.shape)}
        (self.column,) = self.layouts[anchor][dim]
        self.column.may_split = False
        self._lay_out(set(members), users)
        self.row = self._check_products()
        self.row.may_split = False
        self.are_compared = any(map(_compares, members))
        self.sinks: dict[Node, Sink] = {}
        for node in members:
            for user in users[node]:
                if user not in self.layouts and (sink := self._sink(user, node)):
                    self.sinks[user] = sink

    @property
    def order(self) -> tuple[Dim, ...]:
        every = flat(dim for dims in self.layouts[self.anchor] for dim in dims)
        return (*(d for d in every if d not in (self.row, self.column)), self.row, self.column)

    def layout(self, node: Node) -> Layout:
        return refined(self.layouts[node])

    def _lay_out(self, members: set[Node], users: Users) -> None:
        stack = [self.anchor]
        while stack:
            node = stack.pop()
            own = self.layouts[node]
            found = [(x, of_operand(node, own, x)) for x in same_size(node) if x in members]
            found += [(u, of_user(u, own)) for u in users[node] if u in members]
            for other, layout in found:
                if other not in self.layouts:
                    self.layouts[other] = layout
                    stack.append(other)
                elif self.layout(other) != refined(layout):
                    raise CannotFuse("the scores are combined with their own transpose")

    def _check_products(self) -> Dim:
        rows = set()
        for product in self.products:
            left, right = self.layout(product)[-2:]
            other = left if right == (self.column,) else right
            if (self.column,) not in (left, right) or not other:
                raise CannotFuse("the softmax does not run along a side of a matrix of scores")
            rows.add(max(reversed(other), key=lambda dim: hint(dim.size)))  # not folded heads
            depth = hint(product.inputs[0].shape[-1])
            if depth > DEEPEST:
                raise CannotFuse(f"a head has {depth} features, and at most {DEEPEST} are fused")
            if product.dtype.kind != FLOAT:
                raise CannotFuse("the scores are integers")
        if len(rows) > 1 or len(self.products) > MOST_PRODUCTS:
            raise CannotFuse("the scores of several attentions are combined")
        (row,) = rows
        sides = [(row.size, FEWEST_ROWS), (self.column.size, FEWEST_COLUMNS)]
        sides.sort(key=lambda side: not isinstance(side[0], int))  # a fixed one needs no guard
        if any(is_short(*side) for side in sides):
            raise CannotFuse(f"the scores are smaller than {FEWEST_ROWS} by {FEWEST_COLUMNS}")
        return row

    def operand_of(self, sink: Node) -> Node:
        """The sink's operand that is among the scores."""
        return next(x for x in sink.inputs if x in self.layouts)

    def summed(self, sink: Node) -> tuple[Dim, ...]:
        """The dimensions that a reduction or a matmul takes away."""
        operand = self.operand_of(sink)
        dims = [-1 if operand is sink.inputs[0] else -2] if sink.op is P.Matmul else sink.dims
        return tuple(d for dim in dims for d in self.layout(operand)[dim])

    def _sink(self, user: Node, operand: Node) -> Sink | None:
        if user.op.kind is Kind.REDUCE:
            summed = self.summed(user)
            if self.column in summed:
                return Sink.ROWS
            if user.op is not P.Sum or user.dtype.kind != FLOAT:
                return None
            return Sink.DOWN if self.row in summed else Sink.TILES
        if user.op is not P.Matmul or all(x in self.layouts for x in user.inputs):
            return None
        is_left, sides = operand is user.inputs[0], self.layout(operand)[-2:]
        if not 0 < hint(user.shape[-1 if is_left else -2]) <= DEEPEST or user.dtype.kind != FLOAT:
            return None
        if self.summed(user) == (self.column,) and self.row in sides[not is_left]:
            return Sink.ACROSS
        if self.row in self.summed(user) and sides[not is_left] == (self.column,):
            return Sink.DOWN
        return None


def find_attention(
    nodes: Sequence[Node], results: Container[Node], ignored: Container[Node] = ()
) -> tuple[list[Scores], list[Note]]:
    """The attentions among `nodes`, which are oldest first, and notes on those that cannot be fused."""
    multiplied = from_matmuls(nodes, ignored)
    exps = [node for node in nodes if node.op is P.Exp and node in multiplied and hint(node.numel)]
    products = [node for node in nodes if node in multiplied and _outgrows_its_operands(node)]
    users = users_of(nodes if exps or products else ())
    found, notes = [], []
    seen: set[Node] = set()
    for exp in reversed(exps):  # of several, the last gives the weights
        dim = None if exp in seen else _softmax_dim(exp, users, multiplied)
        if dim is None:
            continue
        members = joined(exp, multiplied, users)
        seen.update(members)
        weights = after_exps(members)
        if not any(user.op is P.Matmul for node in weights for user in users[node]):
            continue
        try:
            scores = Scores(exp, dim, members, users)
            _check_uses(scores, [n for n in members if n not in weights], users, results)
        except CannotFuse as obstacle:
            notes.append(Note("attention", str(obstacle), exp.origin))
        else:
            found.append(scores)
    found.reverse()
    for product in products:
        if product not in seen:
            members = joined(product, multiplied, users)
            seen.update(members)
            found += _without_a_softmax(members, users, results)
    return found, notes[::-1]


def _outgrows_its_operands(node: Node) -> bool:
    """Whether it is a stack of products of matrices, each far larger than those.

    With no softmax to go by, that tells an attention from the two layers of a perceptron.
    """
    if node.op is not P.Matmul or hint(math.prod(node.shape[:-2])) < 2:
        return False
    depth, shortest = hint(node.inputs[0].shape[-1]), min(map(hint, node.shape[-2:]))
    return depth <= DEEPEST and shortest > max(GROWTH * depth, FEWEST_WITHOUT_SOFTMAX)


def _without_a_softmax(members: list[Node], users: Users, results: Container[Node]) -> list[Scores]:
    """Such as sigmoid attention. Its rows are those of the first matmul that takes the weights."""
    ends = [(u, x) for x in members for u in users[x] if u.op is P.Matmul]
    if not ends:
        return []
    matmul, weights = min(ends, key=lambda end: end[0].age)
    dim = len(weights.shape) - (1 if weights is matmul.inputs[0] else 2)
    if same(weights.shape[dim], 1):
        return []
    try:
        scores = Scores(weights, dim, members, users)
        _check_uses(scores, members, users, results)
    except CannotFuse:
        return []
    return [scores]


def _passed_on(node: Node) -> Sequence[Node]:
    return node.inputs if node.op.kind in (Kind.POINTWISE, Kind.VIEW) or node.op is P.Cat else ()


def interrupted(nodes: Sequence[Node], ignored: Container[Node]) -> list[Note]:
    """Softmaxes between matmuls that `find_attention` does not see, as something else is between."""
    loosely = from_matmuls(nodes, ignored, _passed_on)
    exps = [x for x in nodes if x.op is P.Exp and x in loosely and _is_large_softmax(x)]
    multiplied = from_matmuls(nodes if exps else (), ignored)
    exp_of = {exp: exp for exp in exps}  # for each of the weights
    direct = multiplied.intersection(exps)
    is_seen: dict[Node, bool] = {}  # for each exp that reaches a matmul
    if exps:
        for node in nodes:
            for x in filter(exp_of.__contains__, node.inputs):
                if node.op is P.Matmul:
                    is_seen[exp_of[x]] = is_seen.get(exp_of[x]) or x in direct
                elif _passed_on(node):
                    exp_of.setdefault(node, exp_of[x])
                    if x in direct and x in same_size(node):
                        direct.add(node)
    reason = "the scores are sliced, joined or broadcast between the matmuls"
    return [Note("attention", reason, exp.origin) for exp, seen in is_seen.items() if not seen]


def _is_large_softmax(exp: Node) -> bool:
    rows, columns = map(hint, (1, 1, *exp.shape)[-2:])
    is_large = len(exp.shape) > 2 and rows >= FEWEST_ROWS and columns >= FEWEST_COLUMNS
    return is_large and shifted_exp(exp) is not None


def from_matmuls(
    nodes: Sequence[Node], ignored: Container[Node], operands: Operands = same_size
) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if (node.op is P.Matmul and node not in ignored) or not found.isdisjoint(operands(node)):
            found.add(node)
    return found


def joined(
    start: Node, multiplied: set[Node], users: Users, operands: Operands = same_size
) -> list[Node]:
    members, stack = {start}, [start]
    while stack:
        node = stack.pop()
        for other in [*operands(node), *(u for u in users[node] if node in operands(u))]:
            if other in multiplied and other not in members:
                members.add(other)
                stack.append(other)
    return sorted(members, key=lambda node: node.age)


def after_exps(members: list[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in members:
        if node.op is P.Exp or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _check_uses(scores: Scores, raw: list[Node], users: Users, results: Container[Node]) -> None:
    """Raise `CannotFuse` if the scores are used in a way that a fused launch cannot serve.

    `raw` are the scores that the softmax has no part in.
    """
    if not any(sink.op is P.Matmul for sink in scores.sinks):
        raise CannotFuse(f"no matmul takes the weights to at most {DEEPEST} features")
    for node in raw:
        others = [u.op for u in users[node] if u not in scores.layouts and u not in scores.sinks]
        if others or node in results:
            use = f"by {others[0]}" if others else "after the call"
            raise CannotFuse(f"the scores are needed whole, {use}")
    if any(x in scores.layouts for product in scores.products for x in product.inputs):
        raise CannotFuse("the scores are multiplied into more scores")


def compared_peaks(backward: Sequence[Node], scores: Container[Node]) -> set[Node]:
    """Maxima that a backward looks for among the scores. Another kernel's might differ by a bit."""
    pairs = [n for n in backward if _compares(n) and any(x in scores for x in n.inputs)]
    sides = [x.viewed() for pair in pairs for x in pair.inputs]
    return {x for x in sides if x.op in (P.Max, P.Min) and x.inputs[0] in scores}
