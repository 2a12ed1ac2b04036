"""Whether real tensors share memory. A graph takes its inputs to be separate, so this is checked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..core.storage import Storage
from ..core.tensor import Tensor

Extent = tuple[int, int, bool]  # an address, a number of bytes, and whether they are written


def allocation(storage: Storage) -> int:
    """A number that is equal for storages that may overlap.

    All memory that another library has seen gets 0, since it can come back wrapped in any way.
    """
    return 0 if storage.is_shared else storage.allocation()


def written_extent_overlaps(extents: Iterable[Extent]) -> bool:
    """Whether a range of addresses that is written meets any other."""
    reach = reach_of_written = 0
    for start, size, is_written in sorted(extents):
        if start < (reach if is_written else reach_of_written):
            return True
        reach = max(reach, start + size)
        if is_written:
            reach_of_written = start + size
    return False


def _extent(x: Tensor, is_written: bool) -> Extent:
    if x._storage.owner is None:  # it has no memory yet, so it may lie anywhere in its allocation
        return 0, 1 << 64, is_written
    return x._address(), x._meta.span_bytes(), is_written


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether their ranges of addresses meet."""
    if allocation(a._storage) != allocation(b._storage):
        return False
    return written_extent_overlaps([_extent(a, True), _extent(b, True)])


def written_input_overlaps(inputs: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Whether one of the `written` inputs overlaps another. Those not yet made may be None."""
    storages = [x._storage for x in inputs if x is not None]
    if len(set(storages)) == len(storages) and not any([s.is_shared for s in storages]):
        return False
    changed = {id(inputs[place]) for place in written}
    sharing: dict[int, dict[int, Tensor]] = defaultdict(dict)  # a tensor may be given twice
    for x in inputs:
        if x is not None:
            sharing[allocation(x._storage)][id(x)] = x
    return any(
        written_extent_overlaps([_extent(x, key in changed) for key, x in group.items()])
        for group in sharing.values()
        if len(group) > 1 and not changed.isdisjoint(group)
    )
