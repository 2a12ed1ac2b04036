"""Stochastic gradient descent."""

from __future__ import annotations

from types import SimpleNamespace

from ..core.tensor import Tensor
from ._fused import FusedOptimizer, State
from ._optimizer import Group, Params


class SGD(FusedOptimizer):
    """Gradient descent, with momentum if asked."""

    _NUMBERS = ("momentum", "dampening")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum, and no dampening")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] != 0 else ()

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        if settings.momentum is not None:
            buffer = settings.momentum * state["momentum_buffer"] + (1 - settings.dampening) * grad
            state["momentum_buffer"] = buffer
            grad = grad + settings.momentum * buffer if settings.nesterov else buffer
        return parameter - settings.lr * grad

    def _update_group(self, group: Group, params: list[Tensor]) -> None:
        if group["dampening"] == 0:
            return super()._update_group(group, params)
        new = {x: "momentum_buffer" not in self.state.get(x, ()) for x in params}
        super()._update_group(
            group | {"dampening": 0}, [x for x in params if new[x]]
        )  # as in PyTorch
        super()._update_group(group, [x for x in params if not new[x]])

    def _can_skip(self) -> bool:
        return super()._can_skip() and all(group["dampening"] == 0 for group in self.param_groups)
