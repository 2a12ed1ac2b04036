"""Internal. Groups a graph's nodes into kernels, orders those, and gives their buffers memory."""
