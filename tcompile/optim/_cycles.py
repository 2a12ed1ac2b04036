"""Schedules that rise and fall. Two of them move the momentum the opposite way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ._optimizer import Group, Optimizer
from ._scheduler import LRScheduler, Rates, for_each_group, set_rate, state_of_callable

PerGroup = float | Sequence[float]


def along_cosine(start: Any, end: Any, done: float) -> Any:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def along_line(start: Any, end: Any, done: float) -> Any:
    return start + (end - start) * done


def _check_count(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`. The first has `T_0` steps, each next `T_mult` times as many."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        _check_count(T_0=T_0, T_mult=T_mult)
        if not isinstance(eta_min, float | int):
            raise ValueError(f"eta_min must be a number, not {eta_min!r}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i, self.T_cur = T_0, last_epoch  # this cosine's length, and the place in it
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Rates:
        return [along_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """`epoch` may have a fraction, to move the rate on every batch."""
        if epoch is None and self.last_epoch >= 0:
            self.last_epoch += 1
            restarts, self.T_cur = divmod(self.T_cur + 1, self.T_i)
            self.T_i *= self.T_mult if restarts else 1
        else:
            place = epoch or 0
            if place < 0:
                raise ValueError(f"epoch cannot be negative, and is {epoch}")
            self.last_epoch, self.T_i = math.floor(place), self.T_0
            while self.T_mult > 1 and place >= self.T_i:
                place, self.T_i = place - self.T_i, self.T_i * self.T_mult
            self.T_cur = place % self.T_i
        self._set_rates_from(self.get_lr)


class _WithMomentum(LRScheduler):
    def _prepare_momentum(
        self, optimizer: Optimizer, base: PerGroup, peak: PerGroup, last_epoch: int
    ) -> tuple[list[float], list[float]]:
        bases = for_each_group(optimizer, "base_momentum", base)
        peaks = for_each_group(optimizer, "max_momentum", peak)
        self.use_beta1 = "betas" in optimizer.defaults
        if not self.use_beta1 and "momentum" not in optimizer.defaults:
            raise ValueError(
                f"{type(optimizer).__name__} has no momentum: pass cycle_momentum=False"
            )
        if last_epoch == -1:
            for group, low, high in zip(optimizer.param_groups, bases, peaks):
                group.update(max_momentum=high, base_momentum=low)
        return bases, peaks

    def _set_momentum(self, group: Group, momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_WithMomentum):
    """Triangles between `base_lr` and `max_lr`, whose height `mode` or `scale_fn` scales."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            if mode not in ("triangular", "triangular2", "exp_range"):
                raise ValueError(
                    f'mode is "triangular", "triangular2" or "exp_range", not {mode!r}'
                )
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        self.total_size = float(
            step_size_up + (step_size_up if step_size_down is None else step_size_down)
        )
        self.step_ratio = step_size_up / self.total_size
        self.max_lrs = for_each_group(optimizer, "max_lr", max_lr)
        bases = for_each_group(optimizer, "base_lr", base_lr)
        if cycle_momentum:
            self.base_momentums, self.max_momentums = self._prepare_momentum(
                optimizer, base_momentum, max_momentum, last_epoch
            )
        if last_epoch == -1:
            for group, rate in zip(optimizer.param_groups, bases):
                set_rate(group, rate)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = bases

    def scale_fn(self, x: float) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return self.gamma**x
        return 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> Rates:
        cycles, place = divmod(self.last_epoch / self.total_size, 1)
        rising = place <= self.step_ratio
        height = place / self.step_ratio if rising else (1 - place) / (1 - self.step_ratio)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, low, high in zip(groups, self.base_momentums, self.max_momentums):
                self._set_momentum(group, along_line(high, low, height))
        return [along_line(low, high, height) for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": state_of_callable(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})
        if state_dict.get("_scale_fn_custom"):
            vars(self._scale_fn_custom).update(state_dict["_scale_fn_custom"])


class OneCycleLR(_WithMomentum):
    """Up to `max_lr` in the first `pct_start` of the steps, and then down to far below the start."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            _check_count(epochs=epochs, steps_per_epoch=steps_per_epoch)
            total_steps = epochs * steps_per_epoch
        _check_count(total_steps=total_steps)
        if not isinstance(pct_start, float) or not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be a float in [0, 1], not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f'anneal_strategy is "cos" or "linear", not {anneal_strategy!r}')
        self.total_steps, self.cycle_momentum = total_steps, cycle_momentum
        self._anneal_func_type = anneal_strategy
        peak = float(pct_start * total_steps) - 1
        # Each corner of the schedule: its step, and the group's keys for its rate and momentum.
        corners = [(0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
        if three_phase:
            corners.append((2 * peak, "initial_lr", "max_momentum"))
        corners.append((total_steps - 1, "min_lr", "max_momentum"))
        self._schedule_phases: list[dict[str, Any]] = [
            dict(end_step=b[0], start_lr=a[1], end_lr=b[1], start_momentum=a[2], end_momentum=b[2])
            for a, b in itertools.pairwise(corners)
        ]
        peaks = for_each_group(optimizer, "max_lr", max_lr)
        if cycle_momentum:
            self._prepare_momentum(optimizer, base_momentum, max_momentum, last_epoch)
        if last_epoch == -1:
            for group, rate in zip(optimizer.param_groups, peaks):
                first = rate / div_factor
                group.update(initial_lr=first, max_lr=rate, min_lr=first / final_div_factor)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Rates:
        step, start = self.last_epoch, 0.0
        if step > self.total_steps:
            raise ValueError(f"the schedule has {self.total_steps} steps, and this is step {step}")
        for phase in self._schedule_phases:
            if step <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        length = phase["end_step"] - start
        done = (step - start) / length if length else 1.0
        along = along_cosine if self._anneal_func_type == "cos" else along_line

        def now(group: Group, what: str) -> Any:
            return along(group[phase[f"start_{what}"]], group[phase[f"end_{what}"]], done)

        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                self._set_momentum(group, now(group, "momentum"))
        return [now(group, "lr") for group in self.optimizer.param_groups]
