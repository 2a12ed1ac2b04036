"""Chooses quicker arithmetic, on NVIDIA's GPUs, for values that are rounded to a half type.

The choice is made once, on the joint graph, and becomes a parameter of the node. So a value has the
same bits in every kernel and graph that computes it. The instructions' errors are the PTX manual's:
2 units in the last place of a float32 for `ex2.approx` and `div.full`, and 2**-11 for `tanh.approx`.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence

from ..ir import primitives as P
from ..ir.dtypes import bfloat16, float32
from ..ir.graph import Builder, Graph, Node, Users, ancestors, can_fuse, users_of
from ..ir.primitives import Kind, Shortcut
from ..ir.sym import same, same_shape, source
from ..machine.options import CompileOptions
from .primitives import MultiplyAdd

Shortcuts = Mapping[Node, Shortcut | None]  # None: it has been decided to take none


class Exposure(enum.IntEnum):
    """The worst that a float32's error goes through before it is rounded away."""

    SCALED = 0  # only what keeps a relative error as it is
    ADDED = 1  # sums, which may cancel
    CURVED = 2  # functions with poles, or with edges to their domains
    KEPT = 3  # it is compared, or is never rounded


_EXPOSURES = {
    **dict.fromkeys((P.Cast, P.Neg, P.Abs, P.Mul, P.Where, P.Cat, P.Gather), Exposure.SCALED),
    **dict.fromkeys((P.Maximum, P.Minimum, P.Max, P.Min), Exposure.SCALED),
    **dict.fromkeys((P.Add, P.Sub, P.Sum), Exposure.ADDED),
    **dict.fromkeys((P.Exp, P.Expm1, P.Log, P.Log1p, P.Tanh, P.Erf, P.Sqrt), Exposure.CURVED),
}
_CANDIDATES = (P.Exp, P.Div, P.Tanh, P.Add, P.Sub)


def choose_shortcuts(
    results: Sequence[Node],
    sources: Collection[Node],
    stored: Collection[Node],
    earlier: Shortcuts,
    options: CompileOptions,
) -> Shortcuts:
    """The shortcut, or None, for each node that could take one.

    `results` are all that the user gets, gradients included. Some graph may load the `stored` values.
    What was chosen `earlier`, for the forward, stands.
    """
    if options.backend != "triton" or options.chip.vendor != "cuda":
        return {}
    nodes = [node for node in ancestors(results, sources) if node not in sources]
    users, ends, exposures = users_of(nodes), set(results), dict[Node, Exposure]()
    for node in reversed(nodes):
        if node.dtype.is_half:
            exposures[node] = Exposure.SCALED
        elif node.dtype is not float32 or node in ends:
            exposures[node] = Exposure.KEPT
        else:
            exposures[node] = max(
                max(exposures[user], _exposure_through(user, node)) for user in users[node]
            )
    coarse, loaded = _from_half_values(nodes), ends.union(stored)
    chosen = {
        node: _shortcut(node, exposures[node], node in coarse, users, loaded)
        for node in nodes
        if node.op in _CANDIDATES
    }
    return {**chosen, **earlier}


def _exposure_through(user: Node, operand: Node) -> Exposure:
    if user.op is P.Div:
        return Exposure.CURVED if operand is user.inputs[1] else Exposure.SCALED
    return Exposure.SCALED if user.op.kind is Kind.VIEW else _EXPOSURES.get(user.op, Exposure.KEPT)


def _from_half_values(nodes: Sequence[Node]) -> set[Node]:
    """The values each of whose elements comes from a half value of its own."""
    found: set[Node] = set()
    for node in filter(can_fuse, nodes):
        if any((x.dtype.is_half or x in found) and same(x.numel, node.numel) for x in node.inputs):
            found.add(node)
    return found


def _shortcut(
    node: Node, exposure: Exposure, is_coarse: bool, users: Users, loaded: Collection[Node]
) -> Shortcut | None:
    """The shortcut that is accurate enough for this node, or None.

    `is_coarse` says that its elements come from half values. Other kernels may read the `loaded`
    values from memory.
    """
    if exposure is Exposure.KEPT:
        return None
    if node.op is P.Exp:
        # It is the careful exp of an argument that is off by its last bit.
        return Shortcut.QUICK if exposure is Exposure.SCALED or is_coarse else None
    if node.op is P.Div:
        # In a sum, `x / x - 1` must stay 0, and `1 - sigmoid(x)` must get there.
        if exposure is Exposure.SCALED:
            return Shortcut.QUICK
        dividend = node.inputs[0]
        is_reciprocal = dividend.op is P.Full and source(dividend.fill_value) in ("1", "1.0")
        return Shortcut.REFINED if is_reciprocal and is_coarse else None
    if node.op is P.Tanh:
        # Its error is a quarter of bfloat16's own rounding, so nothing else may come before that.
        return Shortcut.QUICK if node.dtype is bfloat16 else None
    product = _product_in(node)
    if exposure is Exposure.CURVED or product is None or product in loaded:
        return None
    # A product that has other uses, as in `y - y.max()`, must be the same value in all.
    return Shortcut.CONTRACTED if len(users[product]) == 1 else None


def _product_in(node: Node) -> Node | None:
    """The one product among a float32 sum's terms. Two may be equal, and must then cancel."""
    products = [x for x in node.inputs if x.op is P.Mul]
    if node.dtype is not float32 or len(products) != 1:
        return None
    return products[0] if same_shape(products[0].shape, node.shape) else None


def contract_products(graph: Graph, options: CompileOptions) -> Graph:
    """Turn the sums that were chosen for contraction into fused multiply-adds.

    Until now they have stayed sums and products, so that the other passes know them.
    """
    results = set(graph.results())

    def contracted(build: Builder, node: Node, copy: Node) -> Node:
        product = _product_in(copy) if _is_contracted(node) else None
        if product is None or _product_in(node) in results:  # a later stage would load that
            return copy
        (a, b), (first, second) = product.inputs, copy.inputs
        term = second if first is product else first
        if node.op is P.Sub and first is product:
            term = build(P.Neg, [term])
        elif node.op is P.Sub:
            a = build(P.Neg, [a])
        return build(MultiplyAdd, [a, b, term])

    return graph.mapped(contracted) if any(map(_is_contracted, graph.nodes())) else graph


def _is_contracted(node: Node) -> bool:
    return node.op in (P.Add, P.Sub) and Shortcut.CONTRACTED in node.params
