"""Keeps a loss's logits from being saved, so that `passes/losses/chunk.py` can keep them from being whole.

Where the gradients that come from the logits are linear in one number, the loss's own gradient, the
forward computes them for a gradient of 1, and the backward only scales them. Elsewhere the backward
computes the logits again.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Mapping, Sequence

from ...ir import primitives as P
from ...ir.dtypes import FLOAT, bool_, float16
from ...ir.graph import Builder, Node, Note, ancestors, fixed_number
from ...ir.primitives import Kind
from ...ir.sym import same
from ...machine.backends import ChunkSizes
from ...passes.losses.chunk import REWRITE
from ...passes.losses.find import Logits, find_losses
from .joint import JointGraph


def returned_logits(
    results: Sequence[Node], sources: Collection[Node], sizes: ChunkSizes
) -> set[Node]:
    """Those of a forward's results that are a loss's logits, if chunks could be worth their while."""
    if all(isinstance(x.nbytes, int) and x.nbytes < 2 * sizes.nbytes for x in results):
        return set()
    losses = find_losses(ancestors(results, sources), results)
    return {x for loss in losses for x in loss.returned if not loss.too_small(sizes, 0)}


def spare_logits(
    joint: JointGraph, build: Builder, sizes: ChunkSizes, notes: list[Note]
) -> dict[Node, Node]:
    """Change `joint` so that no loss's logits are saved.

    For each gradient that has moved into the forward, it gives the node that replaces it in a backward.
    """
    products = [node.nbytes for node in joint.forward if node.op is P.Matmul]
    if all(isinstance(nbytes, int) and nbytes < 2 * sizes.nbytes for nbytes in products):
        return {}
    ends, in_forward = [*joint.results, *joint.gradients], set(joint.forward)
    replacements: dict[Node, Node] = {}
    moved: list[Node] = []
    for loss in find_losses(ancestors(ends, joint.sources), ends):
        exits = [node for node in loss.exits if node not in in_forward]
        if not (exits or loss.obstacle) or loss.seed not in in_forward:
            continue
        obstacle = loss.obstacle
        if obstacle is None:
            backward = [node for node in ancestors(exits, in_forward) if node not in in_forward]
            hindrance = _hindrance(backward, exits, joint.tangents)
            obstacle = loss.too_small(sizes, _repeats(loss, in_forward, hindrance is None))
            if obstacle and hindrance:
                obstacle += f" (that is needed since {hindrance})"
        if obstacle is not None:
            if loss.is_worth_a_note():
                notes.append(Note(REWRITE, obstacle, loss.seed.origin))
        elif hindrance:
            joint.never_saved.update(node for node in loss.made_from if node in in_forward)
        else:
            early, scaled = _for_unit_tangent(build, backward, exits, loss.places)
            moved += early
            replacements |= scaled
    if moved:
        joint.forward = ancestors([*joint.forward, *moved], joint.sources)
        joint.gradients = substituted(joint.gradients, replacements, joint.backward_start)
    return replacements


def _repeats(loss: Logits, in_forward: Collection[Node], moves: bool) -> int:
    """How often the logits would be computed again. With `moves`, the forward has their gradients."""
    if moves:
        return loss.passes - 1
    return 1 + max((loss.pass_of[node] for node in loss.exits if node in in_forward), default=0)


def _hindrance(
    backward: Sequence[Node], exits: Collection[Node], tangents: Collection[Node]
) -> str | None:
    """Why the forward cannot compute the exits, which come from the nodes of `backward`."""
    arriving = [node for node in backward if node in tangents]
    if len(arriving) > 1 or not all(same(tangent.numel, 1) for tangent in arriving):
        return "the function returns more than one number that comes from them"
    if any(node.op is P.Matmul and node not in exits for node in backward):
        return "other layers come after them"
    scaled = set(arriving)
    for node in backward:
        if not scaled.isdisjoint(node.inputs):
            if node.dtype is float16:
                return "float16 gradients depend on the scale of the loss"
            if not _is_linear(node, scaled):
                return f"the backward's {node.op} is not linear in the gradient"
            scaled.add(node)
    return None


def _is_linear(node: Node, scaled: Collection[Node]) -> bool:
    """Whether scaling those of its operands that are in `scaled` scales the node as much."""
    marked = [x in scaled for x in node.inputs]
    follows = [x in scaled or fixed_number(x) == 0 for x in node.inputs]
    if node.dtype.kind != FLOAT:
        return False
    if node.op in (P.Mul, P.Matmul):
        return marked.count(True) == 1
    if node.op is P.Div:
        return not marked[1]
    if node.op is P.Where:
        return all(follows[1:])
    if node.op is P.Scatter:
        return all(follows[:2]) and node.reduction in (None, P.Sum)
    if node.op in (P.Add, P.Sub, P.Cat):
        return all(follows)
    return node.op.kind is Kind.VIEW or node.op in (P.Neg, P.Cast, P.Sum, P.Gather)


def _with_tangent(
    build: Builder, nodes: Sequence[Node], tangent: Node, value: float
) -> dict[Node, Node]:
    """Those of the nodes that depend on the tangent, for one value of it."""
    new = {tangent: build(P.Full, (), tangent.shape, tangent.dtype, value)}
    for node in nodes:
        if not new.keys().isdisjoint(node.inputs):
            new[node] = build.copy(node, [new.get(x, x) for x in node.inputs])
    return new


def _for_unit_tangent(
    build: Builder, backward: Sequence[Node], exits: Sequence[Node], large: Container[Node]
) -> tuple[list[Node], dict[Node, Node]]:
    """What the forward must compute, and each exit as its value for a tangent of 1, scaled."""
    tangent = next((node for node in backward if node.op is P.Input), None)
    if tangent is None:  # the function itself runs the backward
        return list(exits), {}
    unit = _with_tangent(build, backward, tangent, 1.0)
    zeros_stay = _zeros_stay(build, backward, tangent, unit, large)
    for node in exits:
        if node in unit and node.op.kind is Kind.VIEW:  # saving a view would save all that it shows
            unit[node] = build(P.Mul, [unit[node], build.constant(1.0, node.dtype.wide)])

    def scaled(node: Node) -> Node:
        build.origin, wide = node.origin, node.dtype.wide
        value, factor = (build.cast(x, wide) for x in (unit[node], build(P.Reshape, [tangent], ())))
        zero = build.constant(0.0, wide)
        if node.viewed().op is P.Matmul:  # it would add infinities of both signs, which is NaN
            factor = build(P.Add, [factor, build(P.Mul, [factor, zero])])
        if zeros_stay is not None:
            of_zeros = build(P.Where, [zeros_stay, zero, factor])
            factor = build(P.Where, [build(P.Equal, [value, zero]), of_zeros, factor])
        return build.cast(build(P.Mul, [value, factor]), node.dtype)

    early = [unit.get(node, node) for node in exits]
    if zeros_stay is not None:
        early.append(zeros_stay)
    return early, {node: scaled(node) for node in exits if node in unit}


def _zeros_stay(
    build: Builder,
    backward: Sequence[Node],
    tangent: Node,
    unit: Mapping[Node, Node],
    large: Container[Node],
) -> Node | None:
    """A bool: whether zero gradients stay zero if the tangent is not finite. None is never.

    They do where a selection keeps the tangent from a row, as for an ignored label. They become NaN
    where a weight of zero multiplies it, which shows in the values that enter the logits' gradient.
    """
    if not any(node.op is P.Where and node in unit for node in backward):
        return None
    small = [node for node in backward if node not in large]
    endless = _with_tangent(build, small, tangent, math.inf)
    entering = {x: None for node in backward if node in large for x in node.inputs if x in endless}
    stay = build.constant(True, bool_)
    for x in entering:
        zero = build.constant(0.0, x.dtype)
        agree = build(
            P.Or, [build(P.NotEqual, [unit[x], zero]), build(P.Equal, [endless[x], zero])]
        )
        if x.shape:
            agree = build(P.Reshape, [build(P.Prod, [agree], tuple(range(len(x.shape))))], ())
        stay = build(P.And, [stay, agree])
    return stay


class _Before:
    """The nodes made before `age`, and `others`, as a container at which `ancestors` can stop."""

    def __init__(self, age: int, others: Collection[Node]) -> None:
        self._age, self._others = age, others

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (node.age < self._age or node in self._others)


def substituted(
    gradients: Sequence[Node], replacements: Mapping[Node, Node], backward_start: int
) -> list[Node]:
    """The gradients, computed from the replacements in place of the nodes that those replace.

    All of the backward is made anew, so that its nodes keep their order, which is their age.
    """
    if not replacements:
        return list(gradients)
    stop, new = _Before(backward_start, replacements), dict(replacements)
    for node in ancestors(gradients, stop):
        if node not in stop and node.op is not P.Input:
            operands = tuple(new.get(x, x) for x in node.inputs)
            new[node] = Node(node.op, operands, node.params, node.origin)
    return [new.get(node, node) for node in gradients]
