"""Limited-memory BFGS, with a line search for the strong Wolfe conditions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..autograd import enable_grad, no_grad
from ..core.tensor import Tensor
from ..ops.creation import zeros_like
from ..ops.shape import cat
from ._optimizer import Optimizer, Params

# The share of the promised decrease that a step must reach, and of the slope that may remain.
_DECREASE, _CURVATURE = 1e-4, 0.9


class _Point(NamedTuple):
    """A point on the line that is being searched."""

    at: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: _Point, b: _Point, low: float, high: float) -> float:
    """The minimum, within the bounds, of the cubic with these points' values and slopes."""
    a, b = (a, b) if a.at <= b.at else (b, a)
    try:
        middle = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.at - b.at)
        root = math.sqrt(middle * middle - a.slope * b.slope)
        at = b.at - (b.at - a.at) * (b.slope + root - middle) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # it has none
        at = math.nan
    return (low + high) / 2 if math.isnan(at) else min(max(at, low), high)


def _search(
    probe: Callable[[float], _Point], start: _Point, at: float, tries: int, finest: float
) -> _Point:
    """Goes outward until two points enclose a good one, and then closes in."""

    def falls_short(point: _Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.at * start.slope

    def is_flat(point: _Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    last, point = start, probe(at)
    for used in range(tries):
        if falls_short(point) or (used > 1 and point.loss >= last.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.at + 0.01 * (point.at - last.at)
        last, point = point, probe(_cubic_minimum(last, point, nearest, 10 * point.at))
    else:
        return start if start.loss <= point.loss else point
    best, other = (last, point) if last.loss <= point.loss else (point, last)
    was_at_edge = False
    for _ in range(tries - used):
        low, high = sorted((best.at, other.at))
        if high - low < finest:
            break
        at, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        at_edge = not low + margin <= at <= high - margin
        if at_edge and (was_at_edge or not low < at < high):  # the interval would hardly shrink
            at, at_edge = min(max(at, low + margin), high - margin), False
        point, was_at_edge = probe(at), at_edge
        if falls_short(point) or point.loss >= best.loss:
            best, other = (best, point) if best.loss <= point.loss else (point, best)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.at - best.at) >= 0 else other
    return best


def _direction(grad: Tensor, state: dict[str, Any], history_size: int) -> Tensor:
    """Minus the gradient, times the inverse Hessian that the recent steps suggest."""
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
        return -grad
    change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = change.dot(step)
    if curvature > 1e-10:
        for name, newest in ("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature):
            state[name] = [*state[name], newest][-history_size:]
        state["H_diag"] = curvature / change.dot(change)
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
    direction, weights = -grad, []
    for change, step, inverse in reversed(history):
        weights.append(step.dot(direction) * inverse)
        direction = direction - weights[-1] * change
    direction = direction * state["H_diag"]
    for change, step, inverse in history:
        direction = direction + (weights.pop() - change.dot(direction) * inverse) * step
    return direction


class LBFGS(Optimizer):
    """A step calls the closure many times and branches on its values, so it is not fused."""

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if (isinstance(lr, Tensor) and lr.numel() != 1) or not lr >= 0:
            raise ValueError(f"Invalid lr: {lr} is out of range")
        if line_search_fn not in (None, "strong_wolfe"):
            raise RuntimeError(f'line_search_fn is None or "strong_wolfe", not {line_search_fn!r}')
        defaults = dict(
            lr=lr,
            max_iter=max_iter,
            max_eval=max_iter * 5 // 4 if max_eval is None else max_eval,
            tolerance_grad=tolerance_grad,
            tolerance_change=tolerance_change,
            history_size=history_size,
            line_search_fn=line_search_fn,
        )
        super().__init__(params, defaults)
        if len(self.param_groups) != 1:
            raise ValueError("LBFGS takes one group of parameters")

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """The closure clears the gradients, computes the loss and its gradients, and returns it."""
        if len(self.param_groups) != 1:
            raise AssertionError("LBFGS takes one group of parameters, and another was added")
        group = self.param_groups[0]
        params, tolerance = group["params"], group["tolerance_change"]
        state = self.state[params[0]]
        state.setdefault("n_iter", 0)
        limit = state.setdefault("func_evals", 0) + group["max_eval"]

        def flat(tensors: Iterable[Tensor]) -> Tensor:
            return cat([x.reshape(-1) for x in tensors])

        def evaluate() -> tuple[Any, Tensor]:
            state["func_evals"] += 1
            with enable_grad():
                loss = closure()
            return loss, flat(zeros_like(x) if x.grad is None else x.grad for x in params)

        def move(at: float) -> None:
            for x, part in zip(
                params, (origin + at * state["d"]).split([x.numel() for x in params])
            ):
                x.copy_(part.view(x.shape))

        def probe(at: float) -> _Point:
            move(at)
            loss, grad = evaluate()
            return _Point(at, float(loss), float(grad.dot(state["d"])), grad)

        first, grad = evaluate()
        loss = float(first)
        for left in reversed(range(group["max_iter"])):
            if grad.abs().max() <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            direction, origin = _direction(grad, state, group["history_size"]), flat(params)
            at = float(group["lr"]) / (
                max(float(grad.abs().sum()), 1) if state["n_iter"] == 1 else 1
            )
            state.update(d=direction, t=at, prev_flat_grad=grad, prev_loss=loss)
            start = _Point(0.0, loss, float(grad.dot(direction)), grad)
            reach = float(direction.abs().max())
            if start.slope > -tolerance:
                break
            if group["line_search_fn"] is not None:
                at, loss, _, grad = _search(
                    probe, start, at, limit - state["func_evals"], 1e-9 / reach
                )
            elif left:
                _, loss, _, grad = probe(at)
            move(at)
            state["t"] = at
            stalled = at * reach <= tolerance or abs(loss - start.loss) < tolerance
            if stalled or state["func_evals"] >= limit:
                break
        return first
