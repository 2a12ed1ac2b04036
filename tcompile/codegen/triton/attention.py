"""Attention as Triton. A program holds a block of rows and sweeps the columns, once for each pass.

For the matmuls that go down the columns, it holds a block of columns and sweeps the rows, with the
scores transposed. So no two programs add to one place.
"""

from __future__ import annotations

import math
from contextlib import ExitStack

from ...ir import primitives as P
from ...ir.dtypes import float32
from ...ir.sym import ceil_div, hint, same
from ...machine.options import CompileOptions
from ...machine.tiling import SMALLEST_SIDE, fitted
from ...passes.attention.body import BLOCK
from ...passes.softmax import shifted_exp
from ...runtime.plan import Launch
from ...schedule.kernel import Expr, Pass, Store, reachable
from ...schedule.tiled import Contraction, Tiled
from ..arguments import Names
from . import scalar
from .sweeps import Sweep
from .tiled import (
    Side,
    TilePrinter,
    has_tensor_cores,
    head_of,
    launch,
)
from .tiles import power_of_two
from .values import Scope

MOST_SUMS = 64  # for a thread to keep in its registers, beside a tile of scores


def generate(tiled: Tiled, options: CompileOptions, names: Names = None) -> Launch:
    """The launch of one attention kernel, with alternatives that need fewer registers.

    It chooses how many rows or columns a program holds (`held`), and how many of the other side
    each step of its sweep takes (`swept`).
    """
    down = any(contraction.down for contraction in tiled.contractions)
    deepest = max(map(_features, tiled.depths))
    operands = [p.left for p in tiled.products] + [c.operand for c in tiled.contractions]
    held, swept, warps = (64, 32, 4) if deepest <= 64 else (32, 16, 4)
    if is_quick := has_tensor_cores(operands[0].buffer.dtype, options):
        is_light = len(operands) <= 2 and deepest <= 128
        held, swept, warps = (128, 64, 8) if is_light else (64, 64, 4 if deepest <= 64 else 8)
        while held > SMALLEST_SIDE and held * _widths(tiled) > MOST_SUMS * 32 * warps:
            held //= 2
    while held > SMALLEST_SIDE and _least_shared_bytes(tiled, held) > options.chip.shared_bytes:
        held //= 2  # the alternatives share a grid, so they cannot do this
    if tiled.same_bits:  # then every launch takes the same tiles, the same way round
        held = swept = 64 if is_quick and deepest <= 64 else 32
        if 4 * held * deepest * operands[0].buffer.dtype.itemsize > options.chip.shared_bytes:
            held = swept = SMALLEST_SIDE  # a backward has four operands at hand
    extents = (tiled.column.extent, tiled.height) if down else (tiled.height, tiled.column.extent)
    held, swept = fitted(extents[0], held), fitted(extents[1], swept)
    head = head_of(tiled, names)
    steps = [(swept, warps, 2), (max(swept // 2, SMALLEST_SIDE), warps, 2), (SMALLEST_SIDE, 8, 1)]
    if tiled.same_bits:
        steps = [(swept, warps, 2), (swept, 8, 1)]
    printers = {
        step: AttentionPrinter(tiled, head, options, down, held, step) for step, _, _ in steps
    }
    bodies = {step: printer.program() for step, printer in printers.items()}
    choices = [(bodies[step], warps, stages) for step, warps, stages in steps]
    made = launch(tiled, head, printers[swept].programs, choices)
    skipped = round(made.work.flops * (1 - printers[swept].sweep.share_run()))
    made.work = made.work._replace(flops_skipped=skipped)
    return made


def _widths(tiled: Tiled) -> int:
    return sum(_features(each.width) for each in tiled.contractions)


def _least_shared_bytes(tiled: Tiled, held: int) -> int:
    """The shared memory for the products' operands and one tile of scores, with the narrowest sweep."""
    row = sum(_features(p.depth) * p.left.buffer.dtype.itemsize for p in tiled.products)
    return row * (held + SMALLEST_SIDE) + 4 * held * SMALLEST_SIDE


def _features(size: int) -> int:
    """The side of the block that holds a head's features. For a symbolic size, that is a guard."""
    side = max(power_of_two(hint(size)), SMALLEST_SIDE)
    assert size <= side
    return side


def _online_weights(passes: list[Pass], held: list[Store]) -> Expr | None:
    """The `exp(x - shift)` that a second pass's sums are all linear in, if the first finds `max(x)`.

    One pass then does both: it shifts by the largest so far, and rescales the sums as that grows.
    """
    if len(passes) < 2 or passes[0].stores or [r.op for r in passes[0].reductions] != [P.Max]:
        return None
    (x,), second = passes[0].reductions[0].args, passes[1]
    exps = [e for e in reachable(second.needs()) if e.op is P.Exp and e.depth]
    parts = shifted_exp(exps[0]) if len(exps) == 1 else None
    if parts is None:
        return None
    (weights,), (shifted, shift) = exps, parts

    def is_linear(expr: Expr) -> bool:
        later = [arg for arg in expr.args if arg.depth]
        scales = expr.op in (P.Mul, P.Cast) or (expr.op is P.Div and later == [expr.args[0]])
        is_float = expr.dtype.kind == weights.dtype.kind
        return expr is weights or (scales and is_float and len(later) == 1 and is_linear(later[0]))

    sums = all(r.op is P.Sum for r in second.reductions) and all(s in held for s in second.stores)
    of_rows = shift.axes | passes[0].reductions[0].axes == passes[0].reductions[0].axes
    linear = shifted is x and of_rows and sums and all(map(is_linear, second.needs()))
    return weights if linear else None


class AttentionPrinter(TilePrinter):
    """Prints one program of an attention kernel.

    The program holds `held` rows, and sweeps the columns `swept` at a time. With `down`, rows and
    columns change places.
    """

    def __init__(
        self,
        tiled: Tiled,
        head: scalar.Head,
        options: CompileOptions,
        down: bool,
        held: int,
        swept: int,
    ) -> None:
        reach = BLOCK if tiled.blocks else swept  # a table's blocks are swept whole
        super().__init__(tiled, head, options, *((reach, held) if down else (held, reach)))
        self.down, self.held, self.swept = down, held, swept
        self.kernel.rows[-1].name = "row"
        # Tensor cores leave the scalar work as the bottleneck, and their weights are rounded.
        in_half = {each.store.buffer.dtype.is_half for each in tiled.contractions} == {True}
        self.values.quick_exp = in_half and bool(tiled.products) and not tiled.same_bits
        rows, columns = ("row", tiled.height), ("column", tiled.column.extent)
        (self.outer, self.outer_count), (self.inner, self.inner_count) = (
            (columns, rows) if down else (rows, columns)
        )
        masks = self.in_rows, self.in_columns
        self.in_outer, self.in_inner = masks[::-1] if down else masks
        self.inner_axes = self.row_axes if down else tiled.column.axes
        self.matrices = [store for store in tiled.stores if not store.per_row]
        self.summed = [
            a for a in tiled.batch if any(a not in s.address.terms for s in self.matrices)
        ]
        self.shared_out = [axis for axis in tiled.batch if axis not in self.summed]
        self.blocks = ceil_div(self.outer_count, held)
        self.sweep = Sweep(self, down, held, swept)
        self.programs = math.prod(axis.extent for axis in self.shared_out) * self.blocks

    def program(self) -> str:
        task = self.assign("program", f"tl.program_id(0){self.widen}")
        if self.shared_out:
            self.values.name_axes(self.shared_out, f"program // {self.size(self.blocks)}")
            task = f"program % {self.size(self.blocks)}"
        if self.sweep.grows and not same(self.blocks, 1):  # the longest sweeps start first
            task = f"({self.size(self.blocks - 1)} - {task})"
        self.assign("corner", f"{task} * {self.held}")
        self.positions(self.outer, f"corner + tl.arange(0, {self.held})[:, None]", self.in_outer)
        with ExitStack() as loops:
            for axis in self.summed:
                loops.enter_context(
                    self.out.block(f"for {axis.name} in range({self.end(axis.extent)})")
                )
            self._matrix()
        return self.out.text()

    def positions(self, name: str, text: str, mask: str | None) -> None:
        self.assign(name, text)
        if mask:
            count = self.tiled.height if name == "row" else self.tiled.column.extent
            self.assign(mask, f"{name} < {self.size(count)}")

    def _feature_side(self, count: int, is_last: bool) -> Side:
        side = _features(count)
        lanes = f"tl.arange(0, {side}){'[None, :]' if is_last else '[:, None]'}{self.widen}"
        return self.side(lanes, count, side)

    def _operands(self, number: int) -> tuple[str, str]:
        if len(self.tiled.products) == 1:
            return "queries", "keys"
        return f"of_rows{number}", f"of_columns{number}"

    def _matrix(self) -> None:
        """Print the work on one matrix of the batch: load the held block, sweep, and store."""
        tiled, scope = self.tiled, Scope()
        held = Side(self.outer, self.in_outer)
        for number, product in enumerate(tiled.products):
            features = self._feature_side(product.depth, is_last=True)
            if self.down:
                self.load(self._operands(number)[1], product.right, features, held)
            else:
                self.load(self._operands(number)[0], product.left, held, features)
        self._clear_matrices()
        self.sweep.find_bounds()
        passes = self.kernel.passes()
        weights = _online_weights(passes, [contraction.store for contraction in tiled.contractions])
        if weights is not None:
            self._online_pass(passes.pop(0).reductions[0], weights, passes.pop(0), scope)
        for sweep in passes:
            self._pass(sweep, scope)
        self.values.define([store.value for store in self.kernel.stores if store.per_row], scope)
        for store in tiled.stores:
            if store.per_row:
                self.store(store, scope[store.value], scope, self.in_rows)
        for each in tiled.contractions:
            pointers, mask = self.place(each.result, [held, self._feature_side(each.width, True)])
            total = self._total(each)
            if each.divisor is not None:
                total = scalar.apply(P.Div, float32, [total, scope[each.divisor.value]], float32)
            value = scalar.to_store(total, each.result.buffer.dtype, float32)
            self.values.call("tl.store", pointers, value, mask)

    def _clear_matrices(self) -> None:
        """Print zeros into the results: before the first term of a sum, or for the columns that are
        skipped.
        """
        for store in self.matrices:
            summed = [axis.name for axis in self.summed if axis not in store.address.terms]
            if summed or self.tiled.skips:
                with ExitStack() as blocks:
                    if summed:
                        blocks.enter_context(self.out.block(f"if {' + '.join(summed)} == 0"))
                    blocks.enter_context(self.sweep.whole())
                    pointer = self.values.pointer(store.buffer, store.address, {})
                    self.values.call("tl.store", pointer, "0", self.in_tile)
                self.out("tl.debug_barrier()  # another thread may be the next to touch an element")

    # Passes

    def _total(self, owner: Expr | Contraction) -> str:
        return self.values.name(owner, "" if isinstance(owner, Expr) else "mixed")

    def _contractions(self, sweep: Pass) -> list[Contraction]:
        return [each for each in self.tiled.contractions if each.store in sweep.stores]

    def _begin(self, sweep: Pass, needs: list[Expr], outside: Scope) -> None:
        def is_outside(expr: Expr) -> bool:
            return not expr.axes & self.inner_axes

        self.values.define([e for e in reachable(needs, is_outside) if is_outside(e)], outside)
        for r in sweep.reductions:
            start = scalar.constant(
                P.identity(r.op, r.dtype), r.dtype, self.size, f"({self.held}, 1)"
            )
            self.assign(self._total(r), start)
        for each in self._contractions(sweep):
            shape = self.held, _features(each.width)
            self.assign(self._total(each), f"tl.zeros({shape}, tl.float32)")

    def _products(self, needs: list[Expr], scope: Scope) -> None:
        needed, swept = reachable(needs, scope.__contains__), Side(self.inner, self.in_inner)
        for number, product in enumerate(self.tiled.products):
            if product.load in needed:
                features = self._feature_side(product.depth, is_last=False)
                operands = self._operands(number)
                if self.down:
                    self.load(operands[0], product.left, swept, features)
                else:
                    self.load(operands[1], product.right, features, swept)
                dtype = product.left.buffer.dtype
                total = self.dot(dtype, *operands[:: -1 if self.down else 1])
                if self.down and self.tiled.same_bits:
                    total = f"tl.trans({self.dot(dtype, *(f'tl.trans({x})' for x in operands))})"
                scope[product.load] = self.assign(f"scores{number}", total)

    def _inside(self, term: Expr, op: P.Primitive, scope: Scope) -> str:
        """A term, with what changes nothing in the lanes that are past the end."""
        neutral = P.identity(op, term.dtype)
        other = scalar.literal(neutral, term.dtype) or scalar.constant(
            neutral, term.dtype, self.size
        )
        if self.in_inner:
            return f"tl.where({self.in_inner}, {scope[term]}, {other})"
        return scope[term]

    def _combined(self, reduction: Expr, scope: Scope) -> str:
        op, dtype = reduction.op, reduction.dtype
        step = scalar.reduce(op, dtype, self._inside(reduction.args[0], op, scope), 1)
        terms = [self._total(reduction), f"({step})[:, None]"]
        return scalar.apply(P.COMBINE[op], dtype, terms, dtype)

    def _gather(self, sweep: Pass, scope: Scope) -> None:
        """Print one step of a pass: add a tile to its reductions and matmuls, and store."""
        self.values.define(sweep.needs(), scope)
        for r in sweep.reductions:
            self.assign(self._total(r), self._combined(r, scope))
        for each in self._contractions(sweep):
            dtype, number = each.store.buffer.dtype, self.tiled.contractions.index(each)
            lanes = f"(start + tl.arange(0, {self.swept})[:, None]{self.widen})"
            swept = Side(lanes, self.sweep.inside(lanes))
            values = self.load(
                "values" if len(self.tiled.products) <= 1 else f"mixed_in{number}",
                each.operand,
                swept,
                self._feature_side(each.width, True),
            )
            term = self._inside(each.store.value, P.Sum, scope)
            term = self.operand(scalar.to_store(term, dtype, each.store.value.dtype), dtype)
            self.assign(self._total(each), self.dot(dtype, term, values, self._total(each)))
        for store in sweep.stores:
            if store in self.matrices:
                value = scope[store.value]
                if store.reduction is not None:
                    pointer = self.values.pointer(store.buffer, store.address, scope)
                    value = f"(tl.load({pointer}, {self.in_tile}) + {value})"
                self.store(store, value, scope, self.in_tile)

    def _end(self, reductions: list[Expr], outside: Scope) -> None:
        for r in reductions:
            outside[r] = self._total(r)

    def _pass(self, sweep: Pass, outside: Scope) -> None:
        self._begin(sweep, sweep.needs(), outside)
        with self.sweep.loop(outside) as scope:
            self._products(sweep.needs(), scope)
            self._gather(sweep, scope)
        self._end(sweep.reductions, outside)

    def _online_pass(self, peak: Expr, weights: Expr, sweep: Pass, outside: Scope) -> None:
        shift, largest = weights.args[0].args[1], self._total(peak)
        early = [e for e in reachable(sweep.needs(), lambda e: e is shift) if not e.depth]
        self._begin(Pass([peak, *sweep.reductions], sweep.stores), early, outside)
        totals = [*map(self._total, sweep.reductions), *map(self._total, self._contractions(sweep))]
        with self.sweep.loop(outside) as scope:
            self._products(early, scope)
            self.values.define(list(peak.args), scope)
            self.assign("higher", self._combined(peak, scope))
            scope[shift] = self.assign("shift", 'tl.where(higher == float("-inf"), 0.0, higher)')
            self.assign("rescale", f"libdevice.exp({largest} - shift)")
            self.assign(largest, "higher")
            for total in totals:
                self.out(f"{total} *= rescale")
            self._gather(sweep, scope)
        self._end([peak], outside)
        self.values.define([shift], outside)
        self.assign("correction", f"libdevice.exp({largest} - {outside[shift]})")
        for total in totals:
            self.out(f"{total} *= correction")
        self._end(sweep.reductions, outside)
