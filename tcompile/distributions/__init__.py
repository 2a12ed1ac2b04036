"""Probability distributions, spelled as in `torch.distributions`."""

from typing import TYPE_CHECKING

from ..ops.deferred import importable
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
_members = {name: globals()[name] for name in __all__}
globals().update({name: importable(f"{__name__}.{name}", **_members) for name in _FILES.split()})

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
