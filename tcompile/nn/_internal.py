"""What tcompile's other packages may import from `nn`, beside its public names."""

from ._hooks import replaced_arguments
from ._module import clear_grad, wrapped_again
from ._norms import _BatchNorm
