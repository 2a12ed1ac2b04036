"""The layers as functions, spelled as in `torch.nn.functional`."""

from ..ops.activation import *
from ..ops.convolution import *
from ..ops.layers import *
from ..ops.losses import *
from ..ops.padding import *
from ..ops.pointwise import sigmoid as sigmoid
from ..ops.pointwise import tanh as tanh
from ..ops.pooling import *
from ..ops.reduction import log_softmax as log_softmax
from ..ops.reduction import softmax as softmax
from ..ops.windows import *
