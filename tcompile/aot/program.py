"""A program: a recording traced on fake tensors and compiled, for all the sizes that its guards allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..autograd._internal import (
    Edge,
    Grads,
    check_history_may_change,
    edge_of,
    enable_grad,
    forbid_watching,
    overwritten,
    rebase,
    run_backward,
)
from ..codegen.backends import resolved
from ..core.dispatch import count_write, mark_up_to_date
from ..core.state import changed_modes, state
from ..core.tensor import Tensor, alias, counter_of
from ..core.tracing import TracingContext
from ..ir.graph import Node, ancestors
from ..ir.layout import CPU, Shape
from ..ir.sym import SymInt, concrete
from ..machine.options import CompileOptions
from ..runtime.counters import counts
from .backward_writes import ChangedInput, WriteThrough
from .backwards import Backwards
from .node import BoundRegion, BufferRef, CompiledNode, GeneralPath, buffer_of
from .recording import (
    InSlot,
    Recording,
    Replay,
    Structure,
    count_numbers,
    fake_inputs,
    make_view_of_its_part,
    replay_on,
)
from .region import Boundary, Region
from .symbols import Advice, Row, Symbols


class BadValues(Exception):
    """A graph met a bad index or divisor before it changed anything, so eager can take the call over."""

    def __init__(self, error: Exception) -> None:
        self.error = error  # the one that eager raises


class _Trace(NamedTuple):
    """What replaying a recording on fake tensors has left."""

    context: TracingContext
    symbols: Symbols
    sources: dict[Node, Shape | None]  # each input's value before any write, with its strides
    fakes: list[Tensor]  # the inputs, and then the outputs
    edges_before: list[Edge | None]  # of each input, before any in-place op
    edges_after: list[Edge | None]  # of each fake
    base_edges: dict[int, Edge | None]  # for each input that is a view and is written to


def compile_program(
    recording: Recording,
    rows: Sequence[Row],
    all_sizes: bool,
    options: CompileOptions,
    has_functions: bool,
    advice: Advice | None = None,
) -> Program:
    """Trace a recording, choose what its backward is given, and build its forward's kernels.

    Numbers that differ between `rows` become symbols, and with `all_sizes` every size does.
    """
    trace = _trace(recording, rows, all_sizes, options, advice)
    options = resolved(options, trace.context.device, state.shared.settings)
    program = Program(recording, trace, options)
    program.region.partition(keep_sources=has_functions)
    program.region.compile()
    program.guards_hold = trace.context.sizes.checker()
    return program


def _trace(
    recording: Recording,
    rows: Sequence[Row],
    all_sizes: bool,
    options: CompileOptions,
    advice: Advice | None,
) -> _Trace:
    """Choose the recording's symbols, and replay it on fake tensors, which builds its graph."""
    structure = recording.structure
    context = TracingContext(plans_for_gpu=options.target not in (None, "cpu"))
    if options.serves_ones:
        context.sizes.smallest, context.sizes.one_is_ordinary = 1, SymInt.is_product
    symbols = Symbols(context.sizes, structure, rows, all_sizes, advice)
    numbers = iter(symbols.numbers)
    with context.active():
        state.grad_enabled = True
        inputs = fake_inputs(context, structure, numbers)
        sources: dict[Node, Shape | None] = {x._storage.node: x._meta.strides for x in inputs}
        edges_before = [edge_of(fake) for fake in inputs]
        base_edges = {i: edge_of(fake._view.base) for i, fake in enumerate(inputs) if fake._view}
        in_slot = Replay(inputs, numbers, recording.origins).run(structure.calls)
        fakes = inputs + [in_slot(slot) for slot in structure.outputs]
        edges_after = [edge_of(fake) if _has_sound_history(fake) else None for fake in fakes]
    if len(rows) > 1 or context.sizes.values:
        nodes = ancestors([fake._storage.node for fake in fakes])
        symbols.review(nodes, _among_floats(structure, in_slot))
    return _Trace(context, symbols, sources, fakes, edges_before, edges_after, base_edges)


class Program:
    """A region, and how a call's tensors get their values and histories from it.

    `compile_program` makes one. Its places count through a call's inputs, and then its outputs.
    """

    guards_hold: Callable[..., bool]  # of the symbols' values

    def __init__(self, recording: Recording, trace: _Trace, options: CompileOptions) -> None:
        self._recording = recording
        self.context, self.symbols, self.fakes = trace.context, trace.symbols, trace.fakes
        fakes, before, after = trace.fakes, trace.edges_before, trace.edges_after
        inputs, outputs = fakes[: len(before)], range(len(before), len(fakes))

        # The inputs that get new values, and those of them that are views with a history.
        self.written = [
            i for i, node in enumerate(trace.sources) if inputs[i]._storage.node is not node
        ]
        self.written_views = list(trace.base_edges)
        # A write through `.data` changes an input, but not its version.
        versions = [fake._storage.version for fake in inputs]
        changed = {*self.written, *(i for i, version in enumerate(versions) if version)}
        self.versions = [(i, versions[i]) for i in sorted(changed)]
        # The inputs that get a new history.
        self.rebased = [
            i
            for i, edge in enumerate(before)
            if after[i] not in (edge, trace.base_edges.get(i, edge))
        ]

        # The outputs that require grad, without a history and with one.
        self.leaves = [i for i in outputs if after[i] and fakes[i]._grad_fn is None]
        self.computed = [i for i in outputs if after[i] and fakes[i]._grad_fn is not None]
        # Those whose history is up to date, if they are views.
        self.views = [i for i in outputs if _has_sound_history(fakes[i])]
        # One output for each storage that the call fills.
        owners = {fakes[i]._storage: i for i in outputs}
        for fake in inputs:
            owners.pop(fake._storage, None)
        self.owners = list(owners.values())

        boundary = Boundary(
            sources=trace.sources,
            source_storages=[fake._storage for fake in inputs],
            storages=list(owners),
            writes={i: inputs[i]._storage.node for i in self.written},
            edges=[*before, *(after[i] for i in self.leaves), *trace.base_edges.values()],
            outputs=[fakes[i] for i in self.computed + self.rebased],
        )
        self.region = Region(trace.context, options, boundary)

    @cached_property
    def _backwards(self) -> Backwards:
        return Backwards(self.region)

    def bind(self, row: Row) -> BoundRegion | None:
        """The region for a call with these numbers, or None if they are not for this program."""
        symbols = self.symbols.bind(row)
        if symbols is None or not self.guards_hold(**symbols):
            return None
        return BoundRegion(self._backwards, symbols)

    def run(
        self,
        bound: BoundRegion,
        inputs: list[Tensor],
        outputs: list[Tensor],
        general: GeneralPath | None = None,
        substitutes: dict[int, BufferRef] | None = None,
    ) -> None:
        """Give the outputs, which are made but empty, their values and histories.

        `substitutes` has memory to read in place of some inputs' own.
        """
        tensors = inputs + outputs
        for place in self.rebased:
            check_history_may_change(inputs[place])
        edges = []
        if bound.metas:
            edges = list(map(edge_of, inputs + [tensors[place] for place in self.leaves]))
            for place in self.region.unreached:
                edges[place] = None
        if self.written_views:
            with enable_grad():
                edges += [edge_of(overwritten(inputs[place])) for place in self.written_views]
        for place, times in self.versions:  # only now, since that gives a view a new edge
            count_write(inputs[place], times)
        sources = list(map(buffer_of, inputs))
        if substitutes:
            for place, substitute in substitutes.items():
                sources[place] = substitute
        try:
            node = bound.run(sources, [tensors[place]._storage for place in self.owners], edges)
        except (IndexError, RuntimeError):
            if self.context.device is not CPU:  # it has its details, and may be an earlier call's
                raise
            found = self._eager_error(bound, inputs)
            if found is None:
                raise
            if self.written and not self.region.checks_first:
                raise found from None
            for place, times in self.versions:
                counter_of(inputs[place]).version -= times
            raise BadValues(found) from None
        if node is not None:
            if general is not None and self.region.keeps_sources:
                changed = {place: ChangedInput(inputs[place]) for place in self.written}
                node.general = GeneralPath(general.is_needed, partial(general.run, changed))
            for number, place in enumerate(self.computed):
                tensor = tensors[place]
                number = node.output_number(number) if self.region.watches_outputs else number
                tensor._grad_fn, tensor._output_nr, tensor._requires_grad = node, number, True
            for number, place in enumerate(self.rebased, len(self.computed)):
                rebase(inputs[place], (node, number))
                if inputs[place]._view is not None and number in self.region.history.inner:
                    forbid_watching(inputs[place])
        for place in self.views:
            if tensors[place]._view is not None:
                mark_up_to_date(tensors[place])

    def _eager_error(self, bound: BoundRegion, inputs: list[Tensor]) -> Exception | None:
        """Run the call eagerly, on copies, to get eager's error. A kernel knows only that it failed."""
        numbers = concrete(tuple(self.symbols.numbers), bound.symbols)
        with suppress(MemoryError), changed_modes(saved_hooks=None), enable_grad():
            copies = list(map(alias, inputs))
            for copy, x in zip(copies, inputs):
                copy._requires_grad = x._is_tracked
            for place in self.written:
                copies[place] = copies[place].clone()
            try:
                replay_on(self._recording._replace(numbers=numbers), copies)
            except (IndexError, RuntimeError) as found:
                return found
        return None

    def general_path(self, recording: Recording, is_needed: Callable[[], bool]) -> GeneralPath:
        return GeneralPath(is_needed, partial(self._differentiate_eagerly, recording))

    def _differentiate_eagerly(
        self,
        recording: Recording,
        changed: dict[int, ChangedInput],
        node: CompiledNode,
        grads: Grads,
        targets: tuple[int, ...],
        complete: tuple[int, ...],
    ) -> Grads:
        """Do the forward again as an ordinary autograd graph, with the users' own backwards."""
        structure, create_graph = recording.structure, state.grad_enabled
        counts["fallbacks"] += len(structure.calls)
        places = {saved.node: place for place, saved in enumerate(self.region.saved)}
        inputs = [node.tensor(places[source]) for source in self.region.sources]
        for place, edge in enumerate(node.edges[: len(inputs)]):
            x = inputs[place] = inputs[place].clone() if place in self.written else inputs[place]
            if edge is not None:
                (x._grad_fn, x._output_nr), x._requires_grad = edge, True
        parts: Any = node.edges[len(inputs) + len(self.leaves) :]
        for place, part in zip(self.written_views, parts):
            make_view_of_its_part(inputs[place], part)
        in_slot = replay_on(recording, inputs)
        tensors = inputs + [in_slot(slot) for slot in structure.outputs]
        roots: list[Any] = [edge_of(tensors[place]) for place in self.computed + self.rebased]
        edges: list[Any] = [*node.edges[: len(inputs)], *[edge_of(tensors[i]) for i in self.leaves]]
        edges += parts
        originals = {place: given.tensor() for place, given in changed.items()}
        copies = [WriteThrough(inputs[n], x) for n, x in originals.items() if x is not None]
        results = run_backward(
            [root for root, grad in zip(roots, grads) if grad is not None],
            [grad for grad in grads if grad is not None],
            [(edges + roots)[place] for place in targets],
            accumulate_grad=False,
            keep_graph=True,
            create_graph=create_graph,
            barriers={*edges, *(roots[number] for number in complete)},
        )
        for copy in copies:
            copy.finish()
        return results


def _among_floats(structure: Structure, in_slot: InSlot) -> set[int]:
    """The places in a row of the numbers that operators get beside floating tensors alone."""
    place = sum(count_numbers(given.layout) for given in structure.inputs)
    found = set[int]()
    for call in structure.calls:
        start, place = place, place + count_numbers(call.arguments)
        if call.slots and all(in_slot(slot).is_floating_point() for slot in call.slots):
            found.update(range(start, place))
    return found


def _has_sound_history(fake: Tensor) -> bool:
    """Whether its edge can be taken. That of a locked view of a changed base raises an error."""
    view = fake._view
    return view is None or not view.locked or view.history is view.base._grad_fn
