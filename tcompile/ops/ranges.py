"""`record_function`: a named range for whichever profiler is watching."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..core.state import state
from . import nvtx

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class record_function:
    """A context manager or a decorator. NVIDIA's profilers see its range, and so does PyTorch's.

    Inside a compiled function PyTorch's does not, since kernels are fused across the range's ends.
    """

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self._open: list[Any] = []  # for each entry, PyTorch's range or None

    def __enter__(self) -> record_function:
        nvtx.range_push(self.name)
        profiler, theirs = sys.modules.get("torch.autograd.profiler"), None
        if state.tape is None and profiler is not None and profiler._is_profiler_enabled:
            theirs = profiler.record_function(self.name, self.args).__enter__()
        self._open.append(theirs)
        return self

    def __exit__(self, *error: object) -> None:
        if (theirs := self._open.pop()) is not None:
            theirs.__exit__(*error)
        nvtx.range_pop()

    def __call__(self, function: Decorated) -> Decorated:
        @functools.wraps(function)
        def in_range(*args: object, **kwargs: object) -> Any:
            with record_function(self.name, self.args):
                return function(*args, **kwargs)

        return cast(Decorated, in_range)
