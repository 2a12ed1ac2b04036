"""The derivative of each primitive. The engine sums a gradient to its operand's shape, and casts it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..core.batching import levels_of, reveal
from ..core.dispatch import apply
from ..core.tensor import Operand, Tensor, ViewMaker
from ..ir import primitives as P
from ..ir.layout import Batch, Shape, inverse, with_size
from ..ir.sym import has_changed, may_vanish
from ._derivative import custom_node, derivative, in_float32, with_derivative
from ._node import Grads, Node, edge_of
from ._vmap import finished_dims


def _zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return apply(P.Full, (), tuple(shape), like.dtype, 0, device=like.device)


# Pointwise


@in_float32
def _pow_base(g: Tensor, a: Tensor, b: Operand) -> Tensor:
    if isinstance(b, Tensor):
        return (g * (b * a ** (b - 1))).where(b != 0, 0)
    if has_changed(b):
        b = g.new_full((), b)
        return (g * (b * a ** (b - 1).where(b != 0, 0))).where(b != 0, 0)
    return _zeros(g, g.shape) if b == 0 else g * (b * a ** (b - 1))


@in_float32
def _pow_exponent(g: Tensor, a: Operand, b: Tensor, out: Tensor) -> Tensor:
    base = a if isinstance(a, Tensor) else b.new_full((), a)
    return g * (out * base.log()).where((base != 0) | (b < 0), 0)


def _share(g: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    """One operand's gradient in `maximum` or `minimum`: none where it loses, and half where it ties."""
    return (g / 2).where(ties, g)._masked(loses, 0)


derivative(P.Copy, lambda g: g)
derivative(P.Cast, lambda g: g)
derivative(P.Neg, lambda g: -g)
derivative(P.Abs, lambda g, a: g * a.sign())
derivative(P.Floor, lambda g: _zeros(g, g.shape))
derivative(P.Round, lambda g: _zeros(g, g.shape))
derivative(P.Sqrt, lambda g, out: g / (2 * out))
derivative(P.Exp, lambda g, out: g * out)
derivative(P.Expm1, in_float32(lambda g, out: g * (out + 1)))
derivative(P.Log, lambda g, a: g / a)
derivative(P.Log1p, in_float32(lambda g, a: g / (a + 1)))
derivative(P.Tanh, in_float32(lambda g, out: g * (1 - out * out)))
derivative(P.Erf, in_float32(lambda g, a: 2 / math.sqrt(math.pi) * (-(a * a)).exp() * g))
derivative(P.Sin, in_float32(lambda g, a: g * a.cos()))
derivative(P.Cos, in_float32(lambda g, a: g * -a.sin()))
derivative(P.Add, lambda g: g, lambda g: g)
derivative(P.Sub, lambda g: g, lambda g: -g)
derivative(P.Mul, lambda g, b: g * b, lambda g, a: g * a)
derivative(P.Div, lambda g, b: g / b, in_float32(lambda g, a, b: -g * (a / b / b)))
derivative(P.Pow, _pow_base, _pow_exponent)
derivative(
    P.Atan2,
    in_float32(lambda g, a, b: g * b / (a * a + b * b)),
    in_float32(lambda g, a, b: -g * a / (a * a + b * b)),
)
derivative(P.Fmod, lambda g: g, in_float32(lambda g, a, b: -g * (a / b).trunc()))
derivative(
    P.Maximum, lambda g, a, b: _share(g, a < b, a == b), lambda g, a, b: _share(g, a > b, a == b)
)
derivative(
    P.Minimum, lambda g, a, b: _share(g, a > b, a == b), lambda g, a, b: _share(g, a < b, a == b)
)
derivative(P.Where, None, lambda g, a: g.where(a, 0), lambda g, a: g._masked(a, 0))


# Views


@with_derivative(lambda g, a_shape, dim, start: shifted(g, dim, -start, a_shape[dim], 0))
def shifted(x: Tensor, dim: int, start: int, length: int, value: float) -> Tensor:
    """`length` elements along `dim`: those of `x` from `start` on, and `value` around them.

    It picks each element, so unlike a cat it is one graph whether or not there is anything around.
    """
    if x.shape[dim] == 0:
        return x.new_full(with_size(x.shape, dim, length), value)
    places = apply(P.Iota, (), with_size((1,) * x.ndim, dim, length), device=x.device) - start
    inside = (places >= 0) & (places < x.shape[dim])
    axes = tuple([None if each == dim else each for each in range(x.ndim)])
    found = apply(P.Gather, (x, places.where(inside, 0)), axes, with_size(x.shape, dim, length))
    return found.where(inside, x.new_full((), value))


def _unslice(g: Tensor, a_shape: Shape, dim: int, start: int, length: int, step: int) -> Tensor:
    if length == 0:
        return _zeros(g, a_shape)
    if step != 1:
        spaced = g.unsqueeze(dim + 1)
        spaced = apply(
            P.Cat, (spaced, _zeros(g, with_size(spaced.shape, dim + 1, step - 1))), dim + 1
        )
        g = spaced.flatten(dim, dim + 1).narrow(dim, 0, (length - 1) * step + 1)
    if may_vanish(start) or may_vanish(a_shape[dim] - start - g.shape[dim]):
        return shifted(g, dim, start, a_shape[dim], 0)
    before, after = (
        _zeros(g, with_size(a_shape, dim, n)) for n in (start, a_shape[dim] - start - g.shape[dim])
    )
    return apply(P.Cat, [x for x in (before, g, after) if x.shape[dim] != 0], dim)


@in_float32
def _unwindow(g: Tensor, a_shape: Shape, dim: int, size: int, step: int) -> Tensor:
    if not 0 < size <= 16:  # one scatter, where a sum of shifted parts would be long
        starts = apply(P.Iota, (), with_size((1,) * g.ndim, dim, g.shape[dim]), device=g.device)
        places = starts * step + apply(P.Iota, (), (size,), device=g.device)
        axes = tuple([None if each == dim else each for each in range(len(a_shape))])
        return apply(P.Scatter, (_zeros(g, a_shape), g, places), axes, P.Sum)
    parts = [_unslice(g.select(-1, k), a_shape, dim, k, g.shape[dim], step) for k in range(size)]
    return sum(parts[1:], parts[0])


derivative(P.Permute, lambda g, order: g.permute(inverse(order)))
derivative(P.Reshape, lambda g, a_shape: g.reshape(a_shape))
derivative(P.Expand, lambda g: g)
derivative(P.Slice, _unslice)
derivative(P.Window, _unwindow)
derivative(P.Diagonal, lambda g: g.diag_embed())
derivative(P.Flip, lambda g, dims: g.flip(dims))


# Reductions


@in_float32
def _extreme(g: Tensor, a: Tensor, out: Tensor, dims: Shape) -> Tensor:
    """Ties share the gradient. A NaN equals nothing, so it gives NaNs, as PyTorch's `amax` does."""
    chosen = a == out
    return g / chosen.sum(dims, keepdim=True) * chosen


def _product(g: Tensor, a: Tensor, dims: Shape) -> Tensor:
    """The product of the others, without dividing by a zero."""
    zero = a == 0
    safe, zeros = a.masked_fill(zero, 1), a.where(zero, 1)
    count = zero.sum(dims, keepdim=True)
    others = apply(P.Prod, (safe,), dims) / safe
    # Beside a zero, the other zeros' product is 1, or one of them, or flat to first order.
    partner = (a.where(zero, 0).sum(dims, keepdim=True) - a).where(
        count == 2, (count == 1).to(a.dtype)
    )
    return g * others * partner.where(zero, apply(P.Prod, (zeros,), dims))


derivative(P.Sum, lambda g, a_shape: g.expand(a_shape))
derivative(P.Max, _extreme)
derivative(P.Min, _extreme)
derivative(P.Prod, _product)


# The rest


def matmul_like(left: Tensor, right: Tensor, strides: Shape, batch: Batch) -> Tensor:
    """The gradient of an operand that has these strides and this batch.

    A transposed operand gets a transposed gradient, which its base can then take without a copy.
    One that the samples of a finished `vmap` shared gets their sum, with no product for each.
    """
    for dim in finished_dims(left, batch):
        if dim.level in levels_of(right):
            left = reveal(left, dim.level).movedim(0, -2).flatten(-2)
            right = reveal(right, dim.level).movedim(0, -3).flatten(-3, -2)
    if strides[-2] == 1 and strides[-1] != 1:
        return apply(P.Matmul, (right.mT, left.mT)).mT
    return apply(P.Matmul, (left, right))


def _ungather(
    g: Tensor, a_shape: Shape, a_batch: Batch, rest: list[Tensor], axes: P.Axes
) -> Tensor:
    wide = g.to(g.dtype.wide)
    for level, _, _ in finished_dims(g, a_batch):  # all samples add into one table
        wide, axes = reveal(wide, level), tuple(None if a is None else a + 1 for a in axes)
        rest = [reveal(x, level) if level in levels_of(x) else x.unsqueeze(0) for x in rest]
    return apply(P.Scatter, (_zeros(wide, a_shape), wide, *rest), axes, P.Sum)


derivative(
    P.Matmul,
    lambda g, b, a_strides, a_batch: matmul_like(g, b.mT, a_strides, a_batch),
    lambda g, a, b_strides, b_batch: matmul_like(a.mT, g, b_strides, b_batch),
)
derivative(P.Gather, _ungather)
derivative(
    P.Scatter,
    lambda g, b_shape, rest, axes, reduction: (
        g
        if reduction is P.Sum
        else apply(P.Scatter, (g, _zeros(g, b_shape), *rest), axes, reduction)
    ),
    lambda g, b_shape, rest, axes: apply(P.Gather, (g, *rest), axes, b_shape),
)


class CatBackward(Node):
    """The node of a cat. It slices the gradient into a part for each piece."""

    __slots__ = ("dim", "sizes")

    def __init__(self, result: Tensor, pieces: Sequence[Tensor], params: tuple[int]) -> None:
        super().__init__([edge_of(piece) for piece in pieces], (result._meta,))
        (self.dim,) = params
        self.sizes = [piece.shape[self.dim] for piece in pieces]

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        (grad,), starts = grads, itertools.accumulate(self.sizes, initial=0)
        assert grad is not None
        return [
            apply(P.Slice, (grad,), self.dim, start, size, 1) if needed else None
            for start, size, needed in zip(starts, self.sizes, wanted)
        ]


class SplitBackward(Node):
    """The node of views that together cover a tensor along `dim`. It cats their gradients."""

    __slots__ = ("dim", "shape")

    def __init__(self, whole: Tensor, pieces: Sequence[Tensor], dim: int, maker: str) -> None:
        super().__init__([edge_of(whole)], [piece._meta for piece in pieces])
        self.dim, self.shape = dim, whole._meta.shape
        for number, piece in enumerate(pieces):
            assert piece._view is not None
            piece._grad_fn, piece._output_nr, piece._requires_grad = self, number, True
            piece._view = piece._view._replace(tracked=True, locked=ViewMaker(maker))

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        like = next(grad for grad in grads if grad is not None)
        pieces = [
            _zeros(like, m.shape) if g is None and m else g for g, m in zip(grads, self.metas)
        ]
        dropped = like.ndim < len(self.shape)
        return [
            apply(
                P.Cat,
                [g.unsqueeze(self.dim) if dropped else g for g in pieces if g is not None],
                self.dim,
            )
        ]


custom_node(P.Cat, CatBackward)
