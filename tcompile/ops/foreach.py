"""The `_foreach` functions, which hand-written optimizers and averages apply to lists of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from .autocast_mode import call_under

_METHODS = """
    abs add addcdiv addcmul ceil clamp_max clamp_min copy cos div erf exp expm1 floor lerp log log1p
    maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc zero
"""
_RENAMED = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def _of_each(name: str) -> Callable[..., Any]:
    """A list has an item for each tensor, and anything else serves all. Autocast leaves these alone."""
    takes_value = name.startswith("addc")

    def one(x: object, *args: Any, **kwargs: object) -> Tensor:
        if takes_value and len(args) == 3:
            *args, kwargs["value"] = args  # type: ignore[assignment]
        if name == "norm" and "ord" in kwargs:
            kwargs["p"] = kwargs.pop("ord")
        return x ** args[0] if name == "pow" else getattr(x, name)(*args, **kwargs)

    def each(*args: object, **kwargs: object) -> tuple[Tensor, ...]:
        if any(isinstance(a, Tensor) and a.ndim for a in args):
            raise NotImplementedError(f"_foreach_{name} takes its numbers in a list, not a tensor")
        lengths = {len(a) for a in args if isinstance(a, tuple | list)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(f"_foreach_{name} needs lists of one length, which are not empty")
        columns = [a if isinstance(a, tuple | list) else [a] * max(lengths) for a in args]
        return tuple([call_under(None, one, row, kwargs) for row in zip(*columns)])

    return each


def functions() -> dict[str, Callable[..., Any]]:
    """The `_foreach_` functions, by name. Tensor must have its methods by now."""
    names = {name: _RENAMED.get(name, name) for m in _METHODS.split() for name in (m, f"{m}_")}
    return {f"_foreach_{name}": _of_each(m) for name, m in names.items() if hasattr(Tensor, m)}
