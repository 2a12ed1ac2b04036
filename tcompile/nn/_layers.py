"""Linear maps, embeddings and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ops.arguments import DeviceLike
from ..ops.creation import empty
from . import functional as F
from . import init
from ._module import Module
from .parameter import Parameter

__all__ = ["Bilinear", "Embedding", "EmbeddingBag", "Identity", "Linear"]


class Identity(Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        """Takes any arguments, so that it can stand in for any layer."""
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Weighted(Module):
    """A layer with a weight and perhaps a bias, which start small for the weight's fan-in."""

    def _create(self, shape: Sequence[int], biases: int | None, **options: object) -> None:
        self.weight = Parameter(empty(shape, **options))
        self.register_parameter(
            "bias", None if biases is None else Parameter(empty(biases, **options))
        )
        self.reset_parameters()

    def _fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    def reset_parameters(self) -> None:
        bound = self._fan_in() ** -0.5 if self._fan_in() else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(Weighted):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._create(
            (out_features, in_features), out_features if bias else None, device=device, dtype=dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Bilinear(Weighted):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if in1_features < 1:
            raise ValueError(f"in1_features must be positive, not {in1_features}")
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        shape = out_features, in1_features, in2_features
        self._create(shape, out_features if bias else None, device=device, dtype=dtype)

    def _fan_in(self) -> int:
        return self.in1_features

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in1_features={self.in1_features}, in2_features={self.in2_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


class _Table(Module):
    def _create(
        self,
        shape: tuple[int, int],
        padding_idx: int | None,
        given: Tensor | None,
        **options: object,
    ) -> None:
        if self.sparse:
            raise NotImplementedError("sparse gradients are not supported; pass sparse=False")
        if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
            raise AssertionError(
                f"padding_idx {padding_idx} is outside the table of {shape[0]} rows"
            )
        if given is not None and given.shape != shape:
            raise AssertionError(f"the weight must be {list(shape)}, not {list(given.shape)}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % shape[0]
        self.weight = Parameter(empty(shape, **options) if given is None else given)
        if given is None:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *args: object, **kwargs: object
    ) -> Self:
        """Further arguments are the constructor's, after the sizes."""
        if embeddings.ndim != 2:
            raise AssertionError(f"the embeddings must be a matrix, not {list(embeddings.shape)}")
        make: Any = cls
        return make(*embeddings.shape, *args, _weight=embeddings, **kwargs).requires_grad_(
            not freeze
        )

    def extra_repr(self) -> str:
        said = [
            f", {name}={value}"
            for name in ("padding_idx", "max_norm")
            if (value := vars(self)[name]) is not None
        ]
        return f"{self.num_embeddings}, {self.embedding_dim}{''.join(said)}"


class Embedding(_Table):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._create(
            (num_embeddings, embedding_dim), padding_idx, _weight, device=device, dtype=dtype
        )
        self.weight.requires_grad_(not _freeze)

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)


class EmbeddingBag(_Table):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        self._create(
            (num_embeddings, embedding_dim), padding_idx, _weight, device=device, dtype=dtype
        )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return F.embedding_bag(input, self.weight, offsets, *options, *bags)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
