"""Special functions, spelled as in `torch.special`."""

from typing import TYPE_CHECKING

from .ops import missing as _missing
from .ops import spellings as _spellings
from .ops.maths import exp2, logit, sinc, xlog1py, xlogy
from .ops.pointwise import erf, expm1, log1p, round
from .ops.pointwise import sigmoid as expit
from .ops.reduction import log_softmax, logsumexp, softmax
from .ops.special import digamma, entr, erfc, erfinv, ndtr, ndtri, polygamma
from .ops.special import digamma as psi
from .ops.special import lgamma as gammaln

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "gammaln", "log1p",
    "log_softmax", "logit", "logsumexp", "ndtr", "ndtri", "polygamma", "psi", "round", "sinc",
    "softmax", "xlog1py", "xlogy",
]  # fmt: skip

_spellings.publish(globals())
if not TYPE_CHECKING:
    __getattr__ = _missing.missing_names(__name__)
