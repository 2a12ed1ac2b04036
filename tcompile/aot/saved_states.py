"""Which saved values a call must still hold, as backward passes run and outputs are dropped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..autograd._internal import (
    FormulaNode,
    reachable,
)
from ..autograd._internal import Node as AutogradNode
from ..ir.graph import Node, ancestors
from .region import Region


@dataclass(eq=False)
class SavedState:
    """Which saved values one call still has, after the backward passes so far."""

    available: tuple[int, ...]  # places in `Region.saved`
    released: frozenset[AutogradNode] = frozenset()  # the nodes that eager would have freed


class SavedStates:
    """The states of one region's calls. Each frees what eager would have freed by then."""

    def __init__(self, region: Region) -> None:
        self._region, self._history = region, region.history
        self.initial = SavedState(tuple(range(len(region.saved))))  # before any backward
        self._smaller: dict[tuple[SavedState, frozenset[int]], SavedState] = {}

    def _is_freed_by_backward(self, node: AutogradNode) -> bool:
        return node in self._history.eager_saves or (
            isinstance(node, FormulaNode) and bool(node.constants) and node.saves_a_number()
        )

    def after(self, saved_state: SavedState, ran: list[AutogradNode]) -> SavedState:
        """The state after a backward that ran these nodes, and freed what eager would have."""
        return self._left(
            saved_state, saved_state.released.union(filter(self._is_freed_by_backward, ran))
        )

    def without(self, saved_state: SavedState, dropped: frozenset[int]) -> SavedState:
        """The state that is left once no gradient can arrive for these outputs."""
        if (saved_state, dropped) not in self._smaller:
            left = self._left_without(saved_state, dropped)
            is_smaller = len(left.available) < len(saved_state.available)
            self._smaller[saved_state, dropped] = left if is_smaller else saved_state
        return self._smaller[saved_state, dropped]

    def _left_without(self, saved_state: SavedState, dropped: frozenset[int]) -> SavedState:
        region, history = self._region, self._history
        roots = [root for number, root in enumerate(history.roots) if number not in dropped]
        gone = history.eager_saves.keys() - reachable(roots, history.stops)
        if not gone:
            return saved_state
        tangents = {history.tangents[number]._storage.node for number in dropped}
        moved = [
            x for x in region.saving.replacements.values() if tangents.isdisjoint(ancestors([x]))
        ]
        more = [*moved, *region.stand_ins.values()]
        return self._left(saved_state, saved_state.released | gone, more)

    def _left(
        self, saved_state: SavedState, released: frozenset[AutogradNode], more: Sequence[Node] = ()
    ) -> SavedState:
        """The state that keeps only what the nodes not `released`, and the values in `more`, need."""
        at_hand = {self._region.saved[place].node: place for place in saved_state.available}
        left = [
            value
            for node, saves in self._history.eager_saves.items()
            if node not in released
            for value, _ in saves
        ]
        needed = ancestors([*left, *more], at_hand)
        alive = set(needed)
        statistics = [x for weights, x in self._region.statistics if weights in alive]
        needed = ancestors([*needed, *statistics], at_hand)
        return SavedState(tuple(at_hand[n] for n in needed if n in at_hand), released)
