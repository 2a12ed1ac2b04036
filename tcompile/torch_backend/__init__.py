"""The compiler under real PyTorch: `torch.compile(model, backend="tcompile")` arrives here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._functorch import config as functorch_config

from ..capture.compile import check_options
from ..runtime.cuda.libraries import seams
from . import fallbacks
from .flex import drop_unmasked_tables
from .floats import read_floats_outside
from .functions import annotate_backwards
from .graph import CompiledGraph
from .interpreted import show_dynamo_all_kernels
from .library import ThroughPytorch
from .memory import HostMemory
from .nodes import annotate, traced_sizes
from .segment import Compiler

__all__ = ["backend"]

seams.through_pytorch = ThroughPytorch
show_dynamo_all_kernels()

_OPTIONS = ("backend", "memory_budget", "lazy_outputs")
_REGION_BUDGET = "_region_activation_memory_budget"


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes one of Dynamo's graphs. It is compiled when it is called, for the tensors it is given."""
    return CompiledGraph(module, compiler_for(module, mode, options or {}))


def compiler_for(
    module: torch.fx.GraphModule, mode: str | None, options: dict[str, Any]
) -> Compiler:
    """Checks the options, and notes on the graph what only Dynamo's compilation knows."""
    for name in options:
        if name not in _OPTIONS:
            raise ValueError(f"tcompile has no option {name!r}; it has {', '.join(_OPTIONS)}")
    budget, lazy = options.get("memory_budget"), options.get("lazy_outputs", False)
    checked = check_options(None, options.get("backend", "auto"), mode, budget, lazy)
    checked = replace(checked, under_pytorch=True, allocate_result=HostMemory)
    if budget is None and (share := _budget_of_pytorch(module)) < 1:
        checked = replace(checked, memory_budget=share, budget_is_strict=False)
    traced = getattr(torch._guards.TracingContext.try_get(), "traced_code", ())
    drop_unmasked_tables(module)
    read_floats_outside(module)
    annotate(module)
    annotate_backwards(module, traced)
    function = traced[0].co_qualname if traced else "forward"
    return Compiler(function, checked, traced_sizes(module))


backend.reset = fallbacks.named.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def _budget_of_pytorch(module: torch.fx.GraphModule) -> float:
    """The lowest of the graph's `region_activation_memory_budget` blocks, or else the global one."""
    marks = [node.meta.get("custom") or {} for node in module.graph.nodes]
    regions = [mark[_REGION_BUDGET] for mark in marks if _REGION_BUDGET in mark]
    share = min(regions, default=functorch_config.activation_memory_budget)
    if not 0 <= share <= 1:
        raise ValueError(f"activation_memory_budget must be from 0 to 1, and is {share}")
    return float(share)
