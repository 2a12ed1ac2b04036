"""Names a Triton kernel's pointers after the user's tensors, for reports.

What is built has `in0` and `out0`, so that equal kernels of different tensors are built once.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from ..runtime.plan import Launch
from ..runtime.triton.function import TritonFunction
from ..runtime.triton.toolchain import Binary
from .joint import Half, JointView

_LONGEST = 32


def pointer_names(joint: JointView) -> dict[TritonFunction, dict[str, str]]:
    """For each kernel's code, what its launches' names have in common, such as "fc.weight"."""
    agreed: dict[TritonFunction, dict[str, str]] = {}
    for half in joint.halves.values():
        for launch, names in _launches(half):
            code = launch.code_as(TritonFunction)
            earlier = agreed.get(code, names)
            agreed[code] = {p: _common_end(name, earlier[p]) for p, name in names.items()}
    return agreed


def _common_end(*paths: str) -> str:
    parts = zip(*(reversed(path.split(".")) for path in paths))
    return ".".join([a for a, _ in itertools.takewhile(lambda x: x[0] == x[1], parts)][::-1])


def _launches(half: Half) -> Iterator[tuple[Launch, dict[str, str]]]:
    """Each Triton launch, with a name for each of its pointers.

    Last first: before an output is written, its memory may hold something else.
    """
    inputs = {slot: x.operator if x.halves else x.name for slot, x in enumerate(half.inputs)}
    outputs = dict(zip(half.plan.outputs, half.output_names))
    for launch in reversed(half.plan.launches):
        if not isinstance(launch.code, TritonFunction):
            continue
        slots = {name: slot for (name, _), (slot, _) in zip(launch.code.signature, launch.buffers)}
        held = outputs | inputs
        yield launch, {name: held.get(slot, "temp") for name, slot in slots.items()}
        for place in launch.written:
            outputs.pop(launch.buffers[place][0], None)


def pointer_arguments(names: dict[str, str]) -> list[str]:
    pointers: list[str] = []
    for plain, name in names.items():
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST:].lstrip("_0123456789").rstrip("_")
        tried = (f"{stem}{n}_ptr" for n in itertools.chain([""], itertools.count(2)))
        is_telling = stem and not re.fullmatch(r"(in|out)\d+", stem)
        pointers.append(next(x for x in tried if x not in pointers) if is_telling else plain)
    return pointers


def named_source(launch: Launch, binary: Binary | None, names: dict[str, str]) -> str:
    """The alternative that was built, or else the first, printed with these names for its pointers."""
    assert launch.reprint is not None
    code = launch.code_as(TritonFunction)
    sources = [each.source for each in (code, *code.alternatives)]
    named = launch.reprint(pointer_arguments(names)).code_as(TritonFunction)
    chosen = 0 if binary is None else sources.index(binary.function.source)
    return (named, *named.alternatives)[chosen].source
