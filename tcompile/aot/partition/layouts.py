"""Saves a value in the order in which matmuls read it, where both halves would copy it to that.

Attention's output is such a value: the next layer reads it with its heads merged.
"""

from __future__ import annotations

from collections.abc import Collection

from ...ir import primitives as P
from ...ir.graph import Builder, Node, Users, ancestors, strided, users_of
from ...passes.primitives import before_views
from .joint import JointGraph


def in_useful_order(saved: list[Node], joint: JointGraph) -> list[Node]:
    """The values to save, each in the order of dimensions in which it will be read.

    A value that gives way to another is redefined, as a view of that one.
    """
    in_forward = ancestors(joint.results, joint.sources)
    copied = {x.inputs[0] for x in in_forward if x.op is P.Reshape and strided(x) is None}
    if not copied:
        return saved
    at_hand, fixed = set(saved), {*joint.sources, *joint.results}
    users = users_of(x for x in ancestors(joint.gradients, at_hand) if x not in at_hand)
    return [x if x in fixed else _stored_as(x, _views_up_to(copied, x, users)) for x in saved]


def _views_up_to(copied: Collection[Node], node: Node, users: Users) -> list[Node]:
    """The views through which its uses go, if they lead to one that is copied. Beside those it may
    be widened and multiplied, as an attention's output is by its gradient."""
    views: list[Node] = []
    while node not in copied:
        uses = [
            x for x in users[node] if views or node.op is not P.Matmul or not _is_scaled(x, users)
        ]
        if len(uses) != 1 or uses[0].op not in (P.Permute, P.Reshape):
            return []
        (node,) = uses
        views.append(node)
    return views


def _is_scaled(user: Node, users: Users) -> bool:
    if user.op in (P.Permute, P.Reshape, P.Cast):
        return bool(users[user]) and all(_is_scaled(x, users) for x in users[user])
    return user.op is P.Mul


def _stored_as(node: Node, views: list[Node]) -> Node:
    if not views or node.op is P.Result or node.op in P.FALLIBLE:
        return node
    build = Builder(before=node)
    value = build(node.op, node.inputs, *node.params)
    if any(x.age >= value.age for x in node.inputs):  # it stands in for another node already
        return node
    for view in views:
        value = build(view.op, [value], *view.params)
    stored = build(P.Cast, [value], value.dtype)  # no view can be saved, and this costs nothing
    original = before_views(build, views[-1], stored)
    assert original is not None
    node.redefine(original)
    return stored
