"""Optimizers that scale the gradient by its past squares."""

from __future__ import annotations

from types import SimpleNamespace

from ..core.tensor import Tensor
from ._fused import FusedOptimizer, State
from ._optimizer import Group, Params


class RMSprop(FusedOptimizer):
    """Divides the gradient by the root of its square's moving average."""

    _NUMBERS = ("alpha", "eps", "momentum")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        names = ["step", "square_avg"]
        if group["momentum"] != 0:
            names.append("momentum_buffer")
        if group["centered"]:
            names.append("grad_avg")
        return tuple(names)

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        square = settings.alpha * state["square_avg"] + (1 - settings.alpha) * grad * grad
        state["square_avg"] = square
        if settings.centered:
            state["grad_avg"] = state["grad_avg"] + (1 - settings.alpha) * (
                grad - state["grad_avg"]
            )
            square = square - state["grad_avg"] * state["grad_avg"]
        change = grad / (square.sqrt() + settings.eps)
        if settings.momentum is not None:
            change = state["momentum_buffer"] = (
                settings.momentum * state["momentum_buffer"] + change
            )
        return parameter - settings.lr * change


class Adagrad(FusedOptimizer):
    """Divides the gradient by the root of the sum of its squares."""

    _NUMBERS = ("lr_decay", "eps", "initial_accumulator_value")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        for group in self.param_groups:  # PyTorch's Adagrad expects its state to be there
            self._start_state(group["params"], self._state_names(group), group)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "sum"

    def _first_number(self, name: str, group: Group) -> float:
        return group["initial_accumulator_value"] if name == "sum" else 0

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        state["sum"] = state["sum"] + grad * grad
        size = settings.lr / (1 + (state["step"] - 1) * settings.lr_decay)
        return parameter - size * (grad / (state["sum"].sqrt() + settings.eps))


class Adadelta(FusedOptimizer):
    """Scales the gradient by the size of past changes, over the size of past gradients."""

    _NUMBERS = ("rho", "eps")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "square_avg", "acc_delta"

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        rho, eps = settings.rho, settings.eps
        state["square_avg"] = rho * state["square_avg"] + (1 - rho) * grad * grad
        change = (state["acc_delta"] + eps).sqrt() / (state["square_avg"] + eps).sqrt() * grad
        state["acc_delta"] = rho * state["acc_delta"] + (1 - rho) * change * change
        return parameter - settings.lr * change
