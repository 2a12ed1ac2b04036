"""Switches that scripts set for PyTorch's libraries. They are kept, and change no result.

tcompile uses neither cuDNN nor MPS, and a switch that allows less precision does not demand it.
"""

from types import SimpleNamespace

__all__ = ["cuda", "cudnn", "get_float32_matmul_precision", "mps", "set_float32_matmul_precision"]

cuda = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False))
cudnn = SimpleNamespace(
    allow_tf32=True, benchmark=False, deterministic=False, enabled=True, is_available=lambda: False
)
mps = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)
_allowed = SimpleNamespace(precision="highest")


def set_float32_matmul_precision(precision: str) -> None:
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f'the precision must be "highest", "high" or "medium", not {precision!r}')
    _allowed.precision, cuda.matmul.allow_tf32 = precision, precision != "highest"


def get_float32_matmul_precision() -> str:
    return _allowed.precision
