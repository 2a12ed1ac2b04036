"""The routines that cuBLAS and cuDNN have: matmul, attention and convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from . import dtypes
from . import primitives as P
from .dtypes import DType, float32, int64
from .extern import Routine, Strided, definition
from .graph import Builder, Node
from .interpret import interpret
from .layout import Shape, contiguous_strides, permuted
from .sym import divide, same

ALIGNMENT = 16  # bytes. cuDNN needs it of pointers and of rows, and cuBLAS is slow without it.
Sample = tuple[Routine, list[Shape], list[Shape]]


def is_aligned(elements: int, dtype: DType) -> bool:
    return divide(elements * dtype.itemsize, ALIGNMENT) is not None


def leading_dimension(matrix: Strided) -> tuple[int, bool] | None:
    """The step between its rows, and False; or that between its columns, and True."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.strides[-2:]
    if same(across, 1) and down >= columns:
        return down, False
    if same(down, 1) and across >= rows:
        return across, True
    return None


@dataclass(frozen=True)
class MatrixProduct(Routine):
    """`alpha * (a @ b) + beta * c`, rounded once, of matrices or of stacks of them.

    The result of half operands may be float32. No matrix has a side of 1.
    """

    library = "cublas"
    adds: Literal["bias", "matrix"] | None = None  # `c`. A bias has one value for each column.
    # Both are 1 without a `c`, and `beta` is for a bias too. Neither is 0, which would hide NaNs.
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def name(self) -> str:
        return {None: "matmul", "bias": "matmul_bias", "matrix": "matmul_add"}[self.adds]

    @property
    def updates(self) -> dict[int, int]:
        return {0: 2} if self.adds == "matrix" else {}

    def define(
        self, build: Builder, operands: Sequence[Node], results: Sequence[Strided]
    ) -> list[Node]:
        dtype = results[0].dtype
        if not self.adds:
            return [build(P.Matmul, [build.cast(x, dtype) for x in operands])]
        a, b, addend = (build.cast(x, dtype.wide) for x in operands)
        terms = [
            x if factor == 1 else build(P.Mul, [x, build.constant(factor, dtype.wide)])
            for x, factor in ((build(P.Matmul, [a, b]), self.alpha), (addend, self.beta))
        ]
        return [build.cast(build(P.Add, terms), dtype)]

    def copy_order(self, number: int, operand: Strided, offset: int) -> Shape | None:
        is_readable = operand.meta.is_contiguous() if number == 2 else leading_dimension(operand)
        return None if is_readable else tuple(range(len(operand.shape)))

    def can_write(self, result: Strided, offset: int) -> bool:
        if self.adds == "matrix" and not result.meta.is_contiguous():  # the two share a layout
            return False
        *outer, inner = result.strides
        are_rows_odd = not is_aligned(result.shape[-1], result.dtype)  # then it is slow anywhere
        starts_fit = are_rows_odd or all(is_aligned(n, result.dtype) for n in (offset, *outer))
        return same(inner, 1) and starts_fit

    def flops(self, operands: Sequence[Shape], results: Sequence[Shape]) -> int:
        return 2 * math.prod(results[0]) * operands[0][-1]

    def sample(self, operands: Sequence[Shape], results: Sequence[Shape]) -> Sample:
        batch = (2,) * (len(results[0]) - 2)
        result = (*batch, 16, 32)
        added = {None: [], "bias": [result[-1:]], "matrix": [result]}[self.adds]
        alpha = 1.0 if self.alpha == 1 else 0.5
        beta = 1.0 if self.beta == 1 else -3.0
        routine = replace(self, alpha=alpha, beta=beta)
        return routine, [(*batch, 16, 48), (*batch, 48, 32), *added], [result]


@dataclass(frozen=True)
class AttentionForward(Routine):
    """From q, k and v, the output and each row's log-sum-exp, which is float32.

    All are `[batch, head, position, feature]`. Consecutive heads of q may share one of k and v.
    """

    library = "cudnn"
    planning_seconds = 3.0
    scale: float
    causal: bool  # a query sees the keys up to its own position
    window: int | None = None  # and of those only this many

    @property
    def name(self) -> str:
        return "attention"

    def define(
        self, build: Builder, operands: Sequence[Node], results: Sequence[Strided]
    ) -> list[Node]:
        q, k, v = _grouped(build, operands)
        scores = self._scores(build, q, k)
        peak = build(P.Max, [scores], (4,))
        exps = build(P.Exp, [build(P.Sub, [scores, peak])])
        total = build(P.Sum, [exps], (4,))
        output = build(P.Matmul, [build.cast(build(P.Div, [exps, total]), v.dtype), v])
        log_sum_exp = build(P.Add, [peak, build(P.Log, [total])])
        return [build(P.Reshape, [x], r.shape) for x, r in zip((output, log_sum_exp), results)]

    def _scores(self, build: Builder, q: Node, k: Node) -> Node:
        scale = build.constant(self.scale, float32)
        scores = build(P.Mul, [_wide_product(build, q, k), scale])
        if not self.causal:
            return scores
        row, column = build(P.Iota, (), (q.shape[3], 1)), build(P.Iota, (), (k.shape[3],))
        seen = build(P.LessEqual, [column, row])
        if self.window is not None:
            end = build(P.Add, [column, build.constant(self.window, int64)])
            seen = build(P.And, [seen, build(P.Less, [row, end])])
        return build(P.Where, [seen, scores, build.constant(-math.inf, float32)])

    def copy_order(self, number: int, operand: Strided, offset: int) -> Shape | None:
        if operand.dtype is float32:  # the log-sum-exp
            is_readable = operand.meta.is_contiguous()
        else:
            *outer, inner = [s for s, n in zip(operand.strides, operand.shape) if not same(n, 1)]
            steps_fit = all(is_aligned(s, operand.dtype) and not same(s, 0) for s in outer)
            is_readable = same(inner, 1) and steps_fit
        return None if is_readable and is_aligned(offset, operand.dtype) else (0, 1, 2, 3)

    def flops(self, operands: Sequence[Shape], results: Sequence[Shape]) -> int:
        q, k, v = operands[:3]
        return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])

    def skipped_share(self, operands: Sequence[Shape]) -> float:
        if not self.causal:
            return 0.0
        rows, columns = operands[0][2], operands[1][2]
        widest = min(self.window or columns, columns, rows)
        return 1 - (widest * (widest + 1) // 2 + (rows - widest) * widest) / (rows * columns)

    def sample(self, operands: Sequence[Shape], results: Sequence[Shape]) -> Sample:
        shares_keys = operands[1][1] != operands[0][1]

        def small(shape: Shape) -> Shape:
            return 2, 1 if shares_keys and shape[1] == operands[1][1] else 2, 40, shape[3]

        routine = replace(self, scale=0.125, window=self.window and 24)
        return routine, list(map(small, operands)), list(map(small, results))


@dataclass(frozen=True)
class AttentionBackward(AttentionForward):
    """From q, k, v, the output, its gradient and the log-sum-exp, the gradients of q, k and v."""

    @property
    def name(self) -> str:
        return "attention_backward"

    def define(
        self, build: Builder, operands: Sequence[Node], results: Sequence[Strided]
    ) -> list[Node]:
        q, k, v, output, grad, log_sum_exp = _grouped(build, operands)
        weights = build(P.Exp, [build(P.Sub, [self._scores(build, q, k), log_sum_exp])])
        mean = build(P.Sum, [build(P.Mul, [build.cast(x, float32) for x in (output, grad)])], (4,))
        slopes = build(P.Mul, [weights, build(P.Sub, [_wide_product(build, grad, v), mean])])
        slopes = build.cast(build(P.Mul, [slopes, build.constant(self.scale, float32)]), q.dtype)

        def down(matrix: Node, other: Node) -> Node:
            return build(P.Sum, [build(P.Matmul, [build.transposed(matrix), other])], (2,))

        weights = build.cast(weights, q.dtype)
        gradients = build(P.Matmul, [slopes, k]), down(slopes, q), down(weights, grad)
        return [build(P.Reshape, [x], result.shape) for x, result in zip(gradients, results)]

    def flops(self, operands: Sequence[Shape], results: Sequence[Shape]) -> int:
        q, k, v = operands[:3]
        return 2 * math.prod(q[:3]) * k[2] * (3 * q[3] + 2 * v[3])


def _grouped(build: Builder, operands: Sequence[Node]) -> list[Node]:
    """Each as `[batch, head of the keys, head among those that share it, position, feature]`."""
    batch, heads = operands[1].shape[:2]
    group = operands[0].shape[1] // heads
    split = [
        build(P.Reshape, [x], (batch, heads, 1 if number in (1, 2) else group, *x.shape[2:]))
        for number, x in enumerate(operands)
    ]
    return [build(P.Expand, [x], (batch, heads, group, *x.shape[3:])) for x in split]


def _wide_product(build: Builder, a: Node, b: Node) -> Node:
    return build(P.Matmul, [build.cast(a, float32), build.transposed(build.cast(b, float32))])


@dataclass(frozen=True)
class Convolution(Routine):
    """Given two of a convolution's image, weight and output, the third, or its gradient.

    The operands are the image and the weight, the output and the weight, or the image and the output.
    """

    library = "cudnn"
    gives: Literal["output", "image", "weight"]
    # One for each spatial dimension. `before` and `after` are the padding.
    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape
    groups: int
    channels_last: bool  # the layout of all three
    # It is written in operators, which eager runs on the CPU: see `ops/convolve.py`.
    plain: Callable[[Convolution, Builder, Sequence[Node], Shape], Node] = field(repr=False)

    @property
    def name(self) -> str:
        return "convolution" if self.gives == "output" else f"convolution_{self.gives}_gradient"

    @property
    def order(self) -> Shape:
        spatial = range(2, 2 + len(self.stride))
        return (0, *spatial, 1) if self.channels_last else (0, 1, *spatial)

    def roles(self, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The image, the weight and the output."""
        (a, b), (c,) = operands, results
        return {"output": (a, b, c), "image": (c, b, a), "weight": (a, c, b)}[self.gives]

    def padding_after(self, image: Shape, weight: Shape, output: Shape) -> Shape:
        """As much as before wherever that gives the same windows, since libraries prefer it."""
        ends = []
        for dim, (before, after) in enumerate(zip(self.before, self.after)):
            span = (weight[2 + dim] - 1) * self.dilation[dim] + 1
            count = (image[2 + dim] + 2 * before - span) // self.stride[dim] + 1
            ends.append(before if same(count, output[2 + dim]) else after)
        return tuple(ends)

    def define(
        self, build: Builder, operands: Sequence[Node], results: Sequence[Strided]
    ) -> list[Node]:
        return [self.plain(self, build, operands, results[0].shape)]

    def in_numpy(self, a: Any, b: Any, shape: Shape) -> Any:
        """The result, in memory's order."""
        dtype = dtypes.by_name(a.dtype.name)
        operands = [Strided(x.shape, contiguous_strides(x.shape), dtype) for x in (a, b)]
        graph = definition(self, operands, [Strided.dense(shape, self.order, dtype)])
        return interpret(graph, [a, b], {})[0].reshape(permuted(shape, self.order))

    def copy_order(self, number: int, operand: Strided, offset: int) -> Shape | None:
        is_readable = operand.meta.lies_in_order(self.order) and is_aligned(offset, operand.dtype)
        return None if is_readable else self.order

    def flops(self, operands: Sequence[Shape], results: Sequence[Shape]) -> int:
        _, weight, output = self.roles(operands, results)
        return 2 * math.prod(output) * math.prod(weight[1:])

    def sample(self, operands: Sequence[Shape], results: Sequence[Shape]) -> Sample:
        ones, groups = (1,) * len(self.stride), min(self.groups, 2)
        stride, rank = (*ones[1:], 2), len(ones)
        routine = replace(
            self, stride=stride, before=ones, after=ones, dilation=ones, groups=groups
        )
        shapes = {
            "image": (2, 8, *[3] * (rank - 1), 6),
            "weight": (16, 8 // groups, *[3] * rank),
            "output": (2, 16, *[3] * rank),
        }
        result = shapes.pop(self.gives)
        given = list(shapes.values())
        return routine, given[::-1] if self.gives == "image" else given, [result]


def in_pytorch(
    routine: Routine, operands: Sequence[Strided], results: Sequence[Strided]
) -> tuple[str, Sequence[int], dict[str, Any]]:
    """The function of `torch_backend/library_calls.py` that runs a routine, the order in which it
    takes the operands and the results, and its keywords."""
    places = range(len(operands) + len(results))
    if isinstance(routine, AttentionForward):
        assert routine.window is None
        return f"library_{routine.name}", places, {"scale": routine.scale, "causal": routine.causal}
    if isinstance(routine, MatrixProduct):
        factors = {"alpha": routine.alpha, "beta": routine.beta}
        return "library_matmul", places, {name: x for name, x in factors.items() if x != 1}
    assert isinstance(routine, Convolution)
    after = routine.padding_after(*[x.shape for x in routine.roles(operands, results)])
    names = "gives", "groups", "stride", "before", "dilation"
    keywords = {name: getattr(routine, name) for name in names} | {"after": after}
    return "library_convolution", routine.roles(places[:2], places[2:]), keywords
