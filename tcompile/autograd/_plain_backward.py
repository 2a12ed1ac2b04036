"""Runs a backward that was compiled for plain gradients on batched ones, and on dual ones."""

from __future__ import annotations

from collections.abc import Callable

from ..core.batching import batch_sizes
from ._api import stacked
from ._levels import only_dual, running_transforms
from ._node import Grads
from ._tangents import has_tangents, primal_of, tangents_of, with_tangent
from ._vmap import one_sample, stacked_samples


def is_transformed(grads: Grads) -> bool:
    return bool(batch_sizes(grads)) or any(map(has_tangents, grads))


def on_plain_gradients(backward: Callable[[Grads, bool], Grads], grads: Grads, keep: bool) -> Grads:
    """Takes one level off. `backward(grads, keep)` is linear, and comes here again for any other."""
    if any(map(has_tangents, grads)):
        *outer, level = running_transforms().dual
        tangents = [None if g is None else tangents_of([g], level)[0] for g in grads]
        primals = [None if g is None else primal_of(g, level) for g in grads]
        with only_dual(tuple(outer)):
            is_constant = all(tangent is None for tangent in tangents)
            pushed = None if is_constant else backward(tangents, True)
            results = backward(primals, keep)
        for place, (result, tangent) in enumerate(zip(results, pushed or ())):
            if result is not None and tangent is not None:
                results[place] = with_tangent(result, tangent, level)
        return results
    level, size = batch_sizes(grads).popitem()
    stacks = [None if g is None else stacked_samples(g, level, size) for g in grads]
    rows = [
        backward([None if stack is None else stack[n] for stack in stacks], keep or n < size - 1)
        for n in range(size)
    ]
    return [
        None if column[0] is None else one_sample(stacked(list(column), column[0]._meta), 0, level)
        for column in zip(*rows)
    ]
