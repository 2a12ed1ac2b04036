"""Connectionist temporal classification."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core.tensor import Tensor
from ..ir import dtypes
from .convert import tensor
from .creation import arange, iota
from .losses import loss, reduced, require
from .padding import padded
from .shape import stack

__all__ = ["ctc_loss"]

_NEVER = -1e30  # for the logarithm of 0, since -inf would make NaNs of the gradients


@loss
def _ctc(
    log_probs: Tensor,
    labels: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Sums over the alignments, frame by frame. A state is a label, or the blank before or after it."""
    steps, batch, _ = log_probs.shape
    valid = (frames >= 0) & (frames <= steps) & (lengths >= 0) & (lengths <= labels.shape[1])
    frames = require(valid, frames, RuntimeError, "a length is beyond the inputs or the targets")
    labels = labels.where(iota(labels.shape[1:], labels.device) < lengths[:, None], blank)
    states = padded(padded(labels.unsqueeze(2), 2, 1, 0, blank).flatten(1), 1, 0, 1, blank)

    def earlier(x: Tensor, by: int, fill: float) -> Tensor:
        return padded(x, 1, by, 0, fill)[:, : x.shape[1]]

    may_skip = (states != blank) & (states != earlier(states, 2, blank))
    emitted = log_probs.gather(2, states.expand(steps, -1, -1)).clamp(min=_NEVER)
    total = log_probs.new_zeros(states.shape).where(
        iota(states.shape[1:], states.device) == 0, _NEVER
    )
    for frame, scores in enumerate(emitted.unbind(0)):
        ways = total, earlier(total, 1, _NEVER), earlier(total, 2, _NEVER).where(may_skip, _NEVER)
        total = (stack(ways).logsumexp(0) + scores).where(frames[:, None] > frame, total)
    ends = 2 * lengths[:, None]
    finished = total.gather(1, ends), earlier(total, 1, _NEVER).gather(1, ends)
    losses = -stack(finished).logsumexp(0).view(batch)
    # PyTorch's gradient has this term too. It is zero in value, and cancels in a log_softmax.
    mass = log_probs.exp().sum(2).where(iota((steps, 1), frames.device) < frames, 0).sum(0)
    losses = losses + (mass - mass.detach())
    return losses.masked_fill(losses > -_NEVER / 2, 0 if zero_infinity else math.inf)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    scores = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    given = [x if isinstance(x, Tensor) else tensor(x) for x in (input_lengths, target_lengths)]
    if any(x.is_floating_point() and x.numel() != 0 for x in given):
        raise RuntimeError("input_lengths and target_lengths must be integers")
    frames, lengths = (x.to(scores.device, dtypes.int64).reshape(-1) for x in given)
    if scores.ndim != 3 or not frames.shape == lengths.shape == scores.shape[1:2]:
        raise RuntimeError(f"scores of {list(log_probs.shape)} need two lengths for each sequence")
    if not 0 <= blank < scores.shape[2]:
        raise RuntimeError(f"the blank, {blank}, is not among the {scores.shape[2]} classes")
    labels = targets.to(dtypes.int64)
    if labels.ndim == 1 and (log_probs.ndim == 2 or labels.numel() == 0):
        labels = labels.expand(scores.shape[1], -1)
    elif labels.ndim == 1:  # one after another
        if int(lengths.sum()) != labels.numel():
            raise RuntimeError(f"target_lengths must sum to the {labels.numel()} labels in targets")
        places = (lengths.cumsum(0) - lengths)[:, None] + arange(
            int(lengths.max()), device=labels.device
        )
        labels = labels[places.clamp(max=labels.numel() - 1)]
    losses = _ctc(scores, labels, frames, lengths, blank, zero_infinity)
    losses = losses / lengths.clamp(min=1) if reduction == "mean" else losses
    return reduced(losses.squeeze(0) if log_probs.ndim == 2 else losses, reduction)
