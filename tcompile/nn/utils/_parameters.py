"""A model's parameters, taken together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...core.tensor import Tensor
from ...ops.arguments import DeviceLike
from ...ops.shape import cat


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """The parameters become views of `vec`."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"expected a tensor, not {type(vec).__name__}")
    listed = list(parameters)
    sizes = [parameter.numel() for parameter in listed]
    for parameter, piece in zip(listed, vec.detach()[: sum(sizes)].split(sizes)):
        parameter.data = piece.view(parameter.shape)


def skip_init(module_cls: Any, *args: object, device: DeviceLike = "cpu", **kwargs: object) -> Any:
    return module_cls(*args, device="meta", **kwargs).to_empty(device=device)
