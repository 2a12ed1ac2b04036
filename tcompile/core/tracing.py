"""The tracing context: fake tensors, whose primitives build a graph without in-place ops.

A fake storage holds the node of its current value, with the dimensions in memory's order. A fake
tensor reads it through its chain of views, and a write puts a new value back through that chain.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from ..ir import primitives as P
from ..ir.dtypes import int64
from ..ir.extern import Strided, call
from ..ir.graph import Builder, Graph, Node, Placement, now
from ..ir.layout import CPU, Device, Meta, Shape, inverse, make_meta, may_overlap, memory_order
from ..ir.primitives import Kind, Primitive
from ..ir.sym import SizeEnv, same_shape
from .batching import whole_meta
from .dispatch import ResultLayout, number_dtype
from .state import NeedsValue, changed_modes
from .storage import Storage
from .tensor import Tensor, ViewStep, make_tensor

OVERLAPPING_WRITE = "a write through overlapping windows may reach an element twice"


def _may_repeat(primitive: Primitive, whole: Node, view: Node) -> bool:
    return primitive is P.Window or (primitive is P.Expand and view.numel != whole.numel)


class TracingContext:
    """Owns the fake tensors and the symbols of one compilation, forward and backward."""

    def __init__(self, plans_for_gpu: bool = False) -> None:
        self.plans_for_gpu = plans_for_gpu  # wherever its tensors are, as a report does
        self.sizes = SizeEnv()
        self.build = Builder()
        self.marks: list[tuple[str, bool, int]] = []  # what begins or ends, and at which age
        # What each outermost checkpoint reads from outside, which eager keeps to run it again.
        self.given_to_checkpoints: list[set[Storage]] = []
        self._checkpoints: list[set[Storage]] = []  # for each that is running, what it has made
        # For a storage that a checkpoint has made: how to move what was saved of it there.
        self._moves: dict[Storage, list[Callable[[Storage], None]]] = {}
        self._gpu: Device | None = None  # where its graphs run, if any tensor is on one
        self._homes: WeakKeyDictionary[Storage, Device] = WeakKeyDictionary()
        self._inputs: dict[Storage, Meta] = {}
        self.user_calls = itertools.count()  # numbers them: see `ir/user.py`
        self.calls_custom_ops = False
        # Once backward passes are traced: see `aot/backward_writes.py`. Each storage has its copy.
        self.backward_writes: dict[Storage, Storage] | None = None
        # For an input that both directions write: what its memory holds when the backward starts.
        self.stand_ins: dict[Storage, Node] = {}

    def mark(self, what: str, begins: bool) -> None:
        """Note that a "checkpoint" or a "backward" begins or ends before the next node."""
        self.marks.append((what, begins, now()))

    def mark_checkpoint(self, begins: bool) -> None:
        self.mark("checkpoint", begins)
        if begins and not self._checkpoints:
            self.given_to_checkpoints.append(set())
        if begins:  # one inside another is run again with it
            self._checkpoints.append(self._checkpoints[0] if self._checkpoints else set())
        elif self._checkpoints:
            self._checkpoints.pop()
        else:  # it began before a graph break, so all so far lies inside it
            self.given_to_checkpoints = [set[Storage]().union(*self.given_to_checkpoints)]

    def note_save(self, tensor: Tensor, move: Callable[[Storage], None]) -> None:
        """Note that autograd saves a tensor, which matters if a running checkpoint has made it.

        Eager computes such a value again, so a write after the checkpoint's end cannot spoil it.
        Just before such a write, `move` is given a storage that keeps the old value.
        """
        if self._is_of_running_checkpoint(tensor._storage):
            self._moves.setdefault(tensor._storage, []).append(move)

    def _is_of_running_checkpoint(self, storage: Storage) -> bool:
        return bool(self._checkpoints) and storage in self._checkpoints[0]

    def placed(self, graph: Graph, storages: Sequence[Storage]) -> Graph:
        """Set the graph's device, and those of its first outputs, which fill these storages."""
        graph.placement = Placement(self.device, tuple(map(self.home_of, storages)))
        return graph

    def home_of(self, storage: Storage) -> Device:
        return self._homes.get(storage, CPU)

    @property
    def device(self) -> Device:
        return self._gpu or CPU

    def active(self) -> AbstractContextManager[None]:
        """A block in which primitives add nodes to this context's graph."""
        return changed_modes(
            tracer=self, tape=None, saved_hooks=None, operator=None, gpu_work=None, transforms=None
        )

    def input(self, meta: Meta) -> Tensor:
        """A fake tensor for a new input of the graph."""
        if meta.batch:
            fake = self.input(whole_meta(meta))
            fake._meta = meta
            return fake
        tensor = self._fake(meta, self.build.input(meta.shape, meta.dtype, meta.strides))
        self._inputs[tensor._storage] = meta
        return tensor

    def in_memory(self, meta: Meta, value: Node, order: Shape) -> Tensor:
        """A new tensor. `value` has its dimensions in that order, which is their order in memory."""
        return self._fake(meta, value, ((P.Permute, (inverse(order),)),))

    def whole(self, storage: Storage) -> Tensor:
        """The tensor that shows a storage's value as it is, with the strides that eager has for it."""
        value, home = storage.owner, self.home_of(storage)
        if not isinstance(value, Node):
            raise NeedsValue("an operator used a tensor that is not among its arguments")
        meta = self._inputs.get(storage) or make_meta(value.shape, None, value.dtype, home)
        return make_tensor(meta, storage)

    def overwrite(self, whole: Tensor, value: Node) -> None:
        self.write(whole, self._fake(whole._meta, value))

    def copy_of(self, storage: Storage) -> Storage:
        """A new fake storage with the same value and layout."""
        meta = self.whole(storage)._meta
        copy = self._fake(meta, storage.node)._storage
        self._inputs[copy] = meta
        return copy

    def _fake(self, meta: Meta, value: Node, steps: tuple[ViewStep, ...] = ()) -> Tensor:
        tensor = make_tensor(meta, Storage(value))
        tensor._fake_steps = steps
        if self._checkpoints:
            self._checkpoints[0].add(tensor._storage)
        if meta.device.type == "cuda":
            self._gpu, self._homes[tensor._storage] = self._gpu or meta.device, meta.device
        return tensor

    def value(self, tensor: Tensor) -> Node:
        """The node of a fake tensor's current value."""
        return self._values_along(tensor)[-1]

    def _values_along(self, tensor: Tensor) -> list[Node]:
        """The storage's value, and that after each view on the way to the tensor."""
        whole = tensor._storage.owner
        if self._checkpoints and tensor._storage not in self._checkpoints[0]:
            self.given_to_checkpoints[-1].add(tensor._storage)
        if not isinstance(whole, Node):
            raise NeedsValue("an operator used a tensor that is not among its arguments")
        values = [whole]
        for primitive, params in tensor._fake_steps:
            values.append(self.build(primitive, values[-1:], *params))
        return values

    def compute(
        self,
        primitive: Primitive,
        operands: Sequence[Any],
        params: tuple[Any, ...],
        layout: ResultLayout,
    ) -> Tensor:
        """Add a primitive that is no view to the graph, and return its fake result."""
        build, meta, order = self.build, layout.meta, layout.order
        metas = [x._meta if isinstance(x, Tensor) else None for x in operands]
        inputs = [
            self.value(x) if isinstance(x, Tensor) else build.constant(x, number_dtype(metas))
            for x in operands
        ]
        if primitive is P.Convolve:
            routine, shape = params
            result = Strided.dense(shape, routine.order, meta.dtype)
            (value,) = call(build, routine, inputs, [result])
            return self._fake(meta, build(P.Permute, [value], routine.order))
        if primitive.kind is Kind.REDUCE:  # its loops, too, follow the operand's memory
            along = memory_order(inputs[0].shape, [operands[0]._meta])
            (reduced_dims,) = params
            dims = tuple(sorted(map(along.index, reduced_dims)))
            reduced = build(primitive, [build(P.Permute, inputs, along)], dims)
            return self._fake(meta, build(P.Permute, [reduced], inverse(along)))
        if order is None:
            return self._fake(meta, build(primitive, inputs, *params))
        value = build(primitive, [self._in_order(x, order) for x in inputs], *params)
        return self.in_memory(meta, value, order)

    def _in_order(self, x: Node, order: Shape) -> Node:
        if not x.shape:
            return x
        aligned = self.build(P.Reshape, [x], (1,) * (len(order) - len(x.shape)) + x.shape)
        return self.build(P.Permute, [aligned], order)

    def write(self, destination: Tensor, source: Tensor) -> None:
        """Give the destination's storage a new node, in which its part is `source`."""
        moves = self._moves.pop(destination._storage, [])
        if not self._is_of_running_checkpoint(destination._storage):
            for move in moves:
                move(Storage(destination._storage.owner))
        value = self.build(P.Expand, [self.value(source)], destination._meta.shape)
        along, steps = self._values_along(destination), destination._fake_steps
        if any(_may_repeat(step[0], *pair) for step, pair in zip(steps, itertools.pairwise(along))):
            value = self._scattered(along[0], destination, value)
        else:
            for old, step in reversed(list(zip(along, steps))):
                value = self._put_back(old, step, value)
        destination._storage.owner = value

    def _scattered(self, old: Node, view: Tensor, part: Node) -> Node:
        """`old`, with `part` scattered into the places that the view shows.

        This is for views that can repeat elements, which have no inverse.
        """
        if may_overlap(view._meta.shape, view._meta.strides):
            raise NeedsValue(OVERLAPPING_WRITE)
        build = self.build
        places = build(P.Reshape, [build(P.Iota, (), (old.numel,))], old.shape)
        for primitive, params in view._fake_steps:
            places = build(primitive, [places], *params)
        flat = [build(P.Reshape, [x], (x.numel,)) for x in (old, part, places)]
        return build(P.Reshape, [build(P.Scatter, flat, (None,), None)], old.shape)

    def _put_back(self, old: Node, step: ViewStep, part: Node) -> Node:
        """`old`, with what the view shows of it replaced by `part`."""
        build, (primitive, params) = self.build, step
        if primitive is P.Permute:
            return build(P.Permute, [part], inverse(*params))
        if primitive is not P.Slice or same_shape(part.shape, old.shape):
            return build(P.Reshape, [part], old.shape)
        dim, start, length, stride = params
        if length == 0:
            return old
        span = (length - 1) * stride + 1
        if stride != 1:
            before, after = part.shape[:dim], part.shape[dim + 1 :]
            spread = build(P.Reshape, [part], (*before, length, 1, *after))
            spread = build(P.Expand, [spread], (*before, length, stride, *after))
            spread = build(P.Reshape, [spread], (*before, length * stride, *after))
            places = build(P.Iota, (), (span, *[1] * len(after)))
            between = build(P.Fmod, [places, build.constant(stride, int64)])
            chosen = build(P.Equal, [between, build.constant(0, int64)])
            choices = [build.narrow(spread, dim, 0, span), build.narrow(old, dim, start, span)]
            part = build(P.Where, [chosen, *choices])
        rest = old.shape[dim] - start - span
        pieces = [
            build.narrow(old, dim, 0, start),
            part,
            build.narrow(old, dim, start + span, rest),
        ]
        return build(P.Cat, [piece for piece in pieces if piece.shape[dim] != 0], dim)
