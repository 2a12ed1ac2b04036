"""A launch of `runtime/cpu/c/convolution.c`, whose opening comment explains the words used here.

Sizes may be symbols. The boxes and blocks are chosen from their present values, and are right for
any others.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir.extern import Strided
from ...ir.graph import Node, operand_bytes, strided
from ...ir.routines import Convolution
from ...ir.sym import ceil_div, hint, same
from ...machine.chips import Chip
from ...machine.costs import Work
from ...runtime.plan import Launch
from .matmul import PARALLEL_PRODUCTS, tile_library

GIVES = ("output", "image", "weight")
FEWEST_POSITIONS, MOST_POSITIONS = 48, 1024  # in a box
USUAL_LENGTH = 32  # a symbolic size is taken to be at least this, as it may grow
WIDEST_BLOCK = 256  # channels
LINE_BYTES = 64


@dataclass(frozen=True)
class _Axis:
    """The batch, or one dimension of space. It becomes an `Axis` of `convolution.c`."""

    taps: int = 1
    dilation: int = 1
    before: int = 0
    step: int = 1
    phases: int = 1
    source_length: int = 1
    source_stride: int = 0
    target_length: int = 1
    target_stride: int = 0
    weight_stride: int = 0
    box: int = 1

    @property
    def positions(self) -> int:
        return ceil_div(self.target_length, self.phases)

    @property
    def likely_positions(self) -> int:
        count = self.positions
        return count if isinstance(count, int) else max(hint(count), USUAL_LENGTH)

    @property
    def boxes(self) -> int:
        return ceil_div(self.positions, self.box)

    @property
    def _covered(self) -> int:
        """The elements of the source from a box's first window to its last."""
        reach = ceil_div((self.taps - 1) * self.dilation, self.phases)
        return (self.box - 1) * self.step + reach + 1

    @property
    def taps_apart(self) -> bool:
        return hint(self.taps) * self.box < hint(self._covered)

    @property
    def extent(self) -> int:
        return self.taps * self.box if self.taps_apart else self._covered

    def scalars(self) -> list[int]:
        return [
            *(self.taps, self.dilation, self.before, self.step, self.phases),
            *(self.box, self.boxes, self.extent, int(self.taps_apart)),
            *(self.source_length, self.source_stride, self.target_length, self.target_stride),
            self.weight_stride,
        ]


def _axes(routine: Convolution, source: Strided, target: Strided, weight: Strided) -> list[_Axis]:
    """A launch's four axes: the batch, and three of space. Those that it lacks have size 1."""

    def along(dim: int) -> _Axis:
        return _Axis(
            source_length=source.shape[dim],
            source_stride=source.strides[dim],
            target_length=target.shape[dim],
            target_stride=target.strides[dim],
        )

    space = []
    for dim, stride in enumerate(routine.stride, 2):
        step, phases = (1, stride) if routine.gives == "image" else (stride, 1)
        axis = replace(along(dim), taps=weight.shape[dim], weight_stride=weight.strides[dim])
        before, dilation = routine.before[dim - 2], routine.dilation[dim - 2]
        space.append(replace(axis, before=before, dilation=dilation, step=step, phases=phases))
    return [along(0), *[_Axis()] * (3 - len(space)), *space]


def _evenly(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts of at most about `most`."""
    parts = ceil_div(total, max(most // multiple, 1) * multiple)
    return ceil_div(total, parts * multiple) * multiple


def _boxed(axes: list[_Axis], positions: int) -> list[_Axis]:
    """Boxes of at most so many positions. They are wide, but have a few rows to share a border."""
    boxed: list[_Axis] = []
    for axis in reversed(axes):
        has_rows = not boxed and hint(axes[-2].taps) > 1 and axis.likely_positions > positions // 2
        box = _evenly(axis.likely_positions, positions // 4 if has_rows else positions)
        boxed.insert(0, replace(axis, box=box))
        positions //= box
    return boxed


class _Problem:
    """Chooses the boxes and the blocks of channels for one convolution's launch."""

    def __init__(self, node: Node, chip: Chip) -> None:
        self.routine, shape, self.pieces = node.params
        routine, self.itemsize = self.routine, node.dtype.itemsize
        self.processor, self.threads = chip.processor, chip.units
        self.lanes = chip.processor.vector_bytes // self.itemsize
        self.is_weight = routine.gives == "weight"
        self.source, other = _operand(node.inputs[0]), _operand(node.inputs[1])
        self.target: tuple[Strided, int]
        self.weight: tuple[Strided, int]
        result = Strided.dense(shape, routine.order, node.dtype), 0
        self.target, self.weight = (other, result) if self.is_weight else (result, other)
        self.axes = _axes(routine, self.source[0], self.target[0], self.weight[0])
        self.taps = math.prod(axis.taps for axis in self.axes)
        self._count_channels()
        self._choose_blocks()
        self._choose_boxes()
        self._share_out()

    def _count_channels(self) -> None:
        weight, self.groups = self.weight[0], self.routine.groups
        outputs = weight.shape[0] // self.groups, weight.strides[0]
        inputs = weight.shape[1], weight.strides[1]
        read, made = (outputs, inputs) if self.routine.gives == "image" else (inputs, outputs)
        self.is_depthwise = self.groups > 1 and same(inputs[0], 1) and same(outputs[0], 1)
        if self.is_depthwise:  # one group, in which each column has a channel of its own
            self.groups, read, made = 1, (1, 0), (self.groups, weight.strides[0])
        self.channels, self.columns = read[0], made[0]
        self.weight_strides = outputs[0] * weight.strides[0], read[1], made[1]

    def _choose_blocks(self) -> None:
        panel, room = 2 * self.lanes, self.processor.block_bytes // self.itemsize
        self.channel_block, taps = self.channels, hint(self.taps)
        if self.is_depthwise:  # each channel that lies apart is a stream for the prefetcher
            widest = WIDEST_BLOCK if same(self.source[0].strides[1], 1) else panel
        elif self.is_weight:  # its sums stay in the cache
            widest = WIDEST_BLOCK if taps == 1 else WIDEST_BLOCK // 4
            most = room * 3 // 4 // (taps * min(widest, hint(self.columns)))
            self.channel_block = _evenly(hint(self.channels), min(most, WIDEST_BLOCK))
        else:  # each box reads the weights once, so they may come from the last cache
            widest = min(4 * room // (taps * hint(self.channels)), WIDEST_BLOCK)
        self._cut_columns(widest)

    def _cut_columns(self, widest: int) -> None:
        columns = hint(self.columns)
        multiple = self.lanes * (1 if columns <= widest else 2)
        self.column_block = _evenly(columns, max(widest, multiple), multiple)

    def _choose_boxes(self) -> None:
        positions = MOST_POSITIONS
        if self.is_weight:  # each piece needs a box
            positions = min(positions, hint(self._positions()) // self.pieces)
        self._cut_boxes(positions)
        room = self.processor.block_bytes // (2 if self.is_depthwise or self.is_weight else 1)
        while hint(sum(self._buffers()[:2])) > room and self._in_a_box() > 2 * FEWEST_POSITIONS:
            self._cut_boxes(self._in_a_box() * 3 // 4)

    def _cut_boxes(self, positions: int) -> None:
        self.axes = _boxed(self.axes, positions)

    def _share_out(self) -> None:
        """Make the units smaller, until the threads' shares are nearly equal. No sum changes its
        order.
        """
        while self.threads > 1 and hint(self.units()) % self.threads:
            if hint(self.units()) >= 8 * self.threads:
                return
            if not self.is_weight and self._in_a_box() > 2 * FEWEST_POSITIONS:
                self._cut_boxes(self._in_a_box() * 3 // 4)
            elif self.is_weight and self.channel_block > max(self.column_block, 8):
                self.channel_block = ceil_div(self.channel_block, 2)
            elif self.column_block > 2 * self.lanes:
                self._cut_columns(self.column_block // 2)
            elif self.is_weight and self.channel_block > 8:
                self.channel_block = ceil_div(self.channel_block, 2)
            elif not self.is_weight and self._busy_share() < 3 / 4 and self._can_shrink_boxes():
                self._cut_boxes(self._in_a_box() * 3 // 4)  # small boxes are slow, so this is last
            else:
                return

    def _busy_share(self) -> float:
        """The share of the threads' time that is spent working, if all units take equally long."""
        units = hint(self.units())
        return units / (ceil_div(units, self.threads) * self.threads)

    def _can_shrink_boxes(self) -> bool:
        smaller = _boxed(self.axes, self._in_a_box() * 3 // 4)
        return math.prod(axis.box for axis in smaller) >= FEWEST_POSITIONS

    def _positions(self) -> int:
        return math.prod(axis.positions for axis in self.axes)

    def _in_a_box(self) -> int:
        return math.prod(axis.box for axis in self.axes)

    def units(self) -> int:
        blocks = self.groups * ceil_div(self.columns, self.column_block)
        if self.is_weight:
            return blocks * ceil_div(self.channels, self.channel_block) * self.pieces
        return blocks * math.prod(axis.boxes for axis in self.axes)

    def _pitch(self, count: int) -> int:
        """The distance between positions that each hold this many elements.

        Positions that are a large power of two apart would fall into a few sets of the cache.
        """
        is_round = hint(count) * self.itemsize % (4 * LINE_BYTES) == 0
        return count + LINE_BYTES // self.itemsize if is_round else count

    def _pitches(self) -> tuple[int, int]:
        """The distances between positions in the band, and in the stage."""
        in_band = self.column_block if self.is_depthwise else self.channel_block
        return self._pitch(in_band), self._pitch(self.column_block)

    def _buffers(self) -> list[int]:
        """The bytes of the band, the stage, the weights and the tables."""
        band_pitch, stage_pitch = self._pitches()
        phases = math.prod(x.phases for x in self.axes)
        window = self.taps * self.channel_block
        panels = ceil_div(self.column_block, 2 * self.lanes) * 2 * self.lanes
        elements = [
            math.prod(axis.extent for axis in self.axes) * band_pitch,
            self._in_a_box() * phases * stage_pitch,
            window * (stage_pitch if self.is_weight else panels),
        ]
        offsets = 2 * (self._in_a_box() + self.taps + window) + phases
        sizes = [ceil_div(n * self.itemsize, LINE_BYTES) * LINE_BYTES for n in elements]
        return [*sizes, 8 * offsets]

    def scalars(self) -> tuple[int, list[int]]:
        """The bytes of scratch memory, and the fields of C's `Problem`."""
        sizes = self._buffers()
        (source, source_start), (target, target_start) = self.source, self.target
        fields = [
            *(GIVES.index(self.routine.gives), self.groups),
            *(self.channels, self.channel_block, self.columns, self.column_block),
            *(self.pieces, math.prod(self.weight[0].shape), *self._pitches()),
            *(source_start, source.strides[1], target_start, target.strides[1]),
            *(self.weight[1], *self.weight_strides),
            *(sum(sizes[:count]) for count in range(len(sizes))),
        ]
        return sum(sizes), fields + [number for axis in self.axes for number in axis.scalars()]


def _operand(x: Node) -> tuple[Strided, int]:
    """An operand's layout, and the element of its buffer at which it starts."""
    layout = strided(x)
    assert layout is not None
    return Strided(x.shape, layout[0], x.dtype), layout[1]


def generate(node: Node, chip: Chip) -> Launch:
    problem = _Problem(node, chip)
    routine, shape, _ = node.params
    flops = routine.flops([x.shape for x in node.inputs], [shape])
    units, (scratch, fields) = problem.units(), problem.scalars()
    grain = units if isinstance(flops, int) and flops < 2 * PARALLEL_PRODUCTS else 0
    flag = f"-DDEPTHWISE={int(problem.is_depthwise)}"
    code = tile_library("convolution.c", node.dtype, chip.processor, flag)
    work = Work(operand_bytes(node), hint(node.nbytes), hint(flops), node.dtype)
    return Launch(routine.name, "library", code, (units, grain, scratch, *fields), work)
