"""The layers as functions, spelled as in `torch.nn.functional`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from ..ops.activation import *
from ..ops.attention import *
from ..ops.convolution import *
from ..ops.ctc import *
from ..ops.dropout import *
from ..ops.grouped import *
from ..ops.layers import *
from ..ops.losses import *
from ..ops.margins import *
from ..ops.missing import missing_names
from ..ops.normalization import *
from ..ops.padding import *
from ..ops.pointwise import sigmoid as sigmoid
from ..ops.pointwise import tanh as tanh
from ..ops.pooling import *
from ..ops.resample import *
from ..ops.windows import *

if not _TYPE_CHECKING:
    __getattr__ = missing_names(__name__)
