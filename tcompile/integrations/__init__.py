"""Makes tcompile known to other libraries, whether they are imported before it or after."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import accelerate, einops, triton

# By package: the module that defines a class, the class's name, and what to do with it, once.
_WAITING: dict[str, tuple[str, str, Callable[[Any], None]]] = {
    "accelerate": ("accelerate.utils.dataclasses", "DynamoBackend", accelerate.register),
    "einops": ("einops._backends", "AbstractBackend", einops.register),
    "triton": ("triton.runtime.jit", "KernelInterface", triton.register),
}


def _register_with(package: str) -> None:
    module, name, register = _WAITING[package]
    if (cls := getattr(sys.modules.get(module), name, None)) is not None:
        del _WAITING[package]
        register(cls)


class _Watcher:
    """A finder that finds nothing. It is asked for each of a package's modules as they load."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if (package := name.partition(".")[0]) in _WAITING:
            _register_with(package)


for _package in list(_WAITING):
    _register_with(_package)
sys.meta_path.insert(0, _Watcher)
