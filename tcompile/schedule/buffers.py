"""Gives each buffer of a plan its memory, which is that of a dead one wherever it can be."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Container

from ..ir import primitives as P
from ..ir.graph import Node, size_hint
from ..ir.sym import same, source
from ..runtime.memory import ALIGNMENT, LARGE
from ..runtime.plan import Address, Launch, Phase, Plan
from .kernel import Kernel, Write
from .step import Step

SMALL = 1 << 14  # temporaries up to this many bytes share one allocation


def store_in_place(
    kernel: Kernel, dying: Collection[Node], begun: Container[Node]
) -> dict[Node, Node]:
    """Let stores overwrite dying buffers, of which each point reads only the place that it writes.

    The buffers in `begun` have their memory already, as earlier steps have filled pieces of them.
    """
    reuse: dict[Node, Node] = {}
    stores = Counter(store.buffer for store in kernel.stores)
    for store in kernel.stores:
        new = store.buffer
        if store.write is not Write.PLAIN or store.per_row or stores[new] > 1:
            continue
        if size_hint(new) <= SMALL or new in begun:
            continue
        elsewhere = {load.buffer for load in kernel.loads if load.index != store.address}
        for old in kernel.buffers:
            free = old in dying and old not in stores and old not in reuse.values()
            fits = old.dtype is new.dtype and same(old.numel, new.numel)
            if free and fits and old not in elsewhere:
                store.write, store.reuses, reuse[new] = Write.IN_PLACE, old, old
                break
    return reuse


def lay_out(
    inputs: list[Node], outputs: list[Node], steps: list[Step], launches: list[Launch]
) -> Plan:
    """Make the plan: give each buffer a slot, and tell each launch its addresses.

    `launches` are the steps as they were printed.
    """
    layout, kept = _Layout(inputs), set(outputs)
    last_use = {buffer: number for number, step in enumerate(steps) for buffer in step.buffers}
    for number, (step, launch) in enumerate(zip(steps, launches)):
        buffers, reuse = step.buffers, step.reuse
        new = [b for b in dict.fromkeys(buffers) if b not in layout.addresses]
        layout.place({b: reuse.get(b) for b in new}, kept)
        launch.buffers = [layout.addresses[buffer] for buffer in buffers]
        layout.phases[-1].end = number + 1
        for buffer in dict.fromkeys(buffers):
            taken_over = buffer in reuse.values() and buffer.op is not P.Input
            if last_use[buffer] == number and buffer not in kept and not taken_over:
                layout.let_go(buffer)
    for buffer in outputs:
        if buffer not in layout.addresses:  # it has no elements
            layout.allocate(buffer)
    return layout.plan([layout.addresses[b][0] for b in outputs], launches)


class _Layout:
    """Assigns memory to buffers, launch by launch.

    A phase ends where memory must be allocated while much lies dead.
    """

    def __init__(self, inputs: list[Node]) -> None:
        self.addresses: dict[Node, Address] = {node: (slot, 0) for slot, node in enumerate(inputs)}
        self.phases = [Phase(0, 0, [], [])]
        self._shared = len(inputs)  # the first allocated slot holds all the small temporaries
        self._sizes: list[int] = [0]
        self._donors: dict[int, int] = {}
        self._gaps: dict[int, list[int]] = defaultdict(list)  # in the shared slot, by their sizes
        self._idle: dict[str, list[int]] = defaultdict(list)  # dead slots, by their sizes
        self._dead: dict[int, int] = {}  # the slots to release, inputs' too, with their bytes
        self._dead_bytes = 0

    def place(self, new: dict[Node, Node | None], kept: set[Node]) -> None:
        """One launch's new buffers, each with the one that it may overwrite."""
        fresh = []
        for buffer, old in new.items():
            nbytes = buffer.nbytes
            if old is not None and old.op is not P.Input:
                self.addresses[buffer] = self.addresses[old]
            elif buffer not in kept and isinstance(nbytes, int) and nbytes <= SMALL:
                self.addresses[buffer] = self._shared, self._gap(_aligned(nbytes))
            elif old is None and self._idle[source(nbytes)]:
                slot = self._idle[source(nbytes)].pop()
                self.addresses[buffer] = slot, 0
                self._dead_bytes -= self._dead.pop(slot)
            else:
                fresh.append(buffer)
        if fresh and self._dead_bytes >= LARGE:
            end = self._end_phase()
            self.phases.append(Phase(end, end, [], []))
        for buffer in fresh:
            slot = self.allocate(buffer)
            if (old := new[buffer]) is not None:
                self._donors[slot] = self.addresses[old][0]

    def _gap(self, nbytes: int) -> int:
        if self._gaps[nbytes]:
            return self._gaps[nbytes].pop()
        self._sizes[0] += nbytes
        return self._sizes[0] - nbytes

    def allocate(self, buffer: Node) -> int:
        slot = self._shared + len(self._sizes)
        self.addresses[buffer] = slot, 0
        self._sizes.append(buffer.nbytes)
        self.phases[-1].allocate.append(slot)
        return slot

    def let_go(self, buffer: Node) -> None:
        slot, offset = self.addresses[buffer]
        if slot == self._shared:
            self._gaps[_aligned(buffer.nbytes)].append(offset)
            return
        self._dead_bytes += size_hint(buffer) - self._dead.get(slot, 0)
        self._dead[slot] = size_hint(buffer)
        if slot > self._shared:
            self._idle[source(buffer.nbytes)].append(slot)

    def _end_phase(self) -> int:
        self.phases[-1].release = list(self._dead)
        self._dead, self._dead_bytes = {}, 0
        self._idle.clear()
        return self.phases[-1].end

    def plan(self, outputs: list[int], launches: list[Launch]) -> Plan:
        self._end_phase()
        if self._sizes[0]:
            self.phases[0].allocate.append(self._shared)
        return Plan(self._shared, self._sizes, outputs, launches, self.phases, donors=self._donors)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
