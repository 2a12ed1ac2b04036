"""Tells whether anything else holds an object, so that its memory may be taken over.

This is the one place that depends on how CPython counts references.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

# `references(x) - OWN` is how many hold `x` beside the caller's own local variable. An attribute or
# an item is counted differently. No Python function may wrap this: the references that a call adds
# depend on whether Dynamo or a debugger has hooked the evaluation of frames, in any thread.
references = sys.getrefcount


def sole_places(values: Iterable[object]) -> list[int]:
    """The places in a list of the objects to which nothing else refers."""
    return [n for n, count in enumerate(map(sys.getrefcount, values)) if count == _COUNT_IN_A_LIST]


def is_spare(owners: list[Any], slot: int, address: int, nbytes: int) -> bool:
    """Whether it is a whole block from an allocator of ours, to which only `owners` refers."""
    owner = owners[slot]
    if not getattr(owner, "is_own", False) or owner.address != address or owner.nbytes != nbytes:
        return False
    return references(owner) - OWN == 1


def _count_of_a_local() -> int:
    lone = object()
    return references(lone)


OWN = _count_of_a_local()  # it differs between versions of Python
(_COUNT_IN_A_LIST,) = map(sys.getrefcount, [object()])
