"""Tells which groups do the same work on other buffers, as those of equal layers do.

Such groups share one kernel, which is lowered and printed once.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..ir import primitives as P
from ..ir.graph import Node, exact_key
from ..ir.primitives import Kind
from ..passes.attention.body import Body
from ..passes.primitives import Attention
from .places import Places
from .roots import Role, Root

Made = TypeVar("Made")
_ABOUT_OTHER_ROOTS = ("needs", "reads", "products")  # lowering reads none of these


class Outline(NamedTuple):
    """A group's work as a key that leaves out which buffers it uses, and the nodes behind that."""

    key: Hashable  # all that lowering can see, with each node's place in `nodes` for the node
    nodes: list[Node]


class OutlineCache(Generic[Made]):
    """Keeps what was made for each outline of one graph, so that equal groups share it."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[Made, list[Node]]] = {}

    def get(self, outline: Outline, make: Callable[[], Made]) -> tuple[Made, dict[Node, Node]]:
        """What was made for the first such outline, and this one's node for each of that one's."""
        found = self._first.get(outline.key)
        if found is None:
            found = self._first[outline.key] = make(), outline.nodes
        return found[0], dict(zip(found[1], outline.nodes))


def outline(
    roots: Sequence[Root],
    realized: Container[Node],
    places: Places,
    sizes: tuple[int | None, ...] = (),
    marks: Sequence[Container[Node]] = (),
) -> Outline:
    """A key that is equal for groups that do the same work, and the nodes that it refers to.

    `sizes` and `marks` are what else the kernel depends on: numbers, and sets of nodes.

    The user's lines are part of the key, since a kernel quotes them.
    """
    nodes: list[Node] = []
    numbers: dict[Node, int] = {}

    def number(node: Node) -> int:
        if node not in numbers:
            numbers[node] = len(nodes)
            nodes.append(node)
        return numbers[node]

    key: list[Hashable] = [
        number(value) if isinstance(value, Node) else exact_key(value)
        for root in roots
        for name, value in vars(root).items()
        if name not in _ABOUT_OTHER_ROOTS
    ]
    computed = {root.buffer for root in roots if root.role not in (Role.FILL, Role.OVERWRITE)}
    for node in nodes:  # which grows
        if node in places:
            key.append(("lies in", number(places[node])))
        elif node in realized and node not in computed and node.op.kind is not Kind.VIEW:
            # It is only loaded, or stored to. Lowering asks whether an operand is a zero.
            value = node.params if node.op is P.Full else None
            key.append(exact_key((node.shape, node.strides, node.dtype, value)))
        else:
            operands = tuple(map(number, node.inputs))
            params = _body_key(node.body) if node.op is Attention else exact_key(node.params)
            key.append((node.op, params, operands, node in realized, _line(node)))
    key += [tuple([node in marked for node in nodes]) for marked in marks]
    return Outline((exact_key(sizes), *key), nodes)


def _line(node: Node) -> Hashable:
    return node.origin, getattr(node.origin, "operator", None)


def _body_key(body: Body) -> Hashable:
    """A key for an attention's body: its graph and its other fields, with numbers for the nodes."""
    nodes = [*body.graph.inputs, *body.graph.nodes()]
    numbers = {node: ("node", number) for number, node in enumerate(nodes)}

    def plain(value: object) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return numbers[value] if isinstance(value, Node) else exact_key(value)

    fields = [value for name, value in vars(body).items() if name != "graph"]
    return plain(fields), *[(x.op, plain((x.params, x.inputs)), _line(x)) for x in nodes]
