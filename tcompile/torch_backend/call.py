"""Running a segment's program on PyTorch's tensors, and making its results."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..aot.node import BoundRegion, BufferRef, LazyResult, buffer_of
from ..aot.program import BadValues, Program
from ..aot.recording import tensors_in
from ..capture.aliasing import written_extent_overlaps
from ..core.storage import LazyStorage, Storage
from ..core.tensor import Tensor
from ..ir.layout import CPU, Meta, Size
from .backward import Link
from .gpus import borrowing, is_capturing, random_keys
from .interpreter import GraphTape
from .lazy import address_getter, lazy_result
from .memory import hand_over
from .names import their_constant
from .relay import connect_with_relay
from .saved import SavedValues
from .tensors import TensorMaker, owner_for, replay_view

Tensors = list[torch.Tensor]
Builder = Callable[[Tensors], Any]  # from the tensors given, then the roots, then the views


class Outputs:
    """A segment's results. A program computes their `roots`, and the others are views of those.

    A tensor that shares memory with another is made a view by PyTorch itself, so that autograd
    follows a later write to either.
    """

    def __init__(self, values: list[Any], inputs: list[Tensor | None]) -> None:
        known = {id(x): place for place, x in enumerate(inputs)}
        made = list({id(x): x for x in tensors_in(values) if id(x) not in known}.values())
        tensors_over = collections.Counter([x._storage for x in made + inputs if x is not None])
        views = [x for x in made if tensors_over[x._storage] > 1 and _follows_its_base(x)]
        is_view = set(map(id, views))
        roots = [x._view.base if id(x) in is_view and x._view else x for x in made]
        self.roots = list({id(x): x for x in roots if id(x) not in known}.values())
        known |= {id(x): place for place, x in enumerate(self.roots + views, len(inputs))}
        self.views = [(known[id(x._view.base)], x._view.steps) for x in views if x._view]
        self.builders = [_builder(value, known) for value in values]


def _follows_its_base(x: Tensor) -> bool:
    """Whether its gradient is that of a plain view. A Function's output has a backward of its own."""
    view = x._view
    return view is not None and view.tracked and not (view.locked and view.locked.is_function)


def _builder(value: Any, places: dict[int, int]) -> Builder:
    if isinstance(value, Tensor):
        place = places[id(value)]
        return lambda tensors: tensors[place]
    if isinstance(value, tuple | list):
        kind: Any = torch.Size if type(value) is Size else getattr(value, "_make", type(value))
        parts = [_builder(item, places) for item in value]
        return lambda tensors: kind([part(tensors) for part in parts])
    constant = their_constant(value)
    return lambda tensors: constant


class SegmentCall:
    """Runs a segment's compiled program, for one signature of its inputs.

    It holds no tensor of the call that it was recorded in.
    """

    def __init__(
        self,
        tape: GraphTape,
        stand_ins: list[Tensor | None],
        outputs: Outputs,
        found: tuple[Program, BoundRegion] | None,
        grad_enabled: bool,
        logits: Tensor | None,
        finals: Sequence[Any],
    ) -> None:
        """`logits` is a result that others come from. No later segment reads the `finals`."""
        self._views, self._builders = outputs.views, outputs.builders
        self._grad_enabled = grad_enabled  # afterwards
        self._has_second_derivative, self._bound = tape.has_second_derivative, None
        if found is None:
            return
        program, self._bound = found
        inputs = tape.inputs
        places = {id(x): place for place, x in enumerate(stand_ins)}
        # The program's sources are picked from the tensors given, then its keys, then constants.
        drawn = collections.defaultdict(list)
        for key, device in zip(tape.keys, tape.key_devices):
            drawn[device].append(key)
        keys = [key for group in drawn.values() for key in group]
        constants = [x for x in inputs if id(x) in tape.constants]
        self._key_counts = [(device, len(group)) for device, group in drawn.items()]
        self._constants = list(map(buffer_of, constants))
        places |= {id(x): place for place, x in enumerate(keys + constants, len(stand_ins))}
        self._sources = [places[id(x)] for x in inputs]
        self._written = [self._sources[n] for n in program.written]
        self._rebased = [self._sources[n] for n in program.rebased]
        # The inputs whose versions eager raises. A write through `.data` raises none, and a write
        # to no elements does.
        self._changed = [self._sources[n] for n, times in program.versions if times]
        self._extents = [
            (place, x._meta.span_bytes(), place in self._written)
            for x, place in zip(inputs, self._sources)
            if x._meta.numel and place < len(stand_ins)
        ]
        edges, unreached = enumerate(program.region.edges), set(program.region.unreached)
        self._trained = [n for n, edge in edges if edge is not None and n not in unreached]
        self._edges = [None] * len(program.region.edges)
        self._computed = [len(stand_ins) + n - len(inputs) for n in program.computed]
        self._relay = None if logits is None else _relay(program, logits, [*inputs, *outputs.roots])

        # Each root lies within an input, or in one of the program's outputs.
        homes: dict[Storage, int] = {x._storage: places[id(x)] for x in inputs}
        owned = [outputs.roots[n - len(inputs)]._storage for n in program.owners]
        homes |= {storage: ~n for n, storage in enumerate(owned)}
        tensors_over = collections.Counter([root._storage for root in outputs.roots])
        self._roots = [(homes[x._storage], TensorMaker(x._meta, x._offset)) for x in outputs.roots]
        self._wholes = [
            TensorMaker(self._bound.meta(_whole(program, n))) if tensors_over[storage] > 1 else None
            for n, storage in enumerate(owned)
        ]
        self._owners = [len(stand_ins) + n - len(inputs) for n in program.owners]
        # A result stays lazy if it is one tensor, and goes straight to the user.
        self._lazy = {
            ~homes[x._storage]: (x._meta, x._offset)
            for x in outputs.roots
            if program.region.lazy_computations
            and tensors_over[x._storage] == 1
            and any(x is y for y in finals)
        }
        # Eager's view of a temporary gets a new history when it is written to, and its hooks then
        # miss that use. So it must be a view here too. The relay sees to that for the logits.
        self._lone_views = [
            place
            for place, x in enumerate(outputs.roots, len(stand_ins))
            if place in self._computed
            and _follows_its_base(x)
            and (x is not logits or self._relay is None)
        ]
        self._on_gpus = [(n, x.device) for n, x in enumerate(inputs) if x.device is not CPU]
        placement = program.region.graph.placement
        devices = {x.device for x in inputs}
        if placement is not None:
            devices |= {placement.device, *placement.outputs}
        self._gpus = list(devices - {CPU})

    def run(self, tensors: Tensors) -> list[Any] | None:
        """The segment's results. It appends the tensors that it makes to `tensors`.

        It gives None, with nothing done, if the program cannot take these tensors.
        """
        if self._bound is not None and not self._compute(self._bound, tensors):
            return None
        if self._views:
            with torch.enable_grad():
                tensors += [replay_view(tensors[base], steps) for base, steps in self._views]
        torch._C._set_grad_enabled(self._grad_enabled)
        return [build(tensors) for build in self._builders]

    def _compute(self, bound: BoundRegion, tensors: Tensors) -> bool:
        """Run the program, append its results to `tensors`, and join them to PyTorch's autograd graph.

        Gives False, with nothing done, if an input that it writes to overlaps another.
        """
        address_of = torch.Tensor.data_ptr if self._written else address_getter()
        held: list[BufferRef] = [(x, address_of(x), None, 0) for x in tensors]
        if self._written:
            extents = [(held[n][1], size, is_written) for n, size, is_written in self._extents]
            if written_extent_overlaps(extents):
                return False
        for device, count in self._key_counts:
            held += random_keys(device, count)
        held += self._constants
        storages = [Storage(None) for _ in self._wholes]
        sources = [held[place] for place in self._sources]
        if self._gpus:
            for number, device in self._on_gpus:
                sources[number] = owner_for(sources[number][0], device), *sources[number][1:]
        try:
            if self._gpus:
                with borrowing(self._gpus):
                    node = bound.run(sources, storages, self._edges)
                    lazy = self._hand_over(storages)
            else:
                node = bound.run(sources, storages, self._edges)
                lazy = self._hand_over(storages)
        except BaseException as error:
            changed_nothing = bound.region.checks_first or not self._written
            if isinstance(error, IndexError | RuntimeError) and changed_nothing and not self._gpus:
                raise BadValues(error) from None
            self._count_writes(tensors)
            raise
        self._count_writes(tensors)

        wholes = [
            whole and whole.over(storage.owner, storage.address())
            for whole, storage in zip(self._wholes, storages)
        ]
        for home, maker in self._roots:
            if home >= 0:
                tensors.append(maker.within(tensors[home]))
            elif ~home in lazy:
                tensors.append(lazy[~home])  # until the others are made
            elif wholes[~home] is not None:
                tensors.append(maker.within(wholes[~home]))
            else:
                tensors.append(maker.over(storages[~home].owner, storages[~home].address()))
        if node is None and not lazy:
            return True

        seen = {
            storage: tensors[place] if whole is None else whole
            for storage, place, whole in zip(storages, self._owners, wholes)
        }
        for number, result in lazy.items():
            tensors[self._owners[number]] = lazy_result(result, *self._lazy[number], seen)
        if node is None:
            return True
        inputs = [tensors[self._sources[n]] for n in self._trained]
        outputs = [tensors[place] for place in self._computed]
        outputs += [tensors[place].detach() for place in self._rebased]
        torch._C._set_grad_enabled(True)
        saved = SavedValues(node, seen)
        link = Link(node, self._trained, saved, self._gpus, self._has_second_derivative)
        if self._relay is None:
            connected = link.connect(inputs, outputs)
        else:
            connected = connect_with_relay(link, inputs, outputs, *self._relay)
        for place, output in zip(self._computed, connected):
            tensors[place] = output
        for place in self._lone_views:
            tensors[place] = tensors[place][...]
        for place, output in zip(self._rebased, connected[len(self._computed) :]):
            tensors[place].copy_(output)  # of memory onto itself, so it only gives the new history
        return True

    def _hand_over(self, storages: list[Storage]) -> dict[int, LazyResult]:
        """Moves the results into PyTorch's memory. Gives those that stay lazy, by their numbers.

        No result stays lazy inside PyTorch's CUDA graph, whose replays run no Python.
        """
        lazy = {}
        for number, storage in enumerate(storages):
            if number in self._lazy and isinstance(storage, LazyStorage) and not is_capturing():
                assert isinstance(storage.pending, LazyResult)
                lazy[number] = storage.pending
            else:
                hand_over(storage)
        return lazy

    def _count_writes(self, tensors: Tensors) -> None:
        if self._changed:
            torch.autograd.graph.increment_version([tensors[place] for place in self._changed])


def _relay(
    program: Program, logits: Tensor, tensors: list[Tensor]
) -> tuple[int, list[int], bool] | None:
    """The last arguments of `connect_with_relay`, or None if no output comes from the logits."""
    region = program.region
    number = [tensors[place] is logits for place in program.computed].index(True)
    place = len(region.edges) + number
    losses = [n for n in range(len(region.outputs)) if place in region.history.behind(n)]
    return (number, losses, _follows_its_base(logits)) if losses else None


def _whole(program: Program, number: int) -> Meta:
    """The metadata of all the memory of one of the program's outputs."""
    value, meta = program.region.storages[number].node, program.fakes[program.owners[number]]._meta
    return Meta((value.numel,), (1,), meta.dtype, meta.device)
