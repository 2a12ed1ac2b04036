"""Dynamo's nodes, with what its fake tensors tell of their results."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

import torch
from torch._C import _functorch
from torch._subclasses import FakeTensor
from torch.fx import Node

from ..ir.dtypes import DType
from ..ir.graph import Origin
from ..ir.layout import Device, Meta, Shape, memory_order
from .tensors import OUR_DTYPES, oddity, our_device

# Dynamo has one fake tensor for before and after these, so it tells nothing of before.
RESHAPE_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
PYTORCH = os.path.dirname(torch.__file__) + os.sep


class Example(NamedTuple):
    """A tensor as PyTorch would make it. A size that may change is a SymPy expression."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: DType
    device: Device
    order: Shape | None  # of its dimensions in memory, if it is known to be dense
    requires_grad: bool


class Odd(NamedTuple):
    """Stands for a value that only PyTorch can use."""

    what: str


def annotate(module: torch.fx.GraphModule) -> None:
    """Note each node's example now: the fake tensors are not to outlive Dynamo's compilation."""
    for inner in module.modules():
        nodes = list(inner.graph.nodes) if isinstance(inner, torch.fx.GraphModule) else []
        fakes = [node.meta.get("example_value") for node in nodes]
        unknown = {id(x) for node, x in zip(nodes, fakes) if node.target in RESHAPE_IN_PLACE}
        for node, fake in zip(nodes, fakes):
            node.meta["tcompile"] = None if id(fake) in unknown else _example(fake)
            # An operator that returns its operand, as `contiguous` may, returns the same fake.
            node.meta["tcompile_identity"] = id(fake if isinstance(fake, torch.Tensor) else node)
            node.meta["tcompile_is_wrapped"] = any(map(_is_wrapped, leaves(fake)))
            node.meta["tcompile_is_weight"] = (
                isinstance(fake, torch.nn.Parameter) and fake.requires_grad
            )


def _is_wrapped(fake: torch.Tensor) -> bool:
    """Whether it is a tensor inside a transform of `torch.func`."""
    return isinstance(fake, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(fake)


def subgraph_kind(node: Node) -> str | None:
    is_higher = isinstance(node.target, torch._ops.HigherOrderOperator)
    return node.target.name() if is_higher else None


def traced_sizes(module: torch.fx.GraphModule) -> dict[Any, int]:
    """The value that each of the graph's symbolic arguments had in the call that Dynamo traced."""
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return {
        _expression(x): hint(x)
        for x in fakes
        if isinstance(x, torch.SymInt) and hint(x) is not None
    }


def example_of(node: Node) -> Any:
    """An `Example`, an `Odd`, a number or expression, a tuple of these, or None if it is unknown."""
    return node.meta["tcompile"]


def _example(fake: Any) -> Any:
    if isinstance(fake, tuple | list):
        return tuple(map(_example, fake))
    if isinstance(fake, torch.SymInt):
        return _expression(fake)
    if not isinstance(fake, torch.Tensor):
        return None
    inner = fake
    while _is_wrapped(inner):
        inner = _functorch.get_unwrapped(inner)
    if what := oddity(inner, (FakeTensor, torch.Tensor, torch.nn.Parameter)):
        return Odd(what)
    dtype, device = OUR_DTYPES[fake.dtype], our_device(fake.device)
    layout = tuple(fake.shape), fake.stride()
    shape, strides = [tuple([hint(size) for size in sizes]) for sizes in layout]
    meta = None if None in shape + strides else Meta(shape, strides, dtype, device)
    order = memory_order(shape, [meta]) if meta is not None and meta.is_dense() else None
    shape, strides = [tuple(map(_expression, sizes)) for sizes in layout]
    return Example(shape, strides, dtype, device, order, fake.requires_grad)


def hint(number: Any) -> Any:
    """Its value in the call that Dynamo traced; None if a tensor's values decide it. Adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def _expression(size: Any) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def leaves(value: object) -> list[Any]:
    if isinstance(value, tuple | list) and not isinstance(value, Example | Odd):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def stream_of(node: Node) -> int | None:
    """Dynamo's number for the stream of the `with` block that the node is in."""
    return (node.meta.get("custom") or {}).get("stream")


def origin_of(node: Node) -> Origin | None:
    """The innermost line that led to the node, outside PyTorch if there is one."""
    frames = frames_of(node)
    frames = [frame for frame in frames if not frame[0].startswith(PYTORCH)] or frames
    return frames[-1] if frames else None


def frames_of(node: Node) -> list[Origin]:
    return [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def name_of(node: Node) -> str:
    target = node.target
    if node.op == "call_method":
        return f"Tensor.{target}"
    if target is getattr:
        return f"Tensor.{node.args[1]}"
    if isinstance(target, str | torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(target)
    return torch.overrides.resolve_name(target) or getattr(target, "__name__", repr(target))
