"""Dynamo's node for a launch of a user's Triton kernel. Dynamo has run the grid and the heuristics."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

from ..core.state import changed_modes
from ..core.tensor import Tensor
from ..library._internal import launch
from .nodes import Example, Node, example_of

_EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, "new_empty", "new_empty_strided")
_ONLY_LOOKS = ("size", "stride", "numel", "dim")


def launch_kernel(
    node: Node,
    *,
    kernel_idx: int,
    constant_args_idx: int,
    grid: list[Any],
    tma_descriptor_metadata: dict[str, Any],
    kwargs: dict[str, Any],
) -> None:
    """Record a launch of a user's Triton kernel, on tensors with the strides that Dynamo saw."""
    if tma_descriptor_metadata:
        raise NotImplementedError("the kernel takes a tensor descriptor")
    nodes = {name: node.kwargs["kwargs"][name] for name in kwargs}
    tensors = {id(x): (x, nodes[name]) for name, x in kwargs.items() if isinstance(x, Tensor)}
    with changed_modes(grad_enabled=False):
        placed = {key: _as_in_pytorch(x, example_of(own)) for key, (x, own) in tensors.items()}
        arguments = {name: placed.get(id(x), x) for name, x in kwargs.items()}
        arguments |= kernel_side_table.get_constant_args(constant_args_idx)
        unset = [placed[key] for key, (_, own) in tensors.items() if _is_unset(own, node)]
        kernel = kernel_side_table.get_kernel(kernel_idx)
        written = launch(kernel, itertools.cycle(grid), (), arguments, unset)
        for key, (x, _) in tensors.items():
            if placed[key] is not x and any(placed[key] is each for each in written):
                x.data.copy_(placed[key])


def _as_in_pytorch(x: Tensor, example: Example) -> Tensor:
    """The tensor with the strides of Dynamo's fake one, which the kernel has been told."""
    if not isinstance(example, Example):
        raise NotImplementedError("the strides of one of the kernel's tensors are not known")
    if example.order is not None:
        return x if x._meta.lies_in_order(example.order) else x._copy_in_order(example.order)
    for size, ours, theirs in zip(x.shape, x.stride(), example.strides):
        if size > 1 and type(theirs) is int and ours != theirs:
            raise NotImplementedError(
                "one of the kernel's tensors has other strides than PyTorch's"
            )
    return x


def _is_unset(tensor: Node, kernel: Node) -> bool:
    """Whether it comes straight from `empty`. Our own `empty` would take a pass to write zeros."""
    earlier = itertools.takewhile(lambda user: user is not kernel, tensor.users)
    return tensor.target in _EMPTY and all(user.target in _ONLY_LOOKS for user in earlier)
