"""Probability distributions, spelled as in `torch.distributions`."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from ..ops.missing import missing_names
from ._base import Distribution
from ._composed import Independent, LogNormal, MixtureSameFamily, TransformedDistribution
from ._continuous import Beta, Dirichlet, Laplace, MultivariateNormal, Normal, Uniform
from ._discrete import Bernoulli, Categorical, OneHotCategorical
from ._kl import kl_divergence, register_kl
from ._transforms import AffineTransform, ExpTransform, SigmoidTransform, TanhTransform, Transform

__all__ = [
    "AffineTransform", "Bernoulli", "Beta", "Categorical", "Dirichlet", "Distribution",
    "ExpTransform", "Independent", "Laplace", "LogNormal", "MixtureSameFamily",
    "MultivariateNormal", "Normal", "OneHotCategorical", "SigmoidTransform", "TanhTransform",
    "Transform", "TransformedDistribution", "Uniform", "kl_divergence", "register_kl",
]  # fmt: skip

# Scripts also import them by PyTorch's files, as in `distributions.normal.Normal`.
_FILES = """
    bernoulli beta categorical dirichlet distribution independent kl laplace log_normal
    mixture_same_family multivariate_normal normal one_hot_categorical transformed_distribution
    transforms uniform
"""
for _name in _FILES.split():
    _file = globals()[_name] = sys.modules[f"{__name__}.{_name}"] = ModuleType(
        f"{__name__}.{_name}"
    )
    vars(_file).update({name: globals()[name] for name in __all__})

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
