"""Internal. Tensor, storage, views, fake tensors, the tracing context, and dispatch."""
