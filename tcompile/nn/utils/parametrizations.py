"""Ready parametrizations, spelled as in `torch.nn.utils.parametrizations`."""

from __future__ import annotations

from typing import Any

from ...core.tensor import Tensor
from .. import functional as F
from .._module import Module
from . import _norms
from .parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / _norms.norm_except(weight_v, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return _norms.norm_except(weight, self.dim), weight


class _OlderKeys:
    """Lets a checkpoint of `nn.utils.weight_norm` load."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: Module, state: dict[str, Any], prefix: str, *others: object) -> None:
        for number, suffix in enumerate("gv"):
            if (key := f"{prefix}{self.name}_{suffix}") in state:
                state[f"{prefix}parametrizations.{self.name}.original{number}"] = state.pop(key)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Any:
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(_OlderKeys(name))
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = _norms.as_matrix(weight, dim)
            for name, guess in zip(
                ("_u", "_v"), _norms.singular_guesses(matrix, n_power_iterations, eps)
            ):
                self.register_buffer(name, guess)
            _norms.power_iterate(matrix, self._u, self._v, 15, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        if self.training:
            matrix = _norms.as_matrix(weight, self.dim)
            _norms.power_iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return _norms.over_largest_singular_value(weight, self.dim, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Any:
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r}")
    step = _SpectralNorm(weight, n_power_iterations, _norms.output_dim(module, dim), eps)
    return register_parametrization(module, name, step)
