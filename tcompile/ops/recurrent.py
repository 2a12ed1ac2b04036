"""Recurrent cells, and a run of one along a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.dispatch import op
from ..core.tensor import Tensor
from .layers import linear
from .shape import cat

State = tuple[Tensor, ...]  # the hidden state, and an LSTM's cell state
GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


@op
def step(
    mode: str,
    driven: Tensor,
    state: State,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None = None,
) -> State:
    """The next state. `driven` is the input's part of the gates."""
    fed_back = linear(state[0], weight, bias)
    if mode == "GRU":
        (reset, update, new), (reset_h, update_h, new_h) = (
            driven.chunk(3, -1),
            fed_back.chunk(3, -1),
        )
        candidate = (new + (reset + reset_h).sigmoid() * new_h).tanh()
        return ((state[0] - candidate) * (update + update_h).sigmoid() + candidate,)
    gates = driven + fed_back
    if mode != "LSTM":
        return (gates.tanh() if mode == "RNN_TANH" else gates.relu(),)
    admit, keep, candidate, show = gates.chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    hidden = show.sigmoid() * cell.tanh()
    return hidden if projection is None else linear(hidden, projection), cell


@op
def run(
    mode: str,
    rows: Tensor,
    batch_sizes: Sequence[int],
    state: State,
    weights: Sequence[Any],
    reverse: bool,
) -> tuple[Tensor, State]:
    """One layer in one direction. `rows` has each step's batch in turn, and batches only shrink."""
    weight_ih, weight_hh, bias_ih, bias_hh, projection = weights
    steps, outputs = linear(rows, weight_ih, bias_ih).split(list(batch_sizes)), []
    for driven in steps[::-1] if reverse else steps:
        count = driven.shape[0]
        if count == state[0].shape[0]:
            state = active = step(mode, driven, state, weight_hh, bias_hh, projection)
        else:  # the shorter sequences wait
            active = step(
                mode, driven, tuple([s[:count] for s in state]), weight_hh, bias_hh, projection
            )
            state = tuple([cat([new, old[count:]]) for new, old in zip(active, state)])
        outputs.append(active[0])
    return cat(outputs[::-1] if reverse else outputs), state
