"""The disk cache. Entries appear atomically, and end in a digest that is checked before use.

What is here gets executed, so only files that no other user could have written are read. Nothing
depends on the cache: any file may go at any moment, and a failed write is only a warning.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

VERSION = "v1"  # change it when entries change meaning; old ones are then never read
DEFAULT_MEGABYTES = 1024
_DIGEST_BYTES = 32
_BLOCK = 4096  # what a small file takes on the disk
_DAY = 24 * 3600
_warned: set[Path] = set()


def root() -> Path:
    chosen = os.environ.get("TCOMPILE_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()
    if sys.platform == "darwin":
        return Path(os.path.expanduser("~/Library/Caches/tcompile"))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tcompile"


def limit() -> int:
    """The most bytes that the cache keeps."""
    chosen = os.environ.get("TCOMPILE_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", chosen):
        raise ValueError(f"TCOMPILE_CACHE_MB is {chosen!r}; expected a number of megabytes")
    return int(float(chosen) * 2**20)


def folder(name: str) -> Path:
    """Where entries of one kind go. The first write makes it."""
    return root() / VERSION / name


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()[:32]


def read(path: Path) -> bytes | None:
    """The entry, or None if it is missing, damaged, or not this user's alone."""
    try:
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                return None
            stored = file.read()
    except OSError:
        return None
    if time.time() - status.st_mtime > _DAY:  # what is in use is evicted last
        with suppress(OSError):
            os.utime(path)
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def read_object(path: Path) -> Any:
    """What `write_object` kept there, or None."""
    stored, label = read(path), path.name.encode()
    if stored is None or not stored.startswith(label):  # it may be some other entry, renamed
        return None
    return pickle.loads(stored[len(label) :])


def write_object(path: Path, value: object) -> None:
    write([path], path.name.encode() + pickle.dumps(value))


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def write(paths: Sequence[Path], content: bytes) -> None:
    """Store one entry under several names, all in one `folder`."""
    stored = content + hashlib.sha256(content).digest()
    for is_last_try in (False, True):  # another process may be clearing the cache
        try:
            _make(paths[0].parent)
            return _account(_store(paths, stored) * (len(stored) + _BLOCK))
        except OSError as error:
            if is_last_try and not (isinstance(error, FileNotFoundError) and problem() is None):
                _warn(error)


def problem() -> str | None:
    """Why the cache cannot be written to, if it cannot."""
    for _ in range(3):
        try:
            _make(root() / VERSION / "c")
            tempfile.TemporaryFile(dir=root() / VERSION).close()
            return None
        except OSError as error:
            reason = error.strerror or str(error)
    return reason


def _make(kind: Path) -> None:
    version = kind.parent
    version.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    version.mkdir(mode=0o700, exist_ok=True)
    status = version.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & 0o077:
        version.chmod(0o700)
    os.close(_open_ledger())
    kind.mkdir(mode=0o700, exist_ok=True)


def _store(paths: Sequence[Path], stored: bytes) -> int:
    """How many copies it took."""
    handle, whole = tempfile.mkstemp(dir=paths[0].parent, prefix="partial-")
    link, copies = whole + "-link", 1
    try:
        with open(handle, "wb") as file:
            file.write(stored)
        for path in paths[1:]:
            try:
                os.link(whole, link)
            except OSError:  # a file system without hard links
                shutil.copy(whole, link)
                copies += 1
            _replace(link, path)
        _replace(whole, paths[0])
    except BaseException:
        for left in (whole, link):
            with suppress(OSError):
                os.unlink(left)
        raise
    return copies


def _replace(source: str, path: Path) -> None:
    try:
        os.replace(source, path)
    except IsADirectoryError:
        shutil.rmtree(path)
        os.replace(source, path)


def _warn(error: OSError) -> None:
    if root() not in _warned:
        _warned.add(root())
        warnings.warn(
            f"tcompile cannot use its cache folder {root()} ({error.strerror or error}), so each process "
            "builds its kernels again. Set TCOMPILE_CACHE_DIR to a folder that you can write to.",
            stacklevel=1,
        )


def _open_ledger() -> int:
    """Open the ledger for appending. The file also marks its folder as a cache."""
    return os.open(root() / VERSION / "ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _account(nbytes: int) -> None:
    """Count bytes that have been written, and trim the cache when that is due.

    Measuring the cache is slow, so it is done once for each eighth of the limit written.

    All processes append to one ledger, a byte for each block.
    """
    most = limit()
    with open(_open_ledger(), "ab") as ledger:
        ledger.write(bytes(nbytes // _BLOCK))
        if ledger.tell() * _BLOCK > most // 8:
            ledger.truncate(0)
            _trim(most - most // 8)


def _versions() -> list[Path]:
    """The cache's folders, one for each version. The root may hold the user's own files too."""
    try:
        return [p for p in root().iterdir() if re.fullmatch("v[0-9]+", p.name) and _is_cache(p)]
    except OSError:
        return []


def _is_cache(version: Path) -> bool:
    return not version.is_symlink() and os.path.isfile(version / "ledger")


def _entries() -> list[tuple[os.stat_result, list[str]]]:
    """Each file with all its names, least recently used first."""
    found: dict[int, tuple[os.stat_result, list[str]]] = {}
    for version in _versions():
        for parent, _, names in os.walk(version):
            if parent == str(version):  # only the ledger is there
                continue
            for name in names:
                with suppress(OSError):
                    status = os.lstat(path := os.path.join(parent, name))
                    found.setdefault(status.st_ino, (status, []))[1].append(path)
    return sorted(found.values(), key=lambda entry: entry[0].st_mtime)


def _on_disk(status: os.stat_result) -> int:
    return -(-status.st_size // _BLOCK) * _BLOCK


def _trim(most: int) -> None:
    entries = _entries()
    excess = sum(_on_disk(status) for status, _ in entries) - most
    for status, paths in entries:
        if excess <= 0:
            return
        excess -= _on_disk(status)
        for path in paths:
            with suppress(OSError):
                os.unlink(path)


def size() -> tuple[int, int]:
    """The number of entries, and the bytes that they take on the disk."""
    entries = _entries()
    return sum(len(paths) for _, paths in entries), sum(_on_disk(status) for status, _ in entries)


def clear() -> None:
    """Remove every entry. Processes that are running are not harmed."""
    for version in _versions():
        if not os.access(version, os.W_OK):
            raise PermissionError(f"{version} cannot be written to")
        for kind in version.iterdir():
            shutil.rmtree(kind, ignore_errors=True)  # which leaves the ledger
