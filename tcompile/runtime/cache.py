"""The disk cache. Entries appear atomically, and end in a digest that is checked before use."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

VERSION = "v1"  # change it when entries change meaning; old ones are then never read
_DIGEST_BYTES = 32


def root() -> Path:
    chosen = os.environ.get("TCOMPILE_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "tcompile"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tcompile"


def folder(name: str) -> Path:
    path = root() / VERSION / name
    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)  # what is here gets executed
        path.mkdir(exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError("it is not writable")
    except OSError as error:
        path = _stand_in(str(root()), error.strerror or str(error)) / name
        path.mkdir(parents=True, exist_ok=True)
    return path


@cache
def _stand_in(wanted: str, reason: str) -> Path:
    warnings.warn(
        f"tcompile cannot use its cache folder {wanted} ({reason}), so each process builds its "
        "kernels again. Set TCOMPILE_CACHE_DIR to a folder that you can write to.",
        stacklevel=1,
    )
    path, owner = tempfile.mkdtemp(prefix="tcompile-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()[:32]


def read(path: Path) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(paths: Sequence[Path], content: bytes) -> None:
    """Store one entry under several names."""
    with tempfile.TemporaryDirectory(dir=paths[0].parent, prefix="partial-") as scratch:
        whole, link = Path(scratch, "whole"), Path(scratch, "link")
        whole.write_bytes(content + hashlib.sha256(content).digest())
        for path in paths:
            try:
                os.link(whole, link)
            except OSError:  # a file system without hard links
                shutil.copyfile(whole, link)
            link.replace(path)
