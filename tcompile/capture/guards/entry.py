"""A guarded entry: it checks the snapshot, runs one program, and rebuilds the call's result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...aot.node import BoundRegion, GeneralPath
from ...aot.program import BadValues, Program
from ...core.tensor import Tensor
from ...ops.random import Generator
from ..aliasing import written_input_overlaps
from ..capture import Capture, Flushed
from ..differentiate import BackwardAssumption
from ..effects import ResultSpec
from ..errors import Unguardable
from . import allowlist
from .rebuild import Found, Rebuilder, Rebuilders
from .snapshot import Snapshot
from .source import Guard

MISS = object()  # the entry does not serve this call after all
FAILED = object()  # the program met a bad index or divisor, and has changed nothing


@dataclass(slots=True, eq=False)
class GuardedEntry:
    """Repeats an observed call without its Python. Call `guard`, and give `run` what that found."""

    guard: Guard  # it gives the program's inputs first, and in order
    descriptions: list[str]  # of each of its checks
    assumptions: list[BackwardAssumption]
    program: Program | None  # None if the call had no operators
    bound: BoundRegion | None
    general: GeneralPath | None
    input_count: int
    made_inputs: list[tuple[int, Callable[[], Tensor]]]  # constants and random keys, by place
    generators: list[Generator]  # for each of those keys
    specs: list[ResultSpec]  # of the program's outputs
    grads: list[tuple[Rebuilder, Rebuilder]]  # each tensor whose `.grad` is set, and its new one
    result: Rebuilder
    was_used: bool = False

    def run(self, found: Found) -> Any:
        """The call's result, MISS or FAILED."""
        program = self.program
        tensors = list(found[: self.input_count])
        if self.general is not None and self.general.is_needed():
            return MISS
        if (
            program is not None
            and program.written
            and written_input_overlaps(tensors, program.written)
        ):
            return MISS
        for assumption in self.assumptions:
            if assumption.obstacle(tensors):
                return MISS
        self.was_used = True
        for number, make in self.made_inputs:
            tensors[number] = make()
        count = self.input_count
        for spec in self.specs:
            tensors.append(spec.make(tensors))
        outputs = tensors[count:]
        if program is not None and self.bound is not None:
            try:
                program.run(self.bound, tensors[:count], outputs, self.general)
            except BadValues:
                for generator in self.generators:
                    generator._put_key_back()
                return FAILED
        for tensor, grad in self.grads:
            tensor(found, outputs)._grad = grad(found, outputs)
        return self.result(found, outputs)


def make_entry(
    snapshot: Snapshot, capture: Capture, flushed: Flushed, result: object
) -> GuardedEntry:
    """The entry for an observed call. Raises `Unguardable` if a later call could not repeat it."""
    if capture.reads_grads:
        snapshot.mention("grad")
    if any(vars(tensor) for tensor in flushed.outputs):
        raise Unguardable("it sets an attribute of a tensor")
    inputs, program = flushed.inputs, flushed.program
    made = {id(tensor): make for tensor, make in capture.sources.values()}
    wanted = ["None" if id(x) in made else _variable_of(x, snapshot) for x in inputs]
    if program is not None:
        for place in sorted({*program.written, *program.rebased}):
            if inputs[place]._grad_fn is not None and id(inputs[place]) not in made:
                snapshot.check_is_view(inputs[place])

    rebuilders = Rebuilders(snapshot, flushed.outputs, wanted)
    grads = [(rebuilders.of(x), rebuilders.of(x._grad)) for x, _ in capture.old_grads.values()]
    rebuild_result = rebuilders.of(result)
    on_ctx = [x for function in flushed.functions for x in function.values.values()]
    if not all(map(allowlist.is_plain, on_ctx)):
        snapshot.pin(False, "a Function's ctx holds an object")
    return GuardedEntry(
        guard=snapshot.guard(rebuilders.wanted),
        descriptions=snapshot.descriptions,
        assumptions=capture.assumptions,
        program=program,
        bound=flushed.bound,
        general=flushed.general,
        input_count=len(inputs),
        made_inputs=[(place, made[id(x)]) for place, x in enumerate(inputs) if id(x) in made],
        generators=capture.generators,
        specs=flushed.specs,
        grads=grads,
        result=rebuild_result,
    )


def _variable_of(tensor: Tensor, snapshot: Snapshot) -> str:
    variable = snapshot.variable(tensor)
    if variable is None:
        raise Unguardable("it uses a tensor that cannot be found again from its arguments")
    return variable
