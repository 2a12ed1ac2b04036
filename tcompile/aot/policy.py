"""What a compiled function's options say about memory."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple


class Policy(NamedTuple):
    backend: str = "auto"  # a checked name; its costs decide what is computed again
    budget: int | float | None = None


def check_budget(budget: Any) -> None:
    if budget is None:
        return
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(
            f"memory_budget must be bytes (an int) or a fraction (a float), not {budget!r}"
        )
    if isinstance(budget, numbers.Integral):
        if budget < 0:
            raise ValueError(f"memory_budget must not be negative, and is {budget}")
    elif not 0 <= float(budget) <= 1:
        raise ValueError(
            f"a float memory_budget is a fraction from 0 to 1, not {budget}; give bytes as an int"
        )
