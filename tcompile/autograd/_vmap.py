"""Entering and leaving a `vmap`, and what autograd must know of one.

There is one graph, whose nodes see single samples. A backward that runs inside the `vmap` keeps each
sample's gradient. One that runs after it adds up the gradients of what the samples shared.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..core.batching import Hide, Reveal, Spread, hide, levels_of, reveal
from ..core.dispatch import op
from ..core.state import state
from ..core.tensor import Tensor
from ..ir.layout import Batch, BatchDim, Level, Meta, Shape
from ._derivative import custom_node, derivative
from ._levels import (
    FIRST_EAGER_LEVEL,
    finish_transform,
    in_graphs,
    running_transforms,
    start_transform,
)
from ._node import Grads, Node, edge_of

RANDOMNESS = ("error", "different", "same")


def check_randomness(randomness: str) -> None:
    if randomness not in RANDOMNESS:
        raise RuntimeError(f"vmap: randomness must be one of {RANDOMNESS}, not {randomness!r}")


def start_vmap(size: int, randomness: str = "error") -> Level:
    level = start_transform("mapped")
    state.vmaps = {**state.vmaps, level: (size, randomness)}
    return level


def finish_vmap(level: Level) -> None:
    state.vmaps = {other: facts for other, facts in state.vmaps.items() if other != level}
    finish_transform(level)


@contextmanager
def mapping(size: int, randomness: str = "error") -> Iterator[Level]:
    level = start_vmap(size, randomness)
    try:
        yield level
    finally:
        finish_vmap(level)


def running_vmaps() -> list[tuple[Level, int, str]]:
    return [(level, *facts) for level, facts in state.vmaps.items()]


@op
def one_sample(x: Tensor, dim: int, level: Level) -> Tensor:
    """A view that stands for each of the slices along `dim`."""
    return hide(x.movedim(dim, 0) if dim else x, level)


@op
def stacked_samples(x: Tensor, level: Level, size: int, dim: int = 0) -> Tensor:
    """The inverse of `one_sample`. What the samples share is repeated."""
    whole = reveal(x, level) if level in levels_of(x) else x.expand(size, *x.shape)
    whole = whole.movedim(0, dim) if dim else whole
    if whole._view is not None and level in levels_of(whole._view.base):
        whole._view = None  # no batched tensor outlives its vmap
    return whole


def is_mapped(x: Tensor, level: Level) -> bool:
    return level in levels_of(x)


def results_of_vmap(results: Sequence[tuple[Tensor, int]], level: Level, size: int) -> list[Tensor]:
    """Stack each result along its dimension.

    Autograd forgets which results are views of which, so all but the first of those are copied.
    """
    stacks, seen = [], set()
    for x, dim in results:
        base = x if x._view is None else x._view.base
        is_shown_twice = id(base) in seen and level in levels_of(base)
        stacks.append(stacked_samples(x.clone() if is_shown_twice else x, level, size, dim))
        seen.add(id(base))
    return stacks


# Derivatives


class RevealBackward(Node):
    """The node of a view that reveals a `vmap`'s dimension. It hides that dimension in the gradient."""

    __slots__ = ("level",)

    def __init__(
        self, result: Tensor, operands: Sequence[Tensor], params: tuple[Level, int]
    ) -> None:
        super().__init__([edge_of(operands[0])], (result._meta,))
        self.level, _ = params
        if state.tracer is None and self.level < FIRST_EAGER_LEVEL:
            in_graphs[self] = self.level

    def backward(self, grads: Grads, wanted: Sequence[bool], keep: bool) -> Sequence[Tensor | None]:
        assert grads[0] is not None
        return [hide(grads[0], self.level)]


def _unhide(g: Tensor, a_shape: Shape, level: Level) -> Tensor:
    if level in running_transforms().mapped:
        raise RuntimeError(
            "vmap: a backward inside it cannot go on to the whole batch, which is outside. "
            "Differentiate by a sample, as vmap(func.grad(f)) does."
        )
    return stacked_samples(g, level, a_shape[0])


custom_node(Reveal, RevealBackward)
derivative(Hide, _unhide)
derivative(Spread, lambda g: g)


def finished_dims(grad: Tensor, target: Batch) -> list[BatchDim]:
    """The dimensions of a gradient that are summed on its way to a tensor with this batch.

    The innermost is first, so that revealing each in turn keeps their order in memory.
    """
    if not grad._meta.batch:
        return []
    kept = {*running_transforms().mapped, *[dim.level for dim in target]}
    return [dim for dim in reversed(grad._meta.batch) if dim.level not in kept]


def summed_over_samples(grad: Tensor, target: Meta) -> Tensor:
    for dim in finished_dims(grad, target.batch):
        grad = reveal(grad, dim.level).sum(0, dtype=grad.dtype.wide)
    return grad
