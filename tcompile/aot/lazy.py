"""For `lazy_outputs`: takes large results out of a forward, and computes one when it is read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..codegen.backends import compile_graph
from ..core.storage import Storage
from ..core.tracing import TracingContext
from ..ir import primitives as P
from ..ir.graph import Node, can_fuse, extract, size_hint
from ..ir.layout import Shape
from ..ir.primitives import Kind
from ..machine.options import CompileOptions
from ..passes.shortcuts import Shortcuts
from ..runtime.locks import COMPILING
from ..runtime.plan import Bound, Executable, Symbols, bind_plan

LEAST_BYTES = 1 << 20  # for a smaller result, waiting costs more than computing it


class Need(NamedTuple):
    """A value that a result is computed from. The forward has it among its sources or its outputs."""

    node: Node
    strides: Shape | None
    is_source: bool
    place: int


class LazyComputation:
    """How to compute one lazy result from what the forward kept. It is compiled on first read."""

    def __init__(
        self,
        context: TracingContext,
        options: CompileOptions,
        number: int,
        storage: Storage,
        needs: list[Need],
        shortcuts: Shortcuts,
    ) -> None:
        self.number, self.needs = number, needs  # its number among the forward's outputs
        self._context, self._options = context, options
        self._storage, self._shortcuts = storage, shortcuts
        self._plans: list[tuple[Callable[..., bool], Executable]] = []  # each after its guards

    def bind(self, symbols: Symbols) -> Bound:
        """The plan for these symbols' values, compiled now if no earlier one's guards hold."""
        with COMPILING:
            plan = next((plan for holds, plan in self._plans if holds(**symbols)), None)
            plan = plan or self._compile(symbols)
            return bind_plan(plan, symbols, 1, self._options.allocate_result)

    def _compile(self, symbols: Symbols) -> Executable:
        context = self._context
        leaves = {need.node: need.strides for need in self.needs}
        with context.sizes.resumed(list(symbols.values())):
            graph = extract(leaves, [self._storage.node], shortcuts=self._shortcuts)
            plan = compile_graph(context.placed(graph, [self._storage]), self._options)
            self._plans.append((context.sizes.checker(), plan))
        return plan


def defer_results(
    context: TracingContext,
    options: CompileOptions,
    sources: Mapping[Node, Shape | None],
    overwritten: Collection[Node],
    storages: Sequence[Storage],
    saved: Collection[int],
    outputs: list[Node],
    shortcuts: Shortcuts,
) -> list[LazyComputation]:
    """Take the results that can wait out of the forward, and say how to compute each later.

    It changes `outputs`, which begin with the values of `storages`: such a result gives way to an
    empty value, and what it needs is added. The backward reads the `saved` ones, so they stay.
    """
    places = {node: place for place, node in enumerate(sources) if node not in overwritten}
    waiting = {}
    for number, storage in enumerate(storages):
        if number in saved or context.home_of(storage) != context.device:
            continue
        value = outputs[number]
        needs = _needs_of(value, sources)
        extra = sum(size_hint(x) for x in needs if x not in places)
        if 2 * extra <= size_hint(value) and value.nbytes >= LEAST_BYTES:
            waiting[number] = needs
            outputs[number] = context.build(P.Full, (), (0,), value.dtype, 0)

    def located(node: Node) -> Need:
        if node in places:
            return Need(node, sources[node], True, places[node])
        if node not in outputs:
            outputs.append(node)
        return Need(node, None, False, outputs.index(node))

    return [
        LazyComputation(
            context, options, number, storages[number], list(map(located, needs)), shortcuts
        )
        for number, needs in waiting.items()
    ]


def _needs_of(result: Node, sources: Collection[Node]) -> list[Node]:
    """The values to keep, so that the result can be computed later.

    It goes back through the values that are about as large as the result, and one layer of matmuls.

    It stops at whatever can fail, so that errors are raised by the call itself.
    """
    needs: dict[Node, None] = {}
    stack, seen = [(result, False)], set()
    while stack:
        node, is_operand = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        is_large = 2 * size_hint(node) > size_hint(result) and not is_operand
        is_plain = can_fuse(node) or node.op in (P.Matmul, P.Cast, P.Cat)
        can_fail = node.op in P.FALLIBLE and not node.dtype.is_floating_point
        is_free = node.op.kind is Kind.VIEW or node.op in (P.Full, P.Iota)
        is_cast_weight = node.op is P.Cast and node.inputs[0].viewed() in sources  # by autocast
        if node not in sources and (
            is_free or is_cast_weight or (is_large and is_plain and not can_fail)
        ):
            stack += [(x, is_operand or node.op is P.Matmul) for x in node.inputs]
        else:
            needs[node] = None
    return list(needs)
