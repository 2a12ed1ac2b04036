"""Internal. PyTorch's operators, composed from primitives; and Tensor's methods."""
