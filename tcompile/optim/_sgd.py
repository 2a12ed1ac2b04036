"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ._optimizer import Group, Optimizer, check_range


def _descend(
    params: list[Any],
    buffers: list[Any],
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> list[Any]:
    """Returns the momentum buffers, of which a first step makes new ones."""
    updated = []
    for parameter, buffer in zip(params, buffers):
        step = -parameter.grad if maximize else parameter.grad
        if weight_decay != 0:
            step = step + weight_decay * parameter
        if momentum != 0:
            buffer = (
                step.clone()
                if buffer is None
                else buffer.mul_(momentum).add_(step, alpha=1 - dampening)
            )
            step = step + momentum * buffer if nesterov else buffer
        parameter.sub_(lr * step)
        updated.append(buffer)
    return updated


class SGD(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        check_range(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum, and no dampening")
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
                "maximize": maximize,
            },
        )

    def _update(self, group: Group, params: list[Tensor]) -> None:
        buffers = [self.state.get(parameter, {}).get("momentum_buffer") for parameter in params]
        settings = [
            group[name]
            for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
        ]
        for parameter, buffer in zip(params, self._fused(_descend)(params, buffers, *settings)):
            if buffer is not None:
                self.state[parameter]["momentum_buffer"] = buffer
