"""Internal. The joint graph, the partitioner, and the autograd node of a compiled call."""
