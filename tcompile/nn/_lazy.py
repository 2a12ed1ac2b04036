"""Layers that learn the size of their input from their first call, or from a state dict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from ..core.storage import Storage
from ..core.tensor import Tensor
from ._convolutions import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d
from ._layers import Linear
from ._module import Module
from ._norms import BatchNorm1d, BatchNorm2d, BatchNorm3d

__all__ = [
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyLinear",
]


class _Placeholder(Storage):
    """Behind a lazy layer's tensors, whose values would be lost once the layer knows its size."""

    __slots__ = ()

    def before_write(self) -> None:
        raise ValueError(
            "a lazy layer's tensors cannot be set before it knows their sizes: call it once first"
        )


class _Lazy(Module):
    """Starts as its plain layer for no inputs, and becomes that layer once it knows their number."""

    _size_name = "num_features"
    _channels_at = 1
    _arguments: Any = None  # the constructor's, until the size is known

    def __init__(self, *args: object, **kwargs: object) -> None:
        plain: Any = super()
        plain.__init__(0, *args, **kwargs)
        self._arguments = args, kwargs
        self._refuse_writes()

    def _refuse_writes(self) -> None:
        if self._arguments is not None:
            for _, tensor in self._own_state():
                tensor._storage.__class__ = _Placeholder

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._refuse_writes()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refuse_writes()

    def reset_parameters(self) -> None:
        plain: Any = super()
        if self._arguments is None:
            plain.reset_parameters()

    def _become_plain(self, size: int) -> None:
        plain: Any = next(cls for cls in type(self).__mro__ if not issubclass(cls, _Lazy))
        args, kwargs = self._arguments
        made = plain(size, *args, **kwargs)
        for name, tensor in made._own_state():
            own = getattr(self, name)  # an optimizer may already hold it
            own.data = tensor.detach().to(own.device, own.dtype)
        setattr(self, self._size_name, size)
        self._arguments = None
        if type(self).__module__ == __name__:  # a user's subclass keeps its methods
            self.__class__ = plain

    def forward(self, input: Tensor, *args: object, **kwargs: object) -> Tensor:
        plain = super().forward
        if self._arguments is not None:
            self._become_plain(input.shape[self._channels_at])
        return plain(input, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        given = state_dict.get(f"{prefix}weight", state_dict.get(f"{prefix}running_mean"))
        if self._arguments is not None and isinstance(given, Tensor) and given.numel():
            by_rows = given.ndim == 1 or getattr(self, "transposed", False)
            self._become_plain(
                len(given) if by_rows else given.shape[1] * getattr(self, "groups", 1)
            )
        if self._arguments is not None:  # the state is of a layer that knew no size either
            others = (others[0] | {"check_only": True}, *others[1:])
        Module._load_from_state_dict(self, state_dict, prefix, *others)


class LazyLinear(_Lazy, Linear):
    _size_name, _channels_at = "in_features", -1


class LazyConv1d(_Lazy, Conv1d):
    _size_name, _channels_at = "in_channels", -2


class LazyConv2d(_Lazy, Conv2d):
    _size_name, _channels_at = "in_channels", -3


class LazyConv3d(_Lazy, Conv3d):
    _size_name, _channels_at = "in_channels", -4


class LazyConvTranspose1d(_Lazy, ConvTranspose1d):
    _size_name, _channels_at = "in_channels", -2


class LazyConvTranspose2d(_Lazy, ConvTranspose2d):
    _size_name, _channels_at = "in_channels", -3


class LazyBatchNorm1d(_Lazy, BatchNorm1d):
    pass


class LazyBatchNorm2d(_Lazy, BatchNorm2d):
    pass


class LazyBatchNorm3d(_Lazy, BatchNorm3d):
    pass
