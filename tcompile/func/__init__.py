"""Transforms of functions, spelled as in `torch.func`. They nest in any order."""

from typing import TYPE_CHECKING

from ..ops.missing import missing_names
from ._derivatives import grad, grad_and_value, jvp, vjp
from ._jacobians import hessian, jacfwd, jacrev
from ._modules import functional_call, stack_module_state
from ._vmap import vmap

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
