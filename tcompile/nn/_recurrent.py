"""Recurrent cells and layers."""

from __future__ import annotations

from typing import Any

from ..core.state import state as thread_state
from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ops import recurrent
from ..ops.arguments import DeviceLike
from ..ops.creation import empty
from ..ops.dropout import check_probability
from ..ops.shape import cat, stack
from . import functional as F
from . import init
from ._module import Module
from .parameter import Parameter
from .utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def _plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}')
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    proj_size = 0

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.bias = (
            mode,
            input_size,
            hidden_size,
            bias,
        )

    def _create(self, suffix: str, inputs: int, **options: object) -> None:
        gates = recurrent.GATES[self.mode] * self.hidden_size
        biases = [(gates,) if self.bias else None] * 2
        projection = (self.proj_size, self.hidden_size) if self.proj_size else None
        shapes = [(gates, inputs), (gates, self.proj_size or self.hidden_size), *biases, projection]
        for name, shape in zip(_WEIGHTS, shapes):
            made = None if shape is None else Parameter(empty(shape, **options))
            self.register_parameter(name + suffix, made)

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5 if self.hidden_size else 0.0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _start(self, input: Tensor, given: Any, outer: tuple[int, ...]) -> recurrent.State:
        """The first state, checked; `outer` is its shape without the features."""
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"the input must have {self.input_size} features, not {input.shape[-1]}"
            )
        sizes = [self.proj_size or self.hidden_size]
        if self.mode == "LSTM":  # the cell state
            sizes.append(self.hidden_size)
        shapes = [(*outer, size) for size in sizes]
        if given is None:
            return tuple([input.new_zeros(shape) for shape in shapes])
        state = (given,) if isinstance(given, Tensor) else tuple(given)
        if [tuple(part.shape) for part in state] != shapes:
            raise RuntimeError(
                f"the state must be {shapes}, not {[tuple(part.shape) for part in state]}"
            )
        return state

    def extra_repr(self) -> str:
        usual = {
            "proj_size": 0,
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
        }
        own = vars(self)
        said = [
            f", {name}={own[name]}" for name in usual if own.get(name, usual[name]) != usual[name]
        ]
        return f"{self.input_size}, {self.hidden_size}{''.join(said)}"


class RNNCellBase(_Recurrent):
    _mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(self._mode, input_size, hidden_size, bias)
        self._create("", input_size, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        given = (hx,) if isinstance(hx, Tensor) else hx
        if given is None:
            given = ()
        for each in (input, *given):
            if each.ndim not in (1, 2):
                raise ValueError(f"a cell takes 1 or 2 dimensions, not {each.ndim}")
        state = self._start(input, hx, input.shape[:-1])
        driven = F.linear(input, self.weight_ih, self.bias_ih)
        state = recurrent.step(self.mode, driven, state, self.weight_hh, self.bias_hh)
        return state if self.mode == "LSTM" else state[0]


class RNNCell(RNNCellBase):
    _mode = "RNN_TANH"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity, self.mode = nonlinearity, _plain_mode(nonlinearity)


class GRUCell(RNNCellBase):
    _mode = "GRU"


class LSTMCell(RNNCellBase):
    _mode = "LSTM"


class RNNBase(_Recurrent):
    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        if isinstance(dropout, bool):  # as when `bidirectional` is passed one place too early
            raise ValueError(f"dropout is a probability, not {dropout}")
        check_probability(dropout)
        if not (isinstance(bias, bool) and isinstance(batch_first, bool)):
            raise TypeError(f"bias and batch_first are bools, not {bias!r} and {batch_first!r}")
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError("input_size, hidden_size and num_layers must be positive")
        if proj_size and not (mode == "LSTM" and 0 < proj_size < hidden_size):
            raise ValueError("proj_size is for an LSTM, and must be less than its hidden_size")
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        outputs = (proj_size or hidden_size) * (1 + bidirectional)
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._create(suffix, outputs if layer else input_size, device=device, dtype=dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _weight(self, name: str) -> Tensor | None:
        if name in self._parameters:
            return self._parameters[name]
        return getattr(self, name)  # weight_norm or the like has replaced it

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [
            [weight for name in _WEIGHTS if (weight := self._weight(name + suffix)) is not None]
            for layer in range(self.num_layers)
            for suffix in self._suffixes(layer)
        ]

    def flatten_parameters(self) -> None:
        """Does nothing.

        PyTorch needs the weights in one block for cuDNN. Here any layout serves.
        """

    def _layers(
        self, rows: Tensor, batch_sizes: list[int], start: recurrent.State
    ) -> tuple[Tensor, recurrent.State]:
        ends: list[recurrent.State] = []
        for layer in range(self.num_layers):
            rows, outputs = F.dropout(rows, self.dropout, self.training and layer > 0), []
            for reverse, suffix in zip((False, True), self._suffixes(layer)):
                weights = [self._weight(name + suffix) for name in _WEIGHTS]
                state = tuple([part[len(ends)] for part in start])
                output, state = recurrent.run(self.mode, rows, batch_sizes, state, weights, reverse)
                outputs.append(output)
                ends.append(state)
            rows = cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, tuple([stack(parts) for parts in zip(*ends)])

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        count, output = self.num_layers * (1 + self.bidirectional), input
        given = (input.data if isinstance(input, PackedSequence) else input).dtype
        weight = self._weight("weight_ih_l0")
        if weight is not None and given is not weight.dtype and thread_state.autocast is None:
            raise ValueError(f"the input is {given}, and the weights are {weight.dtype}")
        if isinstance(input, PackedSequence):
            sizes = input.batch_sizes.tolist()
            state = _reordered(self._start(input.data, hx, (count, sizes[0])), input.sorted_indices)
            rows, state = self._layers(input.data, sizes, state)
            output, state = (
                PackedSequence(rows, *input[1:]),
                _reordered(state, input.unsorted_indices),
            )
        elif input.ndim == 2:
            state = tuple([part.unsqueeze(1) for part in self._start(input, hx, (count,))])
            output, state = self._layers(input, [1] * len(input), state)
            state = tuple([part.squeeze(1) for part in state])
        elif input.ndim == 3:
            steps = input.transpose(0, 1) if self.batch_first else input
            state = self._start(steps, hx, (count, steps.shape[1]))
            rows, state = self._layers(steps.flatten(0, 1), [steps.shape[1]] * len(steps), state)
            rows = rows.unflatten(0, steps.shape[:2])
            output = rows.transpose(0, 1) if self.batch_first else rows
        else:
            raise ValueError(f"{type(self).__name__} takes 2 or 3 dimensions, not {input.ndim}")
        return output, state if self.mode == "LSTM" else state[0]


def _reordered(state: recurrent.State, order: Tensor | None) -> recurrent.State:
    return state if order is None else tuple([part.index_select(1, order) for part in state])


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            _plain_mode(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs
        )
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class LSTM(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)
