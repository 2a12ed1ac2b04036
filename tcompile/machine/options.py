"""All that a compilation depends on beside its graph. One frozen value goes from `compile` to the
printers, and its `repr` is in the key of whatever is cached."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..ir.extern import Routine
from ..ir.routines import Convolution
from ..ir.user import UserRoutine
from .backends import TRAITS, Traits, check_backend
from .chips import CHIPS, Chip
from .costs import Costs
from .settings import Settings

if TYPE_CHECKING:
    from ..runtime.memory import Allocate

MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Libraries(NamedTuple):
    """Which of NVIDIA's libraries can be called."""

    cublas: bool = False
    cudnn: bool = False
    sliding_windows: bool = False  # PyTorch's operators reach cuDNN's attention, but not with these


@dataclass(frozen=True)
class CompileOptions:
    """All that a compilation depends on beside its graph.

    `compile` fills in what the user asked for. Once the graph's device is known, `resolved` adds
    the chip, the back end's traits, the settings and the libraries.
    """

    # What the user asked for.
    backend: str = "auto"
    mode: str | None = None
    # Bytes or a fraction. It only chooses among graphs, so nothing cached depends on it.
    memory_budget: int | float | None = field(default=None, repr=False)
    budget_is_strict: bool = field(default=True, repr=False)  # or else as near to it as can be
    lazy_outputs: bool = False  # whether a large result waits until something reads it
    target: str | None = None  # for a report: the chip to plan for. Then nothing is built.
    under_pytorch: bool = False  # whether library steps can call PyTorch's operators
    serves_ones: bool = False  # for `export`: whether a symbolic size may be 1
    # Gives the CPU's memory for results that users get, where ours will not do.
    allocate_result: Allocate | None = field(default=None, repr=False)

    # What `codegen.backends.resolved` fills in, once the graph's device is known.
    settings: Settings = field(default_factory=Settings)
    chip: Chip = CHIPS["cpu"]
    traits: Traits = TRAITS["c"]
    libraries: Libraries = field(default_factory=Libraries)

    @property
    def costs(self) -> Costs:
        return self.chip.costs

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def tunes(self) -> bool:
        return self.mode in ("max-autotune", "max-autotune-no-cudagraphs")

    @property
    def attention_threads(self) -> int:
        """How many threads attention must find work for. A GPU's grid sees to that itself."""
        return self.chip.units if self.traits.holds_rows else 1

    def for_routine(self, routine: Routine) -> CompileOptions:
        """The options for a routine's plain definition.

        As in PyTorch, the matmuls within a convolution have a TF32 switch of their own.
        """
        if not isinstance(routine, Convolution):
            return self
        precision = "high" if self.settings.convolution_tf32 else "highest"
        return replace(self, settings=self.settings._replace(matmul_precision=precision))

    def reason_to_generate(self, routine: Routine) -> str | None:
        if isinstance(routine, UserRoutine):  # it has no plain definition
            return None
        if not getattr(self.libraries, routine.library):
            return (
                "cuDNN is not installed" if self.settings.libraries else "config.libraries is off"
            )
        if isinstance(routine, Convolution) and not self.settings.cudnn_convolution:
            return "backends.cudnn.enabled is off"
        return None


def checked_options(
    backend: Any, mode: Any, memory_budget: Any, lazy_outputs: Any
) -> CompileOptions:
    """The options for these arguments of `compile`. Bad ones raise an error."""
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(map(repr, MODES))}")
    if not isinstance(lazy_outputs, bool):
        raise TypeError(f"lazy_outputs must be True or False, not {lazy_outputs!r}")
    budget = _checked_budget(memory_budget)
    return CompileOptions(check_backend(backend), mode, budget, lazy_outputs=lazy_outputs)


def _checked_budget(budget: Any) -> int | float | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(
            f"memory_budget must be bytes (an int) or a fraction (a float), not {budget!r}"
        )
    if isinstance(budget, numbers.Integral):
        if budget < 0:
            raise ValueError(f"memory_budget must not be negative, and is {budget}")
        return int(budget)
    if not 0 <= float(budget) <= 1:
        raise ValueError(
            f"a float memory_budget is a fraction from 0 to 1, not {budget}; give bytes as an int"
        )
    return float(budget)
