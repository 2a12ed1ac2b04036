"""The names that hand-written optimizers import from `torch.optim.optimizer`."""

from ._optimizer import Optimizer, required

__all__ = ["Optimizer", "required"]
