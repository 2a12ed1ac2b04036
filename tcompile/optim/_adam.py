"""Adam, and its variants."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ..core.tensor import Tensor
from ..ops.pointwise import where
from ._fused import FusedOptimizer, State
from ._optimizer import Group, Params


def _move_averages(grad: Tensor, state: State, settings: SimpleNamespace) -> None:
    state["exp_avg"] = state["exp_avg"] + (1 - settings.beta1) * (grad - state["exp_avg"])
    state["exp_avg_sq"] = settings.beta2 * state["exp_avg_sq"] + (1 - settings.beta2) * grad * grad


class Adam(FusedOptimizer):
    """Steps by the gradient's moving average, over the root of its square's."""

    _NUMBERS = ("betas", "eps")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if not any(all(isinstance(beta, kind) for beta in betas) for kind in (float, Tensor)):
            raise ValueError(f"betas must be two floats or two tensors, not {betas}")
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        names = "step", "exp_avg", "exp_avg_sq"
        return (*names, "max_exp_avg_sq") if group["amsgrad"] else names

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        _move_averages(grad, state, settings)
        square = state["exp_avg_sq"]
        if settings.amsgrad:
            square = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(square)
        size = settings.lr / (1 - settings.beta1 ** state["step"])
        correction = (1 - settings.beta2 ** state["step"]).rsqrt()
        return parameter - size * (state["exp_avg"] / (square.sqrt() * correction + settings.eps))


class AdamW(Adam):
    """Adam, with weight decay that shrinks the parameter and is no part of the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be an Adam's
            group["decoupled_weight_decay"] = True


class Adamax(FusedOptimizer):
    """Adam, with a decaying maximum in place of the root of the mean square."""

    _NUMBERS = ("betas", "eps")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_inf"

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        state["exp_avg"] = state["exp_avg"] + (1 - settings.beta1) * (grad - state["exp_avg"])
        state["exp_inf"] = (settings.beta2 * state["exp_inf"]).maximum(grad.abs() + settings.eps)
        size = settings.lr / (1 - settings.beta1 ** state["step"])
        return parameter - size * (state["exp_avg"] / state["exp_inf"])


class NAdam(FusedOptimizer):
    """Adam with Nesterov momentum, which warms up at the rate `momentum_decay`."""

    _NUMBERS = ("betas", "eps", "momentum_decay")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "mu_product", "exp_avg", "exp_avg_sq"

    def _first_number(self, name: str, group: Group) -> float:
        return 1 if name == "mu_product" else 0

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        _move_averages(grad, state, settings)
        now, next = [
            settings.beta1 * (1 - 0.5 * 0.96 ** (step * settings.momentum_decay))
            for step in (state["step"], state["step"] + 1)
        ]
        product = state["mu_product"] = state["mu_product"] * now
        ahead = (1 - now) / (1 - product) * grad + next / (1 - product * next) * state["exp_avg"]
        spread = (state["exp_avg_sq"] / (1 - settings.beta2 ** state["step"])).sqrt() + settings.eps
        return parameter - settings.lr * (ahead / spread)


class RAdam(FusedOptimizer):
    """Adam that trusts the mean square only as far as it has seen enough gradients."""

    _NUMBERS = ("betas", "eps")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        _move_averages(grad, state, settings)
        decayed = settings.beta2 ** state["step"]
        limit = 2 / (1 - settings.beta2) - 1
        length = limit - 2 * state["step"] * decayed / (
            1 - decayed
        )  # of the equivalent plain average
        trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        adaptive = (trust * (1 - decayed)).sqrt() / (state["exp_avg_sq"].sqrt() + settings.eps)
        size = settings.lr / (1 - settings.beta1 ** state["step"])
        return parameter - size * state["exp_avg"] * where(length > 5, adaptive, 1.0)
