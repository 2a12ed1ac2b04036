"""`backward` and `grad`: they check their arguments, and start the one engine."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.dispatch import apply, op
from ..core.state import graph_break, state
from ..core.tensor import Tensor
from ..ir import primitives as P
from ..ir.dtypes import DType
from ..ir.layout import Device, Meta
from ._engine import run_backward, run_one_step
from ._modes import set_grad_enabled
from ._node import Edge, Grads, Hook, Hooks, Node, RemovableHandle, edge_of
from ._vmap import mapping, one_sample, stacked_samples
from .graph import GradientEdge

Endpoint = Tensor | GradientEdge  # where a backward starts or ends
Endpoints = Endpoint | Iterable[Endpoint] | Mapping[Any, Endpoint]
Seeds = Tensor | Iterable[Tensor | None] | None
_ENDPOINT = Tensor, GradientEdge


class BackwardRequest(NamedTuple):
    """A call of `backward` or `grad`, with its arguments checked, as a tape is asked to record it."""

    roots: list[Endpoint]
    seeds: list[Tensor]
    targets: list[Endpoint] | None  # None for every leaf
    accumulate: bool  # into `.grad`, as `backward` does
    keep_graph: bool
    create_graph: bool


def checked_endpoints(given: Endpoints, what: str) -> list[Endpoint]:
    """The tensors and edges in the argument named `what`, as a list. Each must require grad."""
    if isinstance(given, _ENDPOINT):
        endpoints = [given]
    elif type(given) is list or not isinstance(given, Mapping):  # the second test is slow
        endpoints = list(given)
    else:
        endpoints = list(given.values())
    if not endpoints and what == "inputs":
        raise RuntimeError("`inputs` is empty, so there is no gradient to compute")
    for number, endpoint in enumerate(endpoints):
        if isinstance(endpoint, Tensor) and endpoint._requires_grad and endpoint._view is None:
            continue
        if not isinstance(endpoint, _ENDPOINT):
            raise RuntimeError(
                f"`{what}` takes tensors and GradientEdges, not {type(endpoint).__name__}"
            )
        if isinstance(endpoint, GradientEdge):
            _check_edge(endpoint)
        elif not endpoint._is_tracked:
            raise RuntimeError(
                f"element {number} of `{what}` does not require grad. It was computed under "
                "no_grad(), or from tensors of which none has requires_grad=True."
            )
    return endpoints


def _check_edge(edge: GradientEdge) -> None:
    node, number = edge
    if not isinstance(node, Node):
        raise RuntimeError(
            f"a GradientEdge needs a node, not {node!r}. A leaf has no grad_fn; use get_gradient_edge()."
        )
    if not 0 <= number < len(node.metas) or node.metas[number] is None:
        raise RuntimeError(f"{node.name()} has no tensor as its output {number}")


def edges_of(endpoints: Sequence[Endpoint]) -> list[Edge]:
    edges = []
    for endpoint in endpoints:
        edge = (
            edge_of(endpoint)
            if isinstance(endpoint, Tensor)
            else (endpoint.node, endpoint.output_nr)
        )
        if edge is not None:
            edges.append(edge)
    return edges


def _meta(endpoint: Endpoint) -> Meta:
    meta = (
        endpoint._meta if isinstance(endpoint, Tensor) else endpoint.node.metas[endpoint.output_nr]
    )
    assert meta is not None
    return meta


@op
def _filled(shape: Sequence[int], dtype: DType, device: Device, value: int) -> Tensor:
    return apply(P.Full, (), tuple(shape), dtype, value, device=device)


def filled_like(meta: Meta, value: int) -> Tensor:
    return _filled(meta.shape, meta.dtype, meta.device, value)


@op
def _stack(rows: list[Tensor]) -> Tensor:
    return apply(P.Cat, [row.unsqueeze(0) for row in rows], 0)


def stacked(rows: list[Tensor], meta: Meta) -> Tensor:
    """Stack along a new first dimension. `meta` describes a row, since there may be none."""
    return _stack(rows) if rows else _filled((0, *meta.shape), meta.dtype, meta.device, 0)


def _listed(given: Seeds, count: int) -> list[Tensor | None]:
    if given is None:
        return [None] * count
    return [given] if isinstance(given, Tensor) else list(given)


def checked_seeds(roots: list[Endpoint], given: Seeds) -> list[Tensor]:
    """The gradient that each root starts with: the user's, or 1 for a single element."""
    if type(given) is Tensor and len(roots) == 1 and given._meta is _meta(roots[0]):
        return [given]
    listed = _listed(given, len(roots))
    if len(listed) != len(roots):
        raise RuntimeError(f"{len(listed)} gradients were given for {len(roots)} outputs")
    seeds = []
    for number, (meta, seed) in enumerate(zip(map(_meta, roots), listed)):
        if seed is None and meta.numel != 1:
            raise RuntimeError(
                f"output {number} has shape {list(meta.shape)}, so it needs a gradient of that "
                "shape. Pass one, or reduce the output to one element first."
            )
        if seed is not None and not isinstance(seed, Tensor):
            raise TypeError(f"a gradient must be a tensor or None, not {type(seed).__name__}")
        if seed is not None and seed._meta.shape != meta.shape:
            raise RuntimeError(
                f"output {number} has shape {list(meta.shape)}, and its gradient {list(seed.shape)}"
            )
        seeds.append(filled_like(meta, 1) if seed is None else seed)
    return seeds


def _run(
    roots: list[Endpoint],
    seeds: list[Tensor],
    targets: list[Endpoint] | None,
    accumulate: bool,
    retain_graph: bool | None,
    create_graph: bool,
) -> Grads:
    """Run a backward pass, or record it if the thread has a tape that can take it."""
    keep = create_graph if retain_graph is None else retain_graph
    tape = state.tape
    if tape is not None:
        request = BackwardRequest(roots, seeds, targets, accumulate, keep, create_graph)
        recorded = tape.differentiate(request)
        if recorded is not None:
            return recorded
    if accumulate and targets:
        for target in targets:
            if isinstance(target, Tensor):
                retain_grad(target)
    state.tape = None  # the tape has been run, and backward is on real tensors
    try:
        starts, ends = edges_of(roots), None if targets is None else edges_of(targets)
        if len(starts) == 1 and not create_graph and accumulate is (ends is None):
            found = run_one_step(starts[0], seeds[0], ends, keep)
            if found is not None:
                return found
        return run_backward(
            starts,
            seeds,
            ends,
            accumulate_grad=accumulate,
            keep_graph=keep,
            create_graph=create_graph,
        )
    finally:
        state.tape = tape


def _run_batched(
    roots: list[Endpoint],
    batches: list[Any],
    targets: list[Endpoint],
    retain_graph: bool | None,
    create_graph: bool,
) -> Grads:
    sizes = {len(batch) if isinstance(batch, Tensor) and batch.ndim else 0 for batch in batches}
    if len(sizes) != 1 or 0 in sizes:
        raise RuntimeError(
            "is_grads_batched needs grad_outputs whose first dimensions are equal, and not empty"
        )
    (size,) = sizes
    with mapping(size) as level:
        seeds = checked_seeds(roots, [one_sample(batch, 0, level) for batch in batches])
        grads = _run(roots, seeds, targets, False, retain_graph, create_graph)
        with set_grad_enabled(create_graph):
            return [None if g is None else stacked_samples(g, level, size) for g in grads]


def backward(
    tensors: Endpoints,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Endpoints | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    if state.vmaps and state.backward_pass is None:
        raise RuntimeError(
            "vmap: backward() cannot store a gradient for each sample in .grad; use func.grad"
        )
    roots = checked_endpoints(tensors, "tensors")
    targets = None if inputs is None else checked_endpoints(inputs, "inputs")
    _run(roots, checked_seeds(roots, grad_tensors), targets, True, retain_graph, create_graph)


def grad(
    outputs: Endpoints,
    inputs: Endpoints,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """The gradients of `outputs`: a tuple, or a dict if `inputs` is one. No leaf's `.grad` changes.

    With `is_grads_batched`, `grad_outputs` and the results have an extra first dimension.
    """
    if not only_inputs:
        raise NotImplementedError("only_inputs=False is not supported; backward() fills .grad")
    if materialize_grads and allow_unused is False:
        raise ValueError(
            "materialize_grads=True gives zeros for unused inputs, so allow_unused cannot be False"
        )
    roots, targets = checked_endpoints(outputs, "outputs"), checked_endpoints(inputs, "inputs")
    if is_grads_batched:
        batches = _listed(grad_outputs, len(roots))
        grads = _run_batched(roots, batches, targets, retain_graph, create_graph)
    else:
        grads = _run(
            roots, checked_seeds(roots, grad_outputs), targets, False, retain_graph, create_graph
        )
    for number, found in enumerate(grads):
        if found is None and materialize_grads:
            target = targets[number]
            if not isinstance(target, Tensor):
                raise RuntimeError(
                    f"input {number} is an unused GradientEdge, for which materialize_grads cannot make zeros"
                )
            grads[number] = filled_like(target._meta, 0).requires_grad_(create_graph)
        elif found is None and not allow_unused:
            raise RuntimeError(
                f"the outputs do not depend on input {number}. Pass allow_unused=True to get None for it."
            )
    if type(inputs) is list or not isinstance(inputs, Mapping):
        return tuple(grads)
    return dict(zip(inputs, grads))


class _VariableType(type):
    """Makes `Variable(x)` return a plain tensor, and `isinstance(x, Variable)` hold for any tensor."""

    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:
        if not isinstance(data, Tensor):
            raise TypeError(f"a Variable is made from a tensor, not {type(data).__name__}")
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_VariableType):
    """Early PyTorch's name for a tensor in a graph. `Variable(x)` is a new leaf over `x`'s memory."""


# Tensor's methods


def tensor_backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Endpoints | None = None,
) -> None:
    backward(self, gradient, retain_graph, create_graph, inputs=inputs)


def _hooks(tensor: Tensor, what: str) -> Hooks:
    graph_break(f"{what} needs the real autograd graph")
    if not tensor._is_tracked:
        raise RuntimeError(f"{what} needs a tensor that requires grad")
    if tensor._hooks is None:
        tensor._hooks = Hooks()
    return tensor._hooks if tensor._grad_fn is None else tensor._grad_fn.hook_table()


def register_hook(self: Tensor, hook: Hook) -> RemovableHandle:
    """`hook(grad)` runs when this tensor's gradient is complete, and may return another."""
    table = _hooks(self, "register_hook()").on_output
    return RemovableHandle(table.setdefault(self._output_nr, {}), hook)


def register_post_accumulate_grad_hook(self: Tensor, hook: Hook) -> RemovableHandle:
    """`hook(leaf)` runs after backward has added to this leaf's `.grad`."""
    hooks = _hooks(self, "register_post_accumulate_grad_hook()")
    if self._grad_fn is not None:
        raise RuntimeError("register_post_accumulate_grad_hook() needs a leaf tensor")
    return RemovableHandle(hooks.accumulated, hook)


def retain_grad(self: Tensor) -> None:
    """Make backward fill this tensor's `.grad`, though it is not a leaf."""
    if not (self._is_tracked and self.is_leaf):
        _hooks(self, "retain_grad()").retained[self._output_nr] = weakref.ref(self)


def retains_grad(self: Tensor) -> bool:
    node = self.grad_fn
    hooks = None if node is None else node.hooks
    return hooks is not None and self._output_nr in hooks.retained
