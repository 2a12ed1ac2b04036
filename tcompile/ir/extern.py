"""External nodes: launches that the compiler does not generate, such as a library's convolution.

Each carries its plain definition in primitives. That is its oracle, and its way to run anywhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from . import primitives as P
from .dtypes import DType
from .graph import Builder, Graph, Node
from .layout import CPU, Meta, Shape, inverse, memory_order, permuted, strides_in_order


class Strided(NamedTuple):
    """How an operand or a result lies in memory."""

    shape: Shape
    strides: Shape
    dtype: DType

    @staticmethod
    def dense(shape: Shape, order: Sequence[int], dtype: DType) -> Strided:
        return Strided(tuple(shape), strides_in_order(shape, order), dtype)

    @property
    def order(self) -> tuple[int, ...]:
        """Its dimensions in the order of memory, outermost first."""
        return memory_order(self.shape, [self.meta])

    @property
    def meta(self) -> Meta:
        return Meta(self.shape, self.strides, self.dtype, CPU)


Layouts = Sequence[Strided]


class Routine:
    """What an external node computes. It holds no sizes, and is hashable, with a stable `repr`."""

    library: ClassVar[str]
    # About how long the library takes to get ready for new sizes.
    planning_seconds: ClassVar[float] = 0.0

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def updates(self) -> dict[int, int]:
        """Results that may be written over an operand, each with that operand's number."""
        return {}

    def define(
        self, build: Builder, operands: Sequence[Node], results: Sequence[Strided]
    ) -> Sequence[Node]:
        """The results in plain primitives."""
        raise NotImplementedError

    def copy_order(self, number: int, operand: Strided, offset: int) -> Shape | None:
        """The order of dimensions to copy an operand to, or None if it can be read where it lies."""
        raise NotImplementedError

    def can_write(self, result: Strided, offset: int) -> bool:
        """Whether it can leave a result there, in a piece of a larger buffer, at full speed."""
        return self.copy_order(0, result, offset) is None

    def flops(self, operands: Sequence[Shape], results: Sequence[Shape]) -> int:
        raise NotImplementedError

    def skipped_share(self, operands: Sequence[Shape]) -> float:
        """The share of its FLOPs that a mask removes."""
        return 0.0

    def sample(
        self, operands: Sequence[Shape], results: Sequence[Shape]
    ) -> tuple[Routine, list[Shape], list[Shape]]:
        """A small call of the same kind, on which to try a library."""
        raise NotImplementedError


def call(
    build: Builder, routine: Routine, operands: Sequence[Node], results: Sequence[Strided]
) -> list[Node]:
    """The routine's results. Each is a view of a `Result`, which is in memory's order."""
    extern = build(P.Extern, operands, routine, tuple(results))
    return [
        build(P.Permute, [result_of(build, extern, number)], inverse(result.order))
        for number, result in enumerate(results)
    ]


def result_of(build: Builder, extern: Node, number: int) -> Node:
    result = extern.layouts[number]
    return build(P.Result, [extern], permuted(result.shape, result.order), result.dtype, number)


def defined(
    build: Builder, routine: Routine, operands: Sequence[Node], results: Sequence[Strided]
) -> list[Node]:
    """What each `Result` holds, in plain primitives."""
    values = routine.define(build, operands, results)
    return [build(P.Permute, [x], result.order) for x, result in zip(values, results)]


def definition(routine: Routine, operands: Sequence[Strided], results: Sequence[Strided]) -> Graph:
    build = Builder()
    inputs = [build.input(x.shape, x.dtype, x.strides) for x in operands]
    return Graph(inputs, defined(build, routine, inputs, results))


def stand_in(routine: Routine, operands: Layouts, results: Layouts) -> Graph:
    """The definition as a library is called: it is given the results' memory too, and fills that."""
    build = Builder()
    inputs = [build.input(x.shape, x.dtype, x.strides) for x in (*operands, *results)]
    values = routine.define(build, inputs[: len(operands)], results)
    return Graph(inputs, [], dict(enumerate(values, len(operands))))
