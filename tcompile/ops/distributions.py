"""Distributions beyond the uniform and the normal, and filling a tensor from any of them."""

from __future__ import annotations

import math

from ..core.dispatch import op
from ..core.tensor import Operand, Tensor
from ..ir import dtypes
from ..ir.dtypes import FLOAT
from ..ir.layout import broadcast_shapes
from .arguments import cast, widened
from .creation import iota
from .limits import finfo
from .pointwise import where
from .random import Generator, open_unit, rand, rand_like, randint, randn, require, required
from .special import lgamma

__all__ = ["bernoulli", "normal", "poisson"]


def _flat_in(drawn: Tensor, *parameters: Operand) -> Tensor:
    """The draw, with a history that gives its parameters a gradient of zero, as in PyTorch."""
    for x in parameters:
        if isinstance(x, Tensor) and x.requires_grad:
            drawn = drawn + x.masked_fill(x.new_ones((), dtype=dtypes.bool_), 0).to(drawn.dtype)
    return drawn


def _trials(like: Tensor, p: Operand, generator: Generator | None) -> Tensor:
    message = "a probability must be from 0 to 1"
    if not isinstance(p, Tensor):
        require(0 <= p <= 1, f"{message}, not {p}")
        return (open_unit(like, generator) < p).to(like.dtype)
    return required((open_unit(like, generator) < p).to(like.dtype), (p >= 0) & (p <= 1), message)


def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    return _flat_in(_trials(input, input if p is None else p, generator).contiguous(), input)


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: object = None,
    *,
    generator: Generator | None = None,
    **options: object,
) -> Tensor:
    parameters = mean, std
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in parameters)
    tensors, message = [x for x in (mean, std) if isinstance(x, Tensor)], "std cannot be negative"
    if (size is None and not tensors) or (size is not None and any(x.ndim for x in tensors)):
        raise TypeError("normal takes a size with two numbers, and none with a tensor")
    if size is None:
        size = broadcast_shapes(*[x.shape for x in tensors])
        options = {"dtype": tensors[0].dtype, "device": tensors[0].device} | options
    trained = bool(options.pop("requires_grad", False))
    result = randn(size, generator=generator, **options) * std + mean  # type: ignore[arg-type]
    if isinstance(std, Tensor):
        result = required(result, std >= 0, message)
    else:
        require(std >= 0, f"{message}; got {std}")
    return _flat_in(result.requires_grad_(trained), *parameters)


_SMALL_RATE, _TERMS, _ATTEMPTS = 10, 40, 12


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw Poisson counts with these rates.

    No loop depends on values: it sums masses for small rates, and uses rejection for the rest.
    """
    draws = rand(
        2, *input.shape, _ATTEMPTS, generator=generator, dtype=dtypes.float64, device=input.device
    )
    counts = required(_poisson(input.detach(), draws), input >= 0, "a rate cannot be negative")
    return counts.contiguous()


@op
def _poisson(input: Tensor, draws: Tensor) -> Tensor:
    rate = cast(widened(input, "poisson"), dtypes.float64).unsqueeze(-1)

    def log_mass(count: Tensor) -> Tensor:
        return count.xlogy(rate) - rate - lgamma(count + 1)

    masses = log_mass(cast(iota((_TERMS,), input.device), rate.dtype)).exp()
    small = (masses.cumsum(-1) <= draws[0, ..., :1]).sum(-1, keepdim=True)
    # Hörmann's transformed rejection. Should every attempt fail, the count is the rate.
    u, v = draws[0] - 0.5, draws[1]
    margin, b = 0.5 - u.abs(), 0.931 + 2.53 * rate.sqrt()
    a = 0.02483 * b - 0.059
    count = ((2 * a / margin + b) * u + rate + 0.43).floor()
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
    accepted = (count >= 0) & (height.log() <= log_mass(count))
    large = count.where(accepted, rate.round()).gather(-1, accepted.long().argmax(-1, keepdim=True))
    return cast(where(rate < _SMALL_RATE, small, large).squeeze(-1), input.dtype)


# In place


def _floats(x: Tensor, name: str) -> Tensor:
    require(x.dtype.kind == FLOAT, f"{name} needs a floating-point tensor, not {x.dtype}")
    return x


def uniform_(
    self: Tensor,
    a: float = 0.0,
    b: float = 1.0,
    *,
    generator: Generator | None = None,
    **ends: float,
) -> Tensor:
    """The ends may also be named `from` and `to`."""
    a, b = ends.pop("from", a), ends.pop("to", b)
    if ends:
        raise TypeError(f"uniform_ takes no argument {next(iter(ends))!r}")
    require(a <= b, f"uniform_ cannot draw from {a} to {b}")
    return self.copy_(rand_like(self, generator=generator) * (b - a) + a)


def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return self.copy_(
        normal(
            mean, std, self.shape, generator=generator, dtype=self.dtype.wide, device=self.device
        )
    )


def log_normal_(
    self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    require(std > 0, f"std must be positive, not {std}")
    return normal_(self, mean, std, generator=generator).exp_()


def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    return self.copy_(_trials(self, p, generator))


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    require(lambd > 0, f"lambd must be positive, not {lambd}")
    return self.copy_(open_unit(_floats(self, "exponential_"), generator).log() / -lambd)


def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    require(0 < p < 1, f"p must be between 0 and 1, not {p}")
    return self.copy_((open_unit(self, generator).log() / math.log1p(-p)).ceil())


def cauchy_(
    self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    require(sigma > 0, f"sigma must be positive, not {sigma}")
    return self.copy_(
        median + sigma * (math.pi * (open_unit(_floats(self, "cauchy_"), generator) - 0.5)).tan()
    )


def random_(
    self: Tensor,
    start: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with random integers. With no end, they go as far as the dtype has no gaps."""
    dtype = self.dtype
    top = (
        int(2 / finfo(dtype).eps)
        if dtype.kind == FLOAT
        else int(dtypes.extreme(dtype, highest=True))
    )
    if to is None:
        start, to = 0, top + 1 if start is None else start
    require(dtype.kind == FLOAT or to <= top + 1, f"{dtype} cannot hold numbers up to {to - 1}")
    return self.copy_(randint(start or 0, to, self.shape, generator=generator, device=self.device))
