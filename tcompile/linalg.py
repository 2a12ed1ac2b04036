"""Norms, products and solvers, spelled as in `torch.linalg`."""

from typing import TYPE_CHECKING

from .ops import missing as _missing
from .ops import spellings as _spellings
from .ops.linalg import linalg_cross as cross
from .ops.linalg import matmul, matrix_power, vecdot
from .ops.norms import linalg_norm as norm
from .ops.norms import matrix_norm, vector_norm
from .ops.solvers import LinAlgError, cholesky, det, slogdet, solve, solve_triangular
from .ops.solvers import inverse as inv

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "inv", "matmul", "matrix_norm", "matrix_power", "norm",
    "slogdet", "solve", "solve_triangular", "vecdot", "vector_norm",
]  # fmt: skip

_spellings.publish(globals())
if not TYPE_CHECKING:
    __getattr__ = _missing.missing_names(__name__)
