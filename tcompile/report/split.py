"""A split backward in a report: its two parts as one plan, so that its memory is followed throughout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..aot.backwards import Variant
from ..aot.partition.split import Parts
from ..runtime.plan import Phase, Plan

if TYPE_CHECKING:
    from .joint import JointView

Asked = bool | Sequence[str]  # the option `split_backward`


class NoSuchWeight(ValueError):
    """The option does not fit the function."""


def weight_places(
    asked: Asked, names: Sequence[str], is_parameter: Sequence[bool], variant: Variant | None
) -> list[int]:
    """The places of the weights among the inputs of a graph, whose backward is `variant`."""
    if asked is False or variant is None:
        return []
    chosen = is_parameter if asked is True else [name in asked for name in names]
    return [place for place, flag in enumerate(chosen) if flag and place in variant.request.targets]


def check_weights(asked: Asked, joints: Sequence[JointView]) -> None:
    trained = dict.fromkeys(name for joint in joints for name in joint.trained)
    if asked is False or not any(joint.backward for joint in joints):
        return
    choices = ", ".join(trained)
    if asked is True and not any(joint.split for joint in joints):
        raise NoSuchWeight(f"split_backward finds no Parameter; name the weights, among {choices}")
    if asked is True:
        return
    for name in asked:
        if name not in trained:
            raise NoSuchWeight(f"split_backward names {name!r}; the trained tensors are {choices}")


def in_sequence(parts: Parts, first: Plan, second: Plan) -> Plan:
    """A plan with the whole graph's inputs and outputs, which runs one part and then the other."""
    start, shift = first.inputs + len(first.sizes), len(first.launches)
    slots = [*parts.reread, *first.outputs[len(parts.early) :]]  # the second's, in the new plan
    slots += range(start, start + len(second.sizes))
    phases = [
        replace(phase, release=[slot for slot in phase.release if slot not in parts.reread])
        for phase in first.phases
    ]
    for phase in second.phases:
        allocate, release = ([slots[x] for x in each] for each in (phase.allocate, phase.release))
        phases.append(Phase(phase.begin + shift, phase.end + shift, allocate, release))
    later = [
        replace(launch, buffers=[(slots[slot], offset) for slot, offset in launch.buffers])
        for launch in second.launches
    ]
    outputs = dict(zip(parts.early, first.outputs))
    outputs |= {place: slots[slot] for place, slot in zip(parts.late, second.outputs)}
    return Plan(
        first.inputs,
        first.sizes + second.sizes,
        [outputs[place] for place in sorted(outputs)],
        first.launches + later,
        phases,
        notes=first.notes + second.notes,
        donors=first.donors | {slots[a]: slots[b] for a, b in second.donors.items()},
    )
