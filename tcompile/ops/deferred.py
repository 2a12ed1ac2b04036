"""Public names that no import statement of ours makes: those that load on first use, and modules
that stand for PyTorch's files.
"""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

from .missing import lacking, missing_names

DEFERRED: dict[str, dict[str, str]] = {}  # by the name of the package that offers them


def defer(namespace: dict[str, Any], homes: dict[str, str]) -> None:
    """Give a package each name from its home, a relative module, or "." for a submodule.

    Import the same names under `if TYPE_CHECKING`, so that checkers and editors see them.
    """
    package = namespace["__name__"]
    DEFERRED[package] = homes

    def __getattr__(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [each for each in __dir__() if each[0] != "_"]
        if name not in homes:
            raise lacking(f"module {package!r}", name)
        if homes[name] == ".":
            value = import_module(f"{package}.{name}")
        else:
            value = getattr(import_module(homes[name], package), name)
        return namespace.setdefault(name, value)

    def __dir__() -> list[str]:
        return sorted({*namespace, *homes})

    namespace.update(__getattr__=__getattr__, __dir__=__dir__)


def importable(name: str, /, **members: object) -> Any:
    """A module without a file, for scripts that import by a path such as `optim.adamw`."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __getattr__=missing_names(name))
    return module


class _UnusedSettings(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, ModuleType):
            theirs = self.__name__.replace("tcompile", "torch", 1)
            warnings.warn(f"tcompile: {theirs}.{name} has no effect here", stacklevel=2)
        super().__setattr__(name, value)


def unused_settings(name: str) -> Any:
    """A module for the settings of PyTorch's own compiler. It takes any, with a warning."""
    module = importable(name)
    module.__class__ = _UnusedSettings
    return module
