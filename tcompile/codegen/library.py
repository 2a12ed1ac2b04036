"""An external node as a launch: nothing is printed, and its operands and results are described."""

from __future__ import annotations

from ..ir.extern import Strided
from ..ir.graph import strided
from ..ir.user import UserRoutine
from ..machine.costs import extern_work
from ..runtime.plan import Launch, LibraryCall
from ..schedule.step import ExternCall


def library_launch(call: ExternCall) -> Launch:
    routine, operands = call.node.routine, []
    for x in call.node.inputs:
        layout = strided(x)
        assert layout is not None
        operands.append((Strided(x.shape, layout[0], x.dtype), layout[1]))
    offsets = tuple(start * x.dtype.itemsize for x, start in (*operands, *call.results))
    if isinstance(routine, UserRoutine):
        within, numbers = call.node.user_arguments
        scalars = tuple(routine.pointers(offsets, within)), numbers
        return Launch(routine.name, "user", routine, scalars, extern_work(call.node))
    code = LibraryCall(routine, tuple(x for x, _ in operands), tuple(x for x, _ in call.results))
    return Launch(routine.name, "library", code, offsets, extern_work(call.node))
