"""Loss scaling, which keeps float16 gradients from rounding to zero."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Iterable
from typing import Any

from ..autograd import no_grad
from ..capture.compile import is_compiling
from ..capture.foreach import can_run_together, for_each
from ..core.tensor import Tensor
from ..ir.dtypes import float16, float32, int32
from ..ops.arguments import DeviceLike
from ..ops.creation import full, zeros
from ..ops.pointwise import where
from ..optim import Optimizer
from ..optim._internal import can_step_unless, step_unless
from ..runtime.devices import gpu_count


def _beside(number: Tensor, other: Tensor) -> Tensor:
    """The number where it can meet the other tensor, if they are on two GPUs."""
    return number.to(other.device) if number.is_cuda and other.is_cuda else number


def _either(a: Tensor, b: Tensor) -> Tensor:
    return _beside(a, b) | b


def _unscale_piece(options: None, row: list[Tensor], shared: list[Any]) -> Tensor:
    """Gives whether it has overflowed."""
    overflowed = (~row[0].isfinite()).any()
    row[0].mul_(1 / shared[0])
    return overflowed


def _adapt(growth_interval: int, row: list[Tensor], shared: list[Any]) -> None:
    (scale, tracker), (overflowed, growth_factor, backoff_factor) = row, shared
    good = tracker + 1
    grown, is_due = scale * growth_factor, good == growth_interval
    kept = where(is_due & grown.isfinite(), grown, scale)
    scale.copy_(where(overflowed, scale * backoff_factor, kept))
    tracker.copy_(where(overflowed | is_due, 0, good))


class GradScaler:
    """Scales the loss up and the gradients down, and skips a step whose gradients overflowed.

    The scale falls after each such step, and grows after `growth_interval` good ones in a row. Its
    decisions are made by selecting, so a compiled step with a built-in optimizer stays one graph.
    """

    _has_scaled = False

    def __init__(
        self,
        device: DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and str(device).startswith("cuda") and not gpu_count():
            warnings.warn("cuda is not available, so its GradScaler is off", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError("growth_factor must be above 1, and backoff_factor below 1")
        self._enabled, self._growth_interval = enabled, growth_interval
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._scale = full((), init_scale, dtype=float32, device="cpu")
        self._growth_tracker = zeros((), dtype=int32, device="cpu")
        # For the optimizers unscaled since the last update; None for one with no gradients.
        self._overflowed: dict[Optimizer, Tensor | None] = {}
        self._stepped: list[Optimizer] = []

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            if outputs.is_cuda and self._scale.is_cpu and not is_compiling():
                self._scale = self._scale.to(outputs.device)
                self._growth_tracker = self._growth_tracker.to(outputs.device)
            if not self._has_scaled:
                self._has_scaled = True
            return outputs * _beside(self._scale, outputs)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale takes a tensor or several, not a {type(outputs).__name__}")
        scaled = [self.scale(output) for output in outputs]
        return tuple(scaled) if isinstance(outputs, tuple) else scaled

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale now, so that they can be clipped before `step`."""
        if not self._enabled:
            return
        self._check_has_scaled("unscaling")
        if optimizer in self._overflowed:
            raise RuntimeError(
                "this optimizer's gradients were already unscaled since the last update()"
            )
        params = [x for group in optimizer.param_groups for x in group["params"]]
        grads = [x.grad for x in params if x.grad is not None]
        if any(grad.dtype is float16 for grad in grads):
            raise ValueError("float16 gradients cannot be unscaled; keep the parameters in float32")
        found = []
        if can_run_together(grads):
            pieces, left = for_each(_unscale_piece, None, [grads], [self._scale], params[0])
            found, grads = [each.any() for each in pieces], [grads[row] for row in left]
        if grads:
            inverse = 1 / self._scale
            for grad in grads:
                found.append(~grad.isfinite().all())
                grad.mul_(_beside(inverse, grad))
        self._overflowed[optimizer] = functools.reduce(_either, found) if found else None

    def _check_has_scaled(self, what: str) -> None:
        if not self._has_scaled:
            raise AssertionError(f"{what} needs scaled gradients: call scale(loss).backward()")

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("a GradScaler that is enabled takes no closure")
        if optimizer in self._stepped:
            raise RuntimeError(
                "step() was already called for this optimizer since the last update()"
            )
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        overflowed = self._overflowed[optimizer]
        if overflowed is None:
            raise AssertionError(
                "none of this optimizer's parameters has a gradient, so its step would train nothing"
            )
        self._stepped.append(optimizer)
        # A branch would break a graph, or make the host wait for the GPU.
        if can_step_unless(optimizer, overflowed):
            return step_unless(optimizer, overflowed, *args, **kwargs)
        return None if overflowed else optimizer.step(*args, **kwargs)

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        found = [_beside(x, self._scale) for x in self._overflowed.values() if x is not None]
        if new_scale is None and not found:
            raise AssertionError("update() must follow step() or unscale_() with gradients")
        self._check_has_scaled("update()")
        if isinstance(new_scale, Tensor):
            if new_scale.numel() != 1 or new_scale.requires_grad:
                raise AssertionError("new_scale must be one number, which does not require grad")
            self._scale.copy_(new_scale.reshape(()))
        elif new_scale is not None:
            self._scale.fill_(new_scale)
        else:
            self._adapt(functools.reduce(operator.or_, found))
        self._overflowed.clear()
        self._stepped.clear()

    def _adapt(self, overflowed: Tensor) -> None:
        row = [self._scale, self._growth_tracker]
        shared: list[Any] = [overflowed, self._growth_factor, self._backoff_factor]
        if can_run_together(row):
            for_each(_adapt, self._growth_interval, [[x] for x in row], shared, self._scale)
        else:
            _adapt(self._growth_interval, row, shared)

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._growth_tracker.item(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state is empty: it comes from a GradScaler that was off")
        self._growth_factor = state_dict["growth_factor"]
        self._backoff_factor = state_dict["backoff_factor"]
        self._growth_interval = state_dict["growth_interval"]
        self._scale.fill_(state_dict["scale"])
        self._growth_tracker.fill_(state_dict["_growth_tracker"])
