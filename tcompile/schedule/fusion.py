"""The fusion scheduler: puts roots into groups that share their loops, and the groups in order.

Each root is lowered alone, to see where it reads. It then joins the groups of its producers, and
of roots that read the same memory in the same order. Only such neighbours are tried, and only
nearby ones, so the time stays near linear.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ..ir import primitives as P
from ..ir.checks import checks_among
from ..ir.graph import Node, ancestors
from ..ir.sym import divide, fits_a_tile, hint, same, source
from ..machine.options import CompileOptions
from ..passes.primitives import MATMULS, Realize
from .index import Axis, Index
from .kernel import Kernel
from .lower import lower
from .outline import OutlineCache, outline
from .places import choose_places
from .roots import Role, Root, Writes, choose_realized, overwrite, roots_of, scan_of

MAX_EXPRS = 320
MAX_BUFFERS = 32
MANY_PIECES = 32  # of a cat
MAX_DISTANCE = 128  # in launches; fusing across more keeps too much memory alive

Pattern = tuple[Hashable, ...]  # a buffer, and the order in which loops touch its elements
_ALONE = (Role.TEMPLATE, Role.SCATTER)
_IN_REGISTERS = (Role.DEFINE, Role.REDUCE, Role.SCAN)  # readers in their kernel need no load


@dataclass(eq=False)
class Group:
    """Roots that share one kernel.

    Its loops run over `count` points. If those are in rows of `columns`, it may also have roots with
    one point for each row.
    """

    roots: list[Root]
    count: int
    columns: Any  # a size, or None if it has no rows
    strides: list[int]  # between the points of each of its loops
    exprs: int  # how many scalar operations its kernel has
    place: int = 0  # in `Scheduler.groups`


def _runs(kernel: Kernel, index: Index) -> list[tuple[int, int]]:
    """The extent and stride of each loop, innermost first, with loops that run on merged."""
    runs: list[tuple[int, int]] = []
    for axis in reversed(kernel.loops):
        stride = index.terms.get(axis, 0)
        if runs and same(stride, runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * axis.extent, runs[-1][1]
        elif not same(axis.extent, 1):
            runs.append((axis.extent, stride))
    return runs


def _pattern(kernel: Kernel, buffer: Node, index: Index) -> Pattern:
    """A key that is equal for accesses which touch the same element at each step of their loops."""
    if not all(isinstance(atom, Axis) for atom in index.terms):
        return (buffer, object())
    return buffer, source(index.offset), source(_runs(kernel, index))


def _in_step(kernel: Kernel, buffer: Node, index: Index) -> bool:
    """Whether the loops read the whole buffer once, in order, perhaps dwelling on each element."""
    if not same(index.offset, 0) or not all(isinstance(atom, Axis) for atom in index.terms):
        return False
    runs = _runs(kernel, index)
    if runs and same(runs[0][1], 0):
        runs = runs[1:]
    return source(runs) == source([] if same(buffer.numel, 1) else [(buffer.numel, 1)])


def _sweep_alike(*groups: Group) -> bool:
    """Whether their rows are the same, and all their scans run the same way."""
    scans = [root for group in groups for root in group.roots if root.role is Role.SCAN]
    gaps = [scan_of(group.roots)[0] for group in groups]
    return same(*gaps) and len({scan_of([root])[1] for root in scans}) == 1


def _drags_too_much(ahead: list[Group], merged: Group) -> bool:
    """Whether a merge would make far larger kernels run early, so that their results pile up."""
    most = max((hint(group.count) for group in ahead), default=0)
    return most > 256 * max(hint(merged.count), 4096)


class Scheduler:
    """The fusion groups of one graph. `groups` has them in the order in which they can run."""

    def __init__(
        self,
        outputs: list[Node],
        writes: Writes,
        options: CompileOptions,
        orders: dict[Node, tuple[int, ...]] | None = None,
        repeated: Collection[Node] = (),
        updated: Collection[Node] = (),
    ) -> None:
        """Some pointwise values may be given `orders` for their loops, or be `repeated` by each user.

        The scatters in `updated` will be given the memory of their bases, which are inputs.
        """
        self.options, self.orders, self._updated = options, orders or {}, updated
        parts = [part for each in writes.values() for part, _ in each]
        # No input is changed before every index is checked, so a failed call can be done again.
        self.checks = checks_among(outputs) if writes else []
        nodes = list(dict.fromkeys(ancestors(self.checks) + ancestors([*outputs, *parts])))
        self.kept = kept = {*outputs, *(v.viewed() for v in parts)}
        bases = {scatter.inputs[0] for scatter in updated}
        self._gathers = [x for x in nodes if x.op is P.Gather and x.inputs[0] in bases]
        kept.update(self._gathers)
        writes = {base: each for base, each in writes.items() if base not in bases}
        self.realized = choose_realized(nodes, kept, options).difference(repeated)
        self.places = choose_places(nodes, kept, options)
        self.groups: list[Group] = []
        self.group_of: dict[Root, Group] = {}
        self._writers: dict[Node, list[Root]] = defaultdict(list)
        self._patterns: dict[Root, dict[Pattern, int]] = {}  # with the elements that each touches
        self._overwritten: dict[Root, Pattern] = {}
        self._reordered: dict[Node, Pattern] = {}  # how each value in `orders` is stored
        self._first_reader: dict[tuple[Node, int], Root] = {}
        self._finisher: dict[Root, Root] = {}
        self._readers: dict[Pattern, list[Root]] = defaultdict(list)
        self._kernels = OutlineCache[Kernel]()

        roots = [r for node in nodes if node in self.realized for r in roots_of(node, self.places)]
        roots = [r for r in roots if r.role is not Role.FILL or r.buffer not in updated]
        for root in roots:
            root.order = self.orders.get(root.buffer, root.order)
        alone = [self._examine(root) for root in roots]
        after = self._overwrites(roots, writes)
        for number, group in enumerate(alone):
            for each in [group, *after[number]]:
                self._add(each)

    def _examine(self, root: Root) -> Group:
        """Lower the root alone, note what it reads and must wait for, and make it a group of one."""
        group = Group([root], root.count, root.columns, [], 0)
        self._patterns[root] = {}
        if root.role is Role.TEMPLATE:
            reads = [(x.viewed(), False) for x in root.value.inputs]
        else:
            kernel, own = self._kernels.get(
                outline([root], self.realized, self.places),
                lambda: lower(
                    [root], root.count, root.columns, self.realized, self.places, [root.buffer]
                ),
            )
            *loads, store = [(own[buffer], index) for buffer, index in kernel.accesses()]
            reads = [(buffer, self._meets_writer(kernel, buffer, index)) for buffer, index in loads]
            axes = kernel.loops
            for buffer, index in loads:
                touched = math.prod(hint(a.extent) for a in axes if a.axes & index.axes)
                self._patterns[root][_pattern(kernel, buffer, index)] = touched
            if root.buffer in self.orders:
                self._reordered[root.buffer] = _pattern(kernel, *store)
            if root.role is Role.OVERWRITE:
                self._overwritten[root] = _pattern(kernel, *store)
            group.strides = [math.prod(a.extent for a in axes[i:]) for i in range(1, len(axes))]
            group.exprs = sum(not expr.converts_half() for expr in kernel.exprs)
        leaders = []
        for buffer, in_step in reads:
            root.reads.add(buffer)
            pieces = len(self._writers[buffer])
            if pieces > MANY_PIECES and root.role is not Role.OVERWRITE:
                # Waiting for its first reader is waiting for all its pieces, and is one need.
                leader = self._first_reader.setdefault((buffer, pieces), root)
                if leader is not root:
                    leaders.append(leader)
                    continue
            for writer in self._writers[buffer]:
                apart = buffer.op is Realize and buffer.tag is not None
                fuses = in_step and writer.role in _IN_REGISTERS and not apart
                root.needs[writer] = fuses and root.needs.get(writer, True)
        out_of_step = {buffer for buffer, in_step in reads if not in_step}
        root.products = [
            r for r in root.needs if r.buffer.op in MATMULS and r.buffer not in out_of_step
        ]
        root.needs |= {leader: False for leader in leaders if leader not in root.needs}
        if root.role is Role.SCATTER and root.buffer in self._updated:
            earlier = [x for x in self._gathers if x.inputs[0] is root.buffer.inputs[0]]
            root.needs.update((r, False) for x in self.checks + earlier for r in self._writers[x])
        elif root.role is Role.SCATTER:
            root.needs[self._writers[root.buffer][0]] = False
        if root.role is not Role.OVERWRITE:
            self._writers[root.buffer].append(root)
        return group

    def _meets_writer(self, kernel: Kernel, buffer: Node, index: Index) -> bool:
        """Whether the load takes the elements in the order in which they are computed."""
        if buffer in self._reordered:
            return _pattern(kernel, buffer, index) == self._reordered[buffer]
        return _in_step(kernel, buffer, index)

    def accesses(self, group: Group, buffer: Node) -> int:
        """At how many places each of the group's points reads the buffer."""
        return len({p for root in group.roots for p in self._patterns[root] if p[0] is buffer})

    def _overwrites(self, roots: list[Root], writes: Writes) -> dict[int, list[Group]]:
        """The groups that overwrite inputs, by the number of the root that each must follow.

        An input is overwritten after its last reader, or with readers of the same elements.
        """
        after: dict[int, list[Group]] = defaultdict(list)
        if not writes:
            return after
        numbers = {root: number for number, root in enumerate(roots)}
        readers = defaultdict(list)
        for root in roots:
            for buffer in root.reads:
                readers[buffer].append(root)
        parts = [(destination, *part) for destination, each in writes.items() for part in each]
        for destination, value, offset in parts:
            if same(value.numel, 0):
                continue
            root = overwrite(destination, value, offset)
            group = self._examine(root)
            for reader in readers[destination]:
                patterns = {p for p in self._patterns[reader] if p[0] is destination}
                is_in_step = patterns == {self._overwritten[root]}
                root.needs[reader] = is_in_step and root.needs.get(reader, True)
            root.needs.update((r, False) for check in self.checks for r in self._writers[check])
            after[max(numbers[r] for r in root.needs)].append(group)
        return after

    def _add(self, group: Group) -> None:
        """Put a group of one root last, and merge it with whichever of its neighbours it can."""
        (root,) = group.roots
        if root.role is Role.TEMPLATE and root.value.op is P.Result:
            self.group_of[root] = self.group_of[next(iter(root.needs))]
            self.group_of[root].roots.append(root)
            return
        group.place = len(self.groups)
        self.groups.append(group)
        self.group_of[root] = group
        if root.role in _ALONE:
            return
        neighbours = sorted((r for r in root.needs if root.needs[r]), key=lambda r: -hint(r.count))
        for pattern, touched in self._patterns[root].items():
            if touched == hint(root.count):
                neighbours += reversed(self._readers[pattern][-3:])
                self._readers[pattern].append(root)
        for writer in root.needs:  # the small kernels that finish one kernel's column reductions
            if writer.role is Role.PARTIAL:
                neighbours += [
                    self._finisher[r] for r in self.group_of[writer].roots if r in self._finisher
                ]
                self._finisher[writer] = root
        for other in neighbours:
            first, second = sorted(
                (self.group_of[other], self.group_of[root]), key=lambda g: g.place
            )
            if first is not second and second.place - first.place <= MAX_DISTANCE:
                self.merge_if_possible(first, second, self._merged(first, second))

    def revisit(self, roots: list[Root]) -> Iterator[Root]:
        """Give each root in turn, while the groups after its own are set aside.

        A merge then has few groups to number again. `roots` must be all there are.
        """
        later, self.groups = dict.fromkeys(self.groups), []
        following = iter(list(later))
        for root in roots:
            while self.group_of[root] in later:
                group = next(following)
                del later[group]
                group.place = len(self.groups)
                self.groups.append(group)
            yield root

    def merge_if_possible(self, first: Group, second: Group, merged: Group | None) -> None:
        """Replace two groups by `merged`, if those between them can go before it or after it."""
        if merged is None:
            return
        earlier = self._needed_between(first, second)
        if earlier is None:
            return
        between = self.groups[first.place + 1 : second.place]
        before = [group for group in between if group in earlier]
        after = [group for group in between if group not in earlier]
        if after and _drags_too_much(before, merged):
            return
        self.groups[first.place : second.place + 1] = [*before, merged, *after]
        for place in range(first.place, len(self.groups)):
            self.groups[place].place = place
        self.group_of.update(dict.fromkeys(merged.roots, merged))

    def _merged(self, first: Group, second: Group) -> Group | None:
        """The two as one group, or None if they cannot share their loops."""
        roots = first.roots + second.roots
        if any(root.role in _ALONE for root in roots) or first.exprs + second.exprs > MAX_EXPRS:
            return None
        for root in second.roots:
            if not all(fuses for r, fuses in root.needs.items() if self.group_of[r] is first):
                return None
        if len({b for root in roots for b in (root.buffer, *root.reads)}) > MAX_BUFFERS:
            return None
        main, other = (second, first) if first.columns is None else (first, second)
        roles = {root.role for root in roots}
        has_no_rows = other.columns is None
        if same(main.count, other.count) and (has_no_rows or same(main.columns, other.columns)):
            scale = 1
        elif has_no_rows and Role.REDUCE in roles and same(other.count * main.columns, main.count):
            scale = main.columns  # `other` has one point for each row
        else:
            return None
        if Role.SCAN in roles and other.columns is not None and not _sweep_alike(first, second):
            return None
        is_mixed = Role.PARTIAL in roles and not roles.isdisjoint((Role.REDUCE, Role.SCAN))
        if is_mixed and not fits_a_tile(main.columns, self.options.traits.widest_mixed):
            return None
        partials = [root.buffer for root in roots if root.role is Role.PARTIAL]
        if len({source((x.chunk_rows, x.period)) for x in partials}) > 1:
            return None
        # Loops that cannot be split into common ones would need a division for each element.
        strides = sorted(main.strides + [s * scale for s in other.strides], key=hint)
        if any(divide(b, a) is None for a, b in itertools.pairwise(strides)):
            return None
        distinct = list({source(stride): stride for stride in strides}.values())
        return Group(roots, main.count, main.columns, distinct, first.exprs + second.exprs)

    def _needed_between(self, first: Group, second: Group) -> set[Group] | None:
        """The groups between these that `second` waits for. None if one of them waits for `first`."""
        found: set[Group] = set()
        stack = [second]
        while stack:
            group = stack.pop()
            for needed in {self.group_of[r] for root in group.roots for r in root.needs}:
                if needed is first and group is not second:
                    return None
                if first.place < needed.place < second.place and needed not in found:
                    found.add(needed)
                    stack.append(needed)
        return found
