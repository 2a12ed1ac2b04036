"""What users' kernels write to saved tensors, in a Function's traced backward.

While it is traced they write to copies, since the forward's fake tensors must stay as they are. Where
the caller can see the tensor, the backward's graph then writes the copy's last value into it.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence

from ..core.dispatch import write_values
from ..core.storage import Storage
from ..core.tensor import Tensor, alias, make_tensor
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
            copy = copies[x._storage] = context.copy_of(x._storage)
            copy.owner = context.stand_ins.get(x._storage, copy.node)
    for place, x in enumerate(saved):
        if x._storage in copies:
            given[place] = moved = alias(x)
            moved._storage, moved._counter = copies[x._storage], None
    return given


def stand_ins(
    context: TracingContext, sources: Sequence[Storage | None], overwritten: Container[int]
) -> dict[int, Node]:
    """A new input for each source that both halves write, by its place.

    No saved value lies there. Later calls may change it too, so a backward reads what it holds then.
    """
    changed, found = context.backward_writes or {}, {}
    for place, storage in enumerate(sources):
        if storage is not None and storage in changed and place in overwritten:
            node = context.input(context.whole(storage)._meta)._storage.node
            found[place] = context.stand_ins[storage] = node
    return found


class ChangedInput:
    """An input that a compiled call wrote to. It does not keep the input's memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor._storage)
        self._meta, self._offset = tensor._meta, tensor._offset

    def tensor(self) -> Tensor | None:
        storage = self._storage()
        return None if storage is None else make_tensor(self._meta, storage, self._offset)


class WriteThrough:
    """Passes a real backward's writes on to an input, from the copy on which the forward was rerun."""

    def __init__(self, copy: Tensor, original: Tensor) -> None:
        self._copy, self._original = alias(copy), original
        self._version_before: int | None = None
        copy._storage.add_reader(self)

    def keep_values_of(self, storage: Storage) -> None:
        """Called before the first write. Later calls may have changed the input meanwhile."""
        self._version_before = storage.version
        write_values(self._copy, self._original)
        storage.version = self._version_before

    def finish(self) -> None:
        if self._version_before is not None:
            storage = self._original._storage
            version = storage.version + self._copy._storage.version - self._version_before
            write_values(self._original, self._copy)
            storage.version = version  # a user's kernel raises none
