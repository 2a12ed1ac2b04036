"""Eager operators on a GPU. An operator's primitives are gathered, and run as one small graph.

Autograd records each primitive as it does on the CPU. Only the values wait, until the operator
ends; then those that something still refers to are computed. Sizes are the kernels' arguments.

It shares the tape's templates and symbols, but makes no `Program`. That would choose approximate
instructions, count against the recompile limit, and add an autograd node of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..aot.recording import InputSpec, Structure, Template, decode, encode, fake_inputs
from ..aot.symbols import Row, Symbols
from ..codegen.backends import plan_for_gpu, resolved
from ..core.dispatch import ResultLayout, apply
from ..core.state import state
from ..core.storage import Promise, Storage
from ..core.tensor import Operand, Tensor, make_tensor
from ..core.tracing import TracingContext
from ..core.transfer import copy_to
from ..ir import primitives as P
from ..ir.graph import Node, extract
from ..ir.layout import Device, Meta, Shape, memory_order
from ..ir.primitives import Primitive
from ..machine.options import CompileOptions
from ..machine.settings import Settings
from ..runtime.devices import gpu_of
from ..runtime.locks import COMPILING
from ..runtime.plan import Bound
from .aliasing import allocation

if TYPE_CHECKING:
    from ..runtime.plan import Executable

MOST_STEPS = 96  # an operator that loops is cut into pieces, which mostly repeat
# The parameters that are sizes or values. The others, such as dimensions, shape the graph.
_NUMBERS = {
    P.Full: (0, 2),
    P.Iota: (0,),
    P.Reshape: (0,),
    P.Expand: (0,),
    P.Slice: (1, 2),
    P.CheckIndex: (0,),
    P.Gather: (1,),
    P.TopK: (1,),
    P.Convolve: (1,),
}


class _Number(NamedTuple):
    """An operand or a parameter whose numbers have been taken out, to be the kernel's arguments."""

    template: Template


# A primitive, its operands, its parameters and its result's order. An int operand is a slot.
_Step = tuple[Primitive, tuple[int | _Number, ...], tuple[object, ...], Shape | None]
# All that shapes a graph but its inputs: the steps, the outputs' slots, the write and the settings.
_Job = tuple[tuple[_Step, ...], tuple[int, ...], tuple[int, int] | None, Settings]


class GpuWork:
    """The primitives that the running operator has asked of a GPU, until `run` submits them.

    Slot ~i is input i, and slot i is the result of step i.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.has_run = device, False
        self.inputs: dict[tuple[Storage, Meta, int], int] = {}
        self.steps: list[_Step] = []
        self.numbers: list[float] = []
        self.made: list[tuple[weakref.ref[Storage], int]] = []
        self.written: tuple[int, int] | None = None  # the destination's slot and the source's

    def slot(self, x: Tensor) -> int:
        owner = x._storage.owner
        if type(owner) is Promise:
            return owner.slots[x._meta, x._offset]
        return self.inputs.setdefault((x._storage, x._meta, x._offset), ~len(self.inputs))

    def add(
        self,
        primitive: Primitive,
        operands: Sequence[Operand],
        params: Sequence[object],
        order: Shape | None,
    ) -> int:
        """Append a step, and return its slot."""
        numbers = self.numbers
        slots = [
            self.slot(x) if isinstance(x, Tensor) else _Number(encode(x, [], numbers))
            for x in operands
        ]
        if primitive in _NUMBERS:
            params = list(params)
            for place in _NUMBERS[primitive]:
                params[place] = _Number(encode(params[place], [], numbers))
        self.steps.append((primitive, tuple(slots), tuple(params), order))
        return len(self.steps) - 1

    def note_view(
        self, primitive: Primitive, x: Tensor, params: Sequence[object], view: Tensor
    ) -> None:
        """Append a step for a view of a value that has yet to be computed."""
        promise = x._storage.owner
        assert type(promise) is Promise
        slots = promise.slots
        if (x._meta, x._offset) in slots and (view._meta, view._offset) not in slots:
            slots[view._meta, view._offset] = self.add(primitive, (x,), params, None)

    def run(self) -> None:
        """Launch the steps, and give memory to the results that something still refers to."""
        if state.gpu_work is self:
            state.gpu_work = None
        if self.has_run:
            return
        self.has_run = True
        alive = [(storage, slot) for ref, slot in self.made if (storage := ref()) is not None]
        for storage, _ in alive:
            storage.owner = None
        if not (alive or self.written or any(step[0] is P.CheckIndex for step in self.steps)):
            return
        metas = tuple([meta for _, meta, _ in self.inputs])
        job = (
            tuple(self.steps),
            tuple([slot for _, slot in alive]),
            self.written,
            state.shared.settings,
        )
        plans, key = gpu_of(self.device).plans, (job, metas, *self.numbers)
        bound = plans.get(key)
        if bound is None:
            bound = plans[key] = self._bind(plans, job)
        pointers = [x.address() + at * meta.dtype.itemsize for x, meta, at in self.inputs]
        blocks = bound.run(pointers, [x.owner for x, _, _ in self.inputs])
        for (storage, _), block in zip(alive, blocks):
            storage.owner, storage._address = block, block.address

    def _tensors(self) -> list[Tensor]:
        return [make_tensor(meta, storage, offset) for storage, meta, offset in self.inputs]

    def _bind(self, plans: dict[Any, Any], job: _Job) -> Bound:
        """A plan for the sizes at hand, from a graph that is compiled if none serves them."""
        numbers: list[float] = []
        inputs = self._tensors()
        givens = tuple([InputSpec.describe(x, numbers) for x in inputs])
        row = (*numbers, *self.numbers)
        # Tiles are chosen for the sizes at hand, so a graph serves only sizes that are alike.
        scales = tuple([(abs(n) >> 7).bit_length() // 2 for n in row if type(n) is int])
        orders = tuple([memory_order(x._meta.shape, [x._meta]) for x in inputs])
        with COMPILING:
            graphs = plans.setdefault((job, givens, orders, scales), [])
            for graph in reversed(graphs):
                if (bound := graph.bind(row)) is not None:
                    return bound
            rows = [*(graph.row for graph in graphs), row]
            graphs.append(_compile(self.device, givens, rows, job))
            return graphs[-1].bind(row)


def _replay(
    steps: Sequence[_Step], inputs: list[Tensor], numbers: Iterator[float], device: Device
) -> list[Tensor]:
    """Apply the steps to fake inputs. The result has each tensor at the index of its slot."""
    made: list[Any] = [None] * len(steps) + inputs[::-1]

    def filled(value: object) -> Any:
        return decode(value.template, iter(()), numbers) if type(value) is _Number else value

    for place, (primitive, slots, params, _) in enumerate(steps):
        operands = [made[slot] if type(slot) is int else filled(slot) for slot in slots]
        made[place] = apply(primitive, operands, *map(filled, params), device=device)
    return made


class _Compiled(NamedTuple):
    """A job's plan, for all the sizes that its guards allow."""

    row: Row  # the numbers that it was compiled for
    symbols: Symbols
    guards_hold: Callable[..., bool]
    plan: Executable

    def bind(self, row: Row) -> Bound | None:
        symbols = self.symbols.bind(row)
        if symbols is None or not self.guards_hold(**symbols):
            return None
        return self.plan.bind(symbols)


def _compile(
    device: Device, givens: tuple[InputSpec, ...], rows: list[Row], job: _Job
) -> _Compiled:
    """Trace a job's steps on fake tensors with symbolic sizes, and plan its kernels."""
    steps, outputs, written, settings = job
    context, structure = TracingContext(), Structure(givens, (), (), ())
    symbols = Symbols(context.sizes, structure, rows, True)
    numbers = iter(symbols.numbers)
    with context.active():
        state.grad_enabled = False
        inputs = fake_inputs(context, structure, numbers)
        sources: dict[Node, Shape | None] = {x._storage.node: x._meta.strides for x in inputs}
        made, writes = _replay(steps, inputs, numbers, device), {}
        storages = [made[slot]._storage for slot in outputs]
        values = [storage.node for storage in storages]
        if not (values or written):  # only its checks are wanted
            values = [x._storage.node for x, step in zip(made, steps) if step[0] is P.CheckIndex]
        if written:
            destination, source = written
            context.write(made[destination], made[source])
            writes[~destination] = made[destination]._storage.node
    graph = context.placed(extract(sources, values, writes), storages)
    plan = plan_for_gpu(graph, resolved(CompileOptions("triton"), device, settings))
    return _Compiled(rows[-1], symbols, context.sizes.checker(), plan)


def _work_for(device: Device, operands: Sequence[Operand]) -> GpuWork:
    """The pending work if it can take a step on these operands. Otherwise that is run first."""
    work = state.gpu_work
    if work is not None and not work.has_run:
        fits = work.device is device and work.written is None and len(work.steps) < MOST_STEPS
        for x in operands:
            if isinstance(x, Tensor) and type(owner := x._storage.owner) is Promise:
                fits = fits and (x._meta, x._offset) in owner.slots
        if fits:
            return work
        work.run()
    state.gpu_work = GpuWork(device)
    return state.gpu_work


def compute(
    primitive: Primitive,
    operands: Sequence[Operand],
    params: tuple[object, ...],
    layout: ResultLayout,
) -> Tensor:
    """Queue a primitive. Its result gets its memory when the running operator ends."""
    meta = layout.meta
    work = _work_for(meta.device, operands)
    slot = work.add(primitive, operands, params, layout.order)
    storage = Storage(Promise(work, {(meta, 0): slot}))
    work.made.append((weakref.ref(storage), slot))
    if state.operator is None:
        work.run()
    return make_tensor(meta, storage)


def write(destination: Tensor, source: Tensor) -> None:
    """Queue a write, as the last step. What overlaps the destination is run or copied first."""
    key = storage, _, _ = destination._storage, destination._meta, destination._offset

    def clashes(other: tuple[Storage, Meta, int]) -> bool:
        return other != key and allocation(other[0]) == allocation(storage)

    work = state.gpu_work
    if work is not None and (type(storage.owner) is Promise or any(map(clashes, work.inputs))):
        work.run()
    if clashes((source._storage, source._meta, source._offset)):
        source = copy_to(source, source.device)
    work = _work_for(destination.device, (source,))
    work.written = work.slot(destination), work.slot(source)
    if state.operator is None:
        work.run()
