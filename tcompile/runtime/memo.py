"""The results of compiler passes, kept on disk so that the next process need not repeat them."""

from __future__ import annotations

import importlib.util
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import CodeType
from typing import TypeVar

from ..ir.graph import Node
from ..ir.sym import Symbolic
from . import cache as disk

Result = TypeVar("Result")
LONG_SOURCE = 20_000  # characters. Python compiles less in a few milliseconds.


def _files(folder: os.PathLike[str]) -> Iterator[os.DirEntry[str]]:
    for entry in os.scandir(folder):
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _files(entry)


@cache
def compiler_version() -> str:
    """Changes with any file of the package."""
    files = _files(Path(__file__).parent.parent)
    return disk.key(*sorted(f"{f.path} {f.stat().st_size} {f.stat().st_mtime_ns}" for f in files))


def _first_symbol(values: Iterable[object]) -> Symbolic | None:
    for value in values:
        if type(value) is int:
            continue
        found = _first_symbol(value) if isinstance(value, tuple) else value
        if isinstance(found, Symbolic):
            return found
    return None


def remembered(
    name: str,
    nodes: Sequence[Node],
    roles: Sequence[Sequence[Node]],
    run: Callable[[], Result],
    options: object,
) -> Result:
    """The result of `run()`, from the disk cache if it is there.

    It must depend only on `nodes`, on which of them are in each role, and on `options`.

    An operand that is not among the nodes counts as unknown. Guards that `run` adds are kept too.
    """
    numbers = {node: number for number, node in enumerate(nodes)}
    described = [
        (n.op, [numbers.get(x) for x in n.inputs], n.params, n.shape, n.dtype) for n in nodes
    ]
    symbol = _first_symbol(x for node in nodes for x in node.params + node.shape)
    env = None if symbol is None else symbol.env
    text = repr((described, [[numbers[n] for n in role] for role in roles], env and env.values))
    path = disk.folder(name) / disk.key(compiler_version(), text, repr(options))
    if (stored := disk.read_object(path)) is not None:
        result, guards = stored
    else:
        if env is None:
            result, guards = run(), {}
        else:
            with env.resumed(list(env.values.values())):
                result, guards = run(), env.guards
        disk.write_object(path, (result, guards))
    if env is not None:
        env.guards.update(guards)
    return result


def bytecode(source: str, file: str) -> CodeType:
    """Python's `compile`, for generated source such as a model's guard."""
    if len(source) < LONG_SOURCE:
        return compile(source, file, "exec", dont_inherit=True)
    python = sys.version, importlib.util.MAGIC_NUMBER, sys.flags.optimize
    path = disk.folder("bytecode") / disk.key(repr(python), file, source)
    if (stored := disk.read_object(path)) is not None:
        return marshal.loads(stored)
    code = compile(source, file, "exec", dont_inherit=True)
    disk.write_object(path, marshal.dumps(code))
    return code
