"""A forward and its backward as one graph, which the passes that decide what is saved work on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ...ir.graph import Node, ancestors
from ...ir.layout import Shape


@dataclass
class JointGraph:
    """A forward and its backward as one graph, with the limits on what the cut may save.

    The forward computes `results` from `sources`. The backward computes `gradients` from the
    forward's values and from `tangents`, which are the gradients that arrive for its outputs.
    """

    sources: dict[Node, Shape | None]  # with their strides
    overwritten: Collection[Node]  # the sources that the forward changes in place
    results: Sequence[Node]
    forward: Sequence[Node]  # all that the forward may compute, oldest first
    gradients: Sequence[Node]
    tangents: Sequence[Node]
    backward_start: int  # the age at which the backward begins
    never_saved: set[Node] = field(default_factory=set)
    kept_anyway: Collection[Node] = ()  # saved whatever the cut is
    never_repeated: set[Node] = field(default_factory=set)  # not computed again in the backward
    copied: Collection[Node] = ()  # sources and results that can be saved only as copies

    def wanted(self) -> list[Node]:
        """The forward's values that the backward itself reads."""
        in_forward = set(self.forward)
        return [node for node in ancestors(self.gradients, in_forward) if node in in_forward]
