"""Runs a compiled backward that has been cut in two, and holds what its second part reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..autograd._internal import Grads, changed_in_place
from ..core.storage import Storage
from ..ir.layout import CPU, make_meta
from ..ir.sym import concrete
from ..runtime.devices import copied, home_of
from ..runtime.memory import Buffer
from ..runtime.plan import Bound, Symbols, bind_plan
from .backwards import Variant

if TYPE_CHECKING:
    from .node import BufferRef


class BoundParts:
    """The two parts of a variant, with numbers in place of their symbols."""

    def __init__(self, variant: Variant, forward_copies: Sequence[int], symbols: Symbols) -> None:
        """`forward_copies` are the saved values that eager would not have saved."""
        assert variant.parts is not None
        self.parts, allocate = variant.parts, variant.region.options.allocate_result

        counts = len(self.parts.early), len(self.parts.late)
        self.first, self.second = (
            bind_plan(plan, symbols, count, allocate) if plan else None
            for plan, count in zip(variant.plans, counts)
        )
        self.metas = [
            make_meta(concrete(x.shape, symbols), concrete(x.strides, symbols), x.dtype, CPU)
            for x in self.parts.second.inputs
        ]
        # Eager lets users change these, and the gradients that arrived.
        self.changeable = [
            slot
            for slot, place in enumerate(self.parts.reread)
            if place >= len(variant.uses) or variant.uses[place] in forward_copies
        ]

    def run_first(self, sources: list[BufferRef], storages: Sequence[Storage]) -> list[BufferRef]:
        """Fill the early storages, and give what the second part reads. Empties `sources`."""
        held = [sources[place] for place in self.parts.reread]
        early = [storages[place] for place in self.parts.early]
        handed = _run(self.first, sources, early)
        return held + [(block, block.address, None, 0) for block in handed]


def _run(plan: Bound | None, sources: list[BufferRef], storages: Sequence[Storage]) -> list[Buffer]:
    """Fill the storages, and give the plan's further outputs. Each source goes after its last use."""
    owners = [held[0] for held in sources]
    pointers = [held[1] for held in sources]
    sources.clear()
    blocks = [] if plan is None else plan.run(pointers, owners)
    for storage, block in zip(storages, blocks):
        storage.owner, storage._address = block, block.address
    return blocks[len(storages) :]


class SecondPart:
    """The rest of a split backward. Call it once, for a gradient or None at each of the node's edges."""

    def __init__(
        self, bound: BoundParts, held: list[BufferRef], storages: Sequence[Storage], results: Grads
    ) -> None:
        """`results` are tensors over the late `storages`, which have no memory yet."""
        self.buffers, self._bound, self._results = held, bound, results
        self._storages = [storages[place] for place in bound.parts.late]
        for slot in bound.changeable:
            _, _, counter, _ = held[slot]
            if counter is not None:
                counter.storage.add_reader(self)

    def keep_values_of(self, storage: Storage) -> None:
        """Copy its inputs that lie in this storage, which is about to be written to.

        That happens when the next gradient is received into the same buffer.
        """
        if not self.buffers:  # it has run
            return
        for slot in self._bound.changeable:
            _, _, counter, _ = self.buffers[slot]
            if counter is not None and counter.storage is storage:
                self.copy(slot)

    def copy(self, slot: int) -> None:
        owner, address, _, _ = self.buffers[slot]
        meta, device = self._bound.metas[slot], home_of(owner)
        block = copied(device, device, address, meta.span_bytes())
        self.buffers[slot] = block, block.address, None, 0

    def changed(self, slot: int) -> RuntimeError:
        return changed_in_place(self._bound.metas[slot], "finish()")

    def __call__(self) -> Grads:
        for slot, (counter, version) in enumerate([buffer[2:] for buffer in self.buffers]):
            if counter is not None and counter.version != version:
                raise self.changed(slot)
        _run(self._bound.second, self.buffers, self._storages)
        return self._results
