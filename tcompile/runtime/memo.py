"""The results of compiler passes, kept on disk so that the next process need not repeat them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ..ir.graph import Node
from ..ir.sym import Symbolic
from . import cache as disk

Result = TypeVar("Result")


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


def _first_symbol(value: Any) -> Symbolic | None:
    if isinstance(value, tuple):
        return next((found for found in map(_first_symbol, value) if found is not None), None)
    return value if isinstance(value, Symbolic) else None


def remembered(
    name: str,
    nodes: Sequence[Node],
    roles: Sequence[Sequence[Node]],
    run: Callable[[], Result],
    options: object,
) -> Result:
    """`run()`, which must depend only on `nodes`, which of them are in each role, and `options`.

    An operand that is not among the nodes counts as unknown. Guards that `run` adds are kept too.
    """
    numbers = {node: number for number, node in enumerate(nodes)}
    described = [
        (n.op, [numbers.get(x) for x in n.inputs], n.params, n.shape, n.dtype) for n in nodes
    ]
    symbol = _first_symbol(tuple(node.params + node.shape for node in nodes))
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
