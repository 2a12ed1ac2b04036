"""Lets `import torch` give tcompile, in all modules but those that need PyTorch itself.

The name is replaced in each import, and `sys.modules` is left alone. So PyTorch can be loaded
beside tcompile, whole and under its own name, as `torch.distributed` needs.
"""

from __future__ import annotations

import builtins
import importlib
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

ADVICE = (
    "If PyTorch has it, tcompile does not: docs/operators.md lists what is supported. For all of "
    'PyTorch, run on PyTorch itself, with torch.compile(model, backend="tcompile")'
)

# Packages that are built on PyTorch's internals. The first kind hands its tensors to a script.
_WITH_MODELS = frozenset(
    {"accelerate", "diffusers", "peft", "timm", "torchaudio", "torchvision", "transformers"}
)
_BUILT_ON_PYTORCH = _WITH_MODELS | {
    *("torch", "torchgen", "functorch", "triton", "cudnn"),
    *("huggingface_hub", "safetensors", "tensorboard"),
}
_KEEP_PYTORCH = _BUILT_ON_PYTORCH | {"pickle", "tcompile"}
# The parts of PyTorch that a script gets as they are.
_HANDED_OVER = re.compile(r"torch\.(distributed\.\w+|multiprocessing\.\w+|utils\.tensorboard)\b")

_import, _import_module = builtins.__import__, importlib.import_module
_listeners: list[Callable[[str], None]] = []
_announced: set[str] = set()
# Single modules that keep PyTorch. In this one einops recognises PyTorch's tensors.
_kept: set[str | None] = {"einops._backends"}


def install(listener: Callable[[str], None]) -> None:
    """Make `import torch` give tcompile, for the rest of the process.

    The listener is told, once each, when the user's code imports "torch" and when it imports a
    package whose models are PyTorch's.
    """
    _listeners[:] = [listener]
    builtins.__import__, importlib.import_module = _aliased_import, _aliased_import_module


def is_installed() -> bool:
    return bool(_listeners)


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _is_aliased_in(importer: Mapping[str, Any]) -> bool:
    name = importer.get("__name__")
    return _package(name) not in _KEEP_PYTORCH and name not in _kept


def _is_loaded_for_pytorch(frame: FrameType | None) -> bool:
    """Whether this is the top level of a module that a package built on PyTorch is loading, such
    as a plug-in or generated code."""
    while frame is not None:
        package = _package(frame.f_globals.get("__name__"))
        if package in _BUILT_ON_PYTORCH:
            return True
        if frame.f_code.co_name != "<module>" and package not in ("importlib", "tcompile"):
            return False
        frame = frame.f_back
    return False


def meant(name: str, importer: Mapping[str, Any]) -> str:
    """The module that an absolute name stands for, given the globals of the one that imports it."""
    is_ours = _package(name) == "torch" and not _HANDED_OVER.match(name)
    if is_ours and is_installed() and _is_aliased_in(importer):
        return name.replace("torch", "tcompile", 1)
    return name


def _aliased_import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """Stands in for `__import__`. In the modules that are aliased, `torch` gives tcompile."""
    importer = globals or sys._getframe(1).f_globals
    # Native code passes an empty list, and then looks for the module in `sys.modules`.
    if level or fromlist == [] or not _is_aliased_in(importer):
        return _import(name, globals, locals, fromlist, level)
    if name == "safetensors.torch" and fromlist:
        return _import_module("tcompile.safetensors")
    if _package(name) != "torch":
        module = _import(name, globals, locals, fromlist, level)
        if _package(name) in _WITH_MODELS:
            _announce(_package(name))
        return module
    if _is_loaded_for_pytorch(sys._getframe(1)):
        _kept.add(importer.get("__name__"))
        return _import(name, globals, locals, fromlist, level)
    _announce("torch")
    module = _stand_in(name)
    for member in fromlist or ():
        if member != "*" and not hasattr(module, member):
            setattr(module, member, _stand_in(f"{name}.{member}"))
    return module if fromlist else _import_module("tcompile")


def _aliased_import_module(name: str, package: str | None = None) -> ModuleType:
    if _package(name) == "torch" and _is_aliased_in(sys._getframe(1).f_globals):
        return _stand_in(name)
    return _import_module(name, package)


def _stand_in(name: str) -> ModuleType:
    """What a script gets for one of PyTorch's modules."""
    if root := _HANDED_OVER.match(name):
        parent, _, child = root[0].rpartition(".")
        vars(_stand_in(parent)).setdefault(child, pytorch(root[0]))
        return pytorch(name)
    ours = name.replace("torch", "tcompile", 1)
    try:
        if name != "torch":  # some of our modules have no file, and come with their parents
            _stand_in(name.rpartition(".")[0])
        return _import_module(ours)
    except ModuleNotFoundError as error:
        if error.name != ours:
            raise
    raise ModuleNotFoundError(f"tcompile has no {name}. {ADVICE}", name=name)


def _announce(package: str) -> None:
    if package not in _announced:
        _announced.add(package)
        _listeners[0](package)


def pytorch(name: str) -> ModuleType:
    """One of PyTorch's own modules, by its full name."""
    try:
        return _import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"tcompile hands {name} over to PyTorch: pip install 'tcompile[torch]'", name="torch"
        ) from None


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: str, other: object) -> Any:
        if not isinstance(other, str | tuple):
            return NotImplemented
        return compare(_release(self), _release(other))

    return method


def _release(version: str | tuple[int, ...]) -> tuple[int, ...]:
    parts = re.findall(r"\d+", version.partition("+")[0]) if isinstance(version, str) else version
    return (*map(int, parts), 0, 0, 0)[:3]


class TorchVersion(str):
    """As `torch.__version__`, it is ordered by its numbers, against a string or a tuple."""

    __slots__ = ()
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
