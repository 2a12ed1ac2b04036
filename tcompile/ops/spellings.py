"""The keyword arguments that PyTorch accepts across many operators, handled once for all of them."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.state import state
from ..core.tensor import Tensor
from ..ir.dtypes import NotForComplex
from .complex_calls import call_with_complex
from .formats import in_format, strided

Function = TypeVar("Function", bound=Callable[..., Any])

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "x1": "input", "x2": "other"}
_SHARED = frozenset({*_SYNONYMS, "out", "memory_format", "layout", "pin_memory"})


def spelled(function: Function, name: str | None = None, module: str | None = None) -> Function:
    """The function, taking `out`, `axis`, `keepdims`, `memory_format`, `layout` and `pin_memory` too."""

    @functools.wraps(function)
    def public(*args: object, **kwargs: object) -> Any:
        try:
            if kwargs and not _SHARED.isdisjoint(kwargs):
                return _call(function, args, dict(kwargs))
            return function(*args, **kwargs)
        except NotForComplex:
            result = call_with_complex(public.__name__, function, args, kwargs)
            if result is NotImplemented:
                raise
            return result
        except AttributeError as error:  # so that each operator need not check each argument
            if isinstance(error.obj, Tensor) or not hasattr(Tensor, error.name or ""):
                raise
            if not any(error.obj is arg for arg in (*args, *kwargs.values())):
                raise
            got = type(error.obj).__name__
            raise TypeError(f"{public.__name__}() expected a tensor, not {got}") from None

    if name and module:  # by which it pickles
        public.__name__, public.__qualname__, public.__module__ = name, name, module
    return public  # type: ignore[return-value]


def publish(namespace: dict[str, Any]) -> None:
    """Give those arguments to each operator that a public module has imported."""
    for name, value in list(namespace.items()):
        if (
            inspect.isfunction(value)
            and value.__module__.startswith(f"{__package__}.")
            and name[0] != "_"
        ):
            namespace[name] = spelled(value, name, namespace["__name__"])


@functools.cache
def parameters(function: Callable[..., Any]) -> frozenset[str]:
    code = inspect.unwrap(function).__code__
    return frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _call(function: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    own = parameters(function)
    shared = {name: kwargs.pop(name) for name in _SHARED.intersection(kwargs) - own}
    for synonym in _SYNONYMS.keys() & shared.keys():
        if _SYNONYMS[synonym] in kwargs:
            raise TypeError(f"{function.__name__}() got both {_SYNONYMS[synonym]} and {synonym}")
        plural = synonym == "axis" and "dims" in own
        kwargs["dims" if plural else _SYNONYMS[synonym]] = shared[synonym]
    if shared.get("layout") not in (None, strided):
        raise NotImplementedError(f"tcompile has only the strided layout, not {shared['layout']}")
    out = shared.get("out")
    if isinstance(out, Tensor) and "dtype" in own and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    result = function(*args, **kwargs)
    if shared.get("memory_format") is not None:
        made_as_leaf = bool(kwargs.get("requires_grad"))
        result = in_format(result.detach() if made_as_leaf else result, shared["memory_format"])
        result = result.requires_grad_() if made_as_leaf else result
    if shared.get("pin_memory"):
        result = result.pin_memory()
    if out is None:
        return result
    if isinstance(result, Tensor):
        return _stored(result, out)
    if (
        not isinstance(result, tuple)
        or not isinstance(out, tuple | list)
        or len(out) != len(result)
    ):
        raise TypeError(f"out must hold a tensor for each result of {function.__name__}()")
    return getattr(result, "_make", tuple)(map(_stored, result, out))


def _stored(result: Tensor, out: object) -> Tensor:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if state.grad_enabled and (result.requires_grad or out.requires_grad):
        raise RuntimeError("out= does not record gradients, and one of the arguments requires grad")
    if result.dtype.kind > out.dtype.kind:
        raise RuntimeError(f"a {result.dtype} result cannot be stored in a {out.dtype} out")
    if out.shape != result.shape:
        if out.numel() != 0:
            warnings.warn(
                f"an out of shape {list(out.shape)} was resized to {list(result.shape)}",
                stacklevel=4,
            )
        out.resize_(result.shape)
    return out.copy_(result)
