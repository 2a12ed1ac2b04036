"""Applies one function to many rows of GPU tensors in a few launches, as an optimizer's step does.

Every call reads each tensor's metadata and address afresh. The last call's sorting of the rows is
used only if the metadata is the same, and its tables on the GPU only if the addresses are too.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..aot.foreach import ForeachProgram, RowType, SharedType, compile_foreach
from ..codegen.records import ADDRESSES, FIRST_PIECE, PIECE, SIZE
from ..core.dispatch import check_writable
from ..core.state import state
from ..core.storage import Storage
from ..core.tensor import INFERENCE, Tensor, make_tensor
from ..core.transfer import copy_to
from ..ir.layout import CPU, Device, Meta, make_meta
from ..machine.backends import resolve_backend
from ..runtime import devices
from ..runtime.counters import launches
from ..runtime.locks import COMPILING
from ..runtime.memory import Buffer

if TYPE_CHECKING:
    from ..runtime.cuda.device import Gpu, LoadedKernel

Column = Sequence[Tensor]
Shared = Sequence[float | Tensor]
# The address of each tensor's storage, and each one's offset.
Places = tuple[list[int | None], list[int]]
Function = Callable[[Any, list[Tensor], list[Any]], Tensor | None]

_UPLOAD_BYTES = 64 << 10  # CUDA may wait for the stream before a larger copy from pageable memory
_NUMBER = SharedType(None, False)


class ForEachResult(NamedTuple):
    """What `for_each` has computed, and the rows that it has left to the caller."""

    results: list[Tensor]  # for each type of row, what the function gave for each piece
    left: Sequence[int]  # the rows that are still to do, in their order


def can_run_together(tensors: Column) -> bool:
    """Whether `for_each` may be called, and could take some of these."""
    if state.tape is not None or state.tracer is not None:
        return False
    for x in tensors:
        if x._meta.device.type == "cuda":
            return resolve_backend("auto", x._meta.device) == "triton"
    return False


def for_each(
    function: Function,
    options: Hashable,
    columns: Sequence[Column],
    shared: Shared = (),
    anchor: Tensor | None = None,
) -> ForEachResult:
    """`function(options, row, shared)` for each row, which has a tensor from each column.

    The function reads only its arguments, and changes the row in place, element by element. Beside
    tensors of one shape, a row may have some with no dimensions. The function sees the others flat
    and in pieces, and may reduce a piece to a result. `shared` has numbers, and tensors of one element.

    Left to the caller are rows that are not on one GPU, are empty, have gaps or unlike layouts, or
    share memory. The tables are kept for as long as the `anchor` lives, such as the first parameter.
    """
    tensors = columns[0] if len(columns) == 1 else [*chain(*columns)]
    shared_tensors = [x for x in shared if type(x) is not float and isinstance(x, Tensor)]
    if not tensors or [x for x in shared_tensors if x._meta.numel != 1]:
        return ForEachResult([], range(len(columns[0])))
    cache = {} if anchor is None else _cache_for(anchor)
    key = function, options, len(columns)
    # The rows leave the cache while in use, so no other thread or error finds them half changed.
    rows, metas = cache.pop(key, None), [x._meta for x in tensors]
    if rows is None or rows.metas != metas:
        rows = _Rows(metas, len(columns))
    if rows.places != (places := _places(tensors)):
        if None in places[0]:  # a storage finds its address on first use, or raises if it has none
            for x in tensors:
                if x._meta.device.type == "cuda":
                    x._address()
            places = _places(tensors)
        rows.move_to(places)

    if shared_tensors:
        shared = [rows.apart(x) if isinstance(x, Tensor) else x for x in shared]
    results = []
    for table in rows.tables:
        own = [[column[n] for n in table.rows] for column in columns] if rows.is_mixed else columns
        if (result := table.run(function, options, own, shared)) is not None:
            results.append(result)
    done = ForEachResult(results, rows.left)
    cache[key] = rows
    return done


def filled(metas: Sequence[Meta], number: float) -> list[Tensor]:
    """New tensors that have this number in every element. Each is to be dense, and on a GPU."""
    tensors = list(map(_unfilled, metas))
    for_each(_fill, None, [tensors], [number])  # it leaves only the empty ones
    for x in tensors:
        x._storage.version = 0
    return tensors


def _unfilled(meta: Meta) -> Tensor:
    block = devices.allocate(meta.device, meta.numel * meta.dtype.itemsize)
    tensor = make_tensor(meta, Storage(block, block.address))
    tensor._flags = INFERENCE if state.inference else 0
    return tensor


def _fill(options: None, row: list[Tensor], shared: list[Any]) -> None:
    row[0].fill_(shared[0])


def _places(tensors: Column) -> Places:
    """Where each tensor lies. Two lists are quicker to make than one of addresses."""
    return [x._storage._address for x in tensors], [x._offset for x in tensors]


_cache: dict[int, dict[Hashable, _Rows]] = {}  # by the id of an anchor


def _cache_for(anchor: Tensor) -> dict[Hashable, _Rows]:
    cache = _cache.get(id(anchor))
    if cache is None:
        cache = _cache[id(anchor)] = {}
        weakref.finalize(anchor, _cache.pop, id(anchor), None)
    return cache


@functools.lru_cache(maxsize=4096)
def _classified(row: tuple[Meta, ...]) -> tuple[RowType | None, int]:
    """The row's type and size. It has no type if one index cannot serve all its tensors."""
    device, shaped = row[0].device, [meta for meta in row if meta.shape]
    layouts = {
        (meta.shape, *[stride for stride, n in zip(meta.strides, meta.shape) if n > 1])
        for meta in shaped
    }
    if device.type != "cuda" or any(meta.device is not device for meta in row) or len(layouts) > 1:
        return None, 0
    if shaped and not (shaped[0].numel and shaped[0].is_dense()):
        return None, 0
    dtypes, are_scalars = tuple(m.dtype for m in row), tuple(not m.shape for m in row)
    return RowType(device, dtypes, are_scalars), shaped[0].numel if shaped else 1


@functools.lru_cache(maxsize=4096)
def _span_bytes(meta: Meta) -> int:
    return meta.span_bytes() if meta.device.type == "cuda" else 0


class _Rows:
    """Rows sorted into tables, given column by column. It holds none of the tensors."""

    def __init__(self, metas: list[Meta], columns: int) -> None:
        self.metas, self._columns, count = metas, columns, len(metas) // columns
        self.places: Places | None = None
        by_row = zip(*[metas[start : start + count] for start in range(0, len(metas), count)])
        self._types, self._sizes = zip(*map(_classified, by_row))
        self._spans = np.array(list(map(_span_bytes, metas)), np.int64)
        self._itemsizes = np.array([meta.dtype.itemsize for meta in metas], np.int64)
        self._share_memory: list[bool] | None = None  # for each row

    def move_to(self, places: Places) -> None:
        self.places = places
        starts = np.array([address or 0 for address in places[0]], np.int64)
        if any(places[1]):
            starts += np.array(places[1], np.int64) * self._itemsizes
        overlaps = self._find_overlaps(starts, starts + self._spans)
        share_memory = overlaps.reshape(self._columns, -1).any(0).tolist()
        if share_memory != self._share_memory:
            self._sort(share_memory)
        by_row = starts.reshape(self._columns, -1).T
        for table in self.tables:
            table.move_to(by_row[table.rows] if self.is_mixed else by_row)

    def _sort(self, share_memory: list[bool]) -> None:
        self._share_memory = share_memory
        by_type: dict[RowType | None, list[int]] = defaultdict(list)
        for row, row_type in enumerate(self._types):
            by_type[None if share_memory[row] else row_type].append(row)
        self.is_mixed = len(by_type) > 1
        self.left = by_type.pop(None, [])
        self.tables = [
            _Table(row_type, rows, np.take(self._sizes, rows))
            for row_type, rows in by_type.items()
            if row_type is not None
        ]

    def _find_overlaps(self, starts: np.ndarray, ends: np.ndarray) -> Any:
        """For each tensor, whether another reaches into its memory. All GPUs share one address space."""
        order = np.argsort(starts)
        order = order[ends[order] > starts[order]]
        starts, ends, overlaps = starts[order], ends[order], np.zeros(len(starts), bool)
        reach = np.maximum.accumulate(ends)
        overlaps[order[1:]] = starts[1:] < reach[:-1]
        overlaps[order[:-1]] |= ends[:-1] > starts[1:]
        self._starts, self._reach = starts, reach
        return overlaps

    def apart(self, shared: Tensor) -> Tensor:
        """The tensor, or a copy if it lies in a row, which may change while others still read it."""
        if shared._meta.device is CPU:
            return shared
        address = shared._address()
        before = self._starts.searchsorted(address, "right")
        is_inside = before > 0 and address < self._reach[before - 1]
        return copy_to(shared, shared.device) if is_inside else shared


class _Loaded(NamedTuple):
    """A program and its table on a GPU. Each stream needs its own, to follow the upload."""

    # What it was loaded for: the GPU, the stream, and the types of the shared values.
    purpose: tuple[Gpu, int, tuple[SharedType, ...]]
    program: ForeachProgram
    table: np.ndarray  # on the host
    block: Buffer  # the table's memory on the GPU
    kernels: list[LoadedKernel]
    result: Meta | None


class _Table:
    """Rows of one type."""

    def __init__(self, row_type: RowType, rows: list[int], sizes: np.ndarray) -> None:
        self.rows, self._type, self._sizes = rows, row_type, sizes
        pieces = -(-sizes // PIECE)
        self._first_pieces, self._pieces = np.cumsum(pieces) - pieces, int(pieces.sum())
        self._loaded: _Loaded | None = None

    def move_to(self, addresses: np.ndarray) -> None:
        self._addresses, self._is_uploaded = addresses, False

    def run(
        self, function: Function, options: Hashable, columns: Sequence[Column], shared: Shared
    ) -> Tensor | None:
        """Launch the function's kernels on all the rows, after uploading the table if that is needed.

        Gives a tensor with the function's result for each piece, or None if it returns none.
        """
        gpu = devices.gpu_of(self._type.device)
        stream, loaded = gpu.current.stream, self._loaded
        types, numbers, tensors = _sorted_out(shared, gpu.device)
        purpose = gpu, stream, types
        if loaded is None or loaded.purpose != purpose or not loaded.program.fits(*numbers):
            program = _program(function, options, self._type, types, numbers)
            self._is_uploaded = False
            loaded = self._loaded = self._load(purpose, program)
        _, program, table, block, kernels, result_meta = loaded
        if not self._is_uploaded:
            self._upload(gpu, table, block)
        result = None if result_meta is None else _unfilled(result_meta)
        addresses = [x._address() for x in tensors]
        if result is not None:
            addresses.append(result._address())

        if gpu.memory.heaps.keys() != {stream}:  # or else all memory is this stream's own
            for x in chain(*columns, tensors):
                x._storage.gpu_block.use_on(stream)
        for number, times in program.written.items():
            _count_writes(columns[number], times)
        each = zip(kernels, program.launches, program.numbers_of_launches(*numbers))
        with gpu:
            for kernel, launch, given in each:
                arguments = [block.address, *[addresses[n] for n in launch.addresses], *given]
                kernel.launch(
                    stream, self._pieces if launch.by_piece else len(self.rows), arguments
                )
        launches["triton"] += len(kernels)
        return result

    def _load(
        self, purpose: tuple[Gpu, int, tuple[SharedType, ...]], program: ForeachProgram
    ) -> _Loaded:
        gpu, functions = purpose[0], [launch.function for launch in program.launches]
        gpu.build_kernels(functions)
        table = np.zeros(1 + len(self.rows) * program.width, np.int64)
        table[0], records = len(self.rows), table[1:].reshape(-1, program.width)
        records[:, FIRST_PIECE], records[:, SIZE] = self._first_pieces, self._sizes
        block = devices.allocate(gpu.device, table.nbytes)
        dtype = program.result_dtype
        result = None if dtype is None else make_meta((self._pieces,), (1,), dtype, gpu.device)
        return _Loaded(purpose, program, table, block, list(map(gpu.kernel, functions)), result)

    def _upload(self, gpu: Gpu, table: np.ndarray, block: Buffer) -> None:
        """Copy the table to the GPU, after the earlier launches that read the old one."""
        records = table[1:].reshape(len(self.rows), -1)
        records[:, ADDRESSES : ADDRESSES + len(self._type.dtypes)] = self._addresses
        for start in range(0, table.nbytes, _UPLOAD_BYTES):
            nbytes = min(_UPLOAD_BYTES, table.nbytes - start)
            gpu.start_upload(block.address + start, table.ctypes.data + start, nbytes)
        self._is_uploaded = True


def _sorted_out(
    shared: Shared, device: Device
) -> tuple[tuple[SharedType, ...], list[float], list[Tensor]]:
    """Split shared values into their types, the host's numbers, and tensors on the device."""
    types, numbers, tensors = [], [], []
    for x in shared:
        if type(x) is float or not isinstance(x, Tensor):
            types.append(_NUMBER)
            numbers.append(float(x))
        elif x._meta.device is CPU:
            types.append(SharedType(x._meta.dtype, False))
            numbers.append(float(x.item()))
        else:
            types.append(SharedType(x._meta.dtype, True))
            tensors.append(x if x._meta.device is device else copy_to(x, device))
    return tuple(types), numbers, tensors


def _count_writes(column: Column, times: int) -> None:
    """Do `count_write` for each tensor, with the common case inlined for speed."""
    for x in column:
        storage = x._storage
        if x._flags or storage.readers:
            check_writable(x)
            storage.before_write()
        (x._counter or storage).version += times


@functools.lru_cache(maxsize=256)
def _programs(*key: Hashable) -> list[ForeachProgram]:
    return []


def _program(
    function: Function,
    options: Hashable,
    row_type: RowType,
    shared_types: tuple[SharedType, ...],
    numbers: list[float],
) -> ForeachProgram:
    programs = _programs(function, options, row_type, shared_types)
    for program in programs:
        if program.fits(*numbers):
            return program
    with COMPILING:
        bound = functools.partial(function, options)
        programs.append(program := compile_foreach(bound, row_type, shared_types, numbers))
    return program
