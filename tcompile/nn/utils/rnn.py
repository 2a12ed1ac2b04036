"""Batches of sequences of different lengths, spelled as in `torch.nn.utils.rnn`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.tensor import Tensor
from ...ops.convert import tensor
from ...ops.padding import pad
from ...ops.shape import stack

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class _Packed(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Packed):
    """`data` has each step's elements in turn, the longest sequence's first."""

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> PackedSequence:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        data = self.data.to(*args, **kwargs)
        orders = (None if order is None else order.to(data.device) for order in self[2:])
        return PackedSequence(data, self.batch_sizes, *orders)


def _places(present: Any, like: Tensor) -> Tensor:
    return tensor(np.flatnonzero(present), device=like.device)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    steps, order = input.transpose(0, 1) if batch_first else input, None
    sizes = np.array(
        lengths.tolist() if isinstance(lengths, Tensor) else [*map(int, lengths)], "int64"
    )
    if (
        sizes.shape != steps.shape[1:2]
        or not sizes.size
        or sizes.min() < 1
        or sizes.max() > len(steps)
    ):
        raise RuntimeError(
            f"{steps.shape[1]} lengths from 1 to {len(steps)} are needed, not {sizes.tolist()}"
        )
    if not enforce_sorted:
        ranking = np.argsort(-sizes, kind="stable")
        sizes, order = sizes[ranking], tensor(ranking, device=input.device)
        steps = steps.index_select(1, order)
    elif (sizes[1:] > sizes[:-1]).any():
        raise RuntimeError("the lengths must decrease; or pass enforce_sorted=False")
    present = np.arange(sizes[0])[:, None] < sizes
    data = steps.flatten(0, 1).index_select(0, _places(present, input))
    return PackedSequence(data, tensor(present.sum(1), device="cpu"), order)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    data, sizes = sequence.data, sequence.batch_sizes.tolist()
    if total_length is not None and total_length < len(sizes):
        raise ValueError(f"total_length must be at least {len(sizes)}, not {total_length}")
    present = (
        np.arange(sizes[0]) < np.array(sizes + [0] * ((total_length or 0) - len(sizes)))[:, None]
    )
    rows = data.new_full((present.size, *data.shape[1:]), padding_value)
    steps = rows.index_copy(0, _places(present, data), data).unflatten(0, present.shape)
    lengths = tensor(present.sum(0), device="cpu")
    if (order := sequence.unsorted_indices) is not None:
        steps, lengths = steps.index_select(1, order), lengths[order.cpu()]
    return steps.transpose(0, 1).contiguous() if batch_first else steps, lengths


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    listed = list(sequences)
    if not listed or padding_side not in ("left", "right"):
        raise RuntimeError(
            'pad_sequence needs some sequences, and a padding_side of "left" or "right"'
        )
    longest, padded = max(map(len, listed)), []
    for x in listed:
        ends = (0, longest - len(x)) if padding_side == "right" else (longest - len(x), 0)
        padded.append(pad(x, (0, 0) * (x.ndim - 1) + ends, value=padding_value))
    return stack(padded, 0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [x[:length] for x, length in zip(sequences, lengths.tolist(), strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    return pack_padded_sequence(
        pad_sequence(sequences), [*map(len, sequences)], False, enforce_sorted
    )


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
