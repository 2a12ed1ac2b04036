"""The dtype and the device that new tensors get."""

from __future__ import annotations

from contextvars import ContextVar

from ..core.state import graph_break, state
from ..ir.dtypes import FLOAT, DType
from ..ir.layout import CPU, Device
from .arguments import DeviceLike, device_of

__all__ = ["get_default_device", "get_default_dtype", "set_default_device", "set_default_dtype"]


def set_default_dtype(d: DType) -> None:
    if not isinstance(d, DType) or d.kind != FLOAT:
        raise TypeError(f"the default dtype must be a floating-point one, not {d!r}")
    graph_break("the default dtype changes")
    state.shared.dtype = d


def get_default_dtype() -> DType:
    return state.shared.dtype


def set_default_device(device: DeviceLike) -> None:
    graph_break("the default device changes")
    state.device = CPU if device is None else device_of(device)


def get_default_device() -> Device:
    return state.device


_outer_devices: ContextVar[tuple[Device, ...]] = ContextVar("outer devices", default=())


def _enter_device(self: Device) -> Device:
    outer = state.device
    set_default_device(self)
    _outer_devices.set((*_outer_devices.get(), outer))
    return self


def _leave_device(self: Device, *error: object) -> None:
    *rest, outer = _outer_devices.get()
    _outer_devices.set(tuple(rest))
    set_default_device(outer)


# `with device(...)` sets the default. Device's own room cannot reach the modes.
Device.__enter__, Device.__exit__ = _enter_device, _leave_device  # type: ignore[attr-defined]
