"""Whether real tensors share memory. A graph takes its inputs to be separate, so this is checked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..core.tensor import Tensor


def allocation(tensor: Tensor) -> int:
    """A number that is equal for tensors that may overlap.

    All memory that another library has seen gets 0, since it can come back wrapped in any way.
    """
    return 0 if tensor._storage.is_shared else tensor._storage.allocation()


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether their ranges of addresses meet."""
    if allocation(a) != allocation(b):
        return False
    if a._storage.owner is None:
        return True
    a_start, b_start = a._address(), b._address()
    return a_start < b_start + b._meta.span_bytes() and b_start < a_start + a._meta.span_bytes()


def written_input_overlaps(inputs: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Whether one of the `written` inputs overlaps another. Those not yet made may be None."""
    storages = [x._storage for x in inputs if x is not None]
    if len(set(storages)) == len(storages) and not any([s.is_shared for s in storages]):
        return False
    sharing = defaultdict(list)
    for x in inputs:
        if x is not None:
            sharing[allocation(x)].append(x)
    for place in written:
        x = inputs[place]
        if any(other is not x and overlap(x, other) for other in sharing[allocation(x)]):
            return True
    return False
