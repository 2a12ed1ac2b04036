"""`memory_budget`: gives up saved values, the cheapest to compute again first, until it holds.

Saving less can raise the peak, once long stretches of the forward must be repeated at one go. So
the choices form one chain, whatever the budget, and a link is kept only if its real plans peak no
higher than the link before. Past the lowest peak, the backward begins by rebuilding that link.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from ...ir.graph import Node, ancestors, size_hint
from ...ir.sym import hint
from ...ir.user import is_from_custom_op
from ...machine.costs import Costs
from ...runtime.memory import LARGE

# The shares of the default's saved bytes that the chain's links aim for.
SHARES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05, 0.02, 0)


class BudgetTooLow(ValueError):
    """No choice of saved values meets the budget."""


class SavingChoice(NamedTuple):
    """One choice of the values that a forward saves for its backward."""

    saved: list[Node]
    # The backward computes these first, from `saved`, and then uses them as if they had been saved.
    rebuilt: list[Node]


def fit_budget(
    budget: float,
    default: list[Node],
    sources: Collection[Node],
    completed: Callable[[list[Node]], list[Node]],
    nbytes: Callable[[list[Node]], int],
    peak: Callable[[SavingChoice], int],
    costs: Costs,
    is_strict: bool = True,
) -> SavingChoice:
    """The first choice of saved values along the chain that meets the budget.

    `completed` adds what must be saved beside a choice. On symbolic sizes, this adds a guard.
    """
    full = nbytes(default)
    fraction = Fraction(budget if isinstance(budget, float) else 0).limit_denominator(1 << 20)
    scale, limit = fraction.denominator, full * fraction.numerator
    limit = limit if isinstance(budget, float) else budget

    def holds(choice: SavingChoice) -> bool:
        return hint(nbytes(choice.saved) * scale) <= hint(limit)

    # `near` may peak higher than `best` by less than the allocator's rounding. It is a last resort.
    best = near = SavingChoice(default, [])
    lowest = None
    for saved in _candidates(default, sources, completed, lambda saved: hint(nbytes(saved)), costs):
        if holds(best):
            break
        lowest = peak(best) if lowest is None else lowest
        at_hand = set(saved)
        for rebuilt in [], [x for x in best.saved + best.rebuilt if x not in at_hand]:
            choice = SavingChoice(saved, rebuilt)
            own = peak(choice)
            if own <= lowest + max(lowest // 64, LARGE // 4) and not holds(near):
                near = choice
            if own <= lowest:
                best, lowest = choice, own
                break
    best = best if holds(best) else near
    if is_strict and not nbytes(best.saved) * scale <= limit:
        raise _refusal(budget, hint(nbytes(best.saved)), hint(full))
    return best


def _refusal(budget: float, least: int, full: int) -> BudgetTooLow:
    return BudgetTooLow(
        f"memory_budget={budget} cannot be met. The least that can is {least} bytes, or "
        f"{-(-1000 * least // full) / 1000} of the default. The rest are results that the backward "
        "needs, inputs that are changed in place, or values whose loss would raise the peak."
    )


def _candidates(
    default: list[Node],
    sources: Collection[Node],
    completed: Callable[[list[Node]], list[Node]],
    nbytes: Callable[[list[Node]], int],
    costs: Costs,
) -> Iterator[list[Node]]:
    """Ever smaller lists of saved values, at most one for each of `SHARES`."""
    always = {*completed([]), *filter(is_from_custom_op, default)}
    saved = dict.fromkeys(default)
    order = _cheapest_first(
        [x for x in default if x not in always and x not in sources], {*saved, *sources}, costs
    )
    left = full = last = nbytes(default)
    for share in SHARES:
        while (left > share * full or not share) and (node := next(order, None)):
            del saved[node]
            left -= size_hint(node)
        choice = completed(list(saved))
        if nbytes(choice) < last:
            last = nbytes(choice)
            yield choice


def _cheapest_first(
    values: Sequence[Node], at_hand: Collection[Node], costs: Costs
) -> Iterator[Node]:
    """The values in the order in which to give them up: the fewest seconds for each byte first.

    A value costs as much as the whole stretch that it would join up, so those that are left stay
    evenly spread.
    """
    numbers = {node: number for number, node in enumerate(values)}
    seconds = []
    neighbours = [set[int]() for _ in values]
    for number, node in enumerate(values):
        before = ancestors(node.inputs, at_hand)
        own = sum(costs.node(x) for x in before if x not in at_hand)
        seconds.append(own + costs.node(node) + costs.store_and_load(node))
        for other in (numbers[x] for x in before if x in numbers):
            neighbours[number].add(other)
            neighbours[other].add(number)
    joined: dict[int, int] = {}  # union-find: each value that is given up, to one in its stretch

    def stretches(number: int) -> set[int]:
        found = set()
        for other in neighbours[number] & joined.keys():
            while joined[other] != other:
                joined[other] = joined[joined[other]]
                other = joined[other]
            found.add(other)
        return found

    def price(number: int) -> float:
        total = seconds[number] + sum(seconds[other] for other in stretches(number))
        return total / max(size_hint(values[number]), 1)

    queue = sorted((price(number), number) for number in range(len(values)))
    while queue:
        old, number = heapq.heappop(queue)
        if price(number) > old:  # prices only rise
            heapq.heappush(queue, (price(number), number))
            continue
        for other in stretches(number):
            joined[other] = number
            seconds[number] += seconds[other]
        joined[number] = number
        yield values[number]
