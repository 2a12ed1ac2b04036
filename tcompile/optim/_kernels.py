"""Runs an update for one parameter as compiled kernels, at little cost in Python.

`compile` would observe the update and check guards on every call. An update reads nothing but its
arguments, so their metadata is guard enough. One program serves parameters of every shape, and it
does not matter which of them have gradients in a step. On a GPU, this gets only the parameters that
`capture/foreach.py` cannot take.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from ..aot.node import BoundRegion
from ..aot.program import Program
from ..capture.capture import Capture
from ..capture.programs import Programs
from ..core.state import recording_on
from ..core.tensor import Tensor, alias
from ..ir.layout import Meta, make_meta
from ..machine.backends import resolve_backend
from ..machine.options import CompileOptions
from ..runtime.bounded import BoundedDict

Row = Sequence[Tensor]  # a parameter's gradient, the parameter, and its state
_Known = tuple[Program, BoundRegion, list[int]]  # and the places of the tensors that it takes
_REMEMBERED_LAYOUTS = 4096


def _flattened(row: Row) -> list[Tensor]:
    """The row's memory in one dimension, if its elements lie in the same order everywhere."""
    layouts = {(x._meta.shape, x._meta.strides) for x in row if x.ndim}
    flat = len(layouts) == 1 and row[1]._meta.is_dense()
    flattened = [alias(x) for x in row]
    for x in flattened:
        if flat and x.ndim:
            x._meta, x._array = make_meta((x.numel(),), None, x.dtype, x.device), None
    return flattened


class _Kernels:
    def __init__(self, update: Callable[..., None], recipe: Hashable, backend: str) -> None:
        self._update = functools.partial(update, recipe)
        self._programs = Programs("an optimizer's step", None, CompileOptions(backend))
        self._known = BoundedDict[tuple[Meta, ...], _Known](_REMEMBERED_LAYOUTS)

    def run(self, row: Row, shared: Sequence[Tensor]) -> None:
        tensors = (*row, *shared)
        key = tuple([x._meta for x in tensors])
        known = self._known.get(key)
        if len({x._storage for x in tensors}) < len(tensors):  # a graph takes them to be separate
            self._update(row, *shared)
        elif known is not None:
            program, bound, places = known
            program.run(bound, [tensors[place] for place in places], [])
        else:
            self._record(key, _flattened(row), shared)

    def _record(self, key: tuple[Meta, ...], row: Row, shared: Sequence[Tensor]) -> None:
        capture = Capture("an optimizer's step", self._programs, fullgraph=False)
        capture.numpy_may_run = False  # nothing else runs before the flush
        with recording_on(capture):
            self._update(row, *shared)
        flushed = capture.flush()
        if flushed.program is not None and flushed.bound is not None and capture.obstacle is None:
            places = {x: place for place, x in enumerate((*row, *shared))}
            self._known[key] = flushed.program, flushed.bound, [places[x] for x in flushed.inputs]


_kernels = functools.lru_cache(maxsize=256)(_Kernels)


def run_compiled(
    update: Callable[..., None], recipe: Hashable, rows: Sequence[Row], *shared: Tensor
) -> None:
    """`update(recipe, row, *shared)` for each row. It must work element by element, in place."""
    kernels = _kernels(update, recipe, resolve_backend("auto", shared[0].device))
    for row in rows:
        kernels.run(row, shared)
