"""Tensors that register themselves when they are assigned to a module."""

from __future__ import annotations

from typing import Any

from ..core.tensor import Tensor
from ..ops.creation import empty

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A tensor that a module trains."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return Tensor._make_subclass(cls, empty(0) if data is None else data, requires_grad)

    def __init__(self, *args: object, **kwargs: object) -> None:
        """A subclass's `__new__` may take arguments of its own."""

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """State that is not trained. One that is not persistent stays out of `state_dict`."""

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = empty(0) if data is None else data
        if data.is_complex():  # it cannot change its class, so it is marked as PyTorch's are
            marked = data.detach().requires_grad_(data.requires_grad)
            vars(marked).update(_is_buffer=True, persistent=persistent)
            return marked
        return Tensor._make_subclass(cls, data, data.requires_grad)

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
