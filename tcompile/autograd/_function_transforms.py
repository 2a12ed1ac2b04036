"""A custom Function under `vmap` and forward mode: its own `vmap` and `jvp` methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from ..core.batching import batch_sizes, levels_of
from ..core.state import state
from ..core.tensor import Tensor
from ..ir.layout import Level
from ._api import filled_like
from ._tangents import dual_levels, outside_of, own_tangents, set_tangent, tangents_of
from ._vmap import one_sample, stacked_samples

if TYPE_CHECKING:
    from .function import Function, FunctionCtx

ArgumentTangents = dict[Level, list[Tensor | None]]  # for each argument


class VmapInfo(NamedTuple):
    """The `info` that a Function's `vmap` method is given."""

    batch_size: int
    randomness: str


def forward_by_vmap_rule(cls: type[Function], args: Sequence[Any]) -> Any:
    """The values of a Function that has a `vmap` method. Its derivatives stay its own."""
    level, size = batch_sizes(args).popitem()
    dims = tuple([0 if isinstance(x, Tensor) and level in levels_of(x) else None for x in args])
    wholes = [x if dim is None else stacked_samples(x, level, size) for x, dim in zip(args, dims)]
    vmaps, state.vmaps = state.vmaps, dict(state.vmaps)
    try:
        _, randomness = state.vmaps.pop(level, (size, "error"))
        answer = cls.vmap(VmapInfo(size, randomness), dims, *wholes)
    finally:
        state.vmaps = vmaps
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise RuntimeError(f"{cls.__name__}.vmap must return two things: outputs and out_dims")
    result, out_dims = answer
    outputs = result if isinstance(result, tuple) else (result,)
    out_dims = out_dims if isinstance(out_dims, tuple | list) else [out_dims] * len(outputs)
    if len(out_dims) != len(outputs):
        raise RuntimeError(
            f"{cls.__name__}.vmap returned {len(outputs)} outputs, and {len(out_dims)} out_dims"
        )
    samples = [
        one_sample(x, dim, level).clone() if isinstance(x, Tensor) and dim is not None else x
        for x, dim in zip(outputs, out_dims)
    ]
    return tuple(samples) if isinstance(result, tuple) else samples[0]


def tangents_of_arguments(args: Sequence[object]) -> ArgumentTangents:
    """Each argument's tangent, at the levels where any argument has one."""
    tensors, found = [x for x in args if isinstance(x, Tensor)], {}
    for level in dual_levels():
        tangents = tangents_of(tensors, level)
        if any(tangent is not None for tangent in tangents):
            remaining = iter(tangents)
            found[level] = [next(remaining) if isinstance(x, Tensor) else None for x in args]
    return found


def _is_new(output: object, args: Sequence[object]) -> TypeGuard[Tensor]:
    return isinstance(output, Tensor) and not any(output is x for x in args)


def prepare_outputs(args: Sequence[object], outputs: Sequence[object]) -> None:
    """Give new outputs a place for tangents, before they are saved, so that the saved ones share it."""
    for output in outputs:
        if _is_new(output, args):
            own_tangents(output)


def push_through_jvp(
    cls: type[Function],
    ctx: FunctionCtx,
    args: Sequence[object],
    tangents: ArgumentTangents,
    outputs: Sequence[object],
    results: Sequence[Any],
    non_differentiable: Sequence[Tensor],
) -> None:
    """Set the results' tangents with the Function's `jvp`.

    `outputs` are what `forward` returned, and `results` the same with their histories.
    """
    for output, result in zip(outputs, results):
        if result is not output and isinstance(output, Tensor):
            own_tangents(result, output if _is_new(output, args) else None)
    finals = {id(x): result for x, result in zip(outputs, results) if _is_new(x, args)}
    ctx._in_jvp = tuple([finals.get(id(x), x) for x in ctx._for_forward])
    for level in tangents:
        given = [
            filled_like(x._meta, 0)
            if t is None and isinstance(x, Tensor) and ctx._materialize
            else t
            for x, t in zip(args, tangents[level])
        ]
        with outside_of(level):
            answer = cls.jvp(ctx, *given)
        found = answer if isinstance(answer, tuple) else (answer,)
        if len(found) != len(results):
            raise RuntimeError(
                f"{cls.__name__}.jvp returned {len(found)} tangents for {len(results)} outputs"
            )
        for output, result, tangent in zip(outputs, results, found):
            if tangent is None or any(output is x for x in non_differentiable):
                continue
            if not isinstance(tangent, Tensor) or tangent.shape != getattr(result, "shape", None):
                raise RuntimeError(
                    f"{cls.__name__}.jvp must return None or a tensor of its shape for each output"
                )
            if result.is_floating_point():
                set_tangent(result, tangent, level)
    ctx._in_jvp = None
