"""How a fused kernel runs on a CPU: which axis fills the vectors, and how the work is shared out."""

from __future__ import annotations

import math

from ...ir import primitives as P
from ...ir.dtypes import INTEGER, float32
from ...ir.sym import at_most, ceil_div, divide, hint, same
from ...machine.chips import Chip
from ...schedule.index import Axis, Index, Lookup
from ...schedule.kernel import Expr, Kernel, Pass, Store, Write, reachable

NARROWEST_VECTOR = 4  # lanes
WORTH_TRANSPOSING = 8  # elements, on each side
TASK_COST = 1 << 18  # rough instructions that are worth handing to another thread
WORTH_KEEPING = 10  # instructions that cost more to repeat than a store and a load in the cache
LONGEST_KEPT_ROW = 1 << 17
LONG_BLOCK, SHORT_BLOCK = 4096, 256  # elements
TASKS_A_THREAD = 16  # so that none waits long for the last
LONG_STREAM = 256  # elements; a shorter row is not worth aligning
SHORT_SUM = 64  # additions in a lane, after which a float32 sum moves on into a float64 one
SHORT_ROW = 16  # up to here, a row costs more to combine than its columns cost to gather
WORTH_OVERLAPPING = 1 << 19  # elements; a smaller kernel would not repay the longer build
LONG_CHAIN = 16  # instructions
LONGEST_STEP = 256  # statements; more would take long to build
LONGEST_UNROLLED = 1024  # statements, in all the copies of a kernel's body
ROUNDING = 4  # instructions, for a half type
LOOK_AHEAD = 512  # elements
TILE = 64  # as in runtime/cpu/c/vector.h


def index_load(index: Expr) -> Expr | None:
    """The plain load that an index is, but for checks and casts."""
    while index.op in (P.CheckIndex, P.Cast):
        index = index.args[0]
    return index if index.op is P.Input and not index.args and index.dtype.kind == INTEGER else None


class Schedule:
    """A unit of work is a point of `outer`, or a chunk of them, and one block of each blocked axis.

    The vectors run along the innermost column, or `across` the rows where those are contiguous.
    Loads that are contiguous along another axis are transposed first, a tile at a time.
    """

    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        self.processor, self.threads = chip.processor, max(chip.units, 2)
        self.lanes = chip.processor.lanes  # at most: the C compiler may have narrower vectors
        self.kernel, self.passes = kernel, kernel.passes()
        rows, columns = kernel.rows, kernel.columns
        self.across = self._goes_across()
        self.vector = rows[-1] if self.across else columns[-1]
        self.tile_axis, self.transposed = self._choose_tile()
        self.outer = [axis for axis in rows if axis not in (self.vector, self.tile_axis)]
        self.outer_count = math.prod(axis.extent for axis in self.outer)
        self.tasks = ceil_div(self.outer_count, kernel.chunk.extent if kernel.chunk else 1)
        self.owned = self._choose_destination()
        self.blocks = {} if self.owned else self._choose_blocks()
        self.has_long_rows = not at_most(self.steps_in_a_row(), SHORT_SUM)
        nbytes = 0 if self.across else kernel.work().nbytes
        self.streams = chip.processor.should_stream(nbytes)
        self.leaves_the_core = self.streams or nbytes > 8 * chip.processor.second_cache
        self.kept = self._values_to_keep()
        self.longest_pass = max(self.passes, key=self._own_cost, default=None)
        self.row_copies = self._choose_row_copies()
        self.unrolled = self._choose_unrolled()

    def _goes_across(self) -> bool:
        kernel, rows, columns = self.kernel, self.kernel.rows, self.kernel.columns
        return bool(kernel.has_whole_rows and rows and not kernel.chunk) and (
            kernel.contiguous_bytes(rows[-1]) > kernel.contiguous_bytes(columns[-1])
            or hint(columns[-1].extent) < min(self._shortest_row(), hint(rows[-1].extent))
        )

    def _shortest_row(self) -> int:
        return SHORT_ROW if len(self.passes) > 1 else NARROWEST_VECTOR + 1

    def _choose_destination(self) -> Lookup | None:
        """For a scatter of whole rows: each thread reads every index, and takes a range of them.

        The rows that meet in one place are then still added in order.
        """
        store = next((s for s in self.kernel.stores if s.write is Write.SCATTER), None)
        if store is None or self._keeps_apart(store.address):
            return None
        found = [
            a for a in store.address.terms if isinstance(a, Lookup) and not self.varies(a.value)
        ]
        is_wide = hint(self.vector.extent) >= SHORT_ROW
        return max(found, key=lambda a: hint(a.extent)) if found and is_wide else None

    def _overlap(self, exprs: list[Expr]) -> int:
        """How many vectors a step takes, so that one's operations fill the waits of another's."""
        kernel, extent = self.kernel, hint(self.vector.extent)
        if hint(kernel.row_count) * hint(kernel.column_count) < WORTH_OVERLAPPING:
            return 1
        wide = [e for e in exprs if e.dtype.itemsize == 8 and e.op is not P.Iota]
        if any(e.axes & self.vector.axes for e in wide):
            return 1  # these already take two registers
        fitting = (n for n in (4, 2) if 4 * (extent % (n * self.lanes)) <= extent)
        statements = sum(not expr.converts_half() for expr in exprs)
        return next((n for n in fitting if n * statements <= LONGEST_STEP), 1)

    def _choose_row_copies(self) -> int:
        if not self.across or any(map(self._is_gathered, self.kernel.loads)):
            return 1
        return self._overlap(self.kernel.exprs)

    def _choose_unrolled(self) -> list[Axis]:
        """Short loops over columns, innermost first. Unrolled, their passes can share loads."""
        statements = self.row_copies * sum(
            # A gathered load is a statement for each lane.
            self.lanes if self._is_gathered(expr) else 1
            for sweep in self.passes
            for expr in reachable(sweep.needs(), lambda e: not self.varies(e))
        )
        if not self.across:
            return []
        chosen = []
        for axis in reversed(self.kernel.columns):
            if at_most(axis.extent, NARROWEST_VECTOR):
                statements *= hint(axis.extent)
                if statements <= LONGEST_UNROLLED:
                    chosen.append(axis)
        return chosen

    def copies_in(self, sweep: Pass) -> int:
        inside = [
            e for e in reachable(sweep.needs(), lambda e: not self.varies(e)) if self.varies(e)
        ]
        if self.kernel.scans:  # each vector waits for the last
            return 1
        if self._own_cost(sweep) < LONG_CHAIN or any(
            s.write is Write.SCATTER for s in sweep.stores
        ):
            return 1
        ragged = divide(self.vector.extent, 4 * self.lanes) is None
        if sweep.reductions and self.has_long_rows and len(self.kernel.columns) > 1 and ragged:
            return 1  # a sum must move into float64 at the same places in every kernel
        return self._overlap(inside)

    def varies(self, expr: Expr) -> bool:
        return bool(expr.axes & self.kernel.column_axes)

    def _choose_tile(self) -> tuple[Axis | None, list[Expr]]:
        kernel = self.kernel
        if (
            kernel.has_whole_rows
            or kernel.chunk
            or any(s.write is Write.SCATTER for s in kernel.stores)
        ):
            return None, []

        def is_transposed(index: Index | None, axis: Axis) -> bool:
            if index is None or not all(isinstance(atom, Axis) for atom in index.terms):
                return False
            return (
                same(index.stride(axis), 1) and hint(index.stride(self.vector)) >= WORTH_TRANSPOSING
            )

        wide = [axis for axis in kernel.rows if hint(axis.extent) >= WORTH_TRANSPOSING]
        choices = [(a, [x for x in kernel.loads if is_transposed(x.index, a)]) for a in wide]
        axis, loads = max(choices, key=lambda choice: len(choice[1]), default=(None, []))
        return (axis, loads[:4]) if loads else (None, [])  # more would not fit the first cache

    def _choose_blocks(self) -> dict[Axis, int]:
        if self.across:
            return {self.vector: 4 * self.lanes}
        if self.tile_axis is not None:
            return {self.vector: TILE, self.tile_axis: TILE}
        # With few rows, and no reduction or scan along them, the rows are shared out in pieces.
        divisible = not self.kernel.has_whole_rows and len(self.kernel.columns) == 1
        tasks, block = hint(self.tasks), LONG_BLOCK
        if not divisible or tasks >= max(64, 4 * self.threads):
            return {}
        while block > SHORT_BLOCK and self._leaves_threads_idle(tasks, block):
            block //= 2
        return {} if at_most(self.vector.extent, block) else {self.vector: block}

    def _leaves_threads_idle(self, tasks: int, block: int) -> bool:
        elements = hint(self.kernel.row_count) * hint(self.kernel.column_count)
        wanted = min(2 * self.threads, elements * LONG_CHAIN // TASK_COST)
        return tasks * ceil_div(hint(self.vector.extent), block) < wanted

    def _cost(self, roots: list[Expr], at_hand: set[Expr]) -> int:
        computed = reachable(roots, lambda e: e in at_hand or not self.varies(e))
        return sum(self._step_cost(e) for e in computed if self.varies(e) and e not in at_hand)

    def _step_cost(self, expr: Expr) -> int:
        if self._is_gathered(expr):
            return WORTH_KEEPING
        return ROUNDING if expr.op is P.Cast and expr.dtype.is_half else expr.op.cost

    def _is_gathered(self, expr: Expr) -> bool:
        """Whether it is a load that takes its lanes one by one."""
        if expr.op is not P.Input or expr.index is None or expr in self.transposed:
            return False
        stride = expr.index.stride(self.vector)
        return not any(same(stride, quick) for quick in (0, 1, 2))

    def _own_cost(self, sweep: Pass) -> int:
        """A pass's cost, without the values that earlier passes keep for it."""
        earlier = reachable(
            e for each in self.passes[: self.passes.index(sweep)] for e in each.needs()
        )
        return self._cost(sweep.needs(), set(self.kept).intersection(earlier))

    def _values_to_keep(self) -> list[Expr]:
        """Costly values that a later pass needs again. They wait in the thread's scratch memory."""
        kept: dict[Expr, None] = {}
        earlier: set[Expr] = set()

        def is_at_hand(expr: Expr) -> bool:
            if expr in earlier and self.varies(expr) and self._cost([expr], set()) >= WORTH_KEEPING:
                kept[expr] = None
            return expr in kept or not self.varies(expr)

        if hint(self.kernel.column_count) <= LONGEST_KEPT_ROW:
            for sweep in self.passes:
                earlier.update(reachable(sweep.needs(), is_at_hand))
        return list(kept)

    def steps_in_a_row(self) -> int:
        """At most, whichever vector width the header chooses."""
        return math.prod(
            ceil_div(axis.extent, NARROWEST_VECTOR if axis is self.vector else 1)
            for axis in self.kernel.columns
        )

    def can_stream(self, store: Store) -> bool:
        plain = store.write is Write.PLAIN and store.buffer.dtype is float32 and not store.per_row
        if not (self.streams and plain and same(store.address.stride(self.vector), 1)):
            return False
        # Plain stores to some vectors of a cache line, and streaming ones to others, are very slow.
        (sweep,) = [each for each in self.passes if store in each.stores]
        return self._is_aligned(store) or self._may_shift(sweep)

    def _is_aligned(self, store: Store) -> bool:
        steps = [step for atom, step in store.address.terms.items() if atom is not self.vector]
        return all(hint(step) % self.lanes == 0 for step in (*steps, store.address.offset))

    def _may_shift(self, sweep: Pass) -> bool:
        """Aligning shifts the lanes, which kept values and reproducible sums cannot bear."""
        if sweep.reductions or self.kernel.is_reversed or hint(self.vector.extent) < LONG_STREAM:
            return False
        return set(self.kept).isdisjoint(reachable(sweep.needs(), lambda e: not self.varies(e)))

    def aligned_to(self, sweep: Pass) -> Store | None:
        """The store for whose sake a pass starts with part of a vector."""
        streamed = list(filter(self.can_stream, sweep.stores))
        return streamed[0] if streamed and not self._is_aligned(streamed[0]) else None

    def prefetched(self) -> list[tuple[Expr, int]]:
        """Loads, each with how far ahead to fetch it.

        Where there are later passes, which would leave memory idle, that is its next row.
        """
        direct = [(x, x.index) for x in self.kernel.loads if x.index is not None and not x.args]
        if self.row_copies > 1:  # the columns are too many streams for the processor to follow
            along = [x for x, i in direct if same(i.stride(self.vector), 1) and self.varies(x)]
            return [(load, self.blocks[self.vector]) for load in along]
        if not self.leaves_the_core:
            return []
        if len(self.passes) < 2 or not self.outer:  # a core's own prefetcher stops at each page
            size = self.processor.second_cache
            long = [x for x, i in direct if self.kernel.bytes_at(x.buffer, i) > size]
            return [
                (x, LOOK_AHEAD) for x, i in direct if x in long and same(i.stride(self.vector), 1)
            ]
        steps = [(x, i.stride(self.outer[-1])) for x, i in direct if same(i.stride(self.vector), 1)]
        return [(load, step) for load, step in steps if step is not None and not same(step, 0)]

    def looked_ahead(self) -> list[tuple[Expr, int]]:
        """Loads of looked-up rows, each with how many rows early to fetch it. No processor can guess."""
        if not self.outer or self.across:
            return []
        rows = ceil_div(LOOK_AHEAD, max(hint(self.kernel.column_count), 32))
        found = []
        for load in self.kernel.loads:
            if load.args and load.index is not None and same(load.index.stride(self.vector), 1):
                given = [index_load(value) for value in load.args]
                steps = [x and x.index and x.index.stride(self.outer[-1]) for x in given]
                is_large = hint(load.buffer.nbytes) > self.processor.second_cache
                if is_large and all(same(s, 1) for s in steps):
                    found.append((load, rows))
        return found

    def sharing(self) -> tuple[int, int, int]:
        """The number of units of work, how many a thread takes at once, and its scratch bytes."""
        kernel = self.kernel
        units = self.tasks * math.prod(ceil_div(a.extent, size) for a, size in self.blocks.items())
        each = sum(self._own_cost(sweep) + 4 * len(sweep.stores) + 2 for sweep in self.passes)
        total = hint(kernel.row_count) * hint(kernel.column_count) * (each + 3 * len(kernel.loads))
        grain = max(
            TASK_COST * hint(units) // max(total, 1),
            hint(units) // (TASKS_A_THREAD * self.threads),
            1,
        )
        scratch = self.steps_in_a_row() * self.row_copies * len(self.kept) * self.lanes * 8
        if self.owned is not None:
            return self.owned.extent, 0 if total > 2 * TASK_COST else self.owned.extent, scratch
        for store in kernel.stores:
            if store.write is Write.SCATTER:  # places may repeat, and sums must keep their order
                together = (
                    units // self.outer[0].extent if self._keeps_apart(store.address) else units
                )
                grain = together * -(-grain // hint(together))
        return units, grain, scratch

    def _keeps_apart(self, address: Index) -> bool:
        """Whether each step of the outermost loop writes to a range of its own."""
        if not self.outer:
            return False
        first = self.outer[0]
        reach = sum(s * (atom.extent - 1) for atom, s in address.terms.items() if atom is not first)
        return at_most(reach + 1, address.terms.get(first, 0))
