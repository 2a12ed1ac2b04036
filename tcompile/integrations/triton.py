"""Lets `kernel[grid](...)` take our tensors. A launch on any others stays Triton's own."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor


def _has_tensor(values: tuple[object, ...]) -> bool:
    return any(isinstance(x, Tensor) or (isinstance(x, tuple) and _has_tensor(x)) for x in values)


def register(kernel_interface: Any) -> None:
    """Triton has no hook for this, so the method that all kernels share is wrapped."""
    plain = kernel_interface.__getitem__

    def with_grid(kernel: object, grid: object) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            if not (_has_tensor(args) or _has_tensor(tuple(kwargs.values()))):
                return plain(kernel, grid)(*args, **kwargs)
            from ..library._internal import launch  # few programs need it

            launch(kernel, itertools.repeat(grid), args, kwargs)
            return None

        return call

    kernel_interface.__getitem__ = with_grid
