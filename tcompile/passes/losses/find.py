"""Finds a loss by its dataflow: the values as large as a matmul's result, and all that ends them.

Each such value is seen as the matmul's rows, each with some columns, whatever its shape. If they all
end in something small, any range of rows can be computed alone: see `chunk.py`.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ...ir import primitives as P
from ...ir.graph import Node, users_of
from ...ir.layout import Shape, with_size
from ...ir.primitives import Kind
from ...ir.sym import hint, same, same_shape, source
from ...machine.backends import ChunkSizes

MOST_VALUES = 512
MOST_PASSES = 3
MOST_CHUNKS = 16
FEWEST_ROWS_PER_DEPTH = 0.5  # in a chunk, times the inner size
FREE_DEPTH = 128  # a matmul of this inner size costs about as much as the kernels of a loss


class RowRange(NamedTuple):
    """Some of the rows, as in `[:, :-1]`: a range of the middle one of (outer, size, inner)."""

    outer: int
    size: int
    inner: int
    start: int
    length: int


class Place(NamedTuple):
    """Where the logits' rows and columns lie in a value of any shape."""

    column: int  # the dimension that runs along a row; the others, in order, count the rows
    part: RowRange | None = None


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _equal(a: Any, b: Any) -> bool:
    return source(a) == source(b)  # `==` would add a guard


def _is_matrix_product(node: Node) -> bool:
    return node.op is P.Matmul and same(math.prod(node.shape[:-2]), 1)


def _reshaped(place: Place, old: Shape, new: Shape) -> Place | None:
    after = math.prod(old[place.column + 1 :])
    for dim, size in enumerate(new):
        if same(size, old[place.column]) and same(math.prod(new[dim + 1 :]), after):
            return place._replace(column=dim)
    return None


def _keeps_rows(permute: Node, column: int) -> bool:
    shape = permute.inputs[0].shape
    moved = [dim for dim in permute.order if dim != column and not same(shape[dim], 1)]
    return moved == sorted(moved)


def _part(whole: Node, column: int, dim: int, start: int, length: int) -> Place:
    shape = with_size(whole.shape, column, 1)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    return Place(column, RowRange(outer, shape[dim], inner, start, length))


def is_by_rows(node: Node, column: int) -> bool:
    """Whether a gather or a scatter looks up only columns, and some for each row."""
    table = node.inputs[0]
    values = node if node.op is P.Gather else node.inputs[1]
    axes = tuple(None if dim == column else dim for dim in range(len(table.shape)))
    return node.axes == axes and same_shape(
        with_size(values.shape, column, 1), with_size(table.shape, column, 1)
    )


def operand_places(node: Node, place: Place) -> dict[Node, Place] | None:
    """Where the rows lie in the node's large operands. None if it cannot be computed by rows."""
    op, column = node.op, place.column
    if op.kind is Kind.POINTWISE or op is P.Expand:
        large = [x for x in node.inputs if same(x.numel, node.numel)]
        return {x: Place(column + len(x.shape) - len(node.shape), place.part) for x in large}
    if op is P.Matmul:
        return {} if _is_matrix_product(node) and place.part is None else None
    if op is P.Reshape:
        inner = _reshaped(place, node.shape, node.inputs[0].shape)
        return inner and {node.inputs[0]: inner}
    if op is P.Permute:
        inner = place._replace(column=node.order[column])
        return {node.inputs[0]: inner} if _keeps_rows(node, inner.column) else None
    if op is P.Scatter and (node.reduction is P.Sum or is_by_rows(node, column)):
        return {node.inputs[0]: place}
    if op in (P.Slice, P.Cat) and node.dim == column:
        return {x: place for x in node.inputs if not same(x.shape[column], 1)}
    if op is P.Slice and same(node.step, 1):
        fits = _equal(place, _part(node.inputs[0], column, node.dim, node.start, node.length))
        return {node.inputs[0]: Place(column)} if fits else None
    if op is P.Cat and place.part is None:
        return dict(zip(node.inputs, piece_places(node, column)))
    return None


def piece_places(cat: Node, column: int) -> Iterator[Place]:
    dim, start = cat.dim, 0
    for piece in cat.inputs:
        yield _part(cat, column, dim, start, piece.shape[dim])
        start = start + piece.shape[dim]


def _user_place(user: Node, x: Node, place: Place) -> Place | None:
    """Where the rows would lie in a user of `x` that is as wide. `operand_places` has the last word."""
    op, column = user.op, place.column
    if op.kind is Kind.POINTWISE or op is P.Expand:
        return place._replace(column=column + len(user.shape) - len(x.shape))
    if op is P.Reshape:
        return _reshaped(place, x.shape, user.shape)
    if op is P.Permute:
        return place._replace(column=user.order.index(column))
    if op is P.Scatter and user.inputs[0] is not x:
        return None  # what is scattered may have another rank
    if op is P.Scatter or (op in (P.Slice, P.Cat) and user.dim == column):
        return None if same(user.shape[column], 1) else place
    if op is P.Slice:
        return _part(x, column, user.dim, user.start, user.length)
    return Place(column) if op is P.Cat and place.part is not None else None


class Logits:
    """All that is joined to one matmul's result, if `column` is the dimension along its rows."""

    def __init__(
        self, seed: Node, column: int, users: dict[Node, list[Node]], hopeless: dict[Node, Place]
    ) -> None:
        """`hopeless` has the values of searches that were given up. One that meets any is as well,
        or each layer of a deep network would search all the others. This adds to them."""
        self.seed = seed
        self.rows = math.prod(with_size(seed.shape, column, 1))
        self.nbytes = seed.numel * seed.inputs[0].dtype.itemsize  # once they are rounded
        self.places: dict[Node, Place] = {}  # the large values that are computed by rows
        self.exits: dict[Node, Node] = {}  # the small values, each with the large one that it ends
        self.returned: list[Node] = []  # the large values that are results, and so must be whole
        self.obstacle: str | None = None
        self.passes = 1
        self.pass_of: dict[Node, int] = {}  # the first in which a chunk of the value can be had
        self.per_row: dict[Node, RowRange | None] = {}  # values that have one element for each row
        self.diagonals: set[Node] = set()  # exits that step through a flattened matrix
        self._escapes: list[Node] = []  # the users that need a value whole
        self._is_repeat = False
        derived = self._spread(Place(column), users, hopeless)
        if self.obstacle or self._is_repeat:
            hopeless.update({node: self.places[node] for node in derived})
        self.products = [node for node in self.places if node.op is P.Matmul]
        self.made_from: dict[Node, frozenset[Node]] = {}  # the products that each value comes from
        for node in sorted(derived, key=lambda node: node.age):
            inherited = frozenset[Node]().union(*(self.made_from.get(x, ()) for x in node.inputs))
            self.made_from[node] = inherited or frozenset([node])
        # The matmuls of a backward multiply by the products' own operands.
        factors = {x.viewed() for product in self.products for x in product.inputs}
        for x, place in self.places.items():
            if x.op is P.Full:  # all layers may share a constant
                continue
            for user in users[x]:
                others = [other.viewed() for other in user.inputs if other is not x]
                is_layer = user.op is P.Matmul and factors.isdisjoint(others)
                if user in self.places:
                    fits = self.feeds(x, user) and not (
                        user.op is P.Scatter and x in user.inputs[1:]
                    )
                elif fits := _is_flat_for_diagonals(user, place, users[user]):
                    self.diagonals.update(users[user])
                    self.exits |= dict.fromkeys(users[user], x)
                    if x in derived:
                        self.made_from[user] = self.made_from[x]
                else:
                    fits = not is_layer and _ends(user, x, place)
                    fits = fits and self.exits.setdefault(user, x) is x
                if not fits and x in derived:
                    self._escapes.append(user)

    def _spread(
        self, first: Place, users: dict[Node, list[Node]], hopeless: dict[Node, Place]
    ) -> set[Node]:
        """Gives the values that come from a product. They decide where the rows lie; the others,
        such as one-hot labels, may well be used in two ways."""
        derived: set[Node] = set()
        down: list[tuple[Node, Place]] = [(self.seed, first)]
        up: list[tuple[Node, Place]] = []
        while (down or up) and not self.obstacle:
            is_derived = bool(down)
            node, place = (down or up).pop()
            if node in hopeless and _equal(hopeless[node], place):
                self._is_repeat = True
                break
            operands = operand_places(node, place)
            if operands is None:
                continue
            if node not in self.places:
                self.places[node] = place
                up += operands.items()
            if len(self.places) > MOST_VALUES:
                self.obstacle = f"more than {MOST_VALUES} values are as large as the logits"
            elif not is_derived and node.op is not P.Matmul:
                continue
            elif not self.lies_at(node, place):
                self.obstacle = "the rows of the logits are mixed with their columns"
            elif node not in derived:
                derived.add(node)
                for user in users[node]:
                    there = _user_place(user, node, place)
                    if there and _equal((operand_places(user, there) or {}).get(node), place):
                        down.append((user, there))
        return derived

    def _softmaxes(self) -> list[Node]:
        exps = (node for node in self.made_from if node.op is P.Exp)
        return [exp for exp in exps if exp.inputs[0].viewed().op is P.Sub]

    def is_loss(self) -> bool:
        """Whether these are a loss's logits.

        A network's layer is not, since its rows go on into another matmul. Nor is attention's
        backward, in which the softmax is multiplied by another product.
        """
        if self._is_repeat or any(user.op is P.Matmul for user in self._escapes):
            return False
        if softmaxes := self._softmaxes():
            scores = frozenset[Node]().union(*map(self.made_from.__getitem__, softmaxes))
            weighted = (node.inputs for node in self.made_from if node.op is P.Mul)
            meetings = ([self.made_from.get(x) for x in pair] for pair in weighted)
            return not any(
                a and b and scores.isdisjoint(a) != scores.isdisjoint(b) for a, b in meetings
            )
        return any(
            user.op.kind is Kind.REDUCE and self.places[x].column in user.dims
            for user, x in self.exits.items()
        )

    def has_gradients(self) -> bool:
        """Whether a large value goes into a matmul, as the logits' gradient does in a backward."""
        return any(user.op is P.Matmul for user in self.exits)

    def is_worth_a_note(self) -> bool:
        return bool(self._softmaxes())

    def examine(self, nodes: Sequence[Node], results: Collection[Node]) -> None:
        """Find what stands in the way, and how often the rows must be gone through."""
        self.returned = [node for node in self.made_from if node in results]
        if self.returned and not (self.has_gradients() and self.places.keys() >= {*self.returned}):
            self.obstacle = "the logits, or a value as large, are a result or are saved"
        elif self._escapes:
            self.obstacle = f"{self._escapes[0].op} needs the logits whole"
        if self.obstacle:
            return
        whole_from: dict[Node, int] = defaultdict(int)  # the first pass that can read all of it
        ages = [node.age for node in (*self.places, *self.exits)]
        first = bisect.bisect_left(nodes, min(ages), key=lambda node: node.age)
        for node in nodes[first : bisect.bisect_right(nodes, max(ages), key=lambda node: node.age)]:
            whole_from[node] = max(map(whole_from.__getitem__, node.inputs), default=0)
            if node not in self.places and node not in self.exits and not self._adds_per_row(node):
                continue
            waits = [
                self.pass_of[x] if self.feeds(x, node) else whole_from[x]
                for x in self.operands(node)
            ]
            self.pass_of[node] = max(waits)
            if node in self.exits:
                whole_from[node] = self.pass_of[node] + 1
                self.passes = max(self.passes, whole_from[node])
                x, place = self.exits[node], self.places[self.exits[node]]
                along = (
                    is_by_rows(node, place.column)
                    if node.op is P.Gather
                    else node.op is not P.Matmul
                )
                if along and same_shape(node.shape, with_size(x.shape, place.column, 1)):
                    self.per_row[node] = place.part
        self.passes = max([self.passes, *(self.pass_of[node] + 1 for node in self.returned)])
        if self.passes > MOST_PASSES:
            self.obstacle = f"the logits would be computed {self.passes} times"

    def _adds_per_row(self, node: Node) -> bool:
        if node.op.kind is Kind.POINTWISE or node.op is P.Reshape:
            for x in node.inputs:
                if x in self.per_row and same(x.numel, node.numel):
                    self.per_row[node] = self.per_row[x]
                    return True
        return False

    def operands(self, node: Node) -> Sequence[Node]:
        return [self.exits[node]] if node in self.diagonals else node.inputs

    def lies_at(self, node: Node, place: Place) -> bool:
        return _equal(self.places.get(node), place)

    def feeds(self, x: Node, node: Node) -> bool:
        """Whether a chunk of the node needs only the same chunk of its operand `x`."""
        if node not in self.places and node not in self.exits:
            fits = x in self.per_row and same(x.numel, node.numel)
            return fits and _equal(self.per_row[x], self.per_row[node])
        if self.exits.get(node) is x:
            return True
        large = self.exits.get(node, node)
        place = self.places[large]
        if node is large and x in (operands := operand_places(node, place) or {}):
            return self.lies_at(x, operands[x])
        looks_up = node.op in (P.Gather, P.Scatter)
        if node.op is P.Matmul or (looks_up and not is_by_rows(node, place.column)):
            return False
        rows = with_size(large.shape, place.column, 1)
        fits = x in self.per_row and same_shape(padded(x.shape, len(rows)), rows)
        return fits and _equal(self.per_row[x], place.part)

    def too_small(self, sizes: ChunkSizes, repeats: int) -> str | None:
        """Why chunks would not pay for logits of this size, or None if they would.

        `repeats` counts the extra runs of the matmul. On symbolic sizes, this adds guards.
        """
        depth = hint(self.seed.inputs[0].shape[-1])
        least = 2 * sizes.nbytes * (FREE_DEPTH + repeats * depth) // FREE_DEPTH
        if self.nbytes < least:
            cost = "computing them again" if repeats else "chunks"
            return f"logits of under {least:,} bytes are not worth {cost}"
        # With fewer rows than this, the weight's gradient is larger than the logits.
        rows = max(sizes.rows, depth if self._trains_the_weight() else depth // 4)
        if self.rows < rows:
            return f"with under {rows:,} rows, the weight would be read too often"
        return None

    def _trains_the_weight(self) -> bool:
        """Then each chunk also reads and writes all of its gradient."""
        products = [(user, x) for user, x in self.exits.items() if user.op is P.Matmul]
        return any(adds_up(user, x, self.places[x].column) for user, x in products)

    def chunk_count(self, sizes: ChunkSizes, saves_memory: bool) -> int:
        """Into how many chunks to cut the rows.

        `saves_memory` is true if the user has shown that memory matters most.
        """
        per_depth = sizes.rows_per_depth
        if saves_memory or not self._trains_the_weight():
            per_depth = min(per_depth, FEWEST_ROWS_PER_DEPTH)
        rows = max(sizes.rows, per_depth * hint(self.seed.inputs[0].shape[-1]))
        most = min(hint(self.nbytes) // sizes.nbytes, int(hint(self.rows) / rows))
        return min(max(most, 2), MOST_CHUNKS)


def _is_flat_for_diagonals(node: Node, place: Place, users: Sequence[Node]) -> bool:
    if node.op is not P.Reshape or (len(node.inputs[0].shape), len(node.shape)) != (2, 1):
        return False
    longest = max(map(hint, node.inputs[0].shape))
    return place.part is None and all(x.op is P.Slice and hint(x.numel) <= longest for x in users)


def adds_up(node: Node, x: Node, column: int) -> bool:
    """Whether each chunk changes all of an exit, and does not give some rows of it."""
    if node.op is P.Matmul:
        return column != len(x.shape) - 1 - node.inputs.index(x)
    if node.op is P.Gather:
        return not is_by_rows(node, column)
    if node.op is P.Slice:
        return node.inputs[0] is not x
    return node.op.kind is Kind.REDUCE and column not in node.dims


def _ends(user: Node, x: Node, place: Place) -> bool:
    """Whether the user can be put together from what each chunk of `x` gives."""
    if user.op.kind is Kind.REDUCE:
        kept = [d for d, size in enumerate(user.shape) if not same(size, 1)]
        return place.column in user.dims or kept == [place.column]
    if user.op is P.Matmul:
        return _is_matrix_product(user) and place.part is None and len(set(user.inputs)) == 2
    if user.op is P.Gather:
        return x not in user.inputs[1:] and hint(user.numel) < hint(x.numel)
    return user.op is P.Slice and user.dim == place.column


def find_losses(nodes: Sequence[Node], results: Collection[Node]) -> Iterator[Logits]:
    """The losses among `nodes`, each examined. The nodes are oldest first, and include the results."""
    seeds = [
        node
        for node in nodes
        if _is_matrix_product(node)
        and hint(node.numel)
        and max(map(hint, node.shape)) >= 2 * hint(node.inputs[0].shape[-1]) > 0
    ]
    users = users_of(nodes if seeds else ())
    seen, hopeless, results = set[Node](), dict[Node, Place](), set(results)
    for seed in seeds:
        if seed in seen or any(same(size, 1) for size in seed.shape[-2:]):
            continue
        rank = len(seed.shape)
        wide = [
            d
            for d in (rank - 1, rank - 2)
            if hint(seed.shape[d]) >= 2 * hint(seed.inputs[0].shape[-1])
        ]
        ways = [Logits(seed, column, users, hopeless) for column in wide]
        seen.update(product for way in ways for product in way.products)
        losses = [way for way in ways if way.is_loss()]
        for loss in losses:
            loss.examine(nodes, results)
        if losses:
            yield min(losses, key=lambda loss: (loss.obstacle is not None, loss.passes))
