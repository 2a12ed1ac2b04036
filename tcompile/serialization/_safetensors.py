"""Safetensors, through the package of that name. Its NumPy side reads no bfloat16, so this does."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.tensor import Tensor
from ..ir import dtypes
from ..ops.arguments import DeviceLike
from ..ops.convert import values, wrap
from ..runtime.atomic import replacing
from ._names import Unreadable

_DTYPES = {"BOOL" if d is dtypes.bool_ else d.short.upper(): d for d in dtypes.ALL}


def _library(name: str = "safetensors") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError("safetensors files need the package: pip install safetensors") from None


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"safetensors hold a dict of tensors, not a {type(tensors).__name__}")
    for name, x in tensors.items():
        if not isinstance(name, str) or not isinstance(x, Tensor):
            raise ValueError(
                f"safetensors hold only named tensors, and {name!r} is a {type(x).__name__}"
            )
    why = "saving needs the values of a tensor"
    return {name: values(x.detach().cpu().contiguous(), why) for name, x in tensors.items()}


def save(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a file. Tensors that share memory are each written whole."""
    return _library("safetensors.numpy").save(_arrays(tensors), metadata)


def save_file(
    tensors: Mapping[str, Tensor], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    """An earlier file at the path is safe until the new one is whole."""
    arrays = _arrays(tensors)
    with replacing(filename) as path:
        _library("safetensors.numpy").save_file(arrays, path, metadata)


def _dtype(code: str) -> Any:
    if code not in _DTYPES:
        raise Unreadable(f"it has a tensor of {code}, a dtype that tcompile lacks")
    return _DTYPES[code].numpy


def load(data: bytes) -> dict[str, Tensor]:
    """The tensors in the bytes of a file."""
    return {
        name: wrap(np.frombuffer(part["data"], _dtype(part["dtype"])).reshape(part["shape"]))
        for name, part in sorted(_library().deserialize(data), key=lambda pair: pair[0])
    }


def load_file(filename: Any, device: DeviceLike = "cpu") -> dict[str, Tensor]:
    with _library().safe_open(os.fsdecode(filename), "numpy") as file:
        names = file.keys()
        for name in names:
            _dtype(file.get_slice(name).get_dtype())  # this also teaches NumPy bfloat16
        return {name: wrap(file.get_tensor(name)).to(device) for name in names}
