"""`torch.cuda`'s questions. Tensors cannot live on a GPU yet, so the answers are those of a
machine without one, and a script that asks before it uses "cuda" runs on the CPU."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from .amp import _cuda as amp

sys.modules[f"{__name__}.amp"] = amp  # for `from tcompile.cuda.amp import autocast`

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "synchronize",
]


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"tcompile.cuda.{name}() needs a CUDA device, and this version of tcompile keeps tensors "
        "on the CPU only; check tcompile.cuda.is_available() first"
    )


def is_available() -> bool:
    """Whether tensors can be put on a GPU. False, even on a machine that has one."""
    return False


def is_initialized() -> bool:
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """Seed the current GPU's generator. With no GPU it does nothing, as in PyTorch."""
    int(seed)


def manual_seed_all(seed: int) -> None:
    """Seed every GPU's generator. With no GPU it does nothing, as in PyTorch."""
    int(seed)


def empty_cache() -> None:
    """No tensor holds GPU memory. `tcompile.empty_cache()` frees the host's cache."""


def synchronize(device: Any = None) -> None:
    _refuse("synchronize")


def current_device() -> int:
    _refuse("current_device")


def set_device(device: Any) -> None:
    _refuse("set_device")


def get_device_name(device: Any = None) -> str:
    _refuse("get_device_name")


def get_device_capability(device: Any = None) -> tuple[int, int]:
    _refuse("get_device_capability")


def get_device_properties(device: Any = None) -> Any:
    _refuse("get_device_properties")
