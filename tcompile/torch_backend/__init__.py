"""The compiler under real PyTorch: `torch.compile(model, backend="tcompile")` arrives here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..capture.compile import check_options
from ..capture.programs import Programs
from . import fallbacks
from .graph import CompiledGraph

__all__ = ["backend"]

_OPTIONS = ("backend", "memory_budget")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes one of Dynamo's graphs. It is compiled when it is called, for the tensors it is given."""
    options = options or {}
    for name in options:
        if name not in _OPTIONS:
            raise ValueError(f"tcompile has no option {name!r}; it has {' and '.join(_OPTIONS)}")
    mode = "max-autotune" if mode == "max-autotune-no-cudagraphs" else mode
    budget = options.get("memory_budget")
    checked = check_options(None, options.get("backend", "auto"), mode, budget)
    function = _traced_function()
    programs = partial(Programs, function, None, replace(checked, under_pytorch=True))
    return CompiledGraph(module, function, programs)


backend.reset = fallbacks.named.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def _traced_function() -> str:
    traced = getattr(torch._guards.TracingContext.try_get(), "traced_code", None)
    return traced[0].co_qualname if traced else "forward"
