"""Hands attention to cuDNN, whether the user called the fused operator or wrote it out.

It works on the joint graph, before the cut, since the library's backward needs the forward's output
and log-sum-exp. The matmuls that end an attention are redefined as the library's results. The scores
stay in the graph, unused, and so a higher derivative still finds its plain definition.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, float32
from ...ir.extern import Strided, call
from ...ir.graph import Builder, Node, Note, Users, ancestors, users_of
from ...ir.layout import Shape
from ...ir.routines import AttentionBackward, AttentionForward
from ...ir.sym import at_most, same
from ...machine.options import CompileOptions
from ..attention import axes
from ..attention.axes import CannotFuse, Dim, Layout
from ..attention.find import Scores, Sink, find_attention
from ..attention.masks import causal_window
from ..attention.matrices import MatmulOperand, factors, features, mixed_in, width_of
from .softmax import GRADIENT, WEIGHTS, Algebra, multiple

MOST_MATRICES = 65535  # in the batch, and heads


class _Forward(NamedTuple):
    """An attention whose forward has gone to the library."""

    matmul: Node  # a copy of the one that gave the output, as it was
    output: Node
    log_sum_exp: Node


class LibraryAttention:
    """Hands cuDNN the attentions of one forward, and of each of its backward passes."""

    def __init__(self, options: CompileOptions) -> None:
        self._options = options
        self._forwards: dict[Node, _Forward] = {}  # by the softmax's exp

    def statistics(self, backward_start: int) -> list[tuple[Node, Node]]:
        """Pairs of a softmax's exp in the forward, and the log-sum-exp that its backward reads.

        The backward's nodes begin at the age `backward_start`, and may hold an attention of their
        own.
        """
        forwards = self._forwards.items()
        return [
            (exp, forward.log_sum_exp.viewed())
            for exp, forward in forwards
            if exp.age < backward_start
        ]

    def take(self, results: Sequence[Node]) -> list[Note]:
        """Take what it can among the ancestors of `results`. The notes say why it left the rest."""
        options = self._options
        if options.chip.vendor != "cuda" or not options.settings.libraries:
            return []
        matches, notes = self._matches(results)
        if not (matches or notes) or not options.libraries.cudnn:  # asking loads the library
            return []
        for match in matches:
            forward = self._forwards[match.scores.anchor] = match.redefine_forward()
            match.redefine_backward(forward)
        return notes

    def take_backward(self, gradients: Sequence[Node]) -> None:
        """Rewrite a backward that was traced after the cut, such as one for only some outputs."""
        if not self._forwards:
            return
        for match in self._matches(gradients)[0]:
            if match.scores.anchor in self._forwards:
                match.redefine_backward(self._forwards[match.scores.anchor])

    def _matches(self, results: Sequence[Node]) -> tuple[list[_Match], list[Note]]:
        nodes = ancestors([*results, *(forward.matmul for forward in self._forwards.values())])
        found, _ = find_attention(nodes, set(results))
        users = users_of(nodes if found else ())
        matches = []
        notes = []
        for scores in (each for each in found if each.is_softmax):
            try:
                matches.append(_Match(scores, users, set(results), self._options))
            except CannotFuse as obstacle:
                notes.append(Note("cudnn", str(obstacle), scores.anchor.origin))
        return matches, notes


class _End(NamedTuple):
    """A node that one of the library's results will redefine."""

    node: Node
    layout: Layout
    sides: tuple[Dim, Dim]
    factor: float = 1.0  # by which it is that result


class _Match:
    """One attention as the library sees it. Raises `CannotFuse` if that cannot take it."""

    def __init__(
        self, scores: Scores, users: Users, results: Collection[Node], options: CompileOptions
    ) -> None:
        self.scores, self._users, self._results = scores, users, results
        self._build = Builder()
        product, *others = scores.products
        if len(others) > 1:
            raise CannotFuse("its scores come from several matmuls")
        self.depth = features(product.inputs[0].shape[-1])
        self.q, self.k = factors(self._build, self.scores, product, self.depth)
        self.algebra = Algebra(scores, product, others[0] if others else None)
        if self.algebra.formula is None:
            raise CannotFuse("its scores have a mask or a bias from a tensor, or more than a scale")
        self.causal, self.window = causal_window(self.algebra.seen)
        self.scale = self.algebra.formula.scale

        ends = [sink for sink in scores.sinks if sink.op is P.Matmul]
        self.output = self._find_output(ends)
        self.gradients: dict[str, _End] = {}
        if others:
            self._find_gradients(others[0], [x for x in ends if x is not self.output.node])
        self._check_scores_are_unused()
        self._check_library(options)

    # Finding

    def _end(self, sink: Node, width: Dim) -> tuple[MatmulOperand, _End]:
        """The matmul's other operand, and how its result lies."""
        scores = self.scores
        if not same(width_of(scores, sink), width.size):
            raise CannotFuse("its backward is not that of a softmax")
        other, layout = mixed_in(self._build, scores, sink, width)
        kept = scores.column if scores.sinks[sink] is Sink.DOWN else scores.row
        return other, _End(sink, layout, (kept, width))

    def _find_output(self, ends: list[Node]) -> _End:
        for sink in ends:
            source = self.scores.operand_of(sink)
            if (
                self.scores.sinks[sink] is Sink.ACROSS
                and multiple(self.algebra[source], WEIGHTS) == 1
            ):
                self.width = features(width_of(self.scores, sink))
                self.v, output = self._end(sink, self.width)
                return output
        raise CannotFuse("its weights are not just a softmax: dropout's mask would not be eager's")

    def _find_gradients(self, slopes: Node, ends: list[Node]) -> None:
        """Fill `gradients` with the matmuls among `ends` that give the gradients of q, k and v.

        `slopes` is the gradient of the weights, `grad @ v.mT`. It raises `CannotFuse` for any other
        backward than a softmax's.
        """
        unknown = CannotFuse("its backward is not that of a softmax")
        if not same(slopes.inputs[0].shape[-1], self.width.size):
            raise unknown
        self.grad, values = factors(self._build, self.scores, slopes, self.width)
        if not values.is_same(self.v):
            raise unknown
        for sink in ends:
            value = self.algebra[self.scores.operand_of(sink)]
            is_down = self.scores.sinks[sink] is Sink.DOWN
            if (factor := multiple(value, GRADIENT)) is not None:
                name, expected = ("k", self.q) if is_down else ("q", self.k)
                factor /= self.scale
            elif is_down and (factor := multiple(value, WEIGHTS)) is not None:
                name, expected = "v", self.grad
            else:
                raise unknown
            other, end = self._end(sink, expected.sides[1])
            if name in self.gradients or not other.is_same(expected):
                raise unknown
            # In `weights.mT @ v` the roles are swapped: what looks like the output is a gradient.
            if sink.age < self.output.node.age:
                raise CannotFuse("its weights are summed along the other side than its softmax")
            self.gradients[name] = end._replace(factor=factor)
        # With heads or samples folded into its rows, a matmul adds their gradients up too.
        down = [end.node for name, end in self.gradients.items() if name != "q"]
        folded = [set(self.scores.summed(sink)) - {self.scores.row} for sink in down]
        if any(folded) and any(dims != set(self._sharing()) for dims in folded):
            raise CannotFuse("its keys or values are shared in a way that cuDNN cannot add up")

    def _check_scores_are_unused(self) -> None:
        ends = {self.output.node, *(end.node for end in self.gradients.values())}
        seen, stack = set(self.scores.products), list(self.scores.products)
        while stack:
            node = stack.pop()
            later = set(self._users[node]) - ends - seen
            if node in self._results or any(user.op is P.Matmul for user in later):
                raise CannotFuse("its scores or weights have other uses")
            seen |= later
            stack += later

    def _check_library(self, options: CompileOptions) -> None:
        """Raise `CannotFuse` if cuDNN cannot take these dtypes and sizes, or is not allowed to."""
        scores, settings, architecture = self.scores, options.settings, options.chip.architecture
        operands = [self.q, self.k, self.v, *([self.grad] if self.gradients else [])]
        dtypes = {matrix.node.dtype for matrix in operands}
        heads = self.depth.size, self.width.size
        if len(dtypes) > 1 or not self.q.node.dtype.is_half:
            raise CannotFuse("cuDNN takes only float16 and bfloat16")
        if not all(isinstance(size, int) and size % 8 == 0 for size in heads):
            raise CannotFuse("the size of its heads is not a fixed multiple of 8")
        is_wide_supported = architecture in (90, 100) and heads in ((192, 128), (256, 256))
        if self.gradients and max(heads) > 128 and not is_wide_supported:
            raise CannotFuse(
                f"cuDNN has no backward for heads of {max(heads)} features on this GPU"
            )
        if self.gradients and settings.deterministic:
            raise CannotFuse("deterministic algorithms were asked for")
        if not settings.cudnn_attention:
            raise CannotFuse("cuDNN's attention is switched off")
        if self.window is not None and not options.libraries.sliding_windows:
            raise CannotFuse("PyTorch's operators have no sliding window")
        if self.window is not None and not at_most(scores.row.size, scores.column.size):
            raise CannotFuse("its window may hide a whole row")
        if not all(size <= MOST_MATRICES for size in self._batch_and_heads()):
            raise CannotFuse(f"it has more than {MOST_MATRICES:,} heads or samples")

    # Redefining

    def _batch_and_heads(self) -> Shape:
        """The first of several dimensions counts the samples, and the rest count the heads."""
        sizes = [dim.size for dim in self.scores.order[:-2]]
        samples = sizes.pop(0) if len(sizes) > 1 else 1
        return samples, math.prod(sizes)

    def _sharing(self) -> tuple[Dim, ...]:
        """The last of the heads' dimensions, as far as neither keys nor values run along them."""
        batch = self.scores.order[:-2]
        heads, shared = list(batch[len(batch) > 1 :]), list[Dim]()
        while heads and heads[-1] not in (*self.k.dims, *self.v.dims):
            shared.insert(0, heads.pop())
        return tuple(shared)

    def _operand(self, build: Builder, matrix: MatmulOperand, without: Sequence[Dim] = ()) -> Node:
        order = [*(dim for dim in self.scores.order[:-2] if dim not in without), *matrix.sides]
        arranged = matrix.arranged(build, order)
        whole = build(P.Expand, [arranged], tuple([dim.size for dim in order]))
        return build(P.Reshape, [whole], self._shape(matrix.sides, without))

    def _shape(self, sides: Sequence[Dim], without: Sequence[Dim] = ()) -> Shape:
        samples, heads = self._batch_and_heads()
        return samples, heads // math.prod(dim.size for dim in without), *(d.size for d in sides)

    def _result(self, end: _End, without: Sequence[Dim] = ()) -> Strided:
        """A result's layout: as its users read it, so that merging the heads takes no copy."""
        node, layout = end.node, end.layout
        width = end.sides[1]
        while node not in self._results and (width,) in layout:  # until the heads are merged
            views = [x for x in self._users[node] if x.op in (P.Reshape, P.Permute)]
            if not views or not self._keeps_dims(views[0], layout):
                break
            node, layout = views[0], axes.of_user(views[0], layout)
        wanted = axes.flat(dim for dims in layout for dim in dims)
        batch = self.scores.order[:-2]
        firsts = batch[:1] if len(batch) > 1 else (), batch[len(batch) > 1 :], end.sides[:1]
        places = [
            min((wanted.index(d) for d in dims if d in wanted), default=-1) for dims in firsts
        ]
        order = (*sorted(range(3), key=places.__getitem__), 3)
        return Strided.dense(self._shape(end.sides, without), order, self.q.node.dtype)

    def redefine_forward(self) -> _Forward:
        node = self.output.node
        build, shared = Builder(before=node), self._sharing()
        operands = [self._operand(build, self.q)]
        operands += [self._operand(build, matrix, shared) for matrix in (self.k, self.v)]
        result = self._result(self.output)
        statistics = Strided.dense((*result.shape[:3], 1), range(4), float32)
        routine = AttentionForward(self.scale, self.causal, self.window)
        output, log_sum_exp = call(build, routine, operands, [result, statistics])
        matmul = Node(node.op, node.inputs, node.params, node.origin)
        self._redefine(build, self.output, output)
        return _Forward(matmul, output, log_sum_exp)

    def redefine_backward(self, forward: _Forward) -> None:
        """Redefine the gradients of q, k and v as the results of one call of cuDNN's backward."""
        if not self.gradients:
            return
        ends, shared = dict(self.gradients), self._sharing()
        summed = {name: self._summed(ends[name], shared) for name in "kv" if name in ends}
        if all(summed.values()):
            ends |= {name: end for name, end in summed.items() if end is not None}
        else:
            shared = ()
        build = Builder(before=min((end.node for end in ends.values()), key=lambda x: x.age))
        matrices = {"q": self.q, "k": self.k, "v": self.v}
        without = {"q": (), "k": shared, "v": shared}
        operands = [self._operand(build, matrices[name], without[name]) for name in "qkv"]
        shapes = self._shape(self.output.sides), (*operands[0].shape[:3], 1)
        output, log_sum_exp = (
            build(P.Reshape, [x], shape) for x, shape in zip(forward[1:], shapes)
        )
        results = [
            self._result(ends[name], without[name])
            if name in ends
            else Strided.dense(x.shape, range(4), x.dtype)
            for name, x in zip("qkv", operands)
        ]
        operands += [output, self._operand(build, self.grad), log_sum_exp]
        routine = AttentionBackward(self.scale, self.causal, self.window)
        for name, value in zip("qkv", call(build, routine, operands, results)):
            if name in ends:
                self._redefine(build, ends[name], value, without[name])

    def _summed(self, end: _End, shared: Sequence[Dim]) -> _End | None:
        """Where a gradient has been added up over the heads that share its operand."""
        node, layout = end.node, end.layout
        while left := [
            dim for dim in axes.flat(d for dims in layout for d in dims) if dim in shared
        ]:
            (user, *others), is_result = self._users[node] or [node], node in self._results
            if others or is_result or user is node:
                return None
            if user.op is P.Sum:
                gone = axes.flat(dim for place in user.dims for dim in layout[place])
                if not set(gone) <= set(left):
                    return None
                layout = axes.broadcast(layout, user)
            elif user.op in (P.Reshape, P.Permute) and self._keeps_dims(user, layout):
                layout = axes.of_user(user, layout)
            elif user.op is not P.Cast or user.dtype.kind != FLOAT:
                return None
            node = user
        return end._replace(node=node, layout=layout)

    def _keeps_dims(self, view: Node, layout: Layout) -> bool:
        """Whether each of the view's dimensions is made of whole ones of the layout."""
        if view.op is P.Permute:
            return True
        copies = tuple(tuple(map(features, (d.size for d in axes.flat(dims)))) for dims in layout)
        try:
            axes.regrouped(copies, view.shape)
        except CannotFuse:
            return False
        return True

    def _redefine(
        self, build: Builder, end: _End, value: Node, without: Sequence[Dim] = ()
    ) -> None:
        order = [*(dim for dim in self.scores.order[:-2] if dim not in without), *end.sides]
        split = build(P.Reshape, [value], tuple([dim.size for dim in order]))
        if not math.isclose(end.factor, 1):
            split = build(P.Mul, [split, build.constant(end.factor, float32)])
        restored = axes.restored(build, split, order, end.layout, end.node.shape)
        end.node.redefine(build.cast(restored, end.node.dtype))
