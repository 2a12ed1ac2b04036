"""`tcompile run`: runs a script with `torch` meaning tcompile."""

from __future__ import annotations

import multiprocessing.spawn
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ..ops.deferred import importable
from ..runtime import alias
from ..version import __version__
from .errors import UsageError, note, print_traceback

PYTORCH_RELEASE = "2.13.0"  # whose names and behaviour the tests compare with


def run(options: Namespace) -> int:
    script, *arguments = named_script(options.script, "run")
    read_torch_as_tcompile()
    return run_script(script, arguments)


def named_script(words: Sequence[str], command: str) -> Sequence[str]:
    """A script that can be read, and its arguments."""
    words = words[1:] if words and words[0] == "--" else words
    if not words:
        raise UsageError(f"name the script to run, as in `tcompile {command} train.py`")
    try:
        with open(words[0], "rb"):
            return words
    except OSError as error:
        raise UsageError(f"cannot read {words[0]}: {error.strerror}") from None


def run_script(script: str, arguments: Sequence[str]) -> int:
    """Run a script as `python` would, and give its exit status."""
    sys.argv[:] = script, *arguments
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    # `runpy` would leave `__file__` relative, and take the module away before threads have ended.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path = os.path.abspath(script)
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        _advise(error)
        print_traceback(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _advise(error: BaseException) -> None:
    """Add a note to an error from PyTorch itself, which may have been given a tensor of ours."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if alias.is_installed() and str(frame.f_globals.get("__name__")).startswith("torch."):
        error.add_note(
            "This came from PyTorch itself, which takes none of tcompile's tensors and modules. For "
            'that, run the script with python, and use torch.compile(model, backend="tcompile").'
        )


def _note_packages(package: str) -> None:
    if package != "torch":
        note(
            f"{package} needs PyTorch itself, so its tensors and models are PyTorch's. To train "
            'such a model, run the script with python, and use backend="tcompile"'
        )


def read_torch_as_tcompile(listener: Callable[[str], None] = _note_packages) -> None:
    """Have `import torch` give tcompile, here and in the processes that `multiprocessing` starts."""
    alias.install(listener)
    # Scripts choose their features by this number.
    release = alias.TorchVersion(f"{PYTORCH_RELEASE}+tcompile.{__version__}")
    vars(sys.modules["tcompile"])["__version__"] = release
    importable("tcompile.onnx")  # empty: scripts import it for an option that is seldom used

    # A child that is not forked unpickles this data, and then imports the script again.
    data_for_child = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {
        **data_for_child(name),
        "tcompile": _AliasInChild(),
    }
    multiprocessing.set_forkserver_preload([])  # or the server could import the script before that


class _AliasInChild:
    """Unpickling this makes `import torch` give tcompile in the process that does so."""

    def __reduce__(self) -> tuple[Any, ...]:
        return read_torch_as_tcompile, (_stay_quiet,)


def _stay_quiet(package: str) -> None:
    """The listener in a child process, whose parent has told the user already."""
