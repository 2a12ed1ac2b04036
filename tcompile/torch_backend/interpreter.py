"""Runs Dynamo's nodes with our operators, on a tape, and checks each against PyTorch's example."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import _C
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from ..aot.recording import tensors_in
from ..autograd import function as our_functions
from ..autograd._internal import BackwardRequest
from ..autograd.function import Function, FunctionCtx
from ..capture.differentiate import differentiate
from ..capture.effects import Effect
from ..capture.functions import attach_function
from ..capture.tape import Tape
from ..core.nested import mapped
from ..core.state import Autocast, Shared, changed_modes, shared, state
from ..core.tensor import Tensor
from ..ir.dtypes import DType, float32
from ..ir.layout import CPU, Device, is_contiguous, permuted
from ..machine.settings import Settings
from ..ops.convert import wrap
from ..utils.checkpoint import checkpoint
from .boundaries import Flow
from .custom_ops import call_custom_op, definition_of
from .fallbacks import NeedsPytorch, ObstacleKind, Values
from .flex import flex_attention
from .functions import GradModes, apply_function, grad_modes_of, trace_backward
from .kernels import launch_kernel
from .names import is_ours, our_constant, our_function, our_method
from .nodes import (
    RESHAPE_IN_PLACE,
    Example,
    Node,
    Odd,
    example_of,
    leaves,
    origin_of,
    stream_of,
    subgraph_kind,
)
from .tensors import DEVICE_TYPES, OUR_DTYPES, our_device
from .transforms import Markers, marker_of

_set_grad_enabled = torch._C._set_grad_enabled
# Subgraphs whose operators each have an autograd node in eager, unlike a Function's.
TRANSPARENT = ("tag_activation_checkpoint", "invoke_subgraph")


class GraphTape(Tape):
    """The tape for a segment of Dynamo's graph.

    Where `compile` would break the graph, this one has the node run in PyTorch.

    Its `functions` are never checked again, since Dynamo guards what they read. Its `assumptions`
    all hold, since a transform's backward ends inside it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[int, Tensor] = {}
        self.keys: list[Tensor] = []
        self.key_devices: list[Device] = []  # whose generator each key is to come from
        self.has_second_derivative = True
        self.rebased: list[Tensor] = []  # by each write that gives a tensor a new history

    def interrupt(self, reason: str) -> None:
        raise NeedsPytorch(ObstacleKind.BREAK, reason)

    side_effect = interrupt

    def constant(self, tensor: Tensor) -> Tensor:
        return self.constants.setdefault(id(tensor), tensor)

    def draw(self, generator: Any) -> Tensor:
        """A stand-in for a random key: each call takes its real keys from PyTorch's generator."""
        self.keys.append(wrap(np.zeros((), np.int64)))
        return self.keys[-1]

    def differentiate(self, request: BackwardRequest) -> list[Tensor | None] | None:
        return differentiate(self, request)

    def _change(self, tensors: Sequence[Tensor], effect: Effect) -> None:
        super()._change(tensors, effect)
        for place in effect.rebased:
            view = tensors[place]._view
            self.rebased.append(tensors[place] if view is None else view.base)

    def attach_function(
        self, cls: type[Function], ctx: FunctionCtx, args: Sequence[Any], outputs: Sequence[Any]
    ) -> tuple[Any, ...] | None:
        return attach_function(self, cls, ctx, args, outputs, trace_backward)


def modes_of_pytorch() -> AbstractContextManager[None]:
    """Give this thread PyTorch's modes for a block, whatever our own tensors were doing."""
    device, theirs = torch.get_default_device(), Shared()
    theirs.dtype, theirs.settings = OUR_DTYPES[torch.get_default_dtype()], settings_of_pytorch()
    return changed_modes(
        tape=None,
        tracer=None,
        saved_hooks=None,
        transforms=None,
        vmaps={},
        grad_enabled=torch.is_grad_enabled(),
        inference=False,
        autocast=autocast_of_pytorch(),
        gpu=torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        device=our_device(device) if device.type in DEVICE_TYPES else CPU,
        shared=theirs,
    )


def settings_of_pytorch() -> Settings:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return Settings(
        matmul_precision="high" if matmul.fp32_precision == "tf32" else "highest",
        convolution_tf32=cudnn.conv.fp32_precision == "tf32",
        float16_partial_sums=matmul.allow_fp16_reduced_precision_reduction,
        bfloat16_partial_sums=matmul.allow_bf16_reduced_precision_reduction,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        deterministic_convolution=cudnn.deterministic,
        libraries=shared.settings.libraries,
        cudnn_convolution=cudnn.enabled,
        cudnn_attention=torch.backends.cuda.cudnn_sdp_enabled(),
    )


def switches_of_pytorch() -> tuple[Any, ...]:
    """A key for `settings_of_pytorch`, which is too slow to ask in each call."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_deterministic(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_sdp_enabled(),
        shared.settings.libraries,
    )


def autocast_of_pytorch() -> Autocast | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    if state.imagined_gpu:  # see `posing.py`
        return Autocast(None, _autocast_dtype("cpu", torch.is_autocast_enabled("cpu")))
    return Autocast(
        *[_autocast_dtype(kind, torch.is_autocast_enabled(kind)) for kind in Autocast._fields]
    )


def _autocast_dtype(kind: str, enabled: bool, dtype: DType | None = None) -> DType | None:
    dtype = dtype or OUR_DTYPES[torch.get_autocast_dtype(kind)]
    return dtype if enabled and dtype.is_half else None


def obstacle_of(node: Node) -> NeedsPytorch | None:
    """Why a node must run in PyTorch, if that can be told without running it."""
    kinds = leaves([example_of(each) for each in (node, *node.all_input_nodes)])
    odd = [kind.what for kind in kinds if isinstance(kind, Odd)]
    if not odd and (marker_of(node) or _function_of(node) is not None):
        return None
    if not (odd or Example in map(type, kinds)) or (odd and _only_looks(node)):
        return NeedsPytorch(ObstacleKind.MODE)
    reason = f"it involves {odd[0]}" if odd else "tcompile lacks it"
    return NeedsPytorch(ObstacleKind.FALLBACK, reason)


def _only_looks(node: Node) -> bool:
    """Whether it picks one of several results, or reads a tensor's size."""
    if node.target is operator.getitem:
        return type(example_of(node.args[0])) is tuple
    return node.target in ("size", "stride", "numel", "dim")


def _function_of(node: Node) -> Callable[..., Any] | None:
    """What runs a node: one of our functions, a method of `Interpreter`, or None if we have neither."""
    if node.op == "call_method":
        return our_method(node.target)
    if node.op != "call_function" or (node.target is getattr and not is_ours(node.args[1])):
        return None
    ours = _SPECIAL.get(subgraph_kind(node) or node.target) or our_function(node.target)
    is_users = subgraph_kind(node) == "triton_kernel_wrapper_mutation" or definition_of(node.target)
    return ours or (Interpreter._users_code if is_users else None)


class Interpreter:
    """Records Dynamo's nodes as our operators. It needs `modes_of_pytorch`, and a tape in `state`."""

    def __init__(self, tape: GraphTape) -> None:
        self._tape, self._markers = tape, Markers()
        self.flows: list[Flow] = []
        self._outermost: Node | None = None  # of the nodes that are running

    def run(self, nodes: Sequence[Node], values: Values) -> None:
        """Add the nodes' values. Raises `NeedsPytorch` at the first that must run in PyTorch."""
        here, tape, caller = set(nodes), state.tape, self._outermost
        assert isinstance(tape, Tape)
        for node in nodes:
            recorded, rebased = len(tape.calls), len(self._tape.rebased)
            self._outermost = outermost = caller or node
            try:
                if stream_of(node) not in (None, stream_of(outermost)):
                    raise NeedsPytorch(ObstacleKind.MODE)
                if obstacle := obstacle_of(node):
                    raise obstacle
                if node.target in (_enter_autocast, _exit_autocast):
                    pair = node.users if node.target is _enter_autocast else node.all_input_nodes
                    if not pair or not here.issuperset(pair):
                        raise NeedsPytorch(ObstacleKind.MODE)
                operands = tensors_in([values[each] for each in node.all_input_nodes])
                values[node] = self._value(node, values)
            except NeedsPytorch as obstacle:
                obstacle.culprit, obstacle.node = obstacle.culprit or node, node
                raise
            tape.set_origins(recorded, origin_of(node))
            if tape is self._tape:  # and not that of a Function's backward
                self._note(node, outermost, operands, tensors_in(values[node]), rebased)
        self._outermost = caller

    def _note(
        self, node: Node, outermost: Node, operands: list[Tensor], results: list[Tensor], since: int
    ) -> None:
        """Note where the node has drawn random numbers, and how gradients pass through it."""
        tape = self._tape
        while len(tape.key_devices) < len(tape.keys):
            tape.key_devices.append(results[0].device if results else CPU)
        known = set(map(id, operands))
        made = [x for x in results if x._is_tracked and id(x) not in known] + tape.rebased[since:]
        if made and subgraph_kind(node) not in TRANSPARENT:
            self.flows.append(Flow(outermost, operands, made))

    def _value(self, node: Node, values: Values) -> Any:
        """Run one node with our function for it. Any error becomes `NeedsPytorch`."""
        is_marker = marker_of(node) is not None
        function: Any = self._markers.function_of(node) if is_marker else _function_of(node)
        given: list[Tensor] = []

        def ours(value: Any) -> Any:
            if not isinstance(value, Node):
                return our_constant(value)
            for leaf in leaves(values[value]):
                if isinstance(leaf, Odd):
                    raise TypeError(f"it is given {leaf.what}")
                if isinstance(leaf, Tensor):
                    given.append(leaf)
            return values[value]

        try:
            args, kwargs = mapped((node.args, node.kwargs), ours)
            if function is Interpreter._users_code:
                return self._users_code(node, args, kwargs)
            if function in _SPECIAL.values():
                return function(self, *args, **kwargs)
            if node.target in RESHAPE_IN_PLACE and _is_computed_here(args[0]):
                view = getattr(args[0], node.target[:-1])(*args[1:], **kwargs)
                values.update({each: view for each, x in values.items() if x is args[0]})
                return view
            return self._checked(function, args, kwargs, example_of(node), given)
        except Exception as error:  # if it is the user's fault, PyTorch will say so in its words
            reason = f"tcompile cannot take these arguments ({error})"
            raise NeedsPytorch(ObstacleKind.FALLBACK, reason) from error

    def _checked(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        example: Any,
        given: list[Tensor],
    ) -> Any:
        """Call our function, and check its results against the example that Dynamo has for them.

        They are given PyTorch's order in memory. Another dtype, device or shape raises
        `NeedsPytorch`.
        """
        result = function(*args, **kwargs)
        if state.lifter is not None:  # the example is for one score, and the result for all
            return result
        examples = [each for each in leaves(example) if isinstance(each, Example)]
        made = tensors_in(result)
        if state.autocast and made and examples and made[0].dtype is not examples[0].dtype:
            # PyTorch's lists of what autocast widens or narrows change; the example has the last word.
            mode, state.autocast, dtype = state.autocast, None, examples[0].dtype
            args, kwargs = mapped((args, kwargs), lambda x: x.to(dtype) if _is_castable(x) else x)
            result, state.autocast = function(*args, **kwargs), mode
            made = tensors_in(result)
        if any(x._pending is not None and x._is_tracked and x.is_leaf for x in made):
            raise NeedsPytorch(ObstacleKind.FALLBACK, "it makes a leaf that requires grad")
        if not examples:
            return result
        if len(made) != len(examples) or not all(map(_agrees, made, examples)):
            ours = ", ".join([repr(x._meta) for x in made]) or "no tensor"
            reason = f"tcompile's result ({ours}) is not like PyTorch's"
            raise NeedsPytorch(ObstacleKind.FALLBACK, reason)
        storages = [x._storage for x in given]
        orders = iter([each.order for each in examples])

        def laid_out(x: Any) -> Any:
            """The tensor with PyTorch's strides, by which Dynamo has settled `is_contiguous` and
            `view`.
            """
            order = next(orders) if isinstance(x, Tensor) else None
            if order is None or x._storage in storages:
                return x
            fits = is_contiguous(permuted(x.shape, order), permuted(x.stride(), order))
            return x if fits else x._copy_in_order(order)

        return mapped(result, laid_out)

    def call(
        self, module: torch.fx.GraphModule, args: Sequence[Any], sets_grad_mode: bool = True
    ) -> Any:
        """The result of a subgraph."""
        nodes = list(module.graph.nodes)
        values = dict(zip([node for node in nodes if node.op == "placeholder"], args, strict=True))
        for node in nodes:
            if node.op == "get_attr":
                values[node] = module._modules.get(node.target, Odd("a constant in a subgraph"))
        body = [node for node in nodes[:-1] if node not in values]
        self.run([n for n in body if sets_grad_mode or n.target is not _set_grad_enabled], values)
        return mapped(nodes[-1].args[0], lambda x: values[x] if isinstance(x, Node) else x)

    def _users_code(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # In a backward it gets no history, since the trace's tensors require no grad.
        self._tape.has_second_derivative &= state.tape is self._tape
        if definition := definition_of(node.target):
            return call_custom_op(self.call, definition, args, kwargs)
        return launch_kernel(node, **kwargs)

    def _set_grad_enabled(self, mode: bool) -> None:
        state.grad_enabled = mode

    def _enter_autocast(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> Autocast | None:
        before, kind = state.autocast, device_type.partition(":")[0]
        if kind in Autocast._fields:
            now = before or Autocast(None, None)
            dtype = _autocast_dtype(kind, enabled, dtype or getattr(now, kind))
            now = now._replace(**{"cuda" if state.imagined_gpu else kind: dtype})
            state.autocast = now if any(now) else None
        return before

    def _exit_autocast(self, before: Autocast | None) -> None:
        state.autocast = before

    def _checkpoint(self, module: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
        """Record a checkpoint's subgraph. Its options say how eager runs it twice, and change no
        value.
        """
        return checkpoint(lambda *given: self.call(module, given), *args, use_reentrant=False)

    def _invoke_subgraph(self, module: torch.fx.GraphModule, identifier: str, *args: Any) -> Any:
        return self.call(module, args)

    def _flex_attention(self, *args: Any) -> Any:
        return flex_attention(self.call, *args)

    def _apply_function(
        self,
        forward: torch.fx.GraphModule,
        backward: torch.fx.GraphModule,
        *args: Any,
        **marks: Any,
    ) -> Any:
        # Dynamo has turned gradients off in both. A Function does that, but not for create_graph.
        self._tape.has_second_derivative &= grad_modes_of(backward) is GradModes.NOTHING
        return apply_function(
            our_functions,
            lambda *given: self.call(forward, given, sets_grad_mode=False),
            lambda *given: self.call(backward, given, sets_grad_mode=False),
            args,
            marks,
        )


_SPECIAL: dict[Any, Callable[..., Any]] = {
    _set_grad_enabled: Interpreter._set_grad_enabled,
    _enter_autocast: Interpreter._enter_autocast,
    _exit_autocast: Interpreter._exit_autocast,
    "tag_activation_checkpoint": Interpreter._checkpoint,
    "invoke_subgraph": Interpreter._invoke_subgraph,
    "flex_attention": Interpreter._flex_attention,
    "autograd_function_apply": Interpreter._apply_function,
}


def _agrees(x: Tensor, example: Example) -> bool:
    if (x.dtype, x.device, x.ndim) != (example.dtype, example.device, len(example.shape)):
        return False
    return all(a == b for a, b in zip(x.shape, example.shape) if type(b) is int)


def _is_castable(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype.wide is float32


def _is_computed_here(x: object) -> bool:
    return isinstance(x, Tensor) and x._pending is not None
