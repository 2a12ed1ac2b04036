"""Optimizers, spelled as in `torch.optim`. A step runs as fused kernels."""

from typing import TYPE_CHECKING

from ..ops.deferred import importable
from ..ops.missing import missing_names
from . import (
    _internal,  # noqa: F401 - loaded now, since guards notice a module's new attributes
    lr_scheduler,
    optimizer,
    swa_utils,
)
from ._adam import Adam, Adamax, AdamW, NAdam, RAdam
from ._adaptive import Adadelta, Adagrad, RMSprop
from ._lbfgs import LBFGS
from ._optimizer import Optimizer
from ._sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "lr_scheduler",
    "optimizer",
    "swa_utils",
]

for _class in (SGD, Adam, AdamW, RMSprop):
    importable(f"{__name__}.{_class.__name__.lower()}", **{_class.__name__: _class})

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
