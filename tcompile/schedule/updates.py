"""Lets users' code write in place: each result of such a call must start with its first values.

Where the buffer that has those is needed no more, the two become one. Otherwise a step copies them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from ..ir import primitives as P
from ..ir.graph import Builder, Graph, Node, extract, strided
from ..ir.sym import same, same_shape
from ..ir.user import user_routine
from .roots import Writes
from .stages import Planned
from .step import ExternCall, Step


class Updates:
    """Collects a plan's steps in order, and adds those that start the results of users' code."""

    def __init__(self, writes: Writes, plan: Callable[[Graph], Planned]) -> None:
        """Of the inputs, only those in `writes` may be changed where they lie."""
        self._writes, self._plan = writes, plan
        self._steps: list[Step] = []
        self._taken_over: dict[Node, Node] = {}  # each buffer, by the result that continues it
        # For inputs that a call reads last: the result that starts as a copy, and the copying step.
        self._copied: dict[Node, tuple[Node, Step]] = {}

    def add(self, step: Step, dying: Collection[Node], read_last: Collection[Node]) -> None:
        """Take the next step.

        Nothing later reads the buffers in `read_last`, and no one wants those that are `dying`.
        """
        if isinstance(step.job, ExternCall):
            self._steps += self._starts(step.job.node, step, dying, read_last)
        self._steps.append(step)

    def _starts(
        self, node: Node, step: Step, dying: Collection[Node], read_last: Collection[Node]
    ) -> Iterator[Step]:
        """The steps that give a user's call the first values of its results: fills and copies.

        A result that can take its operand's buffer over needs no step.
        """
        routine = user_routine(node)
        operands = [x.viewed() for x in node.inputs]
        if routine is None:
            return
        for start, new in zip(routine.starts, step.written):
            if same(new.numel, 0):
                continue
            if start.fill is not None:
                full = Builder()(P.Full, (), new.shape, new.dtype, start.fill)
                yield self._step_for(Graph([], [full]), [new], node)
            elif start.operand is not None:
                old = operands[start.operand]
                is_whole = operands.count(old) == 1 and same(old.numel, new.numel)
                if is_whole and old in dying and old.op is not P.Input:
                    self._taken_over[old] = new
                    continue
                graph = extract({old: old.strides}, [node.inputs[start.operand]])
                graph.spare = graph.inputs if is_whole and old in dying else ()
                copy = self._step_for(graph, [old, new], node)
                if is_whole and old in read_last and old in self._writes:
                    self._copied[old] = new, copy
                yield copy

    def _step_for(self, graph: Graph, buffers: Sequence[Node], node: Node) -> Step:
        (step,), outputs = self._plan(graph)
        return replace(step.on(dict(zip([*graph.inputs, *outputs], buffers))), nodes=[node])

    def finished(self, outputs: Collection[Node]) -> list[Step]:
        steps = self._steps
        if not (self._taken_over or self._copied):
            return steps
        memory = {old: self._last(old) for old in self._taken_over}
        for given, (new, copy) in self._copied.items():
            last = self._last(new)
            if last not in outputs and self._goes_back(last, given):
                memory |= {x: given for x in (*memory, last) if self._last(x) is last}
                steps = [x for x in steps if x is not copy and not _only_copies(x, last, given)]
        return [step.on(memory) for step in steps]

    def _last(self, buffer: Node) -> Node:
        while buffer in self._taken_over:
            buffer = self._taken_over[buffer]
        return buffer

    def _goes_back(self, buffer: Node, given: Node) -> bool:
        """Whether the input ends up with the buffer's very bytes, so that it can be that buffer."""
        if len(self._writes[given]) != 1:
            return False
        ((value, _),) = self._writes[given]
        layout = strided(value)
        if (
            value.viewed() is not buffer
            or layout is None
            or not same_shape(value.shape, given.shape)
        ):
            return False
        moves = zip(value.shape, layout[0], given.strides)
        return same(layout[1], 0) and all(same(n, 1) or same(a, b) for n, a, b in moves)


def _only_copies(step: Step, source: Node, destination: Node) -> bool:
    is_between = list(step.written) == [destination] and {*step.buffers} == {source, destination}
    return is_between and not isinstance(step.job, ExternCall)
