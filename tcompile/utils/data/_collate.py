"""From samples to a batch of tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from ...core.tensor import Tensor
from ...ir.dtypes import float64
from ...ops.convert import as_tensor, tensor
from ...ops.exchange import adopted, is_pytorchs
from ...ops.shape import stack


def like(model: Any, parts: Any) -> Any:
    """The parts, in a container of the model's type. A plain tuple gives a list, as in PyTorch."""
    if isinstance(model, MutableMapping):
        result = copy.copy(model)
        result.update(parts)
        return result
    if isinstance(model, tuple):
        return type(model)(*parts) if hasattr(model, "_fields") else parts
    try:
        return type(model)(parts)
    except TypeError:  # such as a range
        return parts


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def default_convert(data: Any) -> Any:
    """One sample, with its arrays of numbers as tensors."""
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind not in "OUS":
        return as_tensor(data)
    if is_pytorchs(data):
        return adopted(data)
    if isinstance(data, Mapping):
        return like(data, {key: default_convert(value) for key, value in data.items()})
    return like(data, [default_convert(item) for item in data]) if is_sequence(data) else data


def default_collate(batch: Any) -> Any:
    """Stacks tensors, arrays and numbers, and keeps the containers that they lie in."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if is_pytorchs(first):  # as torchvision's datasets give
        return stack(list(map(adopted, batch)))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray):
        if len({np.shape(sample) for sample in batch}) > 1:
            raise RuntimeError("the arrays of a batch differ in shape; pad them in a collate_fn")
        return tensor(np.stack(batch), device="cpu")
    if isinstance(first, int | float | np.number | np.bool_):
        return tensor(batch, dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return like(first, {key: default_collate([each[key] for each in batch]) for key in first})
    if is_sequence(first):
        if any(len(sample) != len(first) for sample in batch):
            raise RuntimeError("the samples of a batch differ in length; pad them in a collate_fn")
        return like(first, [default_collate(column) for column in zip(*batch)])
    raise TypeError(
        f"default_collate cannot batch a {type(first).__name__}: it takes tensors, arrays, numbers, "
        "strings, and dicts or lists of them"
    )
