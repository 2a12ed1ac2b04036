"""A tensor as text, laid out as PyTorch does, so that logs and doctests carry over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd._internal import stacked_samples
from ..core.state import note_side_effect, state
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ir.layout import CPU, META
from .convert import item, values

__all__ = ["set_printoptions"]

_PROFILES: dict[str, dict[str, Any]] = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "linewidth": 80},
    "full": {"precision": 4, "threshold": float("inf"), "edgeitems": 3, "linewidth": 80},
}
_options: dict[str, Any] = _PROFILES["default"] | {"sci_mode": None}
_PREFIX = "tensor("


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """A tensor of more than `threshold` elements shows `edgeitems` at each end of each dimension."""
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"profile is one of {', '.join(_PROFILES)}; not {profile!r}")
    note_side_effect("the print options change")
    given = dict(precision=precision, threshold=threshold, edgeitems=edgeitems, linewidth=linewidth)
    _options.update(_PROFILES.get(profile or "", {}), sci_mode=sci_mode)
    _options.update({name: value for name, value in given.items() if value is not None})


def _notation(shown: np.ndarray) -> tuple[Callable[[Any], str], int]:
    """How to write each of these numbers, and the width of a column."""
    if shown.dtype.kind != "f":
        return str, max((len(str(x)) for x in shown.ravel().tolist()), default=1)
    telling = shown[np.isfinite(shown) & (shown != 0)].astype(np.float64)
    sizes, whole, scientific = abs(telling), (telling % 1 == 0).all(), _options["sci_mode"]
    if scientific is None and sizes.size:
        scientific = sizes.max() > min(1e8, 1000 * float(sizes.min())) or sizes.min() < 1e-4
    if scientific:
        spec = f".{_options['precision']}e"
    else:
        spec = "#.0f" if whole else f".{_options['precision']}f"
    return lambda x: format(x, spec), max((len(format(x, spec)) for x in telling), default=1)


def _body(array: np.ndarray) -> str:
    edge = _options["edgeitems"]
    cut = [array.size > _options["threshold"] and size > 2 * edge for size in array.shape]
    for dim in np.flatnonzero(cut):
        array = array.take([*range(edge), *range(-edge, 0)], dim)
    array = array if array.dtype.kind in "biu" else array.astype(np.float64)
    write, width = _notation(array)

    def nested(part: np.ndarray, dim: int) -> str:
        if dim == array.ndim:
            return write(part).rjust(width)
        items, is_row = [nested(each, dim + 1) for each in part], dim == array.ndim - 1
        if cut[dim]:
            items.insert(edge, " ..." if is_row and edge else "...")
        indent = len(_PREFIX) + dim
        if is_row:
            count = max(1, (_options["linewidth"] - indent) // (width + 2))
            items = [", ".join(items[at : at + count]) for at in range(0, len(items), count)]
        between = "," + "\n" * max(array.ndim - 1 - dim, 1) + " " * (indent + 1)
        return f"[{between.join(items)}]"

    return nested(array.tolist(), 0)


def text(self: Tensor) -> str:
    if self._meta.batch:
        level, size, _ = self._meta.batch[0]
        return f"BatchedTensor({stacked_samples(self.detach(), level, size)})"
    notes = [] if self.device is CPU else [f"device='{self.device}'"]
    plain_dtypes = [state.shared.dtype]
    if self.device is META or self.numel() == 0:
        body = "..." if self.device is META else "[]"
        notes += [f"size={tuple(self.shape)}"] * (self.device is META or self.ndim != 1)
    else:
        body = _body(values(self, "printing needs the values of a tensor"))
        plain_dtypes += dtypes.int64, dtypes.bool_
    if self.dtype not in plain_dtypes:
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        node = self.grad_fn
        notes.append("requires_grad=True" if node is None else f"grad_fn=<{node.name()}>")
    result = _PREFIX + body
    used = len(result) - result.rfind("\n") + 1
    for note in notes:
        fits = used + len(note) + 2 <= _options["linewidth"]
        result += f", {note}" if fits else f",\n{' ' * len(_PREFIX)}{note}"
        used = used + len(note) + 2 if fits else len(_PREFIX) + len(note)
    return result + ")"


def formatted(self: Tensor, spec: str) -> str:
    is_number = self.ndim == 0 and self.device is not META and not self._meta.batch
    return format(item(self), spec) if is_number else object.__format__(self, spec)
