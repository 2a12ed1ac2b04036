"""Automatic differentiation, spelled as in `torch.autograd`."""

from . import (
    _forward,  # noqa: F401 - installs forward mode
    _internal,  # noqa: F401 - loaded now, since guards notice a module's new attributes
    _rules,  # noqa: F401 - registers the primitives' derivatives
    forward_ad,
    function,
    functional,
    graph,
)
from ._api import Variable, backward, grad
from ._modes import (
    detect_anomaly,
    enable_grad,
    inference_mode,
    no_grad,
    set_detect_anomaly,
    set_grad_enabled,
)
from ._split import split_backward
from .function import Function
from .gradcheck import gradcheck, gradgradcheck

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "function",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "graph",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
    "split_backward",
]
