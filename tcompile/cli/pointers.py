"""Names a Triton kernel's pointers after the user's tensors, for reports.

What is built has `in0` and `out0`, so that equal kernels of different tensors are built once.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from ..runtime.plan import Launch
from .joint import Half, Joint

_POINTER = re.compile(r"\b((?:in|out)\d+)(_lanes)?\b")
_LONGEST = 32


def pointer_names(joint: Joint) -> dict[Any, dict[str, str]]:
    """For each kernel's code, what its launches' names have in common, such as "fc.weight"."""
    agreed: dict[Any, dict[str, str]] = {}
    for half in joint.halves.values():
        for launch, names in _launches(half):
            earlier = agreed.get(launch.code, names)
            agreed[launch.code] = {p: _common_end(name, earlier[p]) for p, name in names.items()}
    return agreed


def _common_end(*paths: str) -> str:
    parts = zip(*(reversed(path.split(".")) for path in paths))
    return ".".join([a for a, _ in itertools.takewhile(lambda x: x[0] == x[1], parts)][::-1])


def _launches(half: Half) -> Iterator[tuple[Launch, dict[str, str]]]:
    """Last first: before an output is written, its memory may hold something else."""
    inputs = {slot: x.operator if x.halves else x.name for slot, x in enumerate(half.inputs)}
    outputs = dict(zip(half.plan.outputs, half.output_names))
    for launch in reversed(half.plan.launches):
        if launch.kind != "triton":
            continue
        slots = {name: slot for (name, _), (slot, _) in zip(launch.code.signature, launch.buffers)}
        held = outputs | inputs
        yield launch, {name: held.get(slot, "temp") for name, slot in slots.items()}
        for slot, _ in launch.code.written(launch.buffers):
            outputs.pop(slot, None)


def renamed(source: str, names: dict[str, str]) -> str:
    taken, stems = set(re.findall(r"(\w+)_(?:ptr|lanes)\b", source)), {}
    for pointer, name in filter(lambda item: _POINTER.fullmatch(item[0]), names.items()):
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST:].lstrip("_0123456789").rstrip("_")
        if stem and not _POINTER.fullmatch(stem):
            tried = itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(2)))
            stems[pointer] = next(x for x in tried if x not in taken)
            taken.add(stems[pointer])

    def replacement(found: re.Match[str]) -> str:
        return stems[found[1]] + (found[2] or "_ptr") if found[1] in stems else found[0]

    quotes_the_user = re.compile(r"\s*# (?!(in|out)\d+: )").match
    lines = source.split("\n")
    return "\n".join(x if quotes_the_user(x) else _POINTER.sub(replacement, x) for x in lines)
