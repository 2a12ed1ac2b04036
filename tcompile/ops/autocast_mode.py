"""Switching autocast on and off. It is in this room so that `compile` follows it without a break."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.state import Autocast, state
from ..core.tensor import Tensor
from ..ir.dtypes import DType, bfloat16, float16, float32
from ..runtime.devices import gpu_count

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")  # scripts name those that they might meet


def _kind(device_type: str) -> str:
    if not isinstance(device_type, str):
        raise ValueError(
            f'device_type is a string, such as "cpu"; not a {type(device_type).__name__}'
        )
    if not is_autocast_available(device_type):
        raise RuntimeError(f"autocast does not know the device type {device_type!r}")
    kind = device_type.partition(":")[0]
    return "cuda" if kind == "cpu" and state.imagined_gpu else kind  # as from `x.device.type`


def _dtype_for(kind: str, mode: Autocast | None) -> DType | None:
    return getattr(mode, kind, None)


def _with(kind: str, dtype: DType | None) -> Autocast | None:
    """The present mode, but for this kind of device."""
    if kind not in Autocast._fields:
        return state.autocast
    mode = (state.autocast or Autocast(None, None))._replace(**{kind: dtype})
    return mode if any(mode) else None


def is_autocast_available(device_type: str) -> bool:
    return device_type.partition(":")[0] in _DEVICE_TYPES


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _dtype_for(_kind(device_type), state.autocast) is not None


def get_autocast_dtype(device_type: str) -> DType:
    kind = _kind(device_type)
    return _dtype_for(kind, state.autocast) or (bfloat16 if kind == "cpu" else float16)


def _obstacle(kind: str, dtype: DType) -> str | None:
    """Why autocast is off though it was asked for. As in PyTorch, CUDA's takes any floating dtype."""
    has_gpu = kind == "cuda" and (state.imagined_gpu is not None or gpu_count() > 0)
    if kind != "cpu" and not has_gpu:
        return f"{kind} is not available, so its autocast is off"
    if not (dtype.is_floating_point if has_gpu else dtype.is_half):
        return f"autocast is off: it casts to bfloat16 or float16, not {dtype}"
    return None


class autocast:
    """Inside it, matrix products and convolutions run in `dtype`, and losses in float32.

    Also a decorator. `cache_enabled` is PyTorch's switch for reusing a weight's cast: here `compile`
    always does so, and eager never.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device, self.fast_dtype = device_type, dtype or get_autocast_dtype(device_type)
        self._kind = _kind(device_type)
        if not isinstance(self.fast_dtype, DType):
            raise TypeError(f"dtype must be one of tcompile's, not {dtype!r}")
        obstacle = _obstacle(self._kind, self.fast_dtype) if enabled else None
        if obstacle is not None:
            warnings.warn(obstacle, stacklevel=2)
        self._dtype = self.fast_dtype if enabled and obstacle is None else None
        self._before: list[Autocast | None] = []

    def __enter__(self) -> autocast:
        self._before.append(state.autocast)
        state.autocast = _with(self._kind, self._dtype)
        return self

    def __exit__(self, *error: object) -> None:
        state.autocast = self._before.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise TypeError(f"autocast decorates a function, not a {type(function).__name__}")

        @functools.wraps(function)
        def casting(*args: object, **kwargs: object) -> Any:
            return call_under(_with(self._kind, self._dtype), function, args, kwargs)

        return casting


def call_under(
    mode: Autocast | None,
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Any:
    before, state.autocast = state.autocast, mode
    try:
        return function(*args, **kwargs)
    finally:
        state.autocast = before


def _cast_all(value: Any, dtype: DType, kind: str) -> Any:
    if isinstance(value, Tensor):
        is_eligible = value.dtype.wide is float32 and value.device.type in (kind, "meta")
        return value.to(dtype) if is_eligible else value
    if type(value) in (list, tuple):
        return type(value)(_cast_all(item, dtype, kind) for item in value)
    if type(value) is dict:
        return {key: _cast_all(item, dtype, kind) for key, item in value.items()}
    return value


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """Decorates a Function's `forward`. Under autocast, `cast_inputs` has it run in that dtype alone."""
    kind = _kind(device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: object, **kwargs: object) -> Any:
        ctx._autocast = _dtype_for(kind, state.autocast)
        if cast_inputs is not None and ctx._autocast is not None:
            ctx._autocast = None
            args, kwargs = _cast_all((args, kwargs), cast_inputs, kind)
        return call_under(_with(kind, ctx._autocast), fwd, (ctx, *args), kwargs)

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """Decorates a Function's `backward`, to run under the autocast that `custom_fwd` saw."""
    kind = _kind(device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: object, **kwargs: object) -> Any:
        return call_under(_with(kind, ctx._autocast), bwd, (ctx, *args), kwargs)

    return backward
