"""Schedules for the learning rate, spelled as in `torch.optim.lr_scheduler`.

A scheduler's state dict is its attributes. They have PyTorch's names, so checkpoints go both ways.
"""

from typing import TYPE_CHECKING

from ..ops.missing import missing_names
from ._cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from ._decays import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    ReduceLROnPlateau,
    StepLR,
)
from ._scheduler import ChainedScheduler, LRScheduler, SequentialLR

_LRScheduler = LRScheduler  # the older name, which many scripts subclass

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
