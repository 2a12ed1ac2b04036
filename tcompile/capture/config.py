"""The few settings that are not arguments of `compile`."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core.state import change_settings, shared


@dataclass(slots=True)
class Config:
    """The settings in `tcompile.config`. Assign to an attribute to change one."""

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

    @property
    def libraries(self) -> bool:
        """Whether a GPU's plans may call cuBLAS and cuDNN. If not, every step is generated."""
        return shared.settings.libraries

    @libraries.setter
    def libraries(self, allowed: bool) -> None:
        change_settings(libraries=bool(allowed))


config = Config()
