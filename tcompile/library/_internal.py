"""What tcompile's other packages may import from `library`, beside its public names."""

from ._arguments import Constant, put_together, take_apart
from ._kernels import launch
from ._lists import filled, gradients_of, outline_of, tensors_of, with_tensors
from ._operator_call import OperatorCall, UnlikeItsFake
