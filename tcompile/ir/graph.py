"""Graphs of primitives. A node is a value: it is free of layout, and never built twice."""

from __future__ import annotations

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from . import primitives as P
from .dtypes import DType
from .layout import CPU, Device, Meta, Shape, contiguous_strides, permuted
from .parameters import NamedParameters
from .primitives import Kind, Primitive
from .sym import Symbolic, hint, same, same_shape, source

Origin = tuple[str, int]  # the user's file and line
_ROOM = 1 << 10  # between two ages, for nodes that `Builder(before=...)` makes
_ages = itertools.count(_ROOM, _ROOM)
VERIFY = os.environ.get("TCOMPILE_VERIFY") == "1"  # each graph, and each rewrite; the tests set it


class Site(tuple[str, int]):
    """An origin that also knows the operator that was called there, as in "softmax backward"."""

    operator = ""
    forward: Origin | None = None  # for a derivative, the call that it differentiates


def site(origin: Origin | None, operator: str) -> Site | None:
    if origin is None:
        return None
    made = Site(origin)
    made.operator = operator
    return made


def backward_site(origin: Origin) -> Site:
    made = Site(origin)
    made.operator = f"{getattr(origin, 'operator', '')} backward".lstrip()
    made.forward = getattr(origin, "forward", None) or origin
    return made


def now() -> int:
    """An age that is after those of all the nodes so far, and before those of all later ones.

    A node's age is its place in the order in which nodes were made.
    """
    return next(_ages)


class Node(NamedParameters):
    """One primitive on its operands, and so the value that this gives."""

    __slots__ = ("op", "inputs", "params", "shape", "dtype", "numel", "origin", "age", "_base")

    def __init__(
        self,
        op: Primitive,
        inputs: tuple[Node, ...],
        params: tuple[Any, ...],
        origin: Origin | None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        shape, self.dtype = op.infer(list(inputs), *params)
        # Passes take a symbolic size to be no 0 or 1, which broadcast and vanish. Asking guards that.
        self.shape: Shape = tuple([int(size) if size <= 1 else size for size in shape])
        self.numel = math.prod(self.shape)
        self.origin = origin
        self.age = next(_ages)  # a node is younger than its inputs
        self._base = inputs[0].viewed() if op.kind is Kind.VIEW else None

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        """Its strides in memory: a computed value is contiguous, and an input is as it was given."""
        return self.input_strides if self.op is P.Input else contiguous_strides(self.shape)

    @property
    def span_bytes(self) -> int:
        """The bytes from its first element in memory to its last."""
        return Meta(self.shape, self.strides, self.dtype, CPU).span() * self.dtype.itemsize

    @property
    def type(self) -> str:
        return f"{self.dtype.short}{list(self.shape)}"

    def viewed(self) -> Node:
        """The node whose elements this one shows."""
        node = self
        while node._base is not None:  # more than once only if a base has been redefined
            node = node._base
        return node

    def redefine(self, other: Node) -> None:
        """Compute the same value in another way: as `other`, which is older.

        Only this and `replace_inputs` change a node. All that refers to it stays right, among them
        the fake tensors over which later backward passes are traced.
        """
        assert other.age < self.age and other.dtype is self.dtype
        self.op, self.inputs, self.params, self._base = P.Reshape, (other,), (self.shape,), other

    def replace_inputs(self, inputs: Sequence[Node]) -> None:
        """Exchange its operands for older nodes that have the same values."""
        assert all(x.age < self.age for x in inputs)
        self.inputs = tuple(inputs)
        if self._base is not None:
            self._base = inputs[0].viewed()

    def __repr__(self) -> str:
        return f"{self.op}:{self.type}"


def exact_key(value: Any) -> Any:
    """A dictionary key for a parameter.

    Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and compares symbols without a guard.
    """
    if isinstance(value, tuple):
        return tuple([v if type(v) is int else exact_key(v) for v in value])
    return repr(value) if isinstance(value, float | Symbolic) else value


class Builder:
    """Makes nodes, sharing equal ones and leaving out those that change nothing."""

    def __init__(self, before: Node | None = None) -> None:
        """With `before`, its nodes are just older than that one, and can redefine it."""
        self._ages = None if before is None else iter(range(before.age - _ROOM + 1, before.age))
        self.origin: Origin | None = None if before is None else before.origin
        self.fallible: list[Node] = []  # those that raise an error for some values
        self._nodes: dict[Any, Node] = {}
        self._numbers = itertools.count()

    def __call__(self, op: Primitive, inputs: Sequence[Node], *params: Any) -> Node:
        if op is P.Copy or (op is P.Cat and len(inputs) == 1):
            return inputs[0]
        if op.kind is Kind.VIEW:
            simpler = self._simpler_view(op, inputs[0], params)
            if simpler is not None:
                return simpler
        key = op, tuple(inputs), exact_key(params)
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = Node(op, tuple(inputs), params, self.origin)
            if self._ages is not None:
                node.age = next(self._ages)
            if op in P.FALLIBLE:
                self.fallible.append(node)
        return node

    def _simpler_view(self, op: Primitive, x: Node, params: tuple[Any, ...]) -> Node | None:
        shape, _ = op.infer([x], *params)
        if x.op is P.Full:
            return self(P.Full, (), shape, x.dtype, x.fill_value)
        if op is P.Permute:
            (order,) = params
            if x.op is P.Permute:
                return self(op, x.inputs, permuted(x.order, order))
            moved = [dim for dim in order if not same(x.shape[dim], 1)]
            return self(P.Reshape, [x], shape) if moved == sorted(moved) else None
        if op is P.Flip:
            return self._flipped_scan(x, *params)
        if op is not P.Window and same_shape(shape, x.shape):
            return x
        if op is P.Slice and x.op is P.Slice:
            dim, start, length, step = params
            if dim == x.dim:
                return self(op, x.inputs, dim, x.start + start * x.step, length, step * x.step)
        if op is x.op and op in (P.Reshape, P.Expand):
            return self(op, x.inputs, shape)
        return None

    def _flipped_scan(self, x: Node, dims: Shape) -> Node | None:
        """A flipped scan as the scan of the flipped terms from the other end. None for any other `x`.

        That form fuses with what follows.
        """
        scan = x.inputs[0] if x.op is P.Cast else x
        if scan.op is not P.Scan:
            return None
        reduction, dim, reverse = scan.params
        terms = self(P.Flip, scan.inputs, dims)
        return self.cast(self(P.Scan, [terms], reduction, dim, reverse != (dim in dims)), x.dtype)

    def input(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> Node:
        strides = contiguous_strides(shape) if strides is None else strides
        return self(P.Input, (), shape, dtype, strides, next(self._numbers))

    def constant(self, value: Any, dtype: DType) -> Node:
        return self(P.Full, (), (), dtype, value)

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The node's operation, and its line, on other operands."""
        self.origin = node.origin
        return self(node.op, inputs, *node.params)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self(P.Cast, [x], dtype)

    def transposed(self, x: Node) -> Node:
        rank = len(x.shape)
        return self(P.Permute, [x], (*range(rank - 2), rank - 1, rank - 2))

    def narrow(self, x: Node, dim: int, start: int, length: int) -> Node:
        return self(P.Slice, [x], dim, start, length, 1)


def ancestors(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The roots and all that they are computed from, oldest first, going no further than `stop`."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node not in stop:
            for operand in node.inputs:
                if operand not in seen:
                    seen[operand] = None
                    stack.append(operand)
    return sorted(seen, key=lambda node: node.age)


Users = dict[Node, list[Node]]


def operand_bytes(node: Node) -> int:
    """What a launch of its own reads. An operand that repeats elements counts each once."""
    return sum(min(size_hint(x), size_hint(x.viewed())) for x in node.inputs)


def users_of(nodes: Iterable[Node]) -> Users:
    users: Users = defaultdict(list)
    for node in nodes:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    return users


def fixed_number(node: Node) -> float | None:
    """The number that fills the node, if it is a constant and that number is not symbolic."""
    if node.op is P.Full and isinstance(node.fill_value, int | float):
        return node.fill_value
    return None


def is_positive_zero(node: Node) -> bool:
    """Whether it is a constant 0 or 0.0. Adding -0.0 gives other signs, so that does not count."""
    return node.op is P.Full and source(node.fill_value) in ("0", "0.0")


def can_fuse(node: Node) -> bool:
    """Whether the node can be computed, from its inputs, inside the loops of whatever uses it."""
    if node.op is P.Cast:
        return rounded_product(node) is None
    return node.op.kind in (Kind.POINTWISE, Kind.VIEW) or node.op in (P.Full, P.Iota, P.Gather)


def rounded_product(node: Node) -> Node | None:
    """The matmul, if the node rounds the sum of an unrounded half product and a bias.

    The three count as one launch with a half result, so that the float32 product stays in registers.
    """
    if node.op is not P.Cast or node.inputs[0].op is not P.Add:
        return None
    product = node.inputs[0].inputs[0]
    is_unrounded = product.op is P.Matmul and product.dtype is not node.dtype
    return product if is_unrounded and product.inputs[0].dtype is node.dtype else None


def strided(node: Node) -> tuple[Shape, int] | None:
    """The strides and offset of a view in the memory of `node.viewed()`, if it has any."""
    if node.op.kind is not Kind.VIEW:
        return node.strides, 0
    inner = strided(node.inputs[0])
    if inner is None or node.op is P.Flip:
        return None
    assert node.op.strides is not None
    try:
        strides, offset = node.op.strides(node.inputs[0].shape, inner[0], *node.params)
    except RuntimeError:  # a reshape that needs a copy
        return None
    return strides, inner[1] + offset


class Note(NamedTuple):
    """A rewrite that fired, or that nearly did."""

    rewrite: str  # such as "attention"
    obstacle: str | None  # why it did not fire
    origin: Origin | None


class Placement(NamedTuple):
    """Which device runs a graph, and which devices its outputs are sent to."""

    device: Device  # that runs the graph. Its inputs may be anywhere.
    outputs: tuple[Device, ...]  # where the first outputs go; the rest stay


@dataclass
class Graph:
    """A function of `inputs`. Each output gets fresh, contiguous memory of its own."""

    inputs: list[Node]
    outputs: list[Node]
    writes: dict[int, Node] = field(default_factory=dict)  # input's position -> its new value
    spare: Sequence[Node] = ()  # inputs whose memory the caller may have no more use for
    # The values that each stage but the last leaves in memory. Later ones compute the rest again.
    stages: Sequence[Sequence[Node]] = ()
    placement: Placement | None = None
    notes: Sequence[Note] = ()  # on the rewrites so far, for reports
    logits: Collection[Node] = ()  # the matmuls of losses, whose gradients can look like attention

    def __post_init__(self) -> None:
        if VERIFY:
            from .verify import verify

            verify(self)

    def results(self) -> list[Node]:
        return [*self.outputs, *self.writes.values()]

    def nodes(self) -> list[Node]:
        return [n for n in ancestors(self.results()) if n.op is not P.Input]

    def mapped(self, replacement: Callable[[Builder, Node, Node], Node]) -> Graph:
        """A copy of the graph, in which each node's copy gives way to `replacement(build, node,
        copy)`.
        """
        build = Builder()
        new = {node: node for node in self.inputs}
        for node in self.nodes():
            new[node] = replacement(build, node, build.copy(node, [new[x] for x in node.inputs]))
        return self.rebuilt(new.__getitem__)

    def rebuilt(self, new: Callable[[Node], Node]) -> Graph:
        """The same graph in all else, with `new(result)` for each of its results."""
        writes = {position: new(value) for position, value in self.writes.items()}
        return replace(self, outputs=list(map(new, self.outputs)), writes=writes)

    def __str__(self) -> str:
        names = {node: f"in{i}" for i, node in enumerate(self.inputs)}
        lines = [f"def graph({', '.join(f'{names[n]}: {n.type}' for n in self.inputs)}):"]
        for i, node in enumerate(self.nodes()):
            names[node] = f"v{i}"
            shown = [names[x] for x in node.inputs] + [_param(p) for p in node.params]
            where = f"  # line {node.origin[1]}" if node.origin else ""
            lines.append(f"    v{i}: {node.type} = {node.op}({', '.join(shown)}){where}")
        lines += [f"    in{i}[...] = {names[value]}" for i, value in self.writes.items()]
        lines.append(f"    return {', '.join(names[node] for node in self.outputs)}".rstrip())
        return "\n".join(lines)


def _param(value: Any) -> str:
    return value.short if isinstance(value, DType) else getattr(value, "__name__", repr(value))


def extract(
    leaves: dict[Node, Shape | None],
    outputs: Sequence[Node],
    writes: dict[int, Node] | None = None,
    backward_start: int = 0,
    late: Container[Node] = (),
    shortcuts: Mapping[Node, P.Shortcut | None] | None = None,
    stages: Sequence[Sequence[Node]] = (),
) -> Graph:
    """A graph of its own that computes `outputs` from `leaves`, each given with its strides.

    Nodes that are older than `backward_start`, or are `late`, are being computed a second time, so
    each is placed just before its first use.
    A node's entry in `shortcuts` becomes its parameter. For `stages`, see `Graph`.
    """
    build, writes = Builder(), writes or {}
    new = {leaf: build.input(leaf.shape, leaf.dtype, strides) for leaf, strides in leaves.items()}
    inputs = list(new.values())
    results = [*outputs, *(x for stage in stages for x in stage), *writes.values()]
    in_order = [x for x in ancestors(results, new) if x.age >= backward_start and x not in late]
    for node in in_order + results:
        ready = all(operand in new for operand in node.inputs)
        for needed in [node] if ready else ancestors([node], new):
            if needed not in new:
                assert needed.op is not P.Input, f"{needed} is needed, and is not at hand"
                shortcut = shortcuts.get(needed) if shortcuts else None
                params = needed.params if shortcut is None else (shortcut,)
                build.origin = needed.origin
                new[needed] = build(needed.op, [new[x] for x in needed.inputs], *params)
    return Graph(
        inputs,
        outputs=[new[x] for x in outputs],
        writes={place: new[x] for place, x in writes.items()},
        stages=[[new[x] for x in stage] for stage in stages],
    )


def size_hint(node: Node) -> int:
    """The node's bytes, for the sizes of the call being compiled."""
    return hint(node.numel) * node.dtype.itemsize
