"""Neural network layers, spelled as in `torch.nn`."""

from typing import TYPE_CHECKING

from ..ops.missing import missing_names
from . import _internal, attention, functional, init, modules, parallel, parameter, utils
from ._activations import *
from ._containers import *
from ._convolutions import *
from ._dropout import *
from ._layers import *
from ._lazy import *
from ._losses import *
from ._module import Module
from ._norms import *
from ._pooling import *
from ._recurrent import *
from ._shapes import *
from ._transformer import *
from .parameter import Buffer, Parameter

if not TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
