"""Whether kernels for general sizes are right where a size is 1.

They were compiled with proofs that hold from 1 on, and with "is it 1?" answered no. That answer
only forgoes a short cut, except where a size of 1 means something else: to the user's code, to
`squeeze`, to an operator that may return a view, or in a division by `size - 1`. Those are tested here.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...aot.recording import Structure, decode, encode_call, tensors_in
from ...ir.sym import Symbolic, concrete
from ..sizes import Probe
from .function import Function


def serves(function: Function, general: Probe, probe: Probe, symbols: dict[str, Any]) -> bool:
    """Whether a Function is right at a probe with sizes of 1 too.

    `function` was compiled from `general`, and its symbols have these values at `probe`.
    """
    program = function.program
    if probe.form[1:] != general.form[1:] or probe.results != general.results:
        return False
    scalars = [
        n for launch in function.launches() for n in launch.scalars if isinstance(n, Symbolic)
    ]
    try:
        at_two = {name: 2 if name[0] == "s" and n == 1 else n for name, n in symbols.items()}
        vanishes = any(concrete(n, at_two) and not concrete(n, symbols) for n in scalars)
        numbers = concrete(tuple(program.symbols.numbers), symbols)
    except ArithmeticError:
        return False
    ours, our_numbers = _written_out(general.recording.structure, numbers, probe)
    theirs, their_numbers = _written_out(*probe.recording[:2], probe)
    made = program.fakes[len(general.run.parts[0].inputs) :]
    shapes = [concrete(fake._meta.shape, symbols) for fake in made]
    return (
        not vanishes
        and ours == theirs
        and all(math.isclose(a, b, rel_tol=1e-11) for a, b in zip(our_numbers, their_numbers))
        and shapes == [x._meta.shape for x in probe.run.parts[0].outputs]
    )


def _written_out(structure: Structure, row: Sequence[Any], probe: Probe) -> tuple[Any, list[Any]]:
    """As a recording with these numbers would be, in whose structure a 1 is spelled out."""
    given, numbers = iter(row), list[Any]()
    stand_ins = itertools.repeat(tensors_in(probe.args)[0])
    inputs = [(x.meta(given).shape, x[1:]) for x in structure.inputs]
    calls = []
    for call in structure.calls:
        args, kwargs = decode(call.arguments, stand_ins, given)
        calls.append(call._replace(arguments=encode_call(args, kwargs, [], numbers)))
    return (inputs, calls, structure.outputs), numbers
