"""The two ways in which a command fails through no fault of its own."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from ..ir.lines import PACKAGE
from ..ops.missing import MissingAttributeError
from ..runtime import alias
from ..runtime.atomic import replacing


class UsageError(Exception):
    """Shown as one line, with exit status 2."""


class UserCodeError(Exception):
    """The user's code raised `__cause__`. Shown as its traceback, with exit status 1."""


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except (UsageError, UserCodeError):
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError from error


def print_traceback(error: BaseException) -> None:
    """Print an error without tcompile's own frames, unless the fault may be in one."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if frame.filename != alias.__file__]
    ours: tuple[str, ...] = PACKAGE, "<frozen runpy", "<frozen importlib", "<command line>"
    is_refusal = isinstance(error, RuntimeError | ValueError | TypeError | IndexError)
    is_refusal |= isinstance(error, MissingAttributeError | SyntaxError)
    if shown.stack and shown.stack[-1].filename.startswith(PACKAGE) and not is_refusal:
        ours = ours[1:]
    shown.stack[:] = [
        frame
        for frame in shown.stack
        if not frame.filename.startswith(ours) and frame.filename != contextlib.__file__
    ]
    sys.stderr.writelines(shown.format())


def note(message: str) -> None:
    print(f"tcompile: {message}", file=sys.stderr)


def check_output(path: str | None, *inputs: str | None) -> None:
    """Raise if the path is no place for an output. Call it before the work."""
    if path is None:
        return
    file = Path(path)
    if file.is_dir() or not path:
        raise UsageError(f"cannot write {path!r}: it is a folder")
    if not file.resolve().parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {file.parent}")
    if file.exists() and any(x and os.path.exists(x) and file.samefile(x) for x in inputs):
        raise UsageError(f"cannot write {path}: it is the file that is being read")


def write_output(path: str, text: str) -> None:
    """Whole or not at all. A device or a pipe, such as /dev/stdout, is written as it is."""
    try:
        # /dev/stdout is a link, which may lead to a file that the shell has open.
        with contextlib.nullcontext(path) if os.path.islink(path) else replacing(path) as partial:
            Path(partial).write_bytes(text.encode("utf-8", "backslashreplace"))
    except RuntimeError as error:  # its folder has gone
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
