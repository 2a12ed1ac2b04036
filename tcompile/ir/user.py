"""External nodes that run the user's own code: a Triton kernel, or a custom operator.

Such code takes addresses and strides, so it must find memory as eager has it. An operand is therefore
all of a storage, flat. What the code writes is a result, which starts as that storage's old value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from . import primitives as P
from .extern import Routine, Strided
from .graph import Node
from .layout import Device, Shape
from .sym import divide, same

ALIGNMENT = 16  # bytes. Eager's storages have it, and so kernels may count on it.


class Callee(Protocol):
    """The user's code, with all its arguments but tensors and numbers."""

    # A kernel gives the same results each time. An operator may draw random numbers, or raise.
    is_kernel: ClassVar[bool]

    @property
    def name(self) -> str: ...

    def run(self, device: Device, pointers: Sequence[int], numbers: Any) -> None:
        """Call the user's code.

        There is a pointer into the memory of `device` for each tensor, and each new result.
        """


class Start(NamedTuple):
    """What a result holds when the call begins: an operand's values, a number, or anything."""

    operand: int | None = None
    fill: Any = None


# The byte offset of each of a call's pointers, and then the callee's numbers. Any may be symbolic.
UserArguments = tuple[tuple[int, ...], tuple[Any, ...]]


@dataclass(eq=False, repr=False)
class UserRoutine(Routine):
    """One call of the user's code: no two are merged. Its node also has `UserArguments`."""

    library = "user"

    callee: Callee
    number: int  # among those of its tracing context
    places: tuple[int, ...]  # of each pointer's buffer, among the operands and then the results
    starts: tuple[Start, ...]
    with_gaps: tuple[int, ...]  # operands that are inputs of the graph as they were given, not flat

    @property
    def name(self) -> str:
        return self.callee.name

    def copy_order(self, number: int, operand: Strided, offset: int) -> Shape | None:
        if number in self.with_gaps:
            return None
        is_flat = same(operand.shape[0], 1) or same(operand.strides[0], 1)
        is_aligned = divide(offset * operand.dtype.itemsize, ALIGNMENT) is not None
        return None if is_flat and is_aligned else (0,)

    def can_write(self, result: Strided, offset: int) -> bool:
        return False

    def flops(self, operands: Sequence[Shape], results: Sequence[Shape]) -> int:
        return 0  # they are not known

    def pointers(self, buffers: Sequence[int], offsets: Sequence[int]) -> list[int]:
        return [buffers[place] + offset for place, offset in zip(self.places, offsets)]

    def __repr__(self) -> str:
        kind = "kernel" if self.callee.is_kernel else "operator"
        return f"{kind}{self.name, self.number, self.places, self.starts, self.with_gaps}"

    def __getstate__(self) -> dict[str, Any]:
        """A stored plan serves any code that is called alike, and gets that from its graph."""
        return vars(self) | {"callee": None}


def user_routine(node: Node) -> UserRoutine | None:
    if node.op is P.Extern and isinstance(node.routine, UserRoutine):
        return node.routine
    return None


def is_from_custom_op(node: Node) -> bool:
    """Whether it is an operator's result, which might be another if it were computed again."""
    routine = user_routine(node.inputs[0]) if node.op is P.Result else None
    return routine is not None and not routine.callee.is_kernel
