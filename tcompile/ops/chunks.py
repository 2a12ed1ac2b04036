"""Keeps an eager operator's temporaries small on the CPU, where no kernel fuses them away.

The operator runs on a few rows at a time. It saves only its operands, and its backward runs each
chunk again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..autograd._internal import grad
from ..autograd.function import Function
from ..core.dispatch import apply
from ..core.state import Autocast, changed_modes, state
from ..core.tensor import Tensor
from ..ir import primitives as P
from .arguments import cast

CHUNK = 1 << 19  # elements of the largest temporary
FEWEST_CHUNKS = 32  # for fewer, running twice costs more than the memory is worth


def runs_in_numpy(x: Tensor) -> bool:
    """Whether primitives on it are computed one by one, and as they stand."""
    is_plain = state.tape is None and state.tracer is None and state.lifter is None
    return is_plain and state.transforms is None and x.is_cpu


def needs_chunks(x: Tensor, elements: int) -> bool:
    """Whether to run an operator on `x` in chunks, given the size of its largest temporary."""
    return runs_in_numpy(x) and elements >= FEWEST_CHUNKS * CHUNK


def in_chunks(
    function: Callable[..., Tensor], dim: int, elements: int, cut: Sequence[Any], *whole: Any
) -> Tensor:
    """`function(*cut, *whole)`, which treats the rows along `dim` of the `cut` tensors apart.

    Its result has those rows along `dim` too, and its largest temporary has so many `elements`.
    """
    if not needs_chunks(cut[0], elements):
        return function(*cut, *whole)
    # Each chunk gives a gradient of all the whole operands, which must not be most of its work.
    most = max(CHUNK, 2 * sum(x.numel() for x in whole if x is not None))
    rows = max(most * cut[0].shape[dim] // elements, 1)
    if 4 * rows > cut[0].shape[dim]:
        return function(*cut, *whole)
    chunks = _Chunks(function, dim, rows, len(cut), state.autocast, state.operator)
    return _InChunks.apply(chunks, *cut, *whole)


class _Chunks(NamedTuple):
    function: Callable[..., Tensor]
    dim: int
    rows: int  # in each
    cut: int  # how many of the operands
    autocast: Autocast | None
    operator: str | None

    def pieces(self, x: Tensor) -> Iterator[Tensor]:
        size = x.shape[self.dim]
        for start in range(0, size, self.rows):
            yield x.narrow(self.dim, start, min(self.rows, size - start))

    def calls(self, operands: Sequence[Any]) -> Iterator[tuple[list[Any], Tensor]]:
        """Each chunk's own views of the operands, and its result."""
        for pieces in zip(*map(self.pieces, operands[: self.cut])):
            own = [*pieces, *(x if x is None else x[...] for x in operands[self.cut :])]
            with changed_modes(autocast=self.autocast, operator=self.operator):
                result = self.function(*own)
            yield own, result

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        return apply(P.Cat, pieces, self.dim % pieces[0].ndim)


class _InChunks(Function):
    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, *operands: object) -> Tensor:
        ctx.chunks = chunks
        ctx.save_for_backward(*operands)
        return chunks.joined([result for _, result in chunks.calls(operands)])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Any, ...]:
        chunks, operands, again = ctx.chunks, ctx.saved_tensors, state.grad_enabled
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found: list[Any] = [[] if place < chunks.cut else 0 for place in range(len(operands))]
        with changed_modes(grad_enabled=True):
            for (own, result), piece in zip(chunks.calls(operands), chunks.pieces(g)):
                grads = grad(result, [own[place] for place in wanted], piece, create_graph=again)
                for place, each in zip(wanted, grads):
                    found[place] += [each] if place < chunks.cut else cast(each, each.dtype.wide)
        totals: list[Tensor | None] = [None] * len(found)
        for place in wanted:
            totals[place] = chunks.joined(found[place]) if place < chunks.cut else found[place]
        return None, *totals
