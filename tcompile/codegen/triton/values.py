"""The scalar body of a kernel as Triton statements: what gets a name, and what is written in place."""

from __future__ import annotations

import linecache
import os
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from ...ir import primitives as P
from ...ir.dtypes import float32, int64
from ...ir.graph import Node
from ...ir.sym import same
from ...schedule.index import Axis, Digit, Index, Lookup, coordinates
from ...schedule.kernel import Expr, Kernel, lookups, reachable
from ..arguments import Scalars
from ..writer import Writer
from . import scalar

LONGEST_UNNAMED = 44  # characters
LONGEST_QUOTE = 96
ALL_AXES = -1

Scope = dict[Expr | Index, str]  # the text of each that can be used at some point

_STEMS = {
    P.Sum: "total",
    P.Max: "peak",
    P.Min: "least",
    P.Add: "sum",
    P.Sub: "difference",
    P.Mul: "scaled",
    P.Div: "ratio",
    P.Where: "chosen",
    P.Iota: "position",
    P.Random: "noise",
    P.CheckIndex: "index",
}


class Values:
    """Prints a kernel's expressions, each once, and names them.

    `masks` has the name of each mask that is not always true, and the axes that it covers.

    A value that varies along none of `block_axes` is a scalar.
    """

    def __init__(
        self,
        kernel: Kernel,
        buffers: dict[Node, str],
        scalars: Scalars,
        masks: dict[str, int],
        block_axes: int,
    ) -> None:
        self.kernel, self.buffers, self.scalars, self.masks = kernel, buffers, scalars, masks
        self.out, self._block_axes = Writer(braces=False), block_axes
        self.quick_exp = False  # whether exp may err by about its argument's last bit
        self.in_two: set[Index] = set()  # accesses that are masked by `in_body` and by `in_tail`
        self.scan: Callable[[Expr, Scope], str]  # set by a printer of kernels that have scans
        self._uses = Counter[Any](arg for expr in kernel.exprs for arg in expr.args)
        self._uses.update(expr for store in kernel.stores for expr in store.needs())
        self._uses.update(index for _, index in kernel.accesses())
        self._names: dict[Hashable, str] = {}
        self._stems = Counter[str]()
        self._quoted: set[str] = set()

    def name(self, owner: Any, stem: str = "") -> str:
        """The name of an expression's variable.

        Names follow from the kernel's structure alone, so equal kernels have equal source.
        """
        if owner not in self._names:
            stem = stem or self._stem(owner)
            separator = "_" if stem[-1].isdigit() else ""
            self._names[owner] = f"{stem}{separator}{self._stems[stem]}"
            self._stems[stem] += 1
        return self._names[owner]

    def _stem(self, expr: Expr) -> str:
        if expr.op is P.Input:
            if expr.axes & self.kernel.column_axes:
                return "x"
            return "per_row" if expr.axes else "scalar"
        if expr.op is P.Cast:
            return self._stem(expr.args[0])
        return _STEMS.get(expr.op, expr.op.name)

    def quote(self, expr: Expr) -> None:
        """A comment with the user's line, before the first of its work."""
        if expr.origin is None or expr.op in (P.Input, P.Full):
            return
        file, line = expr.origin
        is_backward = getattr(expr.origin, "operator", "").endswith("backward")
        place = f"{'backward of ' if is_backward else ''}{os.path.basename(file)}:{line}"
        if place not in self._quoted:
            self._quoted.add(place)
            text = f"{place}  {linecache.getline(file, line).strip()}".strip()
            plain = "".join(c if c.isprintable() else " " for c in text)  # so it stays one comment
            self.out(f"# {plain[:LONGEST_QUOTE]}{'...' if len(plain) > LONGEST_QUOTE else ''}")

    def assign(self, name: str, text: str) -> str:
        self.out(f"{name} = {scalar.tidy(text)}")
        return name

    def name_axes(self, axes: list[Axis], whole: str) -> None:
        for name, text in coordinates(axes, whole, "//", self.scalars):
            self.assign(name, text)

    def call(self, function: str, *arguments: str | None) -> None:
        self.out(scalar.tidy(_call(function, *arguments)))

    def mask(self, axes: int) -> str | None:
        return " & ".join(mask for mask, own in self.masks.items() if axes & own) or None

    def body_and_tail(self, axes: int) -> tuple[str, str]:
        """The masks that take the place of `mask(axes)` for an access in two parts."""
        others = [name for name, own in self.masks.items() if axes & own and name != "in_columns"]
        return " & ".join([*others, "in_body"]), " & ".join([*others, "in_tail"])

    def offset(self, index: Index, scope: Scope) -> str:
        if index in scope:
            return scope[index]
        text = self._index(index, scope)
        if self._uses[index] < 2 or " " not in text:
            return text
        scope[index] = self.assign(self.name(index, "at"), text)
        return scope[index]

    def pointer(self, buffer: Node, index: Index, scope: Scope) -> str:
        """The text of a pointer. The offset is summed first: its terms may be 32 bits wide, and
        negative.
        """
        offset = self.offset(index, scope)
        return self.buffers[buffer] + ("" if offset == "0" else f" + ({offset})")

    def _index(self, index: Index, scope: Scope) -> str:
        def text(atom: Axis | Digit | Lookup) -> str | None:
            if isinstance(atom, Lookup):
                return scope[atom.value] + ("" if atom.value.dtype is int64 else ".to(tl.int64)")
            if isinstance(atom, Digit):
                divided = "" if same(atom.divisor, 1) else f" // {self.scalars(atom.divisor)}"
                return (
                    f"(({self._index(atom.index, scope)}){divided} % {self.scalars(atom.extent)})"
                )
            if same(atom.extent, 1):
                return None
            if self.kernel.rows == [atom]:
                return "row"
            return "column" if self.kernel.columns == [atom] else atom.name

        return index.text(text, self.scalars)

    def define(self, exprs: list[Expr], scope: Scope) -> None:
        for expr in reachable(exprs, scope.__contains__):
            if expr in scope:
                continue
            self.quote(expr)
            text = scalar.tidy(self._value(expr, scope))
            once = self._uses[expr] == 1 and expr.op is not P.Input
            if text.isidentifier():
                scope[expr] = text
            elif expr.op is P.Full or (once and len(text) <= LONGEST_UNNAMED):
                scope[expr] = f"({text})"
            else:
                scope[expr] = self.assign(self.name(expr), text)

    def _value(self, expr: Expr, scope: Scope) -> str:
        """The Triton expression that computes `expr`, whose operands are in `scope` already."""
        if expr.op is P.Full:
            return scalar.constant(expr.value, expr.dtype, self.scalars)
        if expr.index is not None and expr.op is P.Iota:
            return f"tl.cast({self._index(expr.index, scope)}, {scalar.type_name(expr.dtype)})"
        if expr.index is not None:
            pointer = self.pointer(expr.buffer, expr.index, scope)
            load = _call("tl.load", pointer, self.mask(expr.axes))
            if expr.index in self.in_two:
                body, tail = (_call("tl.load", pointer, x) for x in self.body_and_tail(expr.axes))
                load = f"tl.where(in_body, {body}, {tail})"
            return scalar.loaded(load, expr.dtype)
        if expr.op in P.SCANS:
            return self.scan(expr, scope)
        args = self._operands(expr, scope)
        if expr.op is P.CheckIndex:
            return self._checked(expr, args[0])
        if expr.can_fail():
            self._report(expr, f"{args[1]} == 0", expr.args[1], None)
        if expr.op is P.Exp and self.quick_exp:
            return f"tl.exp({args[0]})"
        if shortcut := scalar.SHORTCUTS.get((expr.op, expr.shortcut)):
            return shortcut.format(*args)
        return scalar.apply(expr.op, expr.dtype, args, expr.args[-1].dtype)

    def _operands(self, expr: Expr, scope: Scope) -> list[str]:
        """The text of each operand.

        A constant is a bare number where the other operand gives it its type.
        """
        texts = [scope[arg] for arg in expr.args]
        pair = expr.args[-2:]
        typed = any(arg.op is not P.Full for arg in pair)
        if expr.op in scalar.TAKE_LITERALS and (
            typed or (expr.op is P.Where and expr.dtype is float32)
        ):
            for place, arg in enumerate(pair, -2):
                if arg.op is P.Full:
                    texts[place] = scalar.literal(arg.value, arg.dtype) or texts[place]
        return texts

    def _checked(self, expr: Expr, index: str) -> str:
        size, wrap, _ = expr.params
        name, end = self.name(expr), self.scalars(size)
        if expr.dtype is not int64:  # the size may not fit its type
            index = f"{index}.to(tl.int64)"
        if not index.isidentifier():
            index = self.assign(f"given_{name}", index)
        given = index
        if wrap:
            index = self.assign(
                f"wanted_{name}", f"tl.where({index} < 0, {index} + {end}, {index})"
            )
        bad = self.assign(f"bad_{name}", f"({index} < 0) | ({index} >= {end})")
        self._report(expr, bad, expr, given)
        checked = f"tl.where({bad}, 0, {index})"
        return checked if expr.dtype is int64 else f"{checked}.to({scalar.type_name(expr.dtype)})"

    def _is_block(self, expr: Expr) -> bool:
        """Whether the value is a block. In a tile of several rows a reduction is, even if all rows
        agree.
        """
        return bool(expr.axes & self._block_axes or (expr.depth and self._block_axes == ALL_AXES))

    def _report(self, check: Expr, condition: str, tested: Expr, index: str | None) -> None:
        """Print the store that reports a failed check, where `condition` holds.

        The check's error word gets the bad index, which is never 0. With no `index` it gets 1.
        """
        mask, is_block = self.mask(tested.axes), self._is_block(tested)
        wrong = f"({condition}) & {mask}" if mask else condition
        found = index or "1"
        if is_block and index:
            each = f"tl.where({wrong}, {index}, 0).to(tl.uint64)"
            found = self.assign(f"worst_{self.name(check)}", f"tl.max({each}).to(tl.int64)")
            wrong = f"{found} != 0"
        elif is_block:
            wrong = f"tl.max(({wrong}).to(tl.int32)) > 0"
        place = self.kernel.checks().index(check)
        self.call("tl.store", f"errors + {place}" if place else "errors", found, wrong)

    def early_loads(self) -> list[Expr]:
        """The large loads that wait for nothing. Issued together, their latencies overlap."""
        kernel = self.kernel
        streamed = [
            load
            for load in kernel.loads
            if load.index is not None
            and not lookups(load.index)
            and load.axes & kernel.column_axes
            and (load.axes & ~kernel.column_axes or not kernel.rows)
        ]
        return streamed[:8]


def _call(function: str, *arguments: str | None) -> str:
    return f"{function}({', '.join(filter(None, arguments))})"
