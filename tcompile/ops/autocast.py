"""Which precision an operator runs in under `autocast`. These decorators go inside `@op`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..core.dispatch import seams
from ..core.state import state
from ..core.tensor import Tensor
from ..ir.dtypes import DType, float32
from ..ir.layout import CPU
from .arguments import cast

Operator = TypeVar("Operator", bound=Callable[..., Any])


Choice = Callable[[DType, set[DType]], DType]  # from autocast's dtype, and the operands'


def _lower(lower: DType, given: set[DType]) -> DType:
    return lower


def _full(lower: DType, given: set[DType]) -> DType:
    return float32


def _common(lower: DType, given: set[DType]) -> DType:
    return next(iter(given)) if len(given) == 1 else float32


# PyTorch has other lists for CUDA, in ATen/autocast_mode.h. These go by the name of the operator
# that the user calls, and are applied before the decorators.
FULL_ON_CUDA = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow square
    softplus layer_norm rms_norm group_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss cross_entropy hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp nearest filtered prod softmax softmin log_softmax cumprod cumsum vector_norm matrix_norm
    norm normalize sum local_response_norm pairwise_distance multilabel_soft_margin_loss
    lp_pool1d lp_pool2d lp_pool3d
""".split()  # noqa: SIM905
_ON_CUDA: dict[str, Choice] = {
    **dict.fromkeys(FULL_ON_CUDA, _full),
    **dict.fromkeys(("addmv", "addr", "mv"), _lower),
    **dict.fromkeys(("addcdiv", "addcmul", "atan2", "bilinear", "cross", "grid_sample"), _common),
}


def lower_dtype(x: object) -> DType | None:
    """Autocast's dtype where the value lies, if it is a tensor that autocast may cast."""
    if state.autocast is None or not isinstance(x, Tensor) or x.dtype.wide is not float32:
        return None
    cpu, cuda = state.autocast
    if x.is_cuda:
        return cuda
    return cpu if x.device is CPU else cuda or cpu


def _converted(
    args: Sequence[object], kwargs: Mapping[str, object], choose: Choice, on_cuda: bool | None
) -> tuple[Any, Any]:
    """Cast the arguments as `choose` says. `on_cuda` limits that to CUDA tensors, or to the others."""

    def lower(x: Any) -> DType | None:
        dtype = lower_dtype(x)
        return dtype if dtype and on_cuda in (None, x.is_cuda) else None

    given = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and lower(x)}

    def convert(x: Any) -> Any:
        return cast(x, choose(dtype, given)) if (dtype := lower(x)) else x

    return tuple(map(convert, args)), {name: convert(x) for name, x in kwargs.items()}


def _for_cuda(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, Any]:
    choose = None if name.endswith("_") else _ON_CUDA.get(name.lstrip("_"))
    return (args, kwargs) if choose is None else _converted(args, kwargs, choose, on_cuda=True)


seams.autocast = _for_cuda


def _casting(function: Any, choose: Choice, on_cuda: bool | None = None) -> Any:
    @functools.wraps(function)
    def casting(*args: object, **kwargs: object) -> Any:
        mode = state.autocast
        if mode is None:
            return function(*args, **kwargs)
        args, kwargs = _converted(args, kwargs, choose, on_cuda)
        state.autocast = None
        try:
            return function(*args, **kwargs)
        finally:
            state.autocast = mode

    return casting


def lower_precision(function: Operator) -> Operator:
    """Under autocast, floating operands take its dtype. It is for matmuls and their like."""
    return _casting(function, _lower)


def full_precision(function: Operator) -> Operator:
    """Under the CPU's autocast, floating operands become float32, for its range."""
    return _casting(function, _full, on_cuda=False)


def common_precision(function: Operator) -> Operator:
    """Under autocast, floating operands of several dtypes all become float32."""
    return _casting(function, _common)
