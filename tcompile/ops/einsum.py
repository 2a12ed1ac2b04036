"""Contractions, as sums of single operands and matmuls of pairs."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Sequence
from typing import Any

from ..core.dispatch import op
from ..core.tensor import Tensor, wrap_dim
from .arguments import checked_tensor, integers
from .autocast import common_precision, lower_precision
from .linalg import matmul
from .rearrange import diagonal
from .temporaries import gives_view

__all__ = ["einsum", "inner", "tensordot"]

Labels = list[Any]  # a letter for each dimension; under "...", its distance from the last of those
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _labels(term: str, rank: int | None, covered: int = 0) -> Labels:
    """The label of each dimension in a term.

    An operand has a `rank`. The result has none, and its "..." stands for `covered` dimensions.
    """
    match = _TERM.fullmatch(term)
    if match is None:
        raise RuntimeError(f'einsum: "{term}" must be letters, with at most one "..."')
    before, dots, after = match.groups()
    if rank is not None:
        covered = rank - len(before + after)
        if covered < 0 or (covered and not dots):
            raise RuntimeError(f'einsum: "{term}" does not fit a tensor of {rank} dimensions')
    return [*before, *(range(-covered, 0) if dots else ()), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise RuntimeError(f'einsum: "{equation}" has {len(terms)} operands, not {len(operands)}')
    inputs = [_labels(term, checked_tensor(x).ndim) for term, x in zip(terms, operands)]
    every = [label for labels in inputs for label in labels]
    if not arrow:
        right = "..." + "".join(
            sorted(c for c in every if isinstance(c, str) and every.count(c) == 1)
        )
    output = _labels(right, None, len({c for c in every if isinstance(c, int)}))
    if len(set(output)) < len(output) or not set(output) <= set(every):
        raise RuntimeError(f'einsum: each letter of "{right}" must appear once, and in an operand')
    sizes: dict[Any, int] = {}
    for label, size in zip(every, (size for x in operands for size in x.shape)):
        if size != 1 and sizes.setdefault(label, size) != size:
            name = label if isinstance(label, str) else "..."
            raise RuntimeError(f'einsum: "{name}" stands for sizes {sizes[label]} and {size}')
    return inputs, output


def _without_repeats(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                raise RuntimeError(
                    f'einsum: "{label}" is repeated over dimensions of different sizes'
                )
            rest = [c for place, c in enumerate(labels) if place not in (first, second)]
            return _without_repeats(diagonal(x, 0, first, second), [*rest, label])
    return x, labels


def _summed(x: Tensor, labels: Labels, needed: Labels) -> tuple[Tensor, Labels]:
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return x.sum(dims, dtype=x.dtype) if dims else x, [c for c in labels if c in needed]


def _arranged(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    return x.permute([labels.index(label) for label in order])


def _contracted(
    a: Tensor, of_a: Labels, b: Tensor, of_b: Labels, needed: Labels
) -> tuple[Tensor, Labels]:
    # A size of 1 broadcasts, so the other operand is summed alone.
    shared = [c for c in of_a if c in of_b and a.shape[of_a.index(c)] == b.shape[of_b.index(c)]]
    (a, of_a), (b, of_b) = _summed(a, of_a, needed + shared), _summed(b, of_b, needed + shared)
    inner = [c for c in shared if c not in needed]
    batch = [c for c in of_a if c in of_b and c not in inner]
    rows, columns = [c for c in of_a if c not in of_b], [c for c in of_b if c not in of_a]
    a, b = _arranged(a, of_a, batch + rows + inner), _arranged(b, of_b, batch + inner + columns)
    start = len(batch)
    tall, wide = a.shape[start : start + len(rows)], b.shape[start + len(inner) :]
    if not inner:
        a = a.view(*a.shape, *[1] * len(wide))
        return a * b.view(*b.shape[:start], *[1] * len(tall), *wide), batch + rows + columns
    depth = math.prod(a.shape[start + len(rows) :])
    product = matmul(
        a.reshape(*a.shape[:start], math.prod(tall), depth),
        b.reshape(*b.shape[:start], depth, math.prod(wide)),
    )
    return product.view(*product.shape[:start], *tall, *wide), batch + rows + columns


def _sums_products(equation: str, *operands: Tensor) -> bool:
    inputs, output = _parse(equation, operands)
    return len(inputs) > 1 and any(label not in output for labels in inputs for label in labels)


@gives_view(_sums_products)
@op
def _einsum(equation: str, *operands: Tensor) -> Tensor:
    inputs, output = _parse(equation, operands)
    x, labels = _without_repeats(operands[0], inputs[0])
    for number in range(1, len(operands)):
        needed = output + [label for later in inputs[number + 1 :] for label in later]
        x, labels = _contracted(
            x, labels, *_without_repeats(operands[number], inputs[number]), needed
        )
    return _arranged(*_summed(x, labels, output), output)


def _spelled(numbers: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    if any(n is not ... and not 0 <= n < len(letters) for n in numbers):
        raise ValueError(f"einsum's subscripts run from 0 to {len(letters) - 1}; got {numbers}")
    return "".join("..." if n is ... else letters[n] for n in numbers)


def einsum(*args: Any) -> Tensor:
    """Operands are contracted from left to right."""
    if len(args) < 2:
        raise ValueError("einsum needs an equation and at least one operand")
    if isinstance(args[0], Tensor):  # operand, subscripts, ..., and perhaps the result's subscripts
        result = f"->{_spelled(args[-1])}" if len(args) % 2 else ""
        return _einsum(",".join(map(_spelled, args[1::2])) + result, *args[:-1:2])
    listed = len(args) == 2 and isinstance(args[1], tuple | list)
    return _einsum(args[0], *(args[1] if listed else args[1:]))


@gives_view()
@op
@common_precision
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if not isinstance(dims, tuple | list):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(
                f"tensordot cannot contract {dims} dimensions of {list(a.shape)} and {list(b.shape)}"
            )
        dims = list(range(-dims, 0)), list(range(dims))
    left, right = (
        [wrap_dim(d, x.ndim) for d in integers([listed])] for x, listed in zip((a, b), dims)
    )
    sizes = [(a.shape[i], b.shape[j]) for i, j in zip(left, right)]
    if len(left) != len(right) or any(m != n and 1 not in (m, n) for m, n in sizes):
        raise RuntimeError(
            f"tensordot cannot pair dimensions {left} of {list(a.shape)} with {right} of {list(b.shape)}"
        )
    of_a = list(range(a.ndim))
    of_b = [left[right.index(d)] if d in right else a.ndim + d for d in range(b.ndim)]
    return _contracted(a, of_a, b, of_b, [c for c in of_a + of_b if c not in left])[0]


@gives_view(lambda input, other: input.ndim > 0 and other.ndim > 0)
@op
@lower_precision
def inner(input: Tensor, other: Tensor) -> Tensor:
    if input.ndim == 0 or other.ndim == 0:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(
            f"inner needs equal last sizes, not {input.shape[-1]} and {other.shape[-1]}"
        )
    return tensordot(input, other, ([-1], [-1]))
