"""What all distributions share: shapes, and the checks of parameters and values."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

from ..autograd import no_grad
from ..core.tensor import Tensor
from ..ir.layout import Size
from ..ops.arguments import is_number
from ..ops.creation import scalar_tensor
from ..ops.random import required
from ..ops.rearrange import broadcast_shapes, broadcast_tensors

Parameter = Tensor | float


def broadcast(*values: Parameter) -> tuple[Tensor, ...]:
    """Numbers take the dtype and device of the first tensor."""
    if not all(isinstance(x, Tensor) or is_number(x) for x in values):
        raise ValueError("a distribution's parameters must be tensors or numbers")
    like = next((x for x in values if isinstance(x, Tensor)), None)
    options: Any = {} if like is None else {"dtype": like.dtype, "device": like.device}
    return broadcast_tensors(
        *[x if isinstance(x, Tensor) else scalar_tensor(x, **options) for x in values]
    )


def sum_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x


class Distribution:
    """A batch of distributions. A sample has the shape `sample_shape + batch_shape + event_shape`."""

    has_rsample = False
    _validate_args = True
    _batched: tuple[str, ...] = ()  # the attributes whose shapes start with the batch's

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._validate_args = bool(value)

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample through which gradients reach the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def expand(self, batch_shape: Sequence[int]) -> Self:
        result = copy.copy(self)
        result._batch_shape = Size(batch_shape)
        for name in self._batched:
            part = getattr(self, name)
            own = part.shape if isinstance(part, Tensor) else part.batch_shape
            setattr(result, name, part.expand((*batch_shape, *own[len(self.batch_shape) :])))
        return result

    def __repr__(self) -> str:
        shapes = f"batch_shape={list(self.batch_shape)}, event_shape={list(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name} in tcompile")

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _require(self, holds: Tensor, what: str) -> None:
        """Raise unless `holds` is true everywhere, if arguments are validated.

        Under `compile` the kernels check it, as they do an index, so the graph stays whole.
        """
        if self._validate_args:
            try:
                required(holds, holds, what)
            except RuntimeError:
                raise ValueError(f"{type(self).__name__} needs {what}") from None

    def _require_sample(self, value: Tensor, in_support: Any = None) -> None:
        """`in_support` tests the elements. Without it, any but NaN passes."""
        if not self._validate_args:
            return
        if not isinstance(value, Tensor):
            raise ValueError(f"a sample must be a tensor, not {type(value).__name__}")
        try:
            broadcast_shapes(value.shape, self._extended_shape())
            fits = value.shape[value.ndim - len(self.event_shape) :] == self.event_shape
        except RuntimeError:
            fits = False
        if not fits:
            raise ValueError(f"a sample of shape {list(value.shape)} does not fit {self}")
        holds = value == value if in_support is None else in_support(value)
        self._require(holds, "a sample within its support")
