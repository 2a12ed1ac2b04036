"""Does large sums in two stages, where that lets a GPU read their operands fewer times.

The first stage adds up pieces of the operand, in the order of memory, and the second is small.
Sums over different axes, such as those in the backward of a norm with a scale for each channel or
sample, then have the same loops, and fuse. A variance comes from the same pieces as its mean.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir import primitives as P
from ..ir.graph import Builder, Graph, Node, can_fuse, users_of
from ..ir.layout import Shape
from ..ir.sym import ceil_div, divide, hint, same, same_shape, source
from ..machine.backends import Traits
from ..machine.options import CompileOptions
from .attention.find import compared_peaks
from .primitives import Partial, before_widening
from .simplify import likely_strides, rows_per_chunk

LARGE = 1 << 19  # elements. Below this, a further launch costs more than a further read.
SHORTEST = 32  # a piece, or a row of columns
HELD = 1 << 13  # the longest row that a program reads only once, however many passes it makes
SWEPT = 1 << 16  # the longest that is left to one program
TALL = 1 << 10  # rows, from which columns are too long to be swept twice
MOST_SOURCES = 16


class DimRun(NamedTuple):
    """Neighbouring dimensions that are all summed, or all kept."""

    size: int
    is_summed: bool


class Stage(NamedTuple):
    """The first stage adds up each `piece` neighbours along one of the operand's runs."""

    runs: tuple[DimRun, ...]
    along: int
    piece: int

    @property
    def is_of_rows(self) -> bool:
        return self.along == len(self.runs) - 1

    @property
    def is_even(self) -> bool:
        return divide(self.runs[self.along].size, self.piece) is not None

    def shape(self, *sizes: int) -> Shape:
        """The runs' sizes, with these in place of the one that is cut into pieces."""
        whole = [run.size for run in self.runs]
        return (*whole[: self.along], *sizes, *whole[self.along + 1 :])

    @property
    def pieces(self) -> int:
        size = self.runs[self.along].size
        return divide(size, self.piece) or ceil_div(size, self.piece)


def stage_sums(graph: Graph, options: CompileOptions) -> Graph:
    if options.traits.works_in_cache or not any(map(_is_large_sum, graph.nodes())):
        return graph
    stages = _Sums(graph, options.traits).stages()

    def staged(build: Builder, node: Node, copy: Node) -> Node:
        if node not in stages:
            return copy
        stage, (x,) = stages[node], copy.inputs
        if stages.get(_mean_in(node)) is stage:
            values, mean = x.inputs[0].inputs
            pieces = _squared_distances(build, values, mean, stage)
        else:
            pieces = _first_stage(build, build.cast(x, x.dtype.wide), stage)
        total = build.cast(_second_stage(build, pieces, stage), node.dtype)
        return build(P.Reshape, [total], node.shape)

    return graph.mapped(staged) if stages else graph


def peaks_of_repeated_sums(computed: Sequence[Node], options: CompileOptions) -> set[Node]:
    """Maxima that must be computed again even if they are at hand, since their elements are looked
    for after a sum. On a GPU the order of its terms depends on what else its kernel does."""
    if options.backend != "triton":
        return set()
    summed: set[Node] = set()
    for node in computed:
        is_sum = node.op is P.Sum and node.dtype.is_floating_point
        if is_sum or not summed.isdisjoint(node.inputs):
            summed.add(node)
    return compared_peaks(computed, summed)


# Which sums, and in what pieces


class _Sums:
    """Chooses which of a graph's large sums get a first stage, and in what pieces."""

    def __init__(self, graph: Graph, traits: Traits) -> None:
        nodes = graph.nodes()
        self.traits = traits
        self.runs = {node: _runs(node) for node in nodes if _is_large_sum(node)}
        self.users, self.sources = users_of(nodes), _sources(nodes)
        self.means = {node: mean for node in self.runs if (mean := _mean_in(node)) in self.runs}
        # These share with no other sum, so a backward that repeats them adds in the same order.
        self.moments = {*self.means, *self.means.values()}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in (node for node in self.runs if node not in self.moments):
            for x in self._read_by(node):
                self.readers[x].append(node)
        stored = [x for node in nodes if not can_fuse(node) for x in node.inputs]
        ends = {x for x in (*stored, *graph.results()) if x in self.sources}
        self.passes = Counter(x for end in ends for x in self.sources[end])

    def stages(self) -> dict[Node | None, Stage]:
        means = self.means
        pieces = {node: self._shared_piece(node) for node in self.runs}
        stages: dict[Node | None, Stage] = {}
        for node in self.runs:
            has_variance = node in self.moments and node not in means
            if node in means:
                stage = stages.get(means[node])
                if stage is not None and (stage.is_of_rows or _suits_variance(means[node], stage)):
                    stages[node] = stage
                    continue
            stage = self._columns(node, has_variance) or self._rows(node, has_variance, pieces)
            if stage is not None:
                stages[node] = stage
        return stages

    def _read_by(self, node: Node) -> frozenset[Node]:
        return self.sources.get(node.inputs[0], frozenset(node.inputs))

    def _peers(self, node: Node) -> list[Node]:
        """The sums that read some of the same memory, over other axes."""
        if node in self.moments:
            return []
        found = {other for x in self._read_by(node) for other in self.readers[x]}
        return [other for other in found if source(self.runs[other]) != source(self.runs[node])]

    def _is_broadcast_back(self, node: Node) -> bool:
        """Whether work on all the elements waits for it, as a norm's does for its statistics."""
        seen, stack = {node}, [node]
        while stack:
            for user in self.users[stack.pop()]:
                if can_fuse(user) and user not in seen:
                    if hint(user.numel) >= hint(node.inputs[0].numel):
                        return True
                    seen.add(user)
                    stack.append(user)
        return False

    def _shared_piece(self, node: Node) -> int | None:
        """The shortest row among its peers' that divides its own. None if it has no rows."""
        length, is_summed = self.runs[node][-1]
        if not is_summed or hint(length) < SHORTEST:
            return None
        if hint(length) > HELD or not self._is_broadcast_back(node):
            rows = [self.runs[peer][-1] for peer in self._peers(node)]
            fitting = [n for n, summed in rows if summed and divide(length, n) is not None]
            length = min([length, *(n for n in fitting if hint(n) >= SHORTEST)], key=hint)
        if not isinstance(length, int) or length <= HELD:
            return length
        divisors = [n for n in range(HELD // 2, SHORTEST, -1) if length % n == 0]
        return max(divisors, key=lambda n: n % 16 == 0, default=length)  # aligned, if any is

    def _rows(self, node: Node, has_variance: bool, pieces: dict[Node, int | None]) -> Stage | None:
        runs, piece = self.runs[node], pieces[node]
        length = hint(node.inputs[0].numel) // hint(node.numel)
        if piece is None or hint(piece) == length:
            return None
        is_shared = any(pieces[x] is not None and same(pieces[x], piece) for x in self._peers(node))
        is_scattered = sum(run.is_summed for run in runs) > 1
        are_few = hint(node.numel) < self.traits.parallel_rows
        is_long = length > (2 * HELD if are_few else SWEPT)
        if is_shared or (is_long and (is_scattered or (are_few and has_variance))):
            return Stage(runs, len(runs) - 1, piece)
        return None

    def _columns(self, node: Node, has_variance: bool) -> Stage | None:
        """The first stage for a sum down the columns of matrices, and perhaps then across a few."""
        runs = self.runs[node]
        along = 0 if runs[0].is_summed else 1
        height, across = hint(runs[along].size), runs[along + 1 :]
        if not across or len(across) > 2 or any(hint(r.size) >= SHORTEST for r in across[1:]):
            return None
        if min(height, hint(math.prod(run.size for run in across))) < SHORTEST:
            return None
        rows = hint(math.prod(run.size for run in runs[: along + 1]))
        stage = Stage(runs, along, rows_per_chunk(rows, self.traits))
        if height >= TALL and (len(across) > 1 or (has_variance and _suits_variance(node, stage))):
            return stage
        has_company = any(self.passes[x] > 1 for x in self._read_by(node))
        return stage if along and has_company and not self._is_broadcast_back(node) else None


def _is_large_sum(node: Node) -> bool:
    """Whether it is a large sum of floats, whose dimensions are in the order of memory."""
    if node.op is not P.Sum or not node.dtype.is_floating_point:
        return False
    (x,) = node.inputs
    if hint(x.numel) <= LARGE or hint(x.numel) == hint(node.numel):
        return False
    strides = [hint(s) for s, size in zip(likely_strides(x), x.shape) if not same(size, 1)]
    return strides == sorted(strides, reverse=True)


def _runs(node: Node) -> tuple[DimRun, ...]:
    sizes = enumerate(node.inputs[0].shape)
    dims = [DimRun(size, dim in node.dims) for dim, size in sizes if not same(size, 1)]
    return tuple(
        DimRun(math.prod(dim.size for dim in run), is_summed)
        for is_summed, run in itertools.groupby(dims, key=lambda dim: dim.is_summed)
    )


def _sources(nodes: Sequence[Node]) -> dict[Node, frozenset[Node]]:
    """For each large value that can fuse, the values of its size that are read to compute it."""
    found: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        if can_fuse(node) and hint(node.numel) > LARGE:
            alike = [x for x in node.inputs if same(x.numel, node.numel)]
            read = frozenset[Node]().union(*(found.get(x, [x]) for x in alike))
            found[node] = read if len(read) <= MOST_SOURCES else frozenset([node])
    return found


def _before_reshapes(node: Node) -> Node:
    return node.inputs[0] if node.op is P.Reshape else node


def _mean_in(node: Node) -> Node | None:
    """If it is `sum((x - mean)**2)`, with no rounding to a half type: the mean's own `sum(x)`."""
    (square,) = node.inputs
    if square.op is not P.Mul or square.inputs[0] is not square.inputs[1] or node.dtype.is_half:
        return None
    if square.inputs[0].op is not P.Sub:
        return None
    x, mean = square.inputs[0].inputs
    quotient = _before_reshapes(mean)
    if quotient.op is not P.Div or quotient.inputs[1].op is not P.Full:
        return None
    total = _before_reshapes(quotient.inputs[0])
    if total.op is not P.Sum or total.inputs[0] is not x or total.dims != node.dims:
        return None
    return total if same_shape(mean.shape, node.shape) else None


def _suits_variance(total: Node, stage: Stage) -> bool:
    """Whether a variance can be taken from these pieces without losing accuracy.

    A column's piece is centred on its first element. That can cost as many bits as the piece's length
    has, which only values that were widened from a half type have to spare.
    """
    return stage.is_even and before_widening(Builder(), total.inputs[0]).dtype.is_half


# The stages


def _first_stage(build: Builder, x: Node, stage: Stage) -> Node:
    """Add up each piece.

    The result has the shape of the runs, with the number of pieces in place of one.
    """
    if stage.is_of_rows:
        cut = build(P.Reshape, [x], stage.shape(stage.pieces, stage.piece))
        pieces = build(P.Sum, [cut], (stage.along + 1,))
    else:
        height = stage.runs[stage.along].size
        matrices = build(P.Reshape, [x], stage.shape(height))
        period = () if stage.is_even or not stage.along else (height,)
        pieces = build(Partial, [matrices], P.Sum, stage.along + 1, stage.piece, *period)
    return build(P.Reshape, [pieces], stage.shape(stage.pieces))


def _second_stage(build: Builder, pieces: Node, stage: Stage) -> Node:
    """Add up the pieces' sums. With the summed dimensions last, this is one small kernel."""
    order = sorted(range(len(stage.runs)), key=lambda dim: stage.runs[dim].is_summed)
    summed = tuple(place for place, dim in enumerate(order) if stage.runs[dim].is_summed)
    return build(P.Sum, [build(P.Permute, [pieces], tuple(order))], summed)


def _squared_distances(build: Builder, x: Node, mean: Node, stage: Stage) -> Node:
    """Each piece's `sum((x - mean)**2)`, from sums that need not wait for the mean.

    They are taken around a centre of the piece's own, so nothing large cancels. With
    `gap = centre - mean`, what is then missing is `gap * (2 * sum(x - centre) + length * gap)`.
    """

    def apply(op: P.Primitive, *operands: Node) -> Node:
        return build(op, operands)

    small, length = stage.shape(stage.pieces), build.constant(stage.piece, x.dtype)
    cut = build(P.Reshape, [x], stage.shape(stage.pieces, stage.piece))
    totals = _first_stage(build, x, stage)
    if stage.is_of_rows:
        centre = apply(P.Div, totals, length)
    else:
        centre = build(P.Reshape, [build.narrow(cut, stage.along + 1, 0, 1)], small)
    centred = apply(P.Sub, cut, build(P.Reshape, [centre], stage.shape(stage.pieces, 1)))
    squares = _first_stage(build, apply(P.Mul, centred, centred), stage)
    if stage.is_of_rows:
        offset = _first_stage(build, centred, stage)
    else:  # so few half values add up all but exactly
        offset = apply(P.Sub, totals, apply(P.Mul, centre, length))
    kept = tuple(1 if run.is_summed else run.size for run in stage.runs)
    gap = apply(P.Sub, centre, build(P.Reshape, [mean], kept))
    pull = apply(P.Add, apply(P.Add, offset, offset), apply(P.Mul, gap, length))
    # Squares that have overflowed must stay infinite, and not meet a negative infinity.
    lowest = build.constant(float(np.finfo(x.dtype.numpy).min), x.dtype)
    return apply(P.Add, squares, apply(P.Maximum, apply(P.Mul, gap, pull), lowest))
