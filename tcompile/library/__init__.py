"""Operators of the user's own, as in `torch.library`. See docs/manual/kernels.md."""

from ..ops.missing import missing_names as _missing_names
from ._custom_op import (
    CustomOpDef,
    custom_op,
    register_autograd,
    register_fake,
    register_kernel,
    triton_op,
    wrap_triton,
)

__all__ = [
    "CustomOpDef",
    "custom_op",
    "register_autograd",
    "register_fake",
    "register_kernel",
    "triton_op",
    "wrap_triton",
]
__getattr__ = _missing_names(__name__)
