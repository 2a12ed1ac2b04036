"""The error for a name that tcompile lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def lacking(owner: str, name: str) -> AttributeError:
    advice = ". If PyTorch has it, tcompile does not yet: docs/operators.md lists what is supported"
    return AttributeError(f"{owner} has no attribute {name!r}{'' if name[:1] == '_' else advice}")


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Assign it under `if not TYPE_CHECKING`, or checkers accept any name."""

    def __getattr__(name: str) -> NoReturn:
        raise lacking(f"module {module!r}", name)

    return __getattr__


class Missing:
    """Stands in Tensor's class for a method that PyTorch has. A `__getattr__` would slow all others."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise lacking("Tensor", self.name)


MISSING_METHODS = """
    align_as align_to angle apply_ as_strided_ as_strided_scatter as_subclass cholesky
    cholesky_inverse cholesky_solve coalesce conj_physical frexp gcd geqrf histogram i0 igamma
    igammac imag indices isreal istft lcm lu lu_solve map_ matrix_exp mvlgamma names narrow_copy
    nextafter nonzero_static pinverse qr refine_names rename set_ share_memory_ sparse_mask stft
    storage svd to_dense to_sparse to_sparse_csr triangular_solve values
""".split()  # noqa: SIM905
