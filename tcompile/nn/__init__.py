"""Neural network layers, spelled as in `torch.nn`."""

from . import functional, init, utils
from ._activations import *
from ._containers import *
from ._convolutions import *
from ._layers import *
from ._losses import *
from ._module import Module
from ._norms import *
from ._pooling import *
from .parameter import Buffer, Parameter
