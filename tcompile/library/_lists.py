"""An operator takes and gives lists of tensors, and autograd wants each tensor by itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..core.nested import leaves_of, mapped
from ..core.tensor import Tensor

Outline = tuple[Any, ...]  # for each value, whether it is a tensor, or the outline of its list


def tensors_of(value: object) -> list[Tensor]:
    return [x for x in leaves_of(value) if isinstance(x, Tensor)]


def with_tensors(value: object, tensors: Iterable[object]) -> Any:
    remaining = iter(tensors)
    return mapped(value, lambda x: next(remaining) if isinstance(x, Tensor) else x)


def outline_of(values: Sequence[Any]) -> Outline:
    parts: list[Any] = []
    for value in values:
        is_list = isinstance(value, list | tuple) and tensors_of(value)
        parts.append(outline_of(value) if is_list else isinstance(value, Tensor))
    return tuple(parts)


def filled(outline: Outline, items: Iterable[Any], other: Any) -> Any:
    """Values shaped as the outline, with an item for each tensor and `other` elsewhere."""
    remaining, parts = iter(items), []
    for part in outline:
        if isinstance(part, tuple):
            parts.append(list(filled(part, remaining, other)))
        else:
            parts.append(next(remaining) if part else other)
    return tuple(parts)


def gradients_of(name: str, outline: Outline, result: object) -> list[Any]:
    """A gradient for each tensor, from what an operator's backward has returned for each argument."""
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(outline) or any(x is not None for x in results[len(outline) :]):
        raise RuntimeError(
            f"the backward of {name} returned {len(results)} gradients for {len(outline)} arguments"
        )
    found = []
    for part, grad in zip(outline, results):
        if isinstance(part, tuple):
            found += gradients_of(name, part, (None,) * len(part) if grad is None else tuple(grad))
        elif part:
            found.append(grad)
        elif grad is not None:
            raise RuntimeError(f"the backward of {name} returned a gradient for what is no tensor")
    return found
