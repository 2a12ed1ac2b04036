"""For reports: a training step on fake tensors. Segments are compiled as ever, and none is run."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node, get_gradient_edge

from ..aot.backwards import Request, Variant
from ..aot.node import BoundRegion
from ..ir.sym import concrete
from .call import SegmentCall, Tensors
from .imagined import Imagined, Ledger

_hooks = torch._C._autograd._top_saved_tensors_default_hooks
# PyTorch's nodes that give the very memory that they get.
_PASS_ON = ("ViewBackward", "UnsafeViewBackward", "PermuteBackward", "AliasBackward")


@dataclass(eq=False)
class ProgramRun:
    """One call of a program, and the bytes that were in use as each of its halves began."""

    bound: BoundRegion
    names: list[str | None]  # of its inputs
    before_forward: int
    before_backward: int = 0  # without the saved values that only it holds
    backward: Variant | None = None


class _Buffer:
    """Memory that no fake tensor stands for."""

    def __init__(self, ledger: Ledger, nbytes: int) -> None:
        self.nbytes = nbytes
        ledger.count(self, nbytes)


class Rehearsal:
    """Follows one training step with no kernel run, and notes each program's call and its memory."""

    def __init__(self, mode: Imagined) -> None:
        self.mode, self.runs = mode, list[ProgramRun]()
        self.gradients: dict[Node, _Buffer] = {}  # by the node of each leaf

    def call(self, *arguments: Any) -> SegmentCall:
        made = _Rehearsed(*arguments)
        made.rehearsal = self
        return made

    def backward(self, roots: Tensors) -> None:
        """Go through the autograd graph in the engine's order, with sizes in place of gradients.

        PyTorch's own engine needs a real device, and would run the user's hooks.
        """
        ledger, waiting = self.mode.ledger, dict[Node, dict[int, _Buffer]]()
        queue: list[tuple[int, int, Node]] = []

        def send(node: Node, number: int, gradient: _Buffer) -> None:
            """A second gradient is added to the first, in place."""
            if hasattr(node, "variable"):
                self.gradients.setdefault(node, gradient)
                return
            if node not in waiting:
                heapq.heappush(queue, (-node._sequence_nr(), id(node), node))
            waiting.setdefault(node, {}).setdefault(number, gradient)

        def visit(node: Node) -> None:
            arrivals = waiting.pop(node)
            if isinstance(node, _History._backward_cls):
                gradients = node.saved.backward(arrivals)
            elif node.name().startswith(_PASS_ON):
                gradients = [arrivals[0]]
            else:
                gradients = [x and _Buffer(ledger, _size(x, n)) for x, n in node.next_functions]
            for (following, number), gradient in zip(node.next_functions, gradients):
                if following is not None and gradient is not None:
                    send(following, number, gradient)

        for root in roots:
            edge = get_gradient_edge(root)
            send(edge.node, edge.output_nr, _Buffer(ledger, root.numel() * root.element_size()))
        while queue:
            visit(heapq.heappop(queue)[2])


def _size(node: Node, number: int) -> int:
    expected = node._input_metadata[number]
    return torch.Size(expected.shape).numel() * expected.dtype.itemsize


class _Saved:
    """Holds what a compiled node would, as `saved.py` does."""

    def __init__(
        self,
        ledger: Ledger,
        run: ProgramRun,
        trained: list[int],
        visible: list[torch.UntypedStorage | None],
    ) -> None:
        """`visible` has the storage of each saved value that users can reach, and else None."""
        self._ledger, self._run, self._trained = ledger, run, trained
        kept, symbols = run.bound.region.saved, run.bound.symbols
        self._held: list[torch.UntypedStorage | _Buffer] = []
        if _hooks(True) is not None:  # as under a checkpoint that PyTorch runs
            return
        for value, storage in zip(kept, visible):
            is_shared = storage is not None and value.eager_saves_it
            nbytes = concrete(value.node.nbytes, symbols)
            self._held.append(storage if is_shared else _Buffer(ledger, nbytes))

    def backward(self, arrivals: dict[int, _Buffer]) -> list[_Buffer | None]:
        """Count the memory of the node's backward, and give a buffer or None for each gradient."""
        run, ledger = self._run, self._ledger
        region, symbols = run.bound.region, run.bound.symbols
        arrived = tuple(number in arrivals for number in range(len(region.outputs)))
        targets = tuple(place for place, edge in enumerate(region.edges) if edge is not None)
        backwards = run.bound.backwards
        request = Request(backwards.states.initial, arrived, targets)
        run.backward = variant = backwards.variant(request, symbols)
        self._held = [x for place, x in enumerate(self._held) if not region.is_private(place)]
        run.before_backward = ledger.live
        self._held = []
        given = {x._storage: arrivals.get(n) for n, x in enumerate(region.history.tangents)}
        by_place = dict(zip(targets, variant.gradients))
        gradients = [by_place[place] for place in self._trained]
        passed_on = [None if x is None else given.get(x._storage) for x in gradients]
        del given
        arrivals.clear()
        return [
            same or _Buffer(ledger, concrete(x._meta.numel, symbols) * x.dtype.itemsize)
            if x is not None
            else None
            for x, same in zip(gradients, passed_on)
        ]


class _History(torch.autograd.Function):
    """Stands for a compiled node. Only `Rehearsal.backward` goes through it."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, given: list[Any], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.saved, outputs = given
        return tuple(outputs)


class _Rehearsed(SegmentCall):
    """A segment's call that runs no kernel. It makes fake results, and counts their memory."""

    rehearsal: Rehearsal

    def _compute(self, bound: BoundRegion, tensors: Tensors) -> bool:
        """Append fake results to `tensors`, with a history that holds what the real call would save."""
        mode, region, given = self.rehearsal.mode, bound.region, len(tensors)
        sources = [tensors[place] if place < given else None for place in self._sources]
        run = ProgramRun(bound, [mode.names.get(id(x)) for x in sources], mode.ledger.live)
        self.rehearsal.runs.append(run)

        sizes = [concrete(storage.node.nbytes, bound.symbols) for storage in region.storages]
        counted = dict(enumerate(sizes))
        for computation in (x for x in region.lazy_computations if x.number in self._lazy):
            saved_anyway = {kept.node for kept in region.saved}
            needs = [
                x.node for x in computation.needs if not (x.is_source or x.node in saved_anyway)
            ]
            counted[computation.number] = sum(concrete(x.nbytes, bound.symbols) for x in needs)
        wholes = list(map(mode.memory, sizes, counted.values()))
        for home, maker in self._roots:
            tensors.append(
                maker.within(tensors[home] if home >= 0 else wholes[~home].view(maker.dtype))
            )
        if not region.outputs:
            return True

        visible = [
            None if region.is_private(n) else (sources if x.is_source else wholes)[x.place]
            for n, x in enumerate(region.saved)
        ]
        storages = [None if x is None else x.untyped_storage() for x in visible]
        saved = _Saved(mode.ledger, run, self._trained, storages)
        inputs = [tensors[self._sources[n]] for n in self._trained]
        outputs = [tensors[place] for place in self._computed]
        outputs += [tensors[place].detach() for place in self._rebased]
        torch._C._set_grad_enabled(True)
        outputs = _History.apply([saved, outputs], *inputs)
        for place, output in zip(self._computed, outputs):
            tensors[place] = output
        for place, output in zip(self._rebased, outputs[len(self._computed) :]):
            tensors[place].copy_(output)
        return True
