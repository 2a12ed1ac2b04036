"""Which memory eager keeps for a backward. A user may change any other before the backward runs."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ..autograd._internal import Edge, reachable
from ..autograd._internal import Node as AutogradNode
from ..core.storage import Storage, Versioned
from ..core.tracing import TracingContext
from ..ir.graph import Node, ancestors
from .partition.checkpoints import spans

Saves = Mapping[AutogradNode, Sequence[tuple[Node, Versioned]]]


class EagerKeeping:
    """Tells which storages eager saves, and for which outputs' gradients.

    A set of outputs is an int here, with a bit for each.
    """

    def __init__(
        self, context: TracingContext, roots: Sequence[Edge], stops: Collection[Edge], saves: Saves
    ) -> None:
        self._saves = saves
        self._reaching: dict[AutogradNode, int] = defaultdict(int)  # the outputs that lead to it
        for number, (node, _) in enumerate(roots):
            self._reaching[node] |= 1 << number
        for node in sorted(reachable(roots, stops), key=lambda node: -node.sequence):
            for edge in node.edges:
                if edge is not None and edge not in stops:
                    self._reaching[edge[0]] |= self._reaching[node]

        # For which outputs each storage is kept. A node inside a checkpoint keeps what that was
        # given, and gets its own values from a second run.
        self.kept_for: dict[Versioned, int] = defaultdict(int)
        bounds = [n for span in spans(context.marks, "checkpoint in autograd") for n in span]
        for node, saved in saves.items():
            stretch = bisect.bisect(bounds, node.sequence)
            kept = (
                context.given_to_checkpoints[stretch // 2]
                if stretch % 2
                else [storage for _, storage in saved]
            )
            for storage in kept:
                self.kept_for[storage] |= self._reaching[node]

    def read_for(self, at_hand: Collection[Node]) -> dict[Node, int]:
        """For which outputs a backward may read each value, if it starts from those `at_hand`."""
        found: dict[Node, int] = defaultdict(int)
        for node, saved in self._saves.items():
            for value, _ in saved:
                found[value] |= self._reaching[node]
        for value in reversed(ancestors(list(found), at_hand)):
            if value not in at_hand:
                for operand in value.inputs:
                    found[operand] |= found[value]
        return found

    def covers(self, storage: Storage | None, outputs: int) -> bool:
        """Whether eager keeps the storage, and does so for each of these outputs."""
        kept_for = 0 if storage is None else self.kept_for.get(storage, 0)
        return kept_for != 0 and outputs & ~kept_for == 0
