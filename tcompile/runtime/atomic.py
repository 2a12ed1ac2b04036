"""Replacing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> Iterator[str]:
    """The name to write to. That file takes the place of `path` if the block ends well."""
    path = os.fsdecode(path)
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must stay one
        yield path
        return
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise RuntimeError(f"cannot save {path}: the directory {folder} does not exist")
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    open(temporary, "xb").close()
    try:
        mode = os.stat(target if os.path.exists(target) else temporary).st_mode
        with suppress(OSError):  # a private file stays so while it is written
            os.chmod(temporary, stat.S_IMODE(mode) | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        _sync(temporary)
        with suppress(OSError):  # not every file system has modes
            os.chmod(temporary, stat.S_IMODE(mode))
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    with suppress(OSError):  # not every file system can sync a directory
        _sync(folder)
