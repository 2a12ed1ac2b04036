"""Helpers for parameters and gradients, spelled as in `torch.nn.utils`."""

from typing import TYPE_CHECKING

from ...ops.deferred import importable
from ...ops.missing import missing_names
from . import parametrizations, parametrize, rnn
from ._gradients import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from ._norms import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm
from ._parameters import parameters_to_vector, skip_init, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "skip_init",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]

clip_grad = importable(
    f"{__name__}.clip_grad", clip_grad_norm_=clip_grad_norm_, clip_grad_value_=clip_grad_value_
)
importable(
    f"{__name__}.weight_norm", weight_norm=weight_norm, remove_weight_norm=remove_weight_norm
)
importable(f"{__name__}.spectral_norm", spectral_norm=spectral_norm)

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
