"""Random numbers. A draw takes one key from a generator, and hashes it with each element's place.

The values are therefore the same eager and compiled, on every back end, and can be recomputed.
Keys are drawn outside operators, which must give the same result whenever they are replayed.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..autograd._internal import running_vmaps
from ..core.batching import hide
from ..core.dispatch import apply, op
from ..core.state import note_side_effect, state
from ..core.tensor import Tensor
from ..core.transfer import submit_gpu_work
from ..ir import dtypes
from ..ir import primitives as P
from ..ir.dtypes import FLOAT, INTEGER, DType
from ..ir.layout import CPU, Device, Level
from ..runtime.locks import brief_lock
from .arguments import (
    DeviceLike,
    cast,
    checked_dtype,
    checked_tensor,
    device_of,
    fitting,
    new_shape,
)
from .convert import values, wrap
from .creation import iota, laid_out_as
from .order import searchsorted

__all__ = [
    "Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed",
    "multinomial", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm", "seed", "set_rng_state",
]  # fmt: skip

_MASK = 2**64 - 1
_drawing = brief_lock()


def _scramble(bits: Any) -> Any:
    """SplitMix64's output function, of an int or of an array of uint64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


# A state is the seed and the count of keys. On the CPU it has the layout of PyTorch's Mersenne
# Twister: the seed, the words left, whether it is seeded, the next word, 624 words of 32 bits in 64
# each, and 40 bytes for normal numbers that were left over.
_SHORT_STATE, _TWISTER_HEAD = struct.Struct("<QQ"), struct.Struct("<QiiQQQ")
_TWISTER_BYTES = 5056


def _as_twister(seed: int, drawn: int) -> bytes:
    """A state that PyTorch can go on from. The count is its first two words, and decides the rest."""
    words = _scramble(np.arange(622, dtype=np.uint64) ^ _scramble(_scramble(seed) ^ drawn)) >> 32
    head = _TWISTER_HEAD.pack(seed, 1, 1, 0, drawn >> 32, drawn & 0xFFFFFFFF)
    return head + words.astype("<u8").tobytes() + bytes(40)


def _from_twister(data: bytes) -> tuple[int, int]:
    """The seed and the count. A state of PyTorch's own stands for a far-off place in our stream."""
    seed, _, is_seeded, _, high, low = _TWISTER_HEAD.unpack_from(data)
    if not is_seeded:
        raise RuntimeError("this is not a state that get_state() returned")
    drawn = (high << 32 | low) & _MASK
    if data == _as_twister(seed, drawn):
        return seed, drawn
    digest = 0
    for word in np.frombuffer(data, "<u8").tolist():
        digest = _scramble(digest ^ word)
    return seed, digest >> 8


class Generator:
    """A stream of keys: a seed, and how many have been drawn."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = device_of(device)
        self.manual_seed(67280421310721)

    def manual_seed(self, seed: int) -> Generator:
        note_side_effect("a generator is seeded")
        self._seed, self._drawn = int(seed) & _MASK, 0
        return self

    def seed(self) -> int:
        """Take a seed from the operating system."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        note_side_effect("a generator's seed is read")
        return self._seed

    def get_state(self) -> Tensor:
        return self._state_for(self.device.type)

    def _state_for(self, device_type: str) -> Tensor:
        note_side_effect("a generator's state is read")
        encode = _SHORT_STATE.pack if device_type == "cuda" else _as_twister
        return wrap(np.frombuffer(encode(self._seed, self._drawn), np.uint8).copy())

    def set_state(self, new_state: Tensor) -> Generator:
        """Takes PyTorch's states too. Each leads to its own numbers, which are not PyTorch's."""
        if checked_tensor(new_state).dtype is not dtypes.uint8:
            raise TypeError(f"a generator's state is a tensor of uint8, not of {new_state.dtype}")
        data = values(new_state, "a generator's state is set").tobytes()
        if len(data) not in (_SHORT_STATE.size, _TWISTER_BYTES):
            raise RuntimeError("this is not a state that get_state() returned")
        decode = _from_twister if len(data) == _TWISTER_BYTES else _SHORT_STATE.unpack
        self._seed, self._drawn = decode(data)
        return self

    def _put_key_back(self) -> None:
        with _drawing:
            self._drawn -= 1

    def _next_key(self) -> Tensor:
        with _drawing:
            self._drawn += 1
            count = self._drawn
        key = _scramble((_scramble(self._seed) + count * 0x9E3779B97F4A7C15) & _MASK)
        return wrap(np.array(key, np.uint64).astype(np.int64))


default_generator = Generator().manual_seed(int.from_bytes(os.urandom(8)))


def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(seed)


def initial_seed() -> int:
    return default_generator.initial_seed()


def seed() -> int:
    return default_generator.seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


@contextmanager
def fork_rng(
    devices: object = None, enabled: bool = True, device_type: str = "cuda"
) -> Iterator[None]:
    """Draws inside the block leave no trace. One generator serves all devices, so all are covered."""
    before = get_rng_state() if enabled else None
    try:
        yield
    finally:
        if before is not None:
            set_rng_state(before)


def draw_key(generator: Generator | None = None) -> Tensor:
    assert state.tracer is None, "keys are drawn outside operators"
    generator = generator or default_generator
    vmaps = running_vmaps()
    if any(randomness == "error" for _, _, randomness in vmaps):
        raise RuntimeError(
            'vmap: the function draws random numbers. Pass randomness="different" to give each '
            'sample its own, or "same" to share them.'
        )
    key = generator._next_key() if state.tape is None else state.tape.draw(generator)
    for level, size, randomness in vmaps:
        if randomness == "different":
            key = _key_for_each_sample(key, level, size)
    return key


@op
def _key_for_each_sample(key: Tensor, level: Level, size: int) -> Tensor:
    """The odd factors spread the samples' keys over all 64 bits, at each level differently."""
    return key * 0x2545F4914F6CDD1D + hide(iota((size,), CPU), level) * 0x61C8864680B583EB


def unit_uniform(key: Tensor, shape: Sequence[int], device: Device, stream: int = 0) -> Tensor:
    """Float32 multiples of 2^-24 in [0, 1). Streams of one key are independent."""
    return apply(P.Random, (key + (stream << 32) if stream else key, iota(shape, device)))


def _floating(dtype: DType | None) -> DType:
    dtype = checked_dtype(dtype, state.shared.dtype)
    if dtype.kind != FLOAT:
        raise RuntimeError(f"this distribution needs a floating-point dtype, not {dtype}")
    return dtype


def _fine_uniform(key: Tensor, shape: Sequence[int], device: Device) -> Tensor:
    high, low = (cast(unit_uniform(key, shape, device, n), dtypes.float64) for n in (0, 2))
    return high + low * 2.0**-24


@op
def _uniform(key: Tensor, shape: Sequence[int], dtype: DType, device: Device) -> Tensor:
    if dtype is dtypes.float64:
        return _fine_uniform(key, shape, device)
    unit, steps = unit_uniform(key, shape, device), 2048 if dtype is dtypes.float16 else 256
    return cast((unit * steps).floor() / steps, dtype) if dtype.is_half else unit  # never 1


@op
def _normal(key: Tensor, shape: Sequence[int], dtype: DType, device: Device) -> Tensor:
    """The Box-Muller transform."""
    radius, angle = (cast(unit_uniform(key, shape, device, n), dtype.wide) for n in (0, 1))
    return cast((-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos(), dtype)


def rand(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    return _uniform(
        draw_key(generator),
        new_shape(sizes if size is None else [size]),
        _floating(dtype),
        device_of(device),
    ).requires_grad_(requires_grad)


def randn(
    *sizes: int | Sequence[int],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    return _normal(
        draw_key(generator),
        new_shape(sizes if size is None else [size]),
        _floating(dtype),
        device_of(device),
    ).requires_grad_(requires_grad)


def _like(
    draw: Callable[..., Tensor],
    input: Tensor,
    dtype: DType | None,
    device: DeviceLike,
    requires_grad: bool = False,
    **options: object,
) -> Tensor:
    drawn = draw(input.shape, dtype=dtype or input.dtype, device=device or input.device, **options)
    return _laid_out_as(drawn, input).requires_grad_(requires_grad)


_laid_out_as = op(laid_out_as)


def rand_like(
    input: Tensor, *, dtype: DType | None = None, device: DeviceLike = None, **options: Any
) -> Tensor:
    return _like(rand, input, dtype, device, **options)


def randn_like(
    input: Tensor, *, dtype: DType | None = None, device: DeviceLike = None, **options: Any
) -> Tensor:
    return _like(randn, input, dtype, device, **options)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    low, high = operator.index(low), operator.index(high)
    if not 0 < high - low <= 2**63:
        raise RuntimeError(f"randint needs low < high, at most 2^63 apart; got {low} and {high}")
    dtype = checked_dtype(dtype, dtypes.int64)
    if dtype.kind == INTEGER:
        low, high = fitting(low, dtype), fitting(high - 1, dtype) + 1
    key, shape, device = draw_key(generator), new_shape([size]), device_of(device)
    if high - low <= 2**32:
        drawn = (_uniform(key, shape, dtypes.float64, device) * (high - low)).to(dtypes.int64)
    else:
        drawn = (
            _bits(key, shape, device) % (high - low)
            if high - low < 2**63
            else _bits(key, shape, device)
        )
    return (drawn + low).to(dtype).requires_grad_(requires_grad)


@op
def _bits(key: Tensor, shape: Sequence[int], device: Device) -> Tensor:
    """63 of them."""
    a, b, c = (cast(unit_uniform(key, shape, device, n) * 2**21, dtypes.int64) for n in range(3))
    return (a * 2**21 + b) * 2**21 + c


def randint_like(
    input: Tensor,
    low: Any = 0,
    high: Any = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    **options: Any,
) -> Tensor:
    return _like(functools.partial(randint, low, high), input, dtype, device, **options)


def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    return (
        rand(n, generator=generator, dtype=dtypes.float64, device=device)
        .argsort()
        .to(dtype or dtypes.int64)
    )


def require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


@op
def required(result: Tensor, valid: Tensor, message: str) -> Tensor:
    """A bad parameter becomes a bad index, which a kernel can report without a graph break."""
    try:
        zero = apply(P.CheckIndex, (cast(~valid, dtypes.int64),), 1, False, RuntimeError)
        submit_gpu_work()
    except RuntimeError:
        raise RuntimeError(message) from None
    return result + cast(zero, result.dtype)


def open_unit(like: Tensor, generator: Generator | None) -> Tensor:
    """Uniform draws in (0, 1), whose logarithms are finite and not zero."""
    dtype = like.dtype.wide if like.dtype.kind == FLOAT else dtypes.float32
    return rand_like(like, dtype=dtype, generator=generator).clamp(
        min=2.0**-49 if dtype is dtypes.float64 else 2.0**-25
    )


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    require(
        input.ndim in (1, 2)
        and input.dtype.kind == FLOAT
        and 0 < num_samples <= (math.inf if replacement else input.shape[-1]),
        f"multinomial cannot draw {num_samples} from weights of {input._meta}",
    )
    weights = input.detach().to(dtypes.float64)
    valid = ((weights >= 0) & weights.isfinite()).all(-1, keepdim=True) & (
        weights.sum(-1, keepdim=True) > 0
    )
    if replacement:
        edges = weights.cumsum(-1)
        unit = rand(
            *input.shape[:-1],
            num_samples,
            generator=generator,
            dtype=weights.dtype,
            device=input.device,
        )
        drawn = searchsorted(edges, unit * edges[..., -1:], right=True)
    else:  # each class races with an exponential delay, at its weight's rate; the first ones win
        scores = weights / -open_unit(weights, generator).log()
        drawn = (
            scores.argmax(-1, keepdim=True)
            if num_samples == 1
            else scores.topk(num_samples).indices
        )
    return required(
        drawn, valid, "multinomial needs finite weights that are not negative, and not all zero"
    )
