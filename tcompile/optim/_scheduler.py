"""What all schedulers share, and the two that combine others."""

from __future__ import annotations

import bisect
import types
import warnings
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ._optimizer import Group, Optimizer

Rates = list[Any]  # one for each group: a number, or a tensor of one element


def _copied(rate: float | Tensor) -> float | Tensor:
    return rate.clone() if isinstance(rate, Tensor) else rate


def set_rate(group: Group, rate: Any) -> None:
    """A rate that is a tensor stays that tensor, so that a compiled step need not be traced again."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate.reshape(()) if isinstance(rate, Tensor) else rate)
    else:
        group["lr"] = rate


def checked_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a scheduler needs an Optimizer, not a {type(optimizer).__name__}")
    return optimizer


def for_each_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    count = len(checked_optimizer(optimizer).param_groups)
    values = value if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values, and the optimizer {count} groups")
    return [_copied(each) for each in values]


def state_of_callable(function: object) -> dict[str, Any] | None:
    """A checkpoint holds no code, but it does hold a callable object's attributes."""
    if isinstance(function, types.FunctionType | types.MethodType):
        return None
    return dict(vars(function)) if hasattr(function, "__dict__") else None


class LRScheduler:
    """Subclass it and define `get_lr`, which gives the rates for step `self.last_epoch`."""

    _is_initial = False  # true during the step that the constructor takes
    _get_lr_called_within_step = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked_optimizer(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", _copied(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"group {number} has no 'initial_lr' to resume from: load the optimizer's "
                    "state before making a scheduler with last_epoch"
                )
        self.base_lrs = self._group_rates("initial_lr")
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _group_rates(self, key: str = "lr") -> Rates:
        return [_copied(group[key]) for group in self.optimizer.param_groups]

    def get_lr(self) -> Rates:
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def _get_closed_form_lr(self) -> Rates:
        """The rates after a jump to `last_epoch`, where `get_lr` builds on the step before."""
        return self.get_lr()

    def get_last_lr(self) -> Rates:
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        if self._step_count == 1 and not self.optimizer._opt_called:
            warnings.warn(
                "lr_scheduler.step() was called before optimizer.step(), so the schedule's first "
                "rate is never used",
                stacklevel=2,
            )
        self._step_count += 1
        self._move_to(epoch)

    def _move_to(self, epoch: Any) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates_from(self.get_lr if epoch is None else self._get_closed_form_lr)

    def _set_rates_from(self, get_rates: Any) -> None:
        self._get_lr_called_within_step = True
        for group, rate in zip(self.optimizer.param_groups, get_rates(), strict=True):
            set_rate(group, rate)
        self._get_lr_called_within_step = False
        self._last_lr = self._group_rates()

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class _Combination(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        if not schedulers:
            raise ValueError(f"{type(self).__name__} needs at least one scheduler")
        for number, scheduler in enumerate(schedulers):
            if not hasattr(scheduler, "optimizer"):
                raise TypeError(f"item {number} is a {type(scheduler).__name__}, not a scheduler")
            if getattr(scheduler, "_needs_metric", False):
                raise ValueError("ReduceLROnPlateau needs a metric, so it must be stepped alone")
            optimizer = optimizer or scheduler.optimizer
            if scheduler.optimizer is not optimizer:
                raise ValueError(f"scheduler {number} belongs to another optimizer")
        self.optimizer, self._schedulers = checked_optimizer(optimizer), schedulers

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = state_dict["_schedulers"]
        if len(states) != len(self._schedulers):
            raise ValueError(
                f"the state is of {len(states)} schedulers, not {len(self._schedulers)}"
            )
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})
        for scheduler, state in zip(self._schedulers, states):
            scheduler.load_state_dict(state)


class ChainedScheduler(_Combination):
    """Every scheduler takes each step, in order."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)
        self._last_lr = self._group_rates()

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._group_rates()


def _rewind(scheduler: Any) -> None:
    """Take back the step that a constructor took."""
    if isinstance(scheduler, _Combination):
        for part in scheduler._schedulers:
            _rewind(part)
    else:
        scheduler.last_epoch -= 1


class SequentialLR(_Combination):
    """One scheduler after another. Each starts from its own beginning, at its milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, "
                f"not {len(milestones)}"
            )
        self._milestones, self.last_epoch = milestones, last_epoch + 1
        for group, rate in zip(optimizer.param_groups, self._group_rates("initial_lr")):
            set_rate(group, rate)
        _rewind(self)
        schedulers[bisect.bisect_right(milestones, 0)]._initial_step()
        self._last_lr = self._group_rates()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        current = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            current._move_to(0)
        else:
            current.step()
        self._last_lr = current.get_last_lr()
