"""Weight and spectral normalisation, with the state-dict keys of PyTorch's older functions."""

from __future__ import annotations

from typing import Any

from ...autograd import no_grad
from ...core.tensor import Tensor
from .. import functional as F
from .._module import Module
from ..parameter import Parameter
from .parametrize import _derive


def norm_except(v: Tensor, dim: int | None) -> Tensor:
    """The norm over all dimensions but `dim`.

    As in PyTorch, -1 means the norm of the whole, like None.
    """
    if dim is None or dim == -1:
        return v.norm()
    others = [d for d in range(v.ndim) if d != dim % v.ndim]
    return v.norm(2, others, keepdim=True) if others else v.abs()


def output_dim(module: Module, dim: int | None) -> int:
    return int(getattr(module, "transposed", False)) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def singular_guesses(matrix: Tensor, steps: int, eps: float) -> list[Tensor]:
    if steps < 1:
        raise ValueError(f"n_power_iterations must be positive, not {steps}")
    return [F.normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


@no_grad()
def power_iterate(matrix: Tensor, left: Tensor, right: Tensor, steps: int, eps: float) -> None:
    for _ in range(steps):
        left.copy_(F.normalize(matrix @ right, dim=0, eps=eps))
        right.copy_(F.normalize(left @ matrix, dim=0, eps=eps))


def over_largest_singular_value(weight: Tensor, dim: int, u: Tensor, v: Tensor) -> Tensor:
    # Copies, since another forward may move the vectors on before this one's backward.
    return weight / (u.clone() @ (as_matrix(weight, dim) @ v.clone()))


class _Rule:
    suffixes: tuple[str, ...]

    def __init__(self, module: Module, name: str, dim: Any) -> None:
        if module._parameters.get(name) is None:
            raise ValueError(
                f"{type(module).__name__} has no plain parameter {name!r} to normalise"
            )
        self.name, self.dim = name, dim

    def tensors(self, module: Module) -> list[Any]:
        own = {**module._parameters, **module._buffers}
        return [own[self.name + suffix] for suffix in self.suffixes]

    def assign(self, module: Module, value: Tensor) -> None:
        raise RuntimeError(
            f"{self.name} is computed from {self.name}{self.suffixes[0]}; assign to that"
        )


class _WeightNorm(_Rule):
    suffixes = "_v", "_g"

    def compute(self, module: Module) -> Tensor:
        v, g = self.tensors(module)
        return v * (g / norm_except(v, self.dim))


class _SpectralNorm(_Rule):
    suffixes = "_orig", "_u", "_v"
    steps: int
    eps: float
    called = False

    def compute(self, module: Module) -> Tensor:
        weight, u, v = self.tensors(module)
        if not self.called:  # scripts initialise the original through this name
            return weight.detach()
        return over_largest_singular_value(weight, self.dim, u, v)

    def __call__(self, module: Module, args: Any) -> None:
        if not self.called:
            self.called = True
        if module.training:
            weight, u, v = self.tensors(module)
            power_iterate(as_matrix(weight, self.dim).t(), v, u, self.steps, self.eps)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Any:
    rule, weight = _WeightNorm(module, name, dim), getattr(module, name).detach()
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(norm_except(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    _derive(module, name, rule)
    return module


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Any:
    rule, weight = _SpectralNorm(module, name, output_dim(module, dim)), getattr(module, name)
    rule.steps, rule.eps = n_power_iterations, eps
    guesses = singular_guesses(as_matrix(weight, rule.dim), n_power_iterations, eps)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, guess in zip(("_u", "_v"), guesses):
        module.register_buffer(name + suffix, guess)
    _derive(module, name, rule)
    module.register_forward_pre_hook(rule)
    return module


def _remove(module: Module, name: str, kind: type) -> Any:
    rule: Any = module._derived.get(name)
    if not issubclass(type(rule), kind):
        raise ValueError(f"{name!r} of {type(module).__name__} is not normalised in this way")
    rule.called = True
    weight = Parameter(rule.compute(module))
    _derive(module, name, None)
    for suffix in rule.suffixes:
        delattr(module, name + suffix)
    hooks = vars(module).get("_forward_pre_hooks", {})
    for number in [number for number, hook in hooks.items() if hook is rule]:
        del hooks[number]
    module.register_parameter(name, weight)
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Any:
    return _remove(module, name, _WeightNorm)


def remove_spectral_norm(module: Module, name: str = "weight") -> Any:
    return _remove(module, name, _SpectralNorm)
