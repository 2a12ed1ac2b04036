"""Trees: tuples, lists and dicts, nested to any depth. Anything else is a leaf.

These are `torch.func`'s rules, by which a subclass is a leaf and a rebuilt container keeps its type.
So they differ from `core/nested.py`, and they run where `compile` observes what they read.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

Tree = Any


def _children(tree: Tree) -> list[Tree] | None:
    if type(tree) in (dict, OrderedDict):
        return list(tree.values())
    is_sequence = type(tree) in (tuple, list) or (
        isinstance(tree, tuple) and hasattr(tree, "_make")
    )
    return list(tree) if is_sequence else None


def leaves_of(tree: Tree) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [x for child in children for x in leaves_of(child)]


def rebuilt(model: Tree, leaves: Iterable[object]) -> Tree:
    """A tree like `model`, with other leaves."""
    return _filled(model, iter(leaves))


def _filled(model: Tree, leaves: Iterator[object]) -> Tree:
    children = _children(model)
    if children is None:
        return next(leaves)
    items, kind = [_filled(child, leaves) for child in children], type(model)
    if isinstance(model, dict):
        return kind(zip(model, items))
    return kind(items) if kind in (tuple, list) else kind(*items)


def matched(given: Tree, model: Tree, broadcast: bool = False) -> list[Any] | None:
    """What `given` has for each leaf of `model`, or None if they differ in form.

    With `broadcast`, a leaf of `given` may stand for a whole branch.
    """
    own, theirs = _children(given), _children(model)
    if own is None:
        return [given] * len(leaves_of(model)) if broadcast or theirs is None else None
    if theirs is None or len(own) != len(theirs):
        return None
    if isinstance(given, dict) or isinstance(model, dict):
        if not (isinstance(given, dict) and isinstance(model, dict) and set(given) == set(model)):
            return None
        own = [given[key] for key in model]
    found = []
    for child, other in zip(own, theirs):
        if (part := matched(child, other, broadcast)) is None:
            return None
        found += part
    return found


def form_of(tree: Tree) -> str:
    """The tree's structure as text, for messages."""
    return repr(rebuilt(tree, ["*"] * len(leaves_of(tree)))).replace("'*'", "*")
