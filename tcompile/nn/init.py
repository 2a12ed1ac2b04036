"""Ways to initialise a parameter in place, spelled as in `torch.nn.init`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ..autograd import no_grad
from ..core.tensor import Tensor
from ..ir.dtypes import float64
from ..ops.convert import from_numpy
from ..ops.creation import eye
from ..ops.missing import missing_names
from ..ops.random import Generator, rand, randn

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", *[f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)])
_GAINS = {**dict.fromkeys(_LINEAR, 1), "sigmoid": 1, "tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


@no_grad()
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with normal draws that lie between `a` and `b`.

    It inverts the distribution function, in float64 so that no draw rounds to a bound.
    """
    low, high = (math.erf((bound - mean) / (std * 2**0.5)) for bound in (a, b))
    unit = rand(tensor.shape, generator=generator, dtype=float64, device=tensor.device)
    return tensor.copy_(((low + unit * (high - low)).erfinv() * (std * 2**0.5) + mean).clamp(a, b))


def _require(tensor: Tensor, name: str, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        raise ValueError(f"{name} is not defined for a tensor of {tensor.ndim} dimensions")


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    _require(tensor, "eye_", 2, 2)
    return tensor.copy_(eye(tensor.shape[0], tensor.shape[1], device=tensor.device))


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution's weight that passes as many channels as it can through unchanged."""
    _require(tensor, "dirac_", 3, 5)
    if tensor.shape[0] % groups:
        raise ValueError(f"{tensor.shape[0]} channels cannot make {groups} groups")
    identity = eye(tensor.shape[0] // groups, tensor.shape[1], device=tensor.device)
    tensor.zero_()[:, :, *[size // 2 for size in tensor.shape[2:]]] = identity.repeat(groups, 1)
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return (2 / (1 + (0.01 if param is None else param) ** 2)) ** 0.5
    if nonlinearity not in _GAINS:
        raise ValueError(f"no gain is known for the nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """A weight's fan-in and fan-out. Scripts call this by PyTorch's private name."""
    _require(tensor, "a fan", 2)
    area = math.prod(tensor.shape[2:])
    return tensor.shape[1] * area, tensor.shape[0] * area


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f'mode must be "fan_in" or "fan_out", not {mode!r}')
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * (2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1)) ** 0.5


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / max(_calculate_correct_fan(tensor, mode), 1) ** 0.5


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    bound = 3**0.5 * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = 3**0.5 * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    _require(tensor, "orthogonal_", 2)
    if tensor.is_meta or tensor.numel() == 0:
        return tensor
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = randn(
        max(rows, columns), min(rows, columns), generator=generator, dtype=float64, device="cpu"
    )
    q, r = np.linalg.qr(tall.numpy())
    q = q * np.sign(np.diag(r)) * gain  # these signs make all rotations equally likely
    return tensor.copy_(from_numpy(q.T if rows < columns else q).reshape(tensor.shape))


@no_grad()
def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    _require(tensor, "sparse_", 2, 2)
    order = rand(tensor.shape, generator=generator, device=tensor.device).argsort(0)
    dropped = order < math.ceil(sparsity * tensor.shape[0])
    return normal_(tensor, 0, std, generator).masked_fill_(dropped, 0)


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
