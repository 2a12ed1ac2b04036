"""What the planner needs to know of a back end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..ir import primitives as P
from ..ir.dtypes import DType
from ..ir.graph import Builder, Node
from ..ir.layout import Shape
from ..ir.primitives import Kind, Primitive
from ..ir.sym import Symbolic, hint, source
from ..runtime.plan import Executor, Launch
from .kernel import Kernel
from .primitives import Realize

if TYPE_CHECKING:
    from .tiled import Tiled


@dataclass(frozen=True)
class ChunkSizes:
    """The least that a chunk of a loss's logits should have. Each chunk reads the weight again."""

    nbytes: int = 8 << 20
    rows: int = 96
    rows_per_depth: float = 0.5  # times the matmul's inner size


@dataclass(frozen=True)
class Target:
    kernel: Callable[[Kernel], Launch]
    templates: dict[Primitive, Callable[[Node], Launch]]  # for what is a launch of its own
    matmul: Callable[[Tiled], Launch]  # with an epilogue, or if there is no template for it
    attention: Callable[[Tiled], Launch]
    executor: Callable[[list[Launch], int], Executor]
    matmul_dtypes: tuple[DType, ...]
    parallel_rows: int  # a long reduction with fewer rows than this is done in two steps
    chunks: int  # how many chunks of rows a column reduction aims for
    widest_mixed: float = math.inf  # the most columns at which row and column reductions fuse
    logits: ChunkSizes = ChunkSizes()
    joins: Callable[[Node], bool] = lambda matmul: True  # whether it should take an epilogue
    holds_rows: bool = False  # whether attention has whole rows of scores at hand
    sharers: Callable[[], int] = lambda: 1  # the threads that attention must find work for


def strided(node: Node) -> tuple[Shape, int] | None:
    """The strides and offset of a view in the memory of `node.viewed()`, if it has any."""
    if node.op.kind is not Kind.VIEW:
        return node.strides, 0
    inner = strided(node.inputs[0])
    if inner is None or node.op is P.Flip:
        return None
    assert node.op.strides is not None
    try:
        strides, offset = node.op.strides(node.inputs[0].shape, inner[0], *node.params)
    except RuntimeError:  # a reshape that needs a copy
        return None
    return strides, inner[1] + offset


def addressable(build: Builder, x: Node) -> Node:
    """`x` with strides: a view that has none is copied, and the views of it then have some."""
    if x.op.kind is not Kind.VIEW:
        return x
    view = build(x.op, [addressable(build, x.inputs[0])], *x.params)
    return view if strided(view) is not None else build(Realize, [view])


def rows_launch(node: Node, kind: str, code: Any, scalars: tuple[Any, ...]) -> Launch:
    read, written = hint(node.inputs[0].nbytes), hint(node.nbytes)
    return Launch(node.op.name, kind, code, scalars, bytes_read=read, bytes_written=written)


class Scalars:
    """The symbolic numbers of a kernel, which become its arguments n0, n1, ..."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._names: dict[str, str] = {}

    def __call__(self, value: Any) -> str:
        if not isinstance(value, Symbolic):
            return str(value)
        if source(value) not in self._names:
            self._names[source(value)] = f"n{len(self.values)}"
            self.values.append(value)
        return self._names[source(value)]


def buffer_names(kernel: Kernel | Tiled) -> dict[Node, str]:
    read = len(kernel.buffers) - len(kernel.written)
    return {b: f"in{i}" if i < read else f"out{i - read}" for i, b in enumerate(kernel.buffers)}
