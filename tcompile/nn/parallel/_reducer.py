"""Averages gradients over processes, in buckets that set off while the backward goes on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ...autograd import no_grad
from ...core.state import running_backward
from ...core.tensor import Tensor
from ...ir.dtypes import DType
from ...ir.layout import Device
from ...ops.creation import zeros
from ...ops.exchange import current_in_pytorch, from_dlpack


def in_buckets(tensors: Iterable[Tensor], nbytes: float) -> list[list[Tensor]]:
    """Group tensors by dtype and device, and close each group once it holds `nbytes`."""
    buckets: list[list[Tensor]] = []
    filling: dict[tuple[DType, Device], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.get((tensor.dtype, tensor.device), ([], 0))
        if not bucket or size >= nbytes:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[tensor.dtype, tensor.device] = bucket, size + tensor.nbytes
    return buckets


def parts_of(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of its start, one after the other, with the shapes of these tensors."""
    ends = itertools.accumulate(tensor.numel() for tensor in tensors)
    return [flat[end - x.numel() : end].view(x.shape) for x, end in zip(tensors, ends)]


class _Bucket:
    """Gradients that are reduced together.

    Its memory has the gradients, and then a flag for each that says whether there was one.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, first = parameters, parameters[0]
        count = sum(parameter.numel() for parameter in parameters)
        self._flat = zeros(count + len(parameters), dtype=first.dtype, device=first.device)
        self.waiting: set[int] = set()
        self._sent: Any = None

    def send(self, group: Any) -> None:
        import torch

        if self._sent is not None:  # one that changes after it was sent is sent again
            self._arrival()
        flags = self._flat[-len(self.parameters) :].fill_(1)
        for number, (x, part) in enumerate(
            zip(self.parameters, parts_of(self._flat, self.parameters))
        ):
            if x.grad is None:
                part.zero_()
                flags[number] = 0
            else:
                part.copy_(x.grad)
        with current_in_pytorch(self._flat.device):
            shared = torch.from_dlpack(self._flat)
            shared[: -len(flags)] /= torch.distributed.get_world_size(group)
            self._sent = shared, torch.distributed.all_reduce(shared, group=group, async_op=True)

    def _arrival(self) -> Tensor:
        """What was sent, reduced. Our stream's later work waits for it."""
        (shared, work), self._sent = self._sent, None
        work.wait()  # on a GPU, only PyTorch's stream waits
        return from_dlpack(shared)  # and this puts ours behind that

    def receive(self) -> None:
        flat = self._arrival()
        flags = flat[-len(self.parameters) :]
        for number, (x, part) in enumerate(zip(self.parameters, parts_of(flat, self.parameters))):
            if x.grad is not None:
                x.grad.copy_(part)
            elif flags[number]:
                x.grad = x.detach().clone().copy_(part)


class Reducer:
    def __init__(self, parameters: Sequence[Tensor], group: Any, bucket_bytes: float) -> None:
        self.signature, self._group = signature(parameters), group
        self.expected = 0  # backward passes that are to be reduced
        # The last layers' gradients come first. Every process sends its buckets in this order.
        self._buckets = list(map(_Bucket, in_buckets(reversed(parameters), bucket_bytes)))
        self._sent = 0
        self._again: set[int] = set()
        self._pass: Any = None
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, number))
            for number, bucket in enumerate(self._buckets)
            for parameter in bucket.parameters
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @no_grad()
    def _arrived(self, number: int, parameter: Tensor) -> None:
        if not self.expected:
            return
        afterwards = running_backward().afterwards
        if self._pass is not afterwards:
            self._pass, self._sent, self._again = afterwards, 0, set()
            afterwards.append(self._finish)
            for bucket in self._buckets:
                bucket.waiting = set(map(id, bucket.parameters))
        if number < self._sent:  # a reentrant checkpoint can add to a gradient twice
            self._again.add(number)
        self._buckets[number].waiting.discard(id(parameter))
        while self._sent < len(self._buckets) and not self._buckets[self._sent].waiting:
            self._buckets[self._sent].send(self._group)
            self._sent += 1

    @no_grad()
    def _finish(self) -> None:
        self._pass, self.expected = None, self.expected - 1
        for number in [*range(self._sent, len(self._buckets)), *sorted(self._again)]:
            self._buckets[number].send(self._group)
        for bucket in self._buckets:
            bucket.receive()


def signature(parameters: Sequence[Tensor]) -> list[tuple[int, Any]]:
    return [(id(parameter), parameter._meta) for parameter in parameters]
