"""Cutting a tensor off from its history, and making it a leaf that is trained."""

from __future__ import annotations

from ..autograd._internal import dual_of, has_tangents, with_derivative
from ..core.dispatch import op
from ..core.state import graph_break, state
from ..core.storage import VersionCounter
from ..core.tensor import INFERENCE, Tensor, alias, counter_of
from ..ir.dtypes import FLOAT
from .arguments import checked_tensor

__all__ = ["detach"]


@op
def detach(input: Tensor) -> Tensor:
    result = alias(input)
    result._dual = None
    return result


def _refuse(g: Tensor, error: Exception) -> Tensor:
    raise type(error)(*error.args)


@with_derivative(_refuse)
def _no_derivative(source: Tensor, result: Tensor, error: Exception) -> Tensor:
    return result.clone()


def without_derivative(result: Tensor, source: Tensor, error: Exception) -> Tensor:
    """The result, which requires grad if its source does, and whose backward raises the error."""
    if not ((state.grad_enabled and source._is_tracked) or has_tangents(source)):
        return result
    graph_break(f"{error}, which only its backward may say")
    return _no_derivative(source, result.detach(), error)


@op
def get_data(self: Tensor) -> Tensor:
    result = alias(self)
    result._counter, result._dual = VersionCounter(self._storage), None
    return result


def _is_traced(x: Tensor) -> bool:
    return x._pending is not None or x._storage.is_fake


def set_data(self: Tensor, new: Tensor) -> None:
    is_same_view = checked_tensor(new)._meta is self._meta and new._offset == self._offset
    if _is_traced(new) and new._storage is self._storage and is_same_view:
        return  # the second half of `x.data += y`
    graph_break("assigning to .data gives a tensor other memory")
    if self._is_tracked and new.dtype.kind != FLOAT:
        raise RuntimeError(f"a tensor that requires grad cannot take {new.dtype} data")
    if new._meta is not self._meta:
        self._accumulator = self._dual = None
    if new._storage is not self._storage:  # the version stays with the tensor
        self._counter = VersionCounter(new._storage, counter_of(self).version)
    self._meta, self._storage, self._offset, self._array = (
        new._meta,
        new._storage,
        new._offset,
        new._array,
    )
    self._view = None


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    if self._is_tracked == bool(requires_grad):
        return self
    if self._grad_fn is not None:
        raise RuntimeError(
            "only a leaf can stop requiring grad; use detach() for a computed tensor"
        )
    if self.dtype.kind != FLOAT:
        raise RuntimeError(
            f"only a floating-point tensor can require grad, not one of {self.dtype}"
        )
    if self._flags & INFERENCE and not state.inference:
        raise RuntimeError("a tensor made in inference mode cannot require grad; clone() it")
    if not _is_traced(self):
        graph_break("requires_grad changes on a tensor from outside")
    return _set_requires_grad(self, bool(requires_grad))


@op
def _set_requires_grad(x: Tensor, requires_grad: bool) -> Tensor:
    dual_of(x)  # a view finds its tangents through its base
    x._requires_grad, x._view = requires_grad, None
    return x


def detach_(self: Tensor) -> Tensor:
    graph_break("detach_() changes a tensor's history")
    if self._view is not None:
        raise RuntimeError("a view cannot be detached in place; use detach()")
    self._grad_fn, self._output_nr, self._requires_grad, self._dual = None, 0, False, None
    return self
