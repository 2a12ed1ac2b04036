"""What tcompile's other packages may import from `optim`, beside its public names."""

from ._fused import can_step_unless, step_unless
