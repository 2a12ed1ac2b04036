"""A matmul's operands as tensor descriptors, through which the hardware copies whole blocks.

The kernel makes them itself, from plain pointers, in scratch memory that the launch gives it. So
its arguments are those of its other alternatives, and a CUDA graph updates them in the same way.
What lies outside a matrix is read as zeros, and needs no mask.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...ir.routines import is_aligned
from ...ir.sym import at_most, same
from ...machine.tiling import MatmulTile
from ...runtime.triton.function import TritonFunction
from ...schedule.kernel import Write
from ...schedule.tiled import Matrix, Tiled
from . import scalar
from .tiled import tiled_needs_int64
from .values import Values

DESCRIPTOR_BYTES = 128  # a CUtensorMap


class Blocks(NamedTuple):
    """The descriptor of a matrix, or of its transpose if it is the columns that are contiguous."""

    name: str
    is_transposed: bool

    def load(self, top: str, left: str) -> str:
        if self.is_transposed:
            return f"tl.trans({self.name}.load([{left}, {top}]))"
        return f"{self.name}.load([{top}, {left}])"


class _Operand(NamedTuple):
    """One of a matmul's operands, with the shape that its descriptor covers."""

    matrix: Matrix
    shape: tuple[int, int]

    @property
    def is_transposed(self) -> bool:
        return not same(self.matrix.strides[1], 1)

    def in_memory(self, pair: tuple[int, int]) -> tuple[int, int]:
        """A pair for the rows and the columns, put in memory's order: the outer one first."""
        return (pair[1], pair[0]) if self.is_transposed else pair

    @property
    def starts(self) -> tuple[int, int]:
        """Its offset, and the step between its lines. Both must be multiples of 16 bytes."""
        return self.matrix.start.offset, self.in_memory(self.matrix.strides)[0]


def _operands(tiled: Tiled) -> list[_Operand]:
    """The matmuls' operands: the left one that they share, and then each right one."""
    first = tiled.products[0]
    rights = [_Operand(x.right, (x.depth, tiled.column.extent)) for x in tiled.products]
    return [_Operand(first.left, (tiled.height, first.depth)), *rights]


def can_describe(tiled: Tiled) -> bool:
    """Whether the operands of the call being compiled can have tensor descriptors.

    `with_needs` has each launch check the alignment again.
    """

    def fits(operand: _Operand) -> bool:
        step, along = operand.in_memory(operand.matrix.strides)
        dtype, length = operand.matrix.buffer.dtype, operand.in_memory(operand.shape)[1]
        aligned = all(is_aligned(n, dtype) or scalar.is_aligned(n) for n in operand.starts)
        is_one_matrix = not operand.matrix.start.terms
        return same(along, 1) and at_most(length, step) and aligned and is_one_matrix

    # Such a store needs a barrier, and Triton does not pipeline a loop that has one.
    in_place = any(store.write is Write.IN_PLACE for store in tiled.stores)
    return all(map(fits, _operands(tiled))) and not in_place and not tiled_needs_int64(tiled)


def make(tiled: Tiled, values: Values, tile: MatmulTile) -> list[Blocks]:
    """Prints a descriptor for the left operand, and then one for each right one."""
    made, size = [], values.scalars
    for number, operand in enumerate(_operands(tiled)):
        name = f"right{number - 1}_blocks" if number else "left_blocks"
        block = (tile.block_k, tile.block_n) if number else (tile.block_m, tile.block_k)
        lists = (
            f"[{', '.join(map(size, operand.in_memory(pair)))}]"
            for pair in (operand.shape, operand.matrix.strides, block)
        )
        start = values.pointer(operand.matrix.buffer, operand.matrix.start, {})
        values.assign(name, f"tl.make_tensor_descriptor({start}, {', '.join(lists)})")
        made.append(Blocks(name, operand.is_transposed))
    return made


def with_needs(function: TritonFunction, tiled: Tiled, head: scalar.Head) -> TritonFunction:
    """The function, told of its scratch memory and of the arguments that must be multiples of 16."""
    operands, needed = _operands(tiled), []
    for operand in operands:
        buffer = operand.matrix.buffer
        needed.append(head.buffers[buffer])
        needed += [head.scalars(n) for n in operand.starts if not is_aligned(n, buffer.dtype)]
    scratch = DESCRIPTOR_BYTES * len(operands)
    return replace(function, scratch_bytes=scratch, needs_aligned=tuple(dict.fromkeys(needed)))
