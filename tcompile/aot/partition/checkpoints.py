"""`checkpoint` under `compile`: marks on the tape, between which no value is saved."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence

from ...autograd._internal import next_sequence
from ...core.dispatch import op
from ...core.state import state
from ...ir import primitives as P
from ...ir.graph import Node, ancestors, can_fuse
from ...ir.primitives import Kind
from ...ir.user import is_from_custom_op
from .joint import JointGraph

Marks = Sequence[tuple[str, bool, int]]
Span = tuple[float, float]  # of ages
_NEED_NO_OPERAND = (P.Sum, P.Add, P.Sub, P.Neg, P.Cast, P.Cat)  # in their derivatives


@op
def mark_checkpoint(begins: bool) -> None:
    if state.tracer:
        state.tracer.mark_checkpoint(begins)
        state.tracer.marks.append(("checkpoint in autograd", begins, next_sequence()))


def spans(marks: Marks, what: str) -> list[Span]:
    """The outermost spans between marks of this name.

    A graph break leaves a span without its beginning, or without its end.
    """
    found: list[Span] = []
    depth = 0
    for name, begins, age in marks:
        if name != what:
            continue
        if begins and not depth:
            found.append((age, math.inf))
        elif not begins and depth == 1:
            found[-1] = found[-1][0], age
        elif not begins and not depth:
            found = [(0, age)]
        depth = max(depth + (1 if begins else -1), 0)
    return found


def honour_checkpoints(joint: JointGraph, marks: Marks) -> None:
    """Mark which values the cut may not save, and which it may not compute again.

    What is made inside a checkpoint is computed again. What comes out is not, or the checkpoints
    after it would each repeat this one too.
    """
    bounds = [age for span in spans(marks, "checkpoint") for age in span]
    if not bounds:
        return
    # Odd numbers are inside a span.
    stretch = {node: bisect.bisect(bounds, node.age) for node in joint.forward}
    users_outside = defaultdict(list)
    costly = set()
    for node in joint.forward:
        if node in joint.sources or node.op.kind is Kind.VIEW:
            continue
        for base in (x.viewed() for x in node.inputs):
            if stretch.get(base) != stretch[node]:
                users_outside[base].append(node)
            elif base in costly:
                costly.add(node)
        if not can_fuse(node):
            costly.add(node)
    needed = set(ancestors(joint.wanted(), joint.sources))
    results = {node.viewed() for node in joint.results}

    def is_read_later(node: Node) -> bool:
        users = users_outside[node]
        return node in results or any(u in needed or u.op not in _NEED_NO_OPERAND for u in users)

    for node, number in stretch.items():
        if number % 2 == 0 or node in joint.sources or node.op.kind is Kind.VIEW:
            continue
        if not is_read_later(node) and not is_from_custom_op(node):
            joint.never_saved.add(node)
        elif node in costly and node not in joint.never_saved:
            joint.never_repeated.add(node)
