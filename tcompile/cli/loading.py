"""Finds the function that a command names, and makes its arguments."""

from __future__ import annotations

import ast
import gc
import importlib
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout, suppress
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from ..capture.compile import CompiledCallable
from ..core.dispatch import seams
from ..core.state import changed_modes, state
from ..core.storage import Storage
from ..core.tensor import Tensor, make_tensor
from ..ir.layout import CPU, META, Meta, make_meta, strides_in_order
from ..ir.lines import PACKAGE
from ..report.explain import module_of
from ..runtime import alias
from .errors import UsageError, UserCodeError, note, users_code
from .run import read_torch_as_tcompile
from .specs import Inputs, TensorSpec

MOST_REAL_BYTES = 128 << 20  # a file that makes more than this is loaded without values


class Subject(NamedTuple):
    """The function or module that a command works on, with its name and its file."""

    function: Callable[..., Any]
    name: str
    file: str | None
    is_observable: bool = True  # or else Dynamo reads its Python, and our observer must not


def load(
    text: str, inputs: Inputs, needs_values: bool = False, under_pytorch: bool = False
) -> Subject:
    """Load the function or module that a command names.

    `text` is FILE.py:NAME or module:NAME, where NAME may be any expression.
    """
    match = re.fullmatch(r"(.+?\.py):(.+)", text, re.I | re.S) or re.fullmatch(r"(.+?):(.+)", text)
    if match is None:
        raise UsageError(f"{text!r} names no function; write FILE.py:NAME or module:NAME")
    where, expression = match[1], match[2].strip()
    try:
        tree = ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError):
        raise UsageError(f"{expression!r} is neither a name nor a call") from None
    if under_pytorch and importlib.util.find_spec("torch") is None:
        raise UsageError("--torch needs PyTorch, which is not installed")
    try:
        if under_pytorch:
            subject = _load_under_pytorch(where, tree, needs_values)
        else:
            lightly = None if needs_values else _load_lightly(where, tree)
            subject = lightly or _load(where, tree)
    except UserCodeError as error:
        if alias.is_installed() and isinstance(error.__cause__, ImportError | AttributeError):
            error.__cause__.add_note("For code that needs PyTorch itself, add --torch.")
        raise
    kinds = type(subject.function).__mro__
    if not under_pytorch and any(kind.__module__.startswith("torch.") for kind in kinds):
        raise UsageError(f"{expression} is PyTorch's own; add --torch")
    _check_arguments(subject, inputs)
    return subject


class _TooLarge(BaseException):
    """Stops a file from loading once its tensors take more than `MOST_REAL_BYTES`."""


class _Allowance:
    """Counts the bytes of the tensors that a file makes, and raises `_TooLarge` past the limit."""

    def __init__(self) -> None:
        self._left = MOST_REAL_BYTES

    def take(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise _TooLarge

    def take_for(self, meta: Meta) -> None:
        self.take(meta.numel * meta.dtype.itemsize)


def _load_on_meta(where: str, tree: ast.Expression, meta: AbstractContextManager[Any]) -> Any:
    """Load with tensors on the meta device. None for a file that needs its values."""
    note(f"{where} makes large tensors, so it is loaded again on the meta device, without values")
    try:
        with meta:
            return _load(where, tree)
    except UserCodeError as error:
        note(f"that failed ({error.__cause__}), so it is loaded with its values")
        return None


def _load_under_pytorch(where: str, tree: ast.Expression, needs_values: bool) -> Subject:
    from ..torch_backend import making, posing  # they import PyTorch, so its name is taken

    if needs_values:
        return _load(where, tree)
    with posing.one_autocast():
        with suppress(_TooLarge), making.Loading(_Allowance().take):
            return _load(where, tree)
        with making.Loading(lambda nbytes: None):
            return _load_on_meta(where, tree, making.on_meta()) or _load(where, tree)


def _load_lightly(where: str, tree: ast.Expression) -> Subject | None:
    """Load a file, on the meta device if its tensors are large. None if it then needs their values."""
    with suppress(_TooLarge), patch.object(seams, "creating", _Allowance().take_for):
        return _load(where, tree)
    meta = changed_modes(device=META, imagined_gpu=state.imagined_gpu and META)
    if (subject := _load_on_meta(where, tree, meta)) is None:
        return None
    for x in gc.get_objects():  # so that they meet the function's own tensors on one device
        if isinstance(x, Tensor) and x._meta.device is META:
            x._meta = make_meta(x._meta.shape, x._meta.strides, x.dtype, CPU)
    return subject


def _load(where: str, tree: ast.Expression) -> Subject:
    is_file = where.lower().endswith(".py") or os.sep in where or os.path.isfile(where)
    with patch.object(sys, "argv", [where]), redirect_stdout(sys.stderr):
        module = _run_file(where) if is_file else _import(where)
        called = tree.body
        while isinstance(called, ast.Call | ast.Attribute | ast.Subscript):
            called = called.func if isinstance(called, ast.Call) else called.value
        if isinstance(called, ast.Name) and not hasattr(module, called.id):
            raise UsageError(f"{where} has no {called.id}{_suggestions(module)}")
        function = _evaluate(tree, module)
    if not callable(function):
        raise UsageError(
            f"{ast.unparse(tree)} is a {type(function).__name__}, and cannot be called"
        )
    name = getattr(tree.body, "attr", None) or getattr(called, "id", "function")
    return Subject(_uncompiled(function), name, getattr(module, "__file__", None))


def _evaluate(tree: ast.Expression, module: types.ModuleType) -> Any:
    with users_code():
        try:
            found = eval(compile(tree, "<command line>", "eval"), vars(module))
            return found() if isinstance(found, type) and hasattr(found, "forward") else found
        except (AttributeError, NameError, TypeError) as error:
            frames = inspect.getinnerframes(error.__traceback__, 0)  # type: ignore[arg-type]
            if all(frame.filename.startswith((PACKAGE, "<command line>")) for frame in frames):
                how = (
                    "; give arguments as in 'FILE.py:Net(64)'"
                    if isinstance(error, TypeError)
                    else ""
                )
                raise UsageError(f"{ast.unparse(tree)}: {error}{how}") from None
            raise


def _suggestions(module: types.ModuleType) -> str:
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ or module_of(value) is value
        if callable(value) and not name.startswith("_")
    ]
    return f"; it has {', '.join(own[:12])}" if own else ""


def _uncompiled(function: Any) -> Any:
    """The function without its `compile`, so that the command's options count and eager is eager."""
    function = getattr(function, "_orig_mod", function)
    code = getattr(
        function.func if isinstance(function, CompiledCallable) else function, "__code__", None
    )
    is_wrapper = code is not None and code.co_filename.startswith(PACKAGE + "capture")
    return function.__wrapped__ if is_wrapper else function


def read_source(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _run_file(where: str) -> types.ModuleType:
    source, path = read_source(where), Path(where).absolute()
    name = path.stem if path.stem not in sys.modules else f"_{path.stem}_"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    module.__package__ = ".".join(folder.name for folder in reversed(packages))
    sys.path[:0] = map(str, [path.parent, *(folder.parent for folder in packages[-1:])])
    _read_torch_as_tcompile(source)
    with users_code():
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str) -> types.ModuleType:
    sys.path.insert(0, os.getcwd())
    _read_torch_as_tcompile(b"" if _is_torch(name) else _source_of(name))
    if (meant := alias.meant(name, {})) != name:
        _note_or_refuse("torch")
    with users_code():
        try:
            if all(part.isidentifier() for part in name.split(".")):
                return importlib.import_module(meant)
        except ModuleNotFoundError as error:
            if not f"{meant}.".startswith(f"{error.name}."):
                raise
    raise UsageError(f"there is no module {name!r}; a file's name ends in .py")


def _source_of(name: str) -> bytes:
    """A module's source, found without running the packages around it, since they may import torch."""
    found = None
    for part in name.split("."):
        folders = found and list(found.submodule_search_locations or ())
        if (found := PathFinder.find_spec(part, folders)) is None:
            return b""
    return read_source(found.origin) if found and found.origin else b""


def _is_torch(name: str) -> bool:
    return name.partition(".")[0] == "torch"


def _note_or_refuse(package: str) -> None:
    if package != "torch":
        raise UsageError(f"{package} needs PyTorch itself; add --torch")
    note("`import torch` is read as `import tcompile as torch`")


def _read_torch_as_tcompile(source: bytes) -> None:
    """Have `import torch` give tcompile, unless the file knows of tcompile.

    That lasts, since a function may import when it is called.
    """
    knows = re.search(rb"^\W*(?:import|from) +(?:[\w. ]+, *)*tcompile\b", source, re.M)
    if not knows and "torch" not in sys.modules and not alias.is_installed():
        read_torch_as_tcompile(_note_or_refuse)


def _check_arguments(subject: Subject, inputs: Inputs) -> None:
    function = subject.function
    called = function.forward if function is module_of(function) else function
    try:
        signature = inspect.signature(called)
    except (TypeError, ValueError):
        return
    try:
        positional, keywords = inputs.arguments(inputs.specs)
        signature.bind(*positional, **keywords)
    except TypeError as error:
        names, count = ", ".join(signature.parameters), len(inputs.specs)
        raise UsageError(f"{subject.name}({names}) cannot take {count} of -i: {error}") from None


def pytorch_arguments(inputs: Inputs) -> list[Any]:
    """PyTorch's tensors, on its meta device."""
    from ..torch_backend import making

    def hollow(spec: TensorSpec) -> Any:
        shape = spec.sized(inputs.sizes)
        free = [dim for dim, size in enumerate(spec.shape) if isinstance(size, str)]
        tensor = making.hollow(
            shape, strides_in_order(shape, spec.memory_order()), spec.dtype, free
        )
        return tensor.requires_grad_(spec.is_trained)

    return [hollow(spec) if isinstance(spec, TensorSpec) else spec for spec in inputs.specs]


def hollow_arguments(specs: list[Any], sizes: dict[str, int]) -> list[Any]:
    """Tensors that count as the CPU's, and have no memory."""

    def hollow(spec: TensorSpec) -> Tensor:
        shape = spec.sized(sizes)
        meta = make_meta(shape, strides_in_order(shape, spec.memory_order()), spec.dtype, CPU)
        tensor = make_tensor(meta, Storage(None))
        tensor._requires_grad = spec.is_trained
        return tensor

    return [hollow(spec) if isinstance(spec, TensorSpec) else spec for spec in specs]
