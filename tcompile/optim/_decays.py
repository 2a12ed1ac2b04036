"""Schedules that go one way. Most scale the current rate, so that several can be chained."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ._optimizer import Optimizer
from ._scheduler import (
    LRScheduler,
    Rates,
    checked_optimizer,
    for_each_group,
    set_rate,
    state_of_callable,
)

Factor = Callable[[int], float]


class _ByFunctions(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = for_each_group(optimizer, "lr_lambda", lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError("lr_lambda must be a function of the step, or a list of them")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: Rates) -> Rates:
        return [rate * f(self.last_epoch) for rate, f in zip(rates, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": list(map(state_of_callable, self.lr_lambdas))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            if attributes:
                vars(function).update(attributes)


class LambdaLR(_ByFunctions):
    """The initial rate, times a function of the step."""

    def get_lr(self) -> Rates:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunctions):
    """The last rate, times a function of the step."""

    def get_lr(self) -> Rates:
        return self._group_rates() if self._is_initial else self._scaled(self._group_rates())


class _ByFactors(LRScheduler):
    def _change(self, step: int) -> float:
        """The rate at this step, over the rate at the one before."""
        raise NotImplementedError

    def _level(self, step: int) -> float:
        """The rate at this step, over the initial rate."""
        raise NotImplementedError

    def get_lr(self) -> Rates:
        return [rate * self._change(self.last_epoch) for rate in self._group_rates()]

    def _get_closed_form_lr(self) -> Rates:
        return [rate * self._level(self.last_epoch) for rate in self.base_lrs]


class StepLR(_ByFactors):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, step: int) -> float:
        return self.gamma if step and step % self.step_size == 0 else 1

    def _level(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)


class MultiStepLR(_ByFactors):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, step: int) -> float:
        return self.gamma ** self.milestones.get(step, 0)

    def _level(self, step: int) -> float:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= step)


class ExponentialLR(_ByFactors):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, step: int) -> float:
        return 1 if self._is_initial else self.gamma

    def _level(self, step: int) -> float:
        return self.gamma**step


class ConstantLR(_ByFactors):
    """Holds the rate at `factor` of itself for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be in [0, 1], not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _change(self, step: int) -> float:
        if step == 0:
            return self.factor
        return 1 / self.factor if step == self.total_iters else 1

    def _level(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1


class LinearLR(_ByFactors):
    """Moves the rate along a line, from `start_factor` of itself to `end_factor`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "start_factor must be in (0, 1] and end_factor in [0, 1], "
                f"not {start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _change(self, step: int) -> float:
        if step == 0:
            return self.start_factor
        if self._is_initial or step > self.total_iters:
            return 1
        return self._level(step) / self._level(step - 1)

    def _level(self, step: int) -> float:
        done = min(step, self.total_iters) / self.total_iters
        return self.start_factor * (1 - done) + self.end_factor * done


class PolynomialLR(_ByFactors):
    """Takes the rate to zero over `total_iters` steps, as a power of the share that is left."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _change(self, step: int) -> float:
        left = self.total_iters - step
        return 1 if self._is_initial or left < 0 else (left / (left + 1)) ** self.power

    def _level(self, step: int) -> float:
        return max(1 - step / self.total_iters, 0.0) ** self.power


class CosineAnnealingLR(LRScheduler):
    """Takes the rate to `eta_min` along half a cosine of `T_max` steps, and then back."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.T_max)) / 2

    def get_lr(self) -> Rates:
        step, floor = self.last_epoch, self.eta_min
        if self._is_initial:
            return self._group_rates()
        if self._step_count == 1 and step > 0:
            return self._get_closed_form_lr()
        if (step - 1) % (2 * self.T_max) == self.T_max:  # leaving the floor, there is none to scale
            pairs = zip(self._group_rates(), self.base_lrs)
            return [rate + (base - floor) * self._height(step) for rate, base in pairs]
        change = self._height(step) / self._height(step - 1)
        return [floor + (rate - floor) * change for rate in self._group_rates()]

    def _get_closed_form_lr(self) -> Rates:
        height = self._height(self.last_epoch)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps."""

    _needs_metric = True

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if factor >= 1:
            raise ValueError(f"factor must be less than 1, not {factor}")
        if mode not in ("min", "max"):
            raise ValueError(f'mode is "min" or "max", not {mode!r}')
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f'threshold_mode is "rel" or "abs", not {threshold_mode!r}')
        self.optimizer = checked_optimizer(optimizer)
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        self.min_lrs = for_each_group(optimizer, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.best = self.mode_worse = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._group_rates()

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def _reduced(self) -> Rates:
        rates = [float(rate) for rate in self._group_rates()]
        if len(rates) != len(self.min_lrs):
            if self.default_min_lr is None:
                raise RuntimeError("the optimizer has new groups: extend the scheduler's min_lrs")
            self.min_lrs = [self.default_min_lr] * len(rates)
        lower = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs)]
        return [new if old - new > self.eps else old for old, new in zip(rates, lower)]

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        metric = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        improved = self._improves(metric)
        self.best = metric if improved else self.best
        self.num_bad_epochs = 0 if improved or self.in_cooldown else self.num_bad_epochs + 1
        self.cooldown_counter -= self.in_cooldown
        if self.num_bad_epochs > self.patience:
            for group, rate in zip(self.optimizer.param_groups, self._reduced()):
                set_rate(group, rate)
            self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown
        self._last_lr = self._group_rates()
