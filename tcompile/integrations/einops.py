"""Lets the functions of einops take our tensors."""

from __future__ import annotations

from typing import Any

from ..core.tensor import Tensor
from ..ops.creation import arange
from ..ops.einsum import einsum
from ..ops.shape import cat, stack

_backend: type | None = None


class _Operations:
    """The methods of a back end of einops, where those of its base class do not do."""

    framework_name = "tcompile"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def to_numpy(self, x: Tensor) -> Any:
        return x.numpy(force=True)

    def arange(self, start: int, stop: int) -> Tensor:
        return arange(start, stop)

    def transpose(self, x: Tensor, axes: list[int]) -> Tensor:
        return x.permute(axes)

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        for position in sorted(pos2len):
            x = x.unsqueeze(position)
        return x.expand([pos2len.get(position, -1) for position in range(n_axes)])

    def reduce(self, x: Tensor, operation: str, axes: tuple[int, ...]) -> Tensor:
        if operation != "prod":
            return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)
        for axis in sorted(axes, reverse=True):
            x = x.prod(axis)
        return x

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return stack(tensors)

    def concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return cat(tensors, axis)

    def einsum(self, pattern: str, *tensors: Tensor) -> Tensor:
        return einsum(pattern, *tensors)


def register(base: type) -> None:
    """einops looks for back ends among the subclasses of this class, for as long as they live."""
    global _backend
    _backend = type("TcompileBackend", (_Operations, base), {})
