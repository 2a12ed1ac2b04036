"""Averages of a model's weights over training, spelled as in `torch.optim.swa_utils`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd import no_grad
from ..core.tensor import Tensor
from ..nn import Module
from ..nn._internal import _BatchNorm
from ..ops.arguments import DeviceLike
from ..ops.convert import tensor
from ..ops.pointwise import where
from ._cycles import along_cosine, along_line
from ._optimizer import Optimizer
from ._scheduler import LRScheduler, Rates, for_each_group

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

Average = Callable[[Tensor, Tensor, Any], Tensor]  # of the average so far, a new value, and a count


def get_swa_avg_fn() -> Average:
    return lambda average, new, count: average + (new - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be in [0, 1], not {decay}")
    return lambda average, new, count: decay * average + (1 - decay) * new


class _ForLists:
    def __init__(self, average: Average) -> None:
        self.average = average

    @no_grad()
    def __call__(
        self, averages: Iterable[Tensor], news: Iterable[Tensor], count: Tensor | int
    ) -> None:
        for old, new in zip(averages, news, strict=True):
            old.copy_(self.average(old, new, count))


def get_swa_multi_avg_fn() -> Callable[..., None]:
    return _ForLists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable[..., None]:
    return _ForLists(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model, whose weights are the average of those that `update_parameters` has seen."""

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: Average | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("pass only one of avg_fn and multi_avg_fn")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        averages, news = [
            [*each.parameters(), *(each.buffers() if self.use_buffers else ())]
            for each in (self.module, model)
        ]
        news = [new.detach().to(old.device) for old, new in zip(averages, news, strict=True)]
        count, given = self.n_averaged, self.multi_avg_fn
        # Selecting, and not branching on the count, keeps a compiled step in one graph.
        average = given.average if isinstance(given, _ForLists) else self.avg_fn
        if given is None or average is not None:
            average = average or get_swa_avg_fn()
            for old, new in zip(averages, news):
                old.copy_(where(count == 0, new, average(old, new, count)))
        elif count == 0:
            for old, new in zip(averages, news):
                old.copy_(new)
        else:
            given(averages, news, count)
        if not self.use_buffers:
            for old, new in zip(self.module.buffers(), model.buffers(), strict=True):
                old.copy_(new)
        count.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Set the batch norms' running statistics to their plain averages over the loader."""
    norms: dict[Any, Any] = {m: m.momentum for m in model.modules() if isinstance(m, _BatchNorm)}
    if not norms:
        return
    was_training = model.training
    model.train()
    try:
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in loader:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves the rate to `swa_lr` over `anneal_epochs` steps, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f'anneal_strategy is "cos" or "linear", not {anneal_strategy!r}')
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be a count, not {anneal_epochs!r}")
        for rate, group in zip(for_each_group(optimizer, "swa_lr", swa_lr), optimizer.param_groups):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, step: int) -> float:
        """The share of the way to `swa_lr` that is still to go."""
        along = along_cosine if self._anneal_strategy == "cos" else along_line
        return along(1, 0, min(max(step / self.anneal_epochs, 0), 1)) if self.anneal_epochs else 0

    def get_lr(self) -> Rates:
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        change = now / before if before else 0
        return [along_line(g["swa_lr"], g["lr"], change) for g in self.optimizer.param_groups]
