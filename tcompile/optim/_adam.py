"""Adam, and Adam with decoupled weight decay."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.dtypes import float32
from ..ops.creation import zeros, zeros_like
from ._optimizer import Group, Optimizer, check_range

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")


def _adam(
    params: list[Any],
    states: list[dict[str, Tensor]],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    amsgrad: bool,
    maximize: bool,
) -> None:
    for parameter, state in zip(params, states):
        grad = -parameter.grad if maximize else parameter.grad
        if weight_decay != 0 and decoupled:
            parameter.mul_(1 - lr * weight_decay)
        elif weight_decay != 0:
            grad = grad + weight_decay * parameter
        mean = state["exp_avg"].lerp_(grad, 1 - betas[0])
        square = state["exp_avg_sq"].mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
        if amsgrad:
            square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
        step = state["step"].add_(1).double()
        size, spread = lr / (1 - betas[0] ** step), (1 - betas[1] ** step).sqrt()
        parameter.sub_(size * (mean / (square.sqrt() / spread + eps)))


class Adam(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        check_range(lr=lr, eps=eps, weight_decay=weight_decay)
        check_range(0, 1, beta1=betas[0], beta2=betas[1])
        super().__init__(
            params,
            dict(
                zip(
                    _SETTINGS,
                    (lr, betas, eps, weight_decay, decoupled_weight_decay, amsgrad, maximize),
                )
            ),
        )

    def _update(self, group: Group, params: list[Tensor]) -> None:
        states = [self.state[parameter] for parameter in params]
        for parameter, state in zip(params, states):
            if not state:
                state["step"] = zeros((), dtype=float32, device=parameter.device)
                for name in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]):
                    state[name] = zeros_like(parameter)
        self._fused(_adam)(params, states, *[group[name] for name in _SETTINGS])


class AdamW(Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
        )
