"""The exported file's kernels, each once and under a name of its own, and their tiles."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...codegen.triton.helpers import module
from ...codegen.triton.tunable import annotated, is_tunable, tunable
from ...ir.sym import SizeEnv
from ...machine.chips import CHIPS
from ...report.describe import has_triton
from ...report.pointers import pointer_arguments
from ...runtime.plan import Launch
from ...runtime.triton import toolchain
from ...runtime.triton.function import TritonFunction
from ..errors import UsageError
from .text import Spell


class Defined(NamedTuple):
    """A kernel that has been added to the file: its name there, and what a launch of it needs."""

    name: str
    # As in a `Launch`. These, and the conditions, may mention the tile's sides.
    scalars: tuple[Any, ...]
    conditions: list[str]
    held: int | None = None  # the length of a row, if the tile must be as wide as that
    # For a kernel with tensor descriptors: the places of the arguments that must be multiples of
    # 16, and the kernel for when they are not.
    needs_aligned: tuple[int, ...] = ()
    plain: str | None = None


def _options(code: TritonFunction) -> dict[str, int]:
    return {"num_warps": code.warps, "num_stages": code.stages}


class Kernels:
    """Collects the exported file's Triton kernels, with their helpers, imports and tiles."""

    def __init__(self, target: str, reserved: set[str]) -> None:
        self._target, self.taken = target, set(reserved)
        self.imports = dict.fromkeys(["import torch", "import triton"])
        self.definitions: list[str] = []
        self.tiles: dict[str, dict[str, int]] = {}  # for each kernel, with its warps and stages
        self._names: dict[tuple[str, str], str] = {}  # by a definition's code, and its tile

    def add(self, launch: Launch, names: dict[str, str], sizes: SizeEnv, spell: Spell) -> Defined:
        """Add a launch's kernel, in the form that fits the target. `names` are for its pointers."""
        if not isinstance(launch.code, TritonFunction) or launch.reprint is None:
            raise UsageError(f"{launch.name} has no Triton kernel, so it cannot be exported")
        choice, pointers = self._choice(launch.code), pointer_arguments(names)
        named = launch.reprint(pointers).code_as(TritonFunction)
        code = (named, *named.alternatives)[choice]
        if code.needs_aligned:
            plain = (named, *named.alternatives)[self._choice(launch.code, is_plain=True)]
            places = [n for n, (name, _) in enumerate(code.signature) if name in code.needs_aligned]
            name, other = self._add_as_it_is(code), self._add_as_it_is(plain)
            return Defined(name, launch.scalars, [], None, tuple(places), other)
        if not is_tunable(launch.job):
            return Defined(self._add_as_it_is(code), launch.scalars, [])
        found = tunable(launch.job, choice, pointers, sizes, spell)
        name = self._add_module(module(found.definition), code.name, found.tile | _options(code))
        return Defined(name, found.scalars, found.conditions, found.held)

    def _choice(self, code: TritonFunction, is_plain: bool = False) -> int:
        forms = [code, *code.alternatives]
        built, *rest = (x for x in forms if not (is_plain and x.needs_aligned))
        if has_triton():
            built = toolchain.build(
                replace(built, alternatives=tuple(rest)), CHIPS[self._target]
            ).function
        return [(x.source, _options(x)) for x in forms].index((built.source, _options(built)))

    def _add_as_it_is(self, code: TritonFunction) -> str:
        return self._add_module(code.source, code.name, _options(code), annotated(code.signature))

    def _add_module(
        self, source: str, kernel: str, tile: dict[str, int], parameters: Sequence[str] = ()
    ) -> str:
        """Add a kernel and its helpers, and give its name. `parameters` replace the kernel's own."""
        lines, names = source.split("\n"), dict[str, str]()
        for statement in ast.parse(source).body:
            if not isinstance(statement, ast.FunctionDef):
                self.imports[ast.unparse(statement)] = None
                continue
            uses = [x for x in ast.walk(statement) if isinstance(x, ast.Name) and x.id in names]
            edits: dict[ast.Name | ast.arg, str] = {x: names[x.id] for x in uses}
            is_kernel = statement.name == kernel
            if is_kernel:
                edits.update(zip(statement.args.args, parameters))
            # From the right, so that the columns of those still to come stay true.
            for node in sorted(edits, key=lambda x: -x.col_offset):
                line = lines[node.lineno - 1]
                lines[node.lineno - 1] = (
                    line[: node.col_offset] + edits[node] + line[node.end_col_offset :]
                )
            text = "\n".join(lines[statement.decorator_list[0].lineno - 1 : statement.end_lineno])
            names[statement.name] = self._define(text, statement.name, tile if is_kernel else None)
        return names[kernel]

    def _define(self, text: str, own: str, tile: dict[str, int] | None) -> str:
        """Add a function's source unless it is there, and give its name. A helper's `tile` is None."""
        key = toolchain.without_comments(text), repr(tile)
        if key not in self._names:
            name = own if tile is None else f"{own}_{len(self.tiles)}"
            while name in self.taken:
                name += "_"
            self.taken.add(name)
            self._names[key] = name
            if tile is not None:
                self.tiles[name] = tile
            self.definitions.append(text.replace(f"def {own}(", f"def {name}(", 1))
        return self._names[key]

    def table(self) -> str:
        rows = [
            f"    {name!r}: dict({', '.join(f'{key}={n}' for key, n in tile.items())}),\n"
            for name, tile in self.tiles.items()
        ]
        about = "# Each launch reads these, so they can be tuned. A block's side is a power of two."
        return f"{about}\nTILES = {{\n{''.join(rows)}}}"
