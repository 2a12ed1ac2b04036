"""The few settings that are not arguments of `compile`."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class Config:
    # Whether a sound `autograd.Function` is traced into the graph. If not, each is a graph break.
    capture_autograd_function: bool = True
    # Attribute names, and patterns of them, that a traced `Function.backward` may not read.
    strict_backward_banned: list[str] = field(
        default_factory=lambda: [
            "stride",
            "storage_offset",
            "layout",
            "requires_grad",
            "data",
            "is_*",
        ]
    )
    # Graphs for one compiled function. Past this, calls that fit none of them run eagerly.
    recompile_limit: int = 64


config = Config()
