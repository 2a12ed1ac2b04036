"""The arguments of a printed kernel: its buffers, and its symbolic numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from ..ir.graph import Node
from ..ir.sym import Symbolic, hint, source
from ..machine.costs import Work
from ..runtime.cpu.toolchain import CFunction
from ..runtime.plan import Launch
from ..runtime.triton.function import TritonFunction
from ..schedule.kernel import Kernel
from ..schedule.tiled import Tiled

Names = Sequence[str] | None  # for a kernel's buffers. None gives in0, in1, ..., out0, ...


def rows_launch(
    node: Node,
    kind: Literal["c", "triton"],
    code: CFunction | TritonFunction,
    scalars: tuple[int, ...],
) -> Launch:
    work = Work(hint(node.inputs[0].nbytes), hint(node.nbytes))
    return Launch(node.op.name, kind, code, scalars, work)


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


def buffer_names(kernel: Kernel | Tiled, names: Names = None) -> dict[Node, str]:
    """What is built has the plain names, so that equal kernels of different tensors are one."""
    if names is not None:
        return dict(zip(kernel.buffers, names))
    read = len(kernel.buffers) - len(kernel.written)
    return {b: f"in{i}" if i < read else f"out{i - read}" for i, b in enumerate(kernel.buffers)}
