"""Tries a library on a small input, the first time that a kind of call meets a GPU and a version.

The oracle is the routine's plain definition, in NumPy. Verdicts are kept on disk.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ...ir.dtypes import converted, float32
from ...ir.extern import Strided, definition
from ...ir.interpret import interpret
from ...ir.layout import inverse, strides_in_order
from ...ir.routines import ALIGNMENT, AttentionBackward, AttentionForward, Convolution
from .. import cache as disk
from ..memo import compiler_version
from ..memory import Buffer, size_class
from .provider import LibraryError, Problem, Provider, Refused

if TYPE_CHECKING:
    from .device import Gpu

# Of a result's largest entry. A mistake in a layout, a mask or a scale is of the order of 1.
_TOLERANCE = {"bfloat16": 4e-2, "float16": 6e-3, "float32": 1e-4, "float64": 1e-10}


def sample_of(problem: Problem) -> Problem:
    """A small problem with the same routine, types and layouts. It stands for the whole kind."""
    shapes = ([x.shape for x in each] for each in (problem.operands, problem.results))
    routine, *small = problem.routine.sample(*shapes)

    def shrunk(x: Strided, shape: tuple[int, ...]) -> Strided:
        order = routine.order if isinstance(routine, Convolution) else x.order
        if len(shape) == 3:  # a stack of matrices, however it is interleaved
            order = (0, *(dim for dim in order if dim))
        return Strided.dense(shape, order, x.dtype)

    operands, results = (
        tuple(map(shrunk, *pair)) for pair in zip((problem.operands, problem.results), small)
    )
    results = tuple(map(_with_gaps, results, problem.results))
    return Problem(routine, operands, results, problem.settings, ALIGNMENT)


def _with_gaps(dense: Strided, like: Strided) -> Strided:
    """The dense layout, with gaps between its elements along the dimensions where `like` has any.

    A result has gaps if it is a piece of a larger buffer.
    """
    room = list(dense.shape)
    for outer, inner in pairwise(dim for dim in like.order if like.shape[dim] > 1):
        if like.strides[outer] > like.strides[inner] * like.shape[inner]:
            room[inner] *= 2
    return dense._replace(strides=strides_in_order(tuple(room), dense.order))


def fault_of(gpu: Gpu, provider: Provider, sample: Problem) -> str | None:
    """What the provider gets wrong with the sample, if anything."""
    about = [compiler_version(), gpu.name, provider.name]
    path = disk.folder("verdicts") / disk.key(*about, repr(sample))
    if (stored := disk.read(path)) is not None:
        return json.loads(stored)["fault"]
    try:
        fault = _compare(gpu, provider, sample)
    except Refused as error:
        fault = f"it refuses a small input ({error})"
    except LibraryError as error:  # not kept, since it may pass, as when memory was short
        return f"it fails on a small input ({error})"
    verdict = {"about": about, "call": str(sample), "fault": fault}
    disk.write([path], json.dumps(verdict).encode())
    return fault


def stored(gpu: str, library: str) -> Iterator[dict[str, Any]]:
    """The verdicts on disk, by the names of a GPU and a provider."""
    with suppress(OSError):
        for path in sorted(disk.folder("verdicts").iterdir()):
            verdict = json.loads(disk.read(path) or "{}")
            if verdict.get("about") == [compiler_version(), gpu, library]:
                yield verdict


def _compare(gpu: Gpu, provider: Provider, sample: Problem) -> str | None:
    """Run the sample in the library and in NumPy. Returns what the library got wrong, or None."""
    planned = provider.plan(sample)
    values = _values_for(sample)
    operands = [_uploaded(gpu, *pair) for pair in zip(values, sample.operands)]
    results = [_uploaded(gpu, np.nan, x) for x in sample.results]
    workspace = gpu.allocate(size_class(planned.workspace_bytes))
    addresses = [block.address for block in operands + results]
    planned.enqueue(addresses, workspace.address, gpu.current.stream)
    expected = interpret(definition(*sample[:3]), values, {})  # each in memory's order

    dtype = sample.operands[0].dtype
    is_tf32 = dtype is float32 and sample.settings.matmul_tf32
    tolerance = _TOLERANCE["float16" if is_tf32 else dtype.name]
    for layout, block, right in zip(sample.results, results, expected):
        got = _downloaded(gpu, block, layout)
        wanted = _laid_out(right.transpose(inverse(layout.order)), layout).astype(np.float64)
        is_gap = np.isnan(wanted)
        if not np.isnan(got[is_gap]).all():
            return "on a small input it writes between the elements of its result"
        error = np.abs(got - wanted)[~is_gap].max() / np.nanmax(np.abs(wanted))
        if not error <= tolerance:
            return f"on a small input it differs from NumPy by {error:.2g}"
    return None


def _values_for(sample: Problem) -> list[np.ndarray]:
    """Operands on which to try a library.

    They are random, except for a forward's results: with others, the weights would overflow.
    """
    routine, layouts, rng = sample.routine, sample.operands, np.random.default_rng(0)
    values = [converted(rng.standard_normal(x.shape), x.dtype) for x in layouts]
    if isinstance(routine, AttentionBackward):
        forward = AttentionForward(routine.scale, routine.causal, routine.window)
        plain = [Strided.dense(x.shape, range(4), x.dtype) for x in layouts]
        graph = definition(forward, plain[:3], [plain[3], plain[5]])
        values[3], values[5] = interpret(graph, values[:3], {})
    return values


def _laid_out(values: np.ndarray | float, layout: Strided) -> np.ndarray:
    """The values in this layout. Its gaps, if it has any, hold NaNs."""
    array = np.full(layout.meta.span(), np.nan, layout.dtype.numpy)
    steps = [stride * array.itemsize for stride in layout.strides]
    np.ndarray(layout.shape, array.dtype, array, 0, steps)[...] = values
    return array


def _uploaded(gpu: Gpu, values: np.ndarray | float, layout: Strided) -> Buffer:
    array = _laid_out(values, layout)
    block = gpu.allocate(size_class(array.nbytes))
    gpu.upload(block.address, array.ctypes.data, array.nbytes)
    return block


def _downloaded(gpu: Gpu, block: Buffer, layout: Strided) -> np.ndarray:
    """A block's values on the host, in memory's order and with its gaps."""
    array = np.empty(layout.meta.span(), layout.dtype.numpy)
    gpu.download(array.ctypes.data, block.address, array.nbytes)
    return array.astype(np.float64)
