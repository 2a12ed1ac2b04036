"""Calling a module with other weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn import Module
from ..ops.shape import stack

Weights = Mapping[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Weights | Sequence[Weights],
    args: object = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the named parameters and buffers replaced during the call.

    With `tie_weights`, a tensor is replaced under all of its names. With `strict`, the names must be
    just those that the module has.
    """
    weights = parameter_and_buffer_dicts
    dicts = [weights] if isinstance(weights, Mapping) else weights
    given = {name: value for each in dicts for name, value in each.items()}
    if len(given) < sum(map(len, dicts)):
        raise ValueError("a name appears in more than one of the dicts")
    places: dict[str, tuple[dict[str, Any], str]] = {
        f"{path}.{key}" if path else key: (table, key)
        for path, owner in module.named_modules(remove_duplicate=False)
        for table in (owner._parameters, owner._buffers)
        for key in table
    }
    own = {name: table[key] for name, (table, key) in places.items()}
    new = _with_ties(given, own) if tie_weights else given
    missing = [name for name in own if name not in new and own[name] is not None]
    unexpected = [name for name in new if name not in own]
    if strict and (missing or unexpected):
        raise RuntimeError(f"the weights lack {missing}, and the module lacks {unexpected}")
    for name in unexpected:
        if hasattr(module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]):
            raise NotImplementedError(
                f"{name!r} is no parameter or buffer, so it cannot be replaced"
            )
    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    try:
        for name, (table, key) in places.items():
            if name in new:
                table[key] = new[name]
        return module(*args, **kwargs or {})
    finally:
        for name, (table, key) in places.items():
            if name in given and table[key] is not given[name] and type(weights) is dict:
                weights[name] = table[key]  # as in PyTorch, where the module replaces a buffer
        for name, (table, key) in places.items():
            if name in new:
                table[key] = own[name]


def _with_ties(given: Weights, own: dict[str, Any]) -> dict[str, Tensor]:
    by_tensor: dict[Tensor, Tensor] = {}
    for name, value in given.items():
        if own.get(name) is not None and by_tensor.setdefault(own[name], value) is not value:
            raise ValueError(f"{name!r} is tied to a weight that is given another value")
    return {**given, **{name: by_tensor[x] for name, x in own.items() if x in by_tensor}}


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, stacked for `vmap`. They are new leaves."""
    if len(models) == 0:
        raise RuntimeError("stack_module_state needs at least one module")
    if len({(type(model), model.training) for model in models}) > 1:
        raise RuntimeError(
            "stack_module_state needs modules of one class, all in training mode or all in eval mode"
        )

    def stacked(tables: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {name: _stacked_leaf(name, [table[name] for table in tables]) for name in tables[0]}

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])


def _stacked_leaf(name: str, tensors: list[Tensor]) -> Tensor:
    if len({x.requires_grad for x in tensors}) > 1:
        raise RuntimeError(f"{name!r} requires grad in some of the modules, and not in others")
    return stack([x.detach() for x in tensors]).requires_grad_(tensors[0].requires_grad)
