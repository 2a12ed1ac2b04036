"""Switches that scripts set for PyTorch's libraries. Only the one for TF32 changes a result.

tcompile uses neither cuDNN nor MPS. Its convolutions are matmuls, and follow their precision.
"""

from .core.state import change_settings, shared
from .ops.deferred import importable

__all__ = ["cuda", "cudnn", "get_float32_matmul_precision", "mps", "set_float32_matmul_precision"]


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU multiplies float32 matrices in TF32, on its tensor cores."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f'the precision must be "highest", "high" or "medium", not {precision!r}')
    change_settings(matmul_precision=precision)


def get_float32_matmul_precision() -> str:
    return shared.settings.matmul_precision


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes a GPU's results repeat bit for bit, as the CPU's do. No operator has to warn."""
    change_settings(deterministic=bool(mode))


def are_deterministic_algorithms_enabled() -> bool:
    return shared.settings.deterministic


class _Matmul:
    @property
    def allow_tf32(self) -> bool:
        return shared.settings.matmul_precision != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        set_float32_matmul_precision("high" if allowed else "highest")

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, name: str) -> None:
        if name not in ("ieee", "tf32", "none"):
            raise RuntimeError(f'fp32_precision is "ieee", "tf32" or "none", not {name!r}')
        self.allow_tf32 = name == "tf32"


cuda = importable(f"{__name__}.cuda", matmul=_Matmul())
cudnn = importable(
    f"{__name__}.cudnn",
    allow_tf32=True,
    benchmark=False,
    deterministic=False,
    enabled=True,
    is_available=lambda: False,
    version=lambda: None,
)
mps = importable(f"{__name__}.mps", is_available=lambda: False, is_built=lambda: False)
