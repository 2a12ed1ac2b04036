"""Runs plans of Triton kernels on host memory, in Triton's interpreter. It is slow, and for checking.

The interpreter is entered through its private API, because `TRITON_INTERPRET=1` would stop this
process from compiling. Where it departs from compiled code, it is corrected while a kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from ...ir import special
from ..locks import TRITON
from ..plan import Launch, Symbols, scalars_for
from .corrections import _corrections
from .function import TritonFunction
from .toolchain import import_triton, without_comments

LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: getattr(np, name) for name in ("sqrt", "rint", "fmod", "copysign")},
    "atan2": np.arctan2,
    "pow": np.power,
    "erf": special.erf,
}
_REDUCTIONS = {"largest": np.maximum, "smallest": np.minimum, "product": np.multiply}


class TritonInterpreter:
    """The executor that runs a plan's Triton kernels on CPU tensors, in Triton's interpreter."""

    backend = "triton"

    def __init__(self, launches: Sequence[Launch], slots: int) -> None:
        import_triton()
        self._launches = launches

    def prepare(self, symbols: Symbols) -> list[tuple[Any, ...]]:
        return scalars_for(self._launches, symbols)

    def run(
        self, prepared: list[tuple[Any, ...]], pointers: list[int], begin: int, end: int
    ) -> int:
        with TRITON, np.errstate(all="ignore"):
            for launch, (programs, *scalars) in zip(self._launches[begin:end], prepared[begin:end]):
                addresses = [pointers[slot] + offset for slot, offset in launch.buffers]
                errors = np.zeros(len(launch.checks), np.int64)
                if programs:
                    code = launch.code_as(TritonFunction)
                    values = code.arguments(addresses, errors.ctypes.data, scalars)
                    if code.needs_aligned:
                        code = code.promised(values)
                    _interpret(code, programs, values)
                if errors.any():
                    return launch.checks[errors.nonzero()[0][0]].bit
        return 0


def typed(value: Any, type_name: str) -> Any:
    """A number or an address as a kernel's argument."""
    import triton.language as tl
    from triton.runtime import interpreter

    pointer = type_name.startswith("*")
    kind = tl.str_to_ty(type_name, None)
    data = np.array([value], np.uint64 if pointer else interpreter._get_np_dtype(kind))
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


def _interpret(function: TritonFunction, programs: int, values: list[Any]) -> None:
    kernel = _interpreted(_kernel(function).fn)
    arguments = [typed(value, kind) for value, (_, kind) in zip(values, function.signature)]
    with corrected_interpreter():
        kernel[(programs,)](*arguments)


@cache
def _kernel(function: TritonFunction) -> Any:
    from .worker import define  # its imports are slow

    namespace = define(without_comments(function.source))
    namespace["libdevice"] = SimpleNamespace(**{n: on_blocks(f) for n, f in LIBDEVICE.items()})
    namespace.update({name: _along_axis(ufunc) for name, ufunc in _REDUCTIONS.items()})
    return namespace[function.name]


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    from triton.runtime import interpreter

    return interpreter.InterpretedFunction(function)


def on_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a NumPy function so that it works on Triton's blocks: the interpreter has no libdevice."""

    def call(*blocks: Any) -> Any:
        import triton.language as tl
        from triton.runtime import interpreter

        if len(blocks) == 2:
            blocks = tl.broadcast(*blocks)
        data = function(*[block.handle.data for block in blocks])
        return tl.tensor(interpreter.TensorHandle(data, blocks[0].handle.dtype), blocks[0].type)

    return call


def _along_axis(ufunc: np.ufunc) -> Callable[..., Any]:
    """A reduction of a block in one NumPy call.

    The interpreter would run the kernel's own combining function once for each element.
    """

    def call(block: Any, axis: int) -> Any:
        import triton.language as tl
        from triton.runtime import interpreter

        data = ufunc.reduce(block.handle.data, axis, block.handle.data.dtype)
        kind = tl.block_type(block.dtype, list(data.shape)) if data.shape else block.dtype
        return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), block.dtype), kind)

    return call


@contextmanager
def corrected_interpreter() -> Iterator[None]:
    """Patch Triton's interpreter, within this block, so that it behaves as compiled code does."""
    import triton
    from triton.runtime import interpreter

    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    patched: dict[int, Any] = {}

    def patch_once(function: Any) -> Any:  # it would patch again in nested calls, and never undo it
        if id(function.__globals__) not in patched:
            patched[id(function.__globals__)] = patch_language(function)
        return interpreter._LangPatchScope()

    def call(jitted: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(jitted.fn)(*args, **kwargs)

    with ExitStack() as stack:
        for owner, name, replacement in (
            (triton.JITFunction, "__call__", call),
            (interpreter, "_patch_lang", patch_once),
            *_corrections(),
            # It would work out whether each sum overflows, and then never look at the answer.
            (builder, "options", replace(builder.options, sanitize_overflow=False)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        try:
            yield
        finally:
            for scope in reversed(patched.values()):
                scope.restore()
