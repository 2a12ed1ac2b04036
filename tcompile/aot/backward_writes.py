"""What users' kernels write to saved tensors, in a Function's traced backward.

While it is traced they write to copies, since the forward's fake tensors must stay as they are. Where
the caller can see the tensor, the backward's graph then writes the copy's last value into it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..core.storage import Storage
from ..core.tensor import Tensor, alias
from ..core.tracing import TracingContext
from ..ir.graph import Node


def safe_to_write(
    context: TracingContext, saved: Sequence[Tensor], written: Container[int]
) -> list[Tensor]:
    """The saved tensors, in the copies that this backward pass has of their memory."""
    copies, given = context.backward_writes, list(saved)
    if copies is None:  # the function runs its own backward, so these are writes like any others
        return given
    for place, x in enumerate(saved):
        if place in written and x._storage not in copies:
            copies[x._storage] = context.copy_of(x._storage)
    for place, x in enumerate(saved):
        if x._storage in copies:
            given[place] = moved = alias(x)
            moved._storage, moved._counter = copies[x._storage], None
    return given


def stand_ins(
    context: TracingContext, sources: Sequence[Storage | None], overwritten: Container[int]
) -> dict[int, Node]:
    """A new input for each source that both halves write, by its place. No saved value lies there."""
    changed = context.backward_writes or {}
    return {
        place: context.input(context.whole(storage)._meta)._storage.owner
        for place, storage in enumerate(sources)
        if storage is not None and storage in changed and place in overwritten
    }
