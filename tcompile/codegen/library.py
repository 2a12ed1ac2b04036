"""An external node as a launch: nothing is printed, and its operands are described."""

from __future__ import annotations

from ..ir.extern import Strided
from ..ir.graph import Node, strided
from ..machine.costs import extern_work
from ..runtime.plan import Launch, LibraryCall


def library_launch(node: Node) -> Launch:
    routine, results = node.params
    operands, offsets = [], []
    for x in node.inputs:
        layout = strided(x)
        assert layout is not None
        operands.append(Strided(x.shape, layout[0], x.dtype))
        offsets.append(layout[1] * x.dtype.itemsize)
    code = LibraryCall(routine, tuple(operands), results)
    return Launch(routine.name, "library", code, (*offsets, *[0] * len(results)), extern_work(node))
