"""Where a segment must end, so that PyTorch's autograd graph has the shape of eager's.

A segment is one autograd node. From outside, none of its results feeds another, and each of them
depends on all of its inputs. Where a user could tell, the nodes are put into several segments.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..core.tensor import Tensor
from ..machine.backends import TRAITS
from .nodes import Example, Node, example_of, leaves

_WIDE = 8192  # a row this long is taken to be a vocabulary's


class NeedsSplit(BaseException):
    """Asks for a segment to be replaced by several, which begin at `starts`. Nothing of it has run."""

    def __init__(self, starts: Collection[Node]) -> None:
        self.starts = starts


class Flow(NamedTuple):
    """How gradients pass through one recorded operator."""

    node: Node  # the segment's own, if the operator is inside a subgraph
    operands: Sequence[Tensor]
    results: Sequence[Tensor]  # all that get a new history, by a write too


def visible_nodes(nodes: Sequence[Node], seen: Iterable[Node]) -> set[Node]:
    """The nodes whose tensors users can hold: the inputs, and all that give the same as `seen`."""
    seen = [*seen, *(node for node in nodes if node.op == "placeholder")]
    identities = {node.meta["tcompile_identity"] for node in seen}
    return {node for node in nodes if node.meta["tcompile_identity"] in identities}


def uses_of_visible(
    flows: Sequence[Flow], visible: Iterable[Tensor]
) -> Iterator[tuple[Node, Node]]:
    """Pairs of a node that makes a visible tensor, and a later one that must be in a new segment.

    Only then do the tensor's hooks, and `grad` with respect to it, get the gradient of that use.
    """
    wanted = set(map(id, visible))
    made_at = {id(x): place for place, flow in enumerate(flows) for x in flow.results}
    start = 0
    for place, flow in enumerate(flows):
        for operand in flow.operands:
            base = operand if operand._view is None else operand._view.base
            written_at = made_at.get(id(base), -1)  # a write to the base renews a view's history
            for x in (operand, base):
                last = max(made_at.get(id(x), -1), written_at)
                if id(x) in wanted and start <= last < place:
                    yield flows[last].node, flow.node
                    if flows[last].node is not flow.node:
                        start = place


def logits_among(
    visible: Sequence[Tensor],
    flows: Sequence[Flow],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Tensor | None:
    """A large, visible result from which the segment makes only single numbers, as it does a loss.

    It needs no new segment: see `relay.py`.
    """
    least_bytes = 2 * TRAITS["c"].logits.nbytes
    given = set(map(id, inputs))
    made = set(map(id, results)) - given
    for x in visible:
        # A wide one counts whatever its rows, since a segment that is split stays so.
        is_large = x.numel() * x.dtype.itemsize >= least_bytes or x.shape[-1:] >= (_WIDE,)
        is_rewritten_view = x._view is not None and x._storage.version
        if not (x._is_tracked and is_large and id(x) in made) or is_rewritten_view:
            continue
        after = {x._storage}
        for flow in flows:
            if any(operand._storage in after for operand in flow.operands):
                after.update(result._storage for result in flow.results)
        others = [y for y in (*results, *inputs) if y is not x and y._storage in after]
        is_own = all(y._storage is not x._storage for y in others)
        is_input = any(id(y) in given for y in others)
        if others and is_own and not is_input and all(y.numel() == 1 for y in others):
            return x
    return None


def starts_of_heads(nodes: Sequence[Node], results: Iterable[Node]) -> set[Node]:
    """Where to start segments, so that a final result leads to no parameter that it does not use.

    Pipelines walk the autograd graph from a result, and expect gradients for all that they find.
    """
    uses: dict[Node, int] = {}  # a bit for each parameter that the node depends on
    for number, node in enumerate(nodes):
        if node.op == "placeholder":
            uses[node] = 1 << number if node.meta["tcompile_is_weight"] else 0
        else:
            uses[node] = _union(uses, node.all_input_nodes) if _passes_gradients(node) else 0
    heads = {x for x in results if uses[x] and not any(uses.get(user) for user in x.users)}
    if len({uses[head] for head in heads}) < 2:
        return set()

    body = [node for node in nodes if uses[node] and node.op != "placeholder"]
    allowed: dict[Node, int] = {}  # the parameters that all heads after the node use
    for node in reversed(body):
        own = uses[node] if node in heads else -1
        allowed[node] = functools.reduce(
            operator.and_, [allowed.get(x, -1) for x in node.users], own
        )

    starts, segment, reach, limit = set(), list[Node](), 0, -1
    for node in body:
        if (reach | _union(uses, node.all_input_nodes)) & ~(limit & allowed[node]):
            uses.update(dict.fromkeys(segment, reach))  # as they now look from outside
            starts.add(node)
            segment, reach, limit = [], 0, -1
        segment.append(node)
        reach, limit = reach | _union(uses, node.all_input_nodes), limit & allowed[node]
    return starts


def _union(bits: dict[Node, int], nodes: Iterable[Node]) -> int:
    return functools.reduce(operator.or_, [bits[node] for node in nodes], 0)


def _passes_gradients(node: Node) -> bool:
    return any(isinstance(x, Example) and x.requires_grad for x in leaves(example_of(node)))
