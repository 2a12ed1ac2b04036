"""Works out which scores a mask leaves to be computed.

A mask that follows from positions gives a band around the diagonal, at compile time. Any other gives
a table of blocks, or each row's range of columns, in ordinary nodes that all the layers share.
A row that is masked all through is computed whole, since eager gives it NaNs or even weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, bool_, int32
from ...ir.graph import Builder, Node, ancestors
from ...ir.layout import Shape
from ...ir.sym import Symbolic, at_most, ceil_div, divide, same
from .axes import Dim
from .body import BLOCK, Band, Live, Output, Unfusable
from .bounds import live_by_bounds, live_columns
from .find import Sink, is_short
from .masks import Steps, steps_of
from .zeros import Unknown, Zeros, of_rows

SHORTEST = 128  # columns; with fewer, finding out costs more than it saves
# A score that is masked to this or lower has no weight, whatever the products are.
LOWEST = -1e37
SOFT = -1e3  # between the two, it takes bounds on the products to tell


def live_scores(
    build: Builder,
    exp: Node | None,
    outputs: list[Output],
    own: set[Node],
    shape: Shape,
    holds_rows: bool,
) -> Live:
    """Which scores the masks leave, so that the tiles without any can be skipped.

    `exp` is the softmax's, if there is one. All is on `[*batch, row, column]`, as in a `Body`.
    """
    if isinstance(shape[-1], int) and shape[-1] < SHORTEST:
        return Live()
    try:
        zeros = Zeros(build, exp, outputs, own)
        masks = _Masks(build, own, shape, trusts_tensors=not holds_rows)
        hidden = masks.weightless(zeros.score)
        if hidden is not None and (band := _band(hidden, shape)):
            return Live(band, _constant_within(band, outputs, own, shape))
        if hidden is None and not masks.may_be_soft:
            return Live()
        if hidden is None:
            live = Live(columns=live_by_bounds(build, zeros, own, shape))
        elif holds_rows:
            live = Live(columns=live_columns(build, hidden, shape))
        elif is_short(shape[-1], 2 * BLOCK):
            return Live()
        else:
            is_down = any(output.sink is Sink.DOWN for output in outputs)
            return Live(blocks=_table(build, hidden, shape, is_down))
    except Unknown:
        return Live()
    return Live() if is_short(shape[-1], SHORTEST) else live


class _Masks:
    """Finds the masks that a score has met, and builds a node that is true where they hide it."""

    def __init__(self, build: Builder, own: set[Node], shape: Shape, trusts_tensors: bool) -> None:
        """With `trusts_tensors`, one of floats is taken to mask by the lowest number, if at all."""
        self._build, self._own, self._shape = build, own, shape
        self._trusts_tensors, self.may_be_soft = trusts_tensors, False
        self._read: set[tuple[Node, Node | None]] = set()  # by `hidden`: each mask, with its user

    def weightless(self, score: Node) -> Node | None:
        """Where the score has no weight, unless that is so all through its row.

        A finite mask hides only while the row has a higher score, which another mask may take away.
        """
        build, hidden = self._build, self.hidden(score)
        if hidden is None or not any(_may_be_finite(mask) for mask, _ in self._read):
            return hidden
        if self._unread(score) and not self._trusts_tensors:
            self._trusts_tensors = True
            return self.weightless(score)
        for mask in self._unread(score):  # if it masks anything, no row is known to see something
            if mask.op is P.Full:
                raise Unknown
            size = build(P.Abs, [build.cast(mask, mask.dtype.wide)])
            if size.shape:
                size = build(P.Reshape, [build(P.Max, [size], tuple(range(len(size.shape))))], ())
            masks = build(P.LessEqual, [build.constant(-LOWEST, size.dtype), size])
            hidden = build(P.Or, [hidden, masks])
        return hidden

    def _unread(self, score: Node) -> list[Node]:
        """What else is added to the score, or takes its place, and may be as large as a mask."""
        found = []
        for node in ancestors([score], _Outside(self._own)):
            if node in self._own and node.op in (P.Add, P.Sub, P.Where, P.Minimum):
                is_shift = node.op is P.Sub and of_rows(node.inputs[1])
                operands = node.inputs[:1] if is_shift else node.inputs
                found += [x for x in operands if (x, node) not in self._read]
        others = (x for x in dict.fromkeys(found) if x not in self._own)
        return [x for x in others if x.dtype.kind == FLOAT and _may_be_huge(x)]

    def hidden(self, node: Node, user: Node | None = None) -> Node | None:
        """Where the value is `LOWEST` or lower, as far as the masks alone tell. None is nowhere."""
        build, inputs = self._build, node.inputs
        if node.dtype.kind != FLOAT:
            return None
        if node not in self._own:
            if (by_mask := self._hidden_by(node)) is not None:
                self._read.add((node, user))
            return by_mask
        below = partial(self.hidden, user=node)
        if node.op in (P.Cast, P.Sub):
            return below(inputs[0])
        if node.op is P.Add:
            found = [x for x in map(below, inputs) if x is not None]
            return reduce(lambda a, b: build(P.Or, [a, b]), found) if found else None
        if node.op in (P.Mul, P.Div):
            scaled, factor = inputs[::-1] if node.op is P.Mul and inputs[0].op is P.Full else inputs
            is_mild = factor.op is P.Full and 1e-4 < _number(factor) < 1e4
            return below(scaled) if is_mild else None
        if node.op is P.Where and inputs[0] not in self._own:
            arms = list(map(below, inputs[1:]))
            if arms != [None, None]:
                return build(
                    P.Where, [inputs[0], *(x or build.constant(False, bool_) for x in arms)]
                )
        return None

    def _hidden_by(self, mask: Node) -> Node | None:
        numbers, tensors = _made_of(mask)
        is_soft = any(LOWEST < number <= SOFT for number in numbers)
        is_hard = any(number <= LOWEST for number in numbers)
        # A tensor with a matrix for each head is a bias. Reading it to find out would cost too much.
        has_heads = len(self._shape) > 2 and len(mask.shape) > 2 and not same(mask.shape[-3], 1)
        is_unknown = bool(tensors) and not of_rows(mask) and not (is_soft or is_hard)
        self.may_be_soft |= is_soft or (is_unknown and not self._trusts_tensors)
        if not (is_hard or (is_unknown and self._trusts_tensors and not has_heads)):
            return None
        if mask.op is P.Full:
            return self._build.constant(True, bool_)
        if tensors and has_heads and same(mask.numel, math.prod(self._shape)):
            return None
        wide = self._build.cast(mask, mask.dtype.wide)
        return self._build(P.LessEqual, [wide, self._build.constant(LOWEST, wide.dtype)])


def _made_of(mask: Node) -> tuple[list[float], list[Node]]:
    """The numbers, and the tensors of floats, that a mask is worked out from."""
    floats = [x for x in ancestors([mask], Unfusable()) if x.dtype.kind == FLOAT]
    return [_number(x) for x in floats if x.op is P.Full], [x for x in floats if x in Unfusable()]


def _may_be_finite(mask: Node) -> bool:
    numbers, tensors = _made_of(mask)
    return bool(tensors) or any(-math.inf < number <= LOWEST for number in numbers)


def _may_be_huge(mask: Node) -> bool:
    numbers, tensors = _made_of(mask)
    has_log = any(x.op is P.Log for x in ancestors([mask], Unfusable()))  # of zeros and ones
    return bool(tensors) or has_log or not all(abs(number) < -LOWEST for number in numbers)


def _number(full: Node) -> float:
    value = full.fill_value
    return math.nan if isinstance(value, Symbolic) else float(value)


# Masks that follow from positions


def _steps(node: Node, shape: Shape) -> Steps | None:
    dims = [Dim(size) for size in shape]
    dims[-2].may_split = dims[-1].may_split = False
    pairs = zip(dims[len(dims) - len(node.shape) :], node.shape)
    return steps_of(node, tuple(() if same(n, 1) else (dim,) for dim, n in pairs), *dims[-2:])


def _band(hidden: Node, shape: Shape) -> Band | None:
    """The range of distances that the mask leaves. None unless it is one range, with some for each
    row.
    """
    steps = _steps(hidden, shape)
    if steps is None or steps.values.count(False) != 1 or not steps.edges:
        return None
    edges: list[int | None] = [None, *steps.edges, None]
    place = steps.values.index(False)
    low, end = edges[place : place + 2]
    rows, columns = shape[-2:]
    if (end is not None and end < 1) or (low is not None and not at_most(rows + low, columns)):
        return None
    return Band(low, None if end is None else end - 1)


def _constant_within(
    band: Band, outputs: Sequence[Output], own: set[Node], shape: Shape
) -> list[tuple[Node, object]]:
    """The masks that the scores meet and that have one value all through the band."""
    inside = [x for x in ancestors([o.term for o in outputs], _Outside(own)) if x in own]
    met = dict.fromkeys(x for node in inside if node.op is not P.Matmul for x in node.inputs)
    found = []
    for mask in met:
        steps = None if mask in own or of_rows(mask) else _steps(mask, shape)
        if steps is None:
            continue
        low = -math.inf if band.low is None else band.low
        high = math.inf if band.high is None else band.high
        if not any(low < edge <= high for edge in steps.edges):
            found.append((mask, steps.at(int(high if band.low is None else low))))
    return found


class _Outside:
    """The set of all nodes but `own`, as a place for `ancestors` to stop. It only answers `in`."""

    def __init__(self, own: set[Node]) -> None:
        self._own = own

    def __contains__(self, node: object) -> bool:
        return node not in self._own


# Other masks


def _table(build: Builder, hidden: Node, shape: Shape, is_down: bool) -> list[Node]:
    """A table of the blocks that have live scores.

    As in `Live.blocks`. A program holds columns if its matmuls go down, and else rows.
    """
    rank = len(shape)
    hidden = build(P.Reshape, [hidden], (*[1] * (rank - len(hidden.shape)), *hidden.shape))
    if same(hidden.shape[-1], 1):
        raise Unknown
    seen = _any_in_blocks(build, build.cast(build(P.Not, [hidden]), int32), rank - 1)
    sees_nothing = build(P.Sub, [build.constant(1, int32), build(P.Max, [seen], (rank - 1,))])
    live = _any_in_blocks(build, build(P.Maximum, [seen, sees_nothing]), rank - 2)
    blocks = [ceil_div(size, BLOCK) for size in shape[-2:]]
    if is_down:
        live = build.transposed(build(P.Expand, [live], (*live.shape[:-2], *blocks)))
        blocks.reverse()
    order = build(P.Argsort, [build(P.Sub, [build.constant(1, int32), live])], False)
    count = build(P.Sum, [live], (rank - 1,))
    return [build(P.Expand, [x], (*shape[:-2], blocks[0], x.shape[-1])) for x in (order, count)]


def _any_in_blocks(build: Builder, flags: Node, dim: int) -> Node:
    """The largest of each `BLOCK` along a dimension. The last block repeats its last element."""
    size, before, after = flags.shape[dim], flags.shape[:dim], flags.shape[dim + 1 :]
    if same(size, 1):
        return flags
    count = ceil_div(size, BLOCK)
    if divide(size, BLOCK) is None:
        places = build(P.Iota, (), (count * BLOCK, *[1] * len(after)))
        places = build(P.Minimum, [places, build.constant(size - 1, places.dtype)])
        places = build(P.Reshape, [places], (*[1] * len(before), *places.shape))
        along = tuple(None if n == dim else n for n in range(len(flags.shape)))
        flags = build(P.Gather, [flags, places], along, (*before, count * BLOCK, *after))
    split = build(P.Reshape, [flags], (*before, count, BLOCK, *after))
    return build(P.Reshape, [build(P.Max, [split], (dim + 1,))], (*before, count, *after))
