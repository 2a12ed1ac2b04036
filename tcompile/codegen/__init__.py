"""Internal. Turns a graph into fusion groups, their Triton or C source, and a launch plan."""
