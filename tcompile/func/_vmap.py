"""`vmap`: its arguments, their checks, and chunks. The batching itself is in `core/batching.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..autograd._internal import check_randomness, is_mapped, mapping, one_sample, results_of_vmap
from ..core.tensor import Tensor, wrap_dim
from ..ir.layout import Level
from ..ops.random import fork_rng
from ..ops.shape import cat
from ._compiled import whole_if_compiled
from ._trees import Tree, form_of, leaves_of, matched, rebuilt

Function = Callable[..., Any]


def vmap(
    func: Function,
    in_dims: Tree = 0,
    out_dims: Tree = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """A function that applies `func` to each slice of its arguments, and stacks the results.

    `in_dims` says along which dimension each argument is sliced; None passes it whole, as keyword
    arguments are. `randomness` is "error", "different" for each sample, or "same" for all.
    `chunk_size` bounds how many samples are computed at once.
    """
    check_randomness(randomness)
    check_chunk_size(chunk_size, "vmap")
    if not all(dim is None or isinstance(dim, int) for dim in leaves_of(out_dims)):
        raise ValueError(f"vmap: out_dims must hold ints and None, and is {out_dims!r}")

    @whole_if_compiled
    def mapped(*args: object, **kwargs: object) -> Any:
        leaves = leaves_of(args)
        dims, size = _input_dims(in_dims, args, leaves)

        def run(part: list[Any], count: int) -> Tree:
            with mapping(count, randomness) as level:
                samples = [x if d is None else one_sample(x, d, level) for x, d in zip(part, dims)]
                return _stacked(func(*rebuilt(args, samples), **kwargs), out_dims, level, count)

        if chunk_size is None or chunk_size >= size:
            return run(leaves, size)
        results = []
        for start in range(0, size, chunk_size):
            count = min(chunk_size, size - start)
            part = [x if d is None else x.narrow(d, start, count) for x, d in zip(leaves, dims)]
            with fork_rng(enabled=randomness == "same" and start + count < size):
                results.append(run(part, count))
        columns = zip(zip(*map(leaves_of, results)), _output_dims(out_dims, results[0]))
        return rebuilt(results[0], [x[0] if d is None else cat(x, d) for x, d in columns])

    return mapped


def check_chunk_size(chunk_size: int | None, caller: str) -> None:
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"{caller}: chunk_size must be None or positive, not {chunk_size}")


def _input_dims(in_dims: Tree, args: Tree, leaves: list[Any]) -> tuple[list[int | None], int]:
    """The mapped dimension of each leaf, and the number of samples."""
    if not isinstance(in_dims, int | tuple):
        raise ValueError(f"vmap: in_dims must be an int or a tuple, not {type(in_dims).__name__}")
    dims = matched(in_dims, args, broadcast=True)
    if dims is None:
        raise ValueError(f"vmap: in_dims {in_dims!r} does not fit arguments like {form_of(args)}")
    for x, dim in zip(leaves, dims):
        if dim is not None and not isinstance(dim, int):
            raise ValueError(f"vmap: in_dims must hold ints and None, and holds {dim!r}")
        if dim is not None and not isinstance(x, Tensor):
            raise ValueError(
                f"vmap: an argument of type {type(x).__name__} cannot be mapped over; give it "
                "None in in_dims"
            )
        if dim is not None and not -x.ndim <= dim < x.ndim:
            raise ValueError(
                f"vmap: a tensor of shape {list(x.shape)} has no dimension {dim} to map over"
            )
    sizes = [x.shape[dim] for x, dim in zip(leaves, dims) if dim is not None]
    if not sizes:
        raise ValueError("vmap needs at least one tensor to map over")
    if len(set(sizes)) > 1:
        raise ValueError(f"vmap: the mapped dimensions must have one size, and have {sizes}")
    return [None if d is None else wrap_dim(d, x.ndim) for x, d in zip(leaves, dims)], sizes[0]


def _output_dims(out_dims: Tree, result: Tree) -> list[int | None]:
    if isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    dims = matched(out_dims, result, broadcast=True)
    if dims is None:
        raise ValueError(
            f"vmap: out_dims {out_dims!r} does not fit a result like {form_of(result)}"
        )
    return dims


def _stacked(result: Tree, out_dims: Tree, level: Level, size: int) -> Tree:
    leaves, dims = leaves_of(result), _output_dims(out_dims, result)
    for x, dim in zip(leaves, dims):
        if dim is None and isinstance(x, Tensor) and is_mapped(x, level):
            raise ValueError("vmap: out_dims is None for a result that differs between samples")
        if dim is not None and not isinstance(x, Tensor):
            raise ValueError(
                f"vmap: the function must return tensors, and returned a {type(x).__name__}; give "
                "that None in out_dims"
            )
    chosen = [(x, wrap_dim(dim, x.ndim + 1)) for x, dim in zip(leaves, dims) if dim is not None]
    stacks = iter(results_of_vmap(chosen, level, size))
    return rebuilt(result, [x if dim is None else next(stacks) for x, dim in zip(leaves, dims)])
