"""Comparing results, spelled as in `torch.testing`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .core.tensor import Tensor
from .ir import dtypes
from .ops.complex import view_as_real
from .ops.convert import tensor
from .ops.missing import missing_names

__all__ = ["assert_close"]

# PyTorch's rtol and atol. Other dtypes must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Takes tensors, arrays, numbers and None, and sequences and mappings of them."""
    if (rtol is None) != (atol is None):
        raise ValueError("pass both of rtol and atol, or neither")

    def difference(a: object, b: object) -> str | None:
        if isinstance(a, Mapping | Sequence) and not isinstance(a, str):
            if not isinstance(b, Mapping if isinstance(a, Mapping) else Sequence):
                raise TypeError(f"a {type(a).__name__} cannot be compared with {type(b).__name__}")
            a, b = (x if isinstance(x, Mapping) else dict(enumerate(x)) for x in (a, b))
            if a.keys() != b.keys():
                return f"the items are {list(a)} and {list(b)}"
            return next((f"[{k!r}] {d}" for k in a if (d := difference(a[k], b[k]))), None)
        if a is None or b is None:
            return None if a is b else "only one is None"
        are_numbers = isinstance(a, int | float) and isinstance(b, int | float)
        a, b = (x.detach() if isinstance(x, Tensor) else tensor(np.array(x)) for x in (a, b))
        for name, checked, first, second in (
            ("shapes", True, a.shape, b.shape),
            ("devices", check_device, a.device, b.device),
            ("dtypes", check_dtype and not are_numbers, a.dtype, b.dtype),
            ("strides", check_stride, a.stride(), b.stride()),
        ):
            if checked and first != second:
                return f"the {name} are {first} and {second}"
        a, b = (view_as_real(x) if x.is_complex() else x for x in (a, b))
        usual = max(_TOLERANCES.get(x.dtype, (0.0, 0.0)) for x in (a, b))
        relative, absolute = usual if rtol is None or atol is None else (rtol, atol)
        a, b = a.cpu(), b.cpu()
        close = a.double().isclose(b.double(), relative, absolute, equal_nan)
        far = ~close if relative or absolute or a.is_floating_point() else a != b
        if not far.any():
            return None
        return (
            f"{far.sum():d} of {far.numel()} elements differ by more than rtol={relative} and "
            f"atol={absolute}, by up to {(a.double() - b.double()).abs()[far].max():.6g}"
        )

    if found := difference(actual, expected):
        if msg is None:
            raise AssertionError(found)
        raise AssertionError(msg if isinstance(msg, str) else msg(found))


if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
