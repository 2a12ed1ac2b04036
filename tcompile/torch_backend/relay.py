"""Lets one segment hold both the logits and their loss, though users can watch the logits' gradient.

In PyTorch's autograd graph two small nodes stand between the compiled node and its users:

    compiled node ──► Logits ──► logits ──► Losses ──► losses
          └────────────────────────────────────┘

`Losses` gives the logits a lazy gradient. If nothing has read it when it reaches `Logits`, it is
dropped there, and the compiled node takes the losses' gradients all the way by itself.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch.autograd.function import FunctionCtx

from ..ir.layout import Meta
from .backward import (
    Grads,
    Link,
    Relayed,
    differentiate,
    saved_tensors_of,
    this_backward,
    wanted_by,
)
from .lazy import Later, LazyTensor
from .saved import histories_only
from .tensors import THEIR_DTYPES, their_device


def connect_with_relay(
    link: Link,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    logits: int,
    losses: Sequence[int],
    is_view: bool,
) -> list[torch.Tensor]:
    """As `Link.connect`. The outputs with the numbers in `losses` come from the one at `logits`.

    `is_view` says whether eager's logits are a view. Ours then are one too, in front of `Losses`.
    """
    link.relayed = Relayed(logits, losses)
    results, like = list(outputs), outputs[logits]
    results[logits] = torch.empty_strided(
        like.shape, [0] * like.ndim, dtype=like.dtype, device=like.device
    )
    for number in losses:
        results[number] = outputs[number].detach()
    results = list(link.connect(inputs, results))
    with histories_only():
        results[logits] = Logits.apply([like], results[logits])
        if is_view:  # whose backward passes the lazy gradient on unread
            results[logits] = results[logits][...]
        finals = Losses.apply(
            [outputs[n] for n in losses], results[logits], *[results[n] for n in losses]
        )
    for number, loss in zip(losses, finals):
        results[number] = loss
    return results


class Logits(torch.autograd.Function):
    """The node before the logits. It drops their lazy gradient if nothing has read it."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, values: list[torch.Tensor], stand_in: torch.Tensor
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*values)
        return values[0]

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[None, torch.Tensor | None]:
        relayed = ctx.next_functions[0][0].link.relayed
        this = relayed.in_pass(this_backward())
        if torch.is_grad_enabled() and relayed.logits not in this.histories:
            (this.histories[relayed.logits],) = saved_tensors_of(ctx)
        is_unread = isinstance(grad, LazyTensor) and not grad.later.is_computed
        if is_unread and this.lazy is not None and this.lazy() is grad.later:
            this.is_dropped = True
            return None, None
        return None, grad


class Losses(torch.autograd.Function):
    """The node between the logits and their losses. It gives the logits a lazy gradient."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, values: list[torch.Tensor], logits: torch.Tensor, *_: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, *values)
        return tuple(values)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: FunctionCtx, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Pass the losses' gradients on, and give the logits theirs.

        That is computed at once under `create_graph`, or if the backward ends at the logits.
        """
        if all(grad is None for grad in grads):
            return None, None, *grads
        compiled = ctx.next_functions[1][0]
        link, relayed = compiled.link, compiled.link.relayed
        this, meta = relayed.in_pass(this_backward()), link.node.bound.tangent_metas[relayed.logits]
        arrivals: Grads = [None] * len(link.node.metas)
        for number, grad in zip(relayed.losses, grads):
            arrivals[number] = grad

        def gradient() -> torch.Tensor:
            (found,) = differentiate(compiled, arrivals, relayed.logits, this)
            return found

        if torch.is_grad_enabled():
            this.histories.update(zip((relayed.logits, *relayed.losses), saved_tensors_of(ctx)))
        ends_at_logits = True not in wanted_by(compiled)
        if ends_at_logits or torch.is_grad_enabled():
            return None, gradient(), *grads
        if link.saved.are_packed:  # a checkpoint cannot run again from inside an operator
            this.unpacked = list(saved_tensors_of(compiled))
        later = Later(lambda: _as_promised(gradient(), meta))
        this.lazy = weakref.ref(later)
        return None, LazyTensor(later, meta), *grads


def _as_promised(grad: torch.Tensor | None, meta: Meta) -> torch.Tensor:
    """The gradient with the strides of `meta`, or zeros for None, as its lazy tensor has promised."""
    if grad is not None and grad.stride() == meta.strides:
        return grad
    dtype, device = THEIR_DTYPES[meta.dtype], their_device(meta.device)
    result = torch.empty_strided(meta.shape, meta.strides, dtype=dtype, device=device)
    return result.zero_() if grad is None else result.copy_(grad)


# As for `Compiled`: Dynamo's guards must not unpack them.
Logits._backward_cls.saved_tensors = Losses._backward_cls.saved_tensors = ()
