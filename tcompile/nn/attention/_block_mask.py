"""FlexAttention's masks: a function of positions, and tables of the blocks that it leaves."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor
from ...ir import dtypes
from ...ops.arguments import DeviceLike
from ...ops.each_score import positions
from ...ops.flex import Blocks, Table, listed_blocks, mask_of
from ...ops.padding import pad

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
DEFAULT_BLOCK_SIZE = 128


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    return batch.new_ones((), dtype=dtypes.bool_)


def _sliced_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    raise RuntimeError(
        "a sliced BlockMask has no mask_mod, since its positions have moved; "
        "set one that adds the offset and calls the original's"
    )


def pair(size: int | tuple[int, int]) -> tuple[int, int]:
    tall, wide = size if isinstance(size, tuple | list) else (size, size)
    if tall < 1 or wide < 1:
        raise ValueError(f"BLOCK_SIZE must be positive, not {size}")
    return tall, wide


def _as_table(blocks: Tensor) -> Table:
    blocks = blocks.to(dtypes.int32)
    order = blocks.argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).to(dtypes.int32).contiguous(), order.to(dtypes.int32).contiguous()


def _table_part(is_full: bool, by_key: bool, part: int) -> Any:
    def read(self: BlockMask) -> Tensor | None:
        table = self._tables()[is_full]
        if table is not None and by_key:
            table = _as_table(listed_blocks(*table, table[1].shape[-1]).mT)
        return None if table is None else table[part]

    return property(read)


class BlockMask:
    """A score counts if `mask_mod` is true for it, and a table lists its block.

    Make one with `create_block_mask` or `from_kv_blocks`. The first kind needs no tables, since
    they would follow from `mask_mod`: they are worked out whenever one is read.
    """

    kv_num_blocks, kv_indices = (_table_part(False, False, n) for n in range(2))
    full_kv_num_blocks, full_kv_indices = (_table_part(True, False, n) for n in range(2))
    q_num_blocks, q_indices = (_table_part(False, True, n) for n in range(2))
    full_q_num_blocks, full_q_indices = (_table_part(True, True, n) for n in range(2))

    def __init__(
        self,
        seq_lengths: tuple[int, int],
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None,
        full_kv_indices: Tensor | None,
        q_num_blocks: Tensor | None = None,
        q_indices: Tensor | None = None,
        full_q_num_blocks: Tensor | None = None,
        full_q_indices: Tensor | None = None,
        BLOCK_SIZE: int | tuple[int, int] = DEFAULT_BLOCK_SIZE,
        mask_mod: MaskMod = noop_mask,
    ) -> None:
        """The tables by key only repeat those by query, so they are not kept."""
        if kv_indices.ndim < 2:
            raise RuntimeError("a BlockMask's tables must have at least 2 dimensions")
        if (full_kv_num_blocks is None) != (full_kv_indices is None):
            raise AssertionError("give both full_kv_num_blocks and full_kv_indices, or neither")
        full = None
        if full_kv_num_blocks is not None and full_kv_indices is not None:
            full = full_kv_num_blocks, full_kv_indices
        for counts, columns in filter(None, [(kv_num_blocks, kv_indices), full]):
            if counts.shape != columns.shape[:-1]:
                raise ValueError(
                    f"counts of shape {list(counts.shape)} do not fit indices of shape "
                    f"{list(columns.shape)}"
                )
        self.seq_lengths, self.BLOCK_SIZE = seq_lengths, pair(BLOCK_SIZE)
        self._mask_mod = mask_mod
        self._device: DeviceLike = kv_indices.device
        self._batch = tuple(kv_indices.shape[:-2])
        self._given: tuple[Table, Table | None] | None = (kv_num_blocks, kv_indices), full
        self._separates_full_blocks = full is not None

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: int | tuple[int, int] = DEFAULT_BLOCK_SIZE,
        mask_mod: MaskMod | None = None,
        seq_lengths: tuple[int, int] | None = None,
        compute_q_blocks: bool = True,
    ) -> BlockMask:
        """`compute_q_blocks` only saves PyTorch some work. Here they are computed when read."""
        (tall, wide), (rows, columns) = pair(BLOCK_SIZE), (0, 0, *kv_indices.shape)[-2:]
        return cls(
            seq_lengths or (rows * tall, columns * wide),
            kv_num_blocks,
            kv_indices,
            full_kv_num_blocks,
            full_kv_indices,
            BLOCK_SIZE=BLOCK_SIZE,
            mask_mod=mask_mod or noop_mask,
        )

    @classmethod
    def _of_function(
        cls,
        mask_mod: MaskMod,
        shape: tuple[int, ...],
        device: DeviceLike,
        size: tuple[int, int],
        separate_full_blocks: bool,
    ) -> BlockMask:
        mask = cls.__new__(cls)
        mask.seq_lengths, mask.BLOCK_SIZE = (shape[2], shape[3]), size
        mask._mask_mod, mask._device, mask._batch = mask_mod, device, shape[:2]
        mask._given, mask._separates_full_blocks = None, separate_full_blocks
        return mask

    @property
    def mask_mod(self) -> MaskMod:
        return self._mask_mod

    @mask_mod.setter
    def mask_mod(self, mask_mod: MaskMod) -> None:
        self._given = self._tables()  # which stay those of the old one
        self._mask_mod = mask_mod

    def _tables(self) -> tuple[Table, Table | None]:
        """The blocks that are partly masked, and those that are not masked at all."""
        if self._given is not None:
            return self._given
        (tall, wide), (rows, columns) = self.BLOCK_SIZE, self.seq_lengths
        mask = mask_of(self._mask_mod, positions(self.shape, self._device))
        mask = mask.to(self._device).expand(self.shape)
        mask = pad(mask, (0, -columns % wide, 0, -rows % tall))
        counts = mask.unflatten(3, (-1, wide)).unflatten(2, (-1, tall)).sum((3, 5))
        if not self._separates_full_blocks:
            return _as_table(counts > 0), None
        is_full = counts == tall * wide
        return _as_table((counts > 0) & ~is_full), _as_table(is_full)

    def _blocks(self) -> Blocks | None:
        """What `mask_mod` does not tell."""
        if self._given is None:
            return None
        return [table for table in self._given if table is not None], self.BLOCK_SIZE

    def _with_tables(self, change: Callable[[Tensor], Tensor], mask_mod: MaskMod) -> BlockMask:
        partial, full = self._tables()
        parts: Any = [None if x is None else change(x) for x in (*partial, *(full or (None, None)))]
        return BlockMask(self.seq_lengths, *parts, BLOCK_SIZE=self.BLOCK_SIZE, mask_mod=mask_mod)  # type: ignore[misc]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._batch, *self.seq_lengths)

    def numel(self) -> int:
        return math.prod(self.shape)

    def sparsity(self) -> float:
        """The percentage of the scores that lie in no listed block."""
        blocks = sum(int(table[0].sum()) for table in self._tables() if table is not None)
        return 100 * (1 - blocks * math.prod(self.BLOCK_SIZE) / self.numel())

    def to_dense(self) -> Tensor:
        """For each block, 1 if it is listed."""
        partial, full = self._tables()
        width = partial[1].shape[-1]
        listed = listed_blocks(*partial, width)
        return (listed if full is None else listed | listed_blocks(*full, width)).to(dtypes.int32)

    def to(self, device: DeviceLike) -> BlockMask:
        """Tensors that `mask_mod` reads are not moved."""
        if self._given is not None:
            return self._with_tables(lambda x: x.to(device), self._mask_mod)
        return self._of_function(
            self._mask_mod, self.shape, device, self.BLOCK_SIZE, self._separates_full_blocks
        )

    def __getitem__(self, index: object) -> BlockMask:
        """Select by batch, head and row of blocks. An int keeps its dimension."""
        parts = index if isinstance(index, tuple) else (index,)
        key = tuple(slice(p, p + 1 or None) if isinstance(p, int) else p for p in parts)
        return self._with_tables(lambda x: x[key], _sliced_mask)

    def __repr__(self) -> str:
        name = getattr(self._mask_mod, "__name__", self._mask_mod)
        return f"BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}, mask_mod={name})"
