"""The names of the back ends, apart from their generators, which are slow to import."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..ir.graph import Graph
from ..ir.layout import CPU, Device

_ALIASES = {"inductor": "auto", "eager": "numpy", "aot_eager": "numpy"}
_NAMES = ("auto", "c", "triton", "numpy")


def check_backend(name: object, what: str = "backend") -> str:
    known = _ALIASES.get(name, name) if isinstance(name, str) else None
    if known not in _NAMES:
        raise ValueError(f"{what} is {name!r}; expected one of {', '.join([*_NAMES, *_ALIASES])}")
    assert known is not None
    return known


def resolve_backend(name: str, device: Device = CPU) -> str:
    """What a checked name means now."""
    if name == "auto":
        name = check_backend(os.environ.get("TCOMPILE_BACKEND") or "auto", "TCOMPILE_BACKEND")
    return name if name != "auto" else "c" if device is CPU else "triton"


def compiler_for(name: str, mode: str | None = None) -> Callable[[Graph], Any]:
    """A function from a graph to a plan for the back end of this checked name."""

    def compiler(graph: Graph) -> Any:
        from .backends import compile_graph

        device = graph.placement.device if graph.placement else CPU
        return compile_graph(graph, resolve_backend(name, device), mode)

    return compiler
