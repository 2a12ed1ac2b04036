"""Grad mode, inference mode and anomaly mode."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from ..core.state import graph_break, shared, state

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class _Mode:
    """A context manager that is a decorator too, with or without brackets."""

    def __new__(cls, function: object = None, *args: object, **kwargs: object) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)

    def __enter__(self) -> None:
        self._before = (*getattr(self, "_before", ()), (state.grad_enabled, state.inference))
        self._switch()

    def __exit__(self, *error: object) -> None:
        *rest, (state.grad_enabled, state.inference) = self._before
        self._before = tuple(rest)

    def _switch(self) -> None:
        raise NotImplementedError

    def __call__(self, function: Decorated) -> Decorated:
        def plain(*args: object, **kwargs: object) -> Any:
            with copy.copy(self):
                return function(*args, **kwargs)

        def generator(*args: object, **kwargs: object) -> Generator[Any, Any, Any]:
            steps = function(*args, **kwargs)
            resume, sent = steps.send, None
            while True:
                try:
                    with copy.copy(self):
                        produced = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = steps.send, (yield produced)
                except BaseException as error:
                    resume, sent = steps.throw, error

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        return cast(Decorated, functools.wraps(function)(wrapper))


class no_grad(_Mode):
    """Operators record nothing for autograd."""

    def _switch(self) -> None:
        state.grad_enabled = False


class enable_grad(_Mode):
    """Operators record for autograd, even inside `no_grad`."""

    def _switch(self) -> None:
        state.grad_enabled = not state.inference


class set_grad_enabled(_Mode):
    """Sets grad mode at once; as a context manager, it also sets it back."""

    def __init__(self, mode: bool) -> None:
        self._mode = bool(mode)
        self._early: bool | None = state.grad_enabled
        self._switch()

    def _undo_early_switch(self) -> None:
        if self._early is not None:
            state.grad_enabled, self._early = self._early, None

    def __enter__(self) -> None:
        self._undo_early_switch()
        super().__enter__()

    def __call__(self, function: Decorated) -> Decorated:
        self._undo_early_switch()
        return super().__call__(function)

    def _switch(self) -> None:
        state.grad_enabled = self._mode and not state.inference


class inference_mode(_Mode):
    """Like `no_grad`, and the tensors made here can never be saved for backward or changed later."""

    def __init__(self, mode: bool = True) -> None:
        self._mode = bool(mode)

    def _switch(self) -> None:
        state.inference, state.grad_enabled = self._mode, not self._mode


def is_grad_enabled() -> bool:
    return state.grad_enabled


def is_inference_mode_enabled() -> bool:
    return state.inference


class set_detect_anomaly:
    """Makes a NaN in backward an error that names the forward line. It holds for all threads."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = shared.anomaly, shared.check_nan
        _set_anomaly(bool(mode), check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _set_anomaly(*self._before)


class detect_anomaly:
    """`set_detect_anomaly(True)` for the length of a block."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan

    def __enter__(self) -> None:
        self._switch = set_detect_anomaly(True, self._check_nan)

    def __exit__(self, *error: object) -> None:
        self._switch.__exit__()


def _set_anomaly(mode: bool, check_nan: bool) -> None:
    graph_break("anomaly mode checks each operator on its own")
    shared.anomaly, shared.check_nan = mode, check_nan


def is_anomaly_enabled() -> bool:
    return shared.anomaly
