"""Internal. Prints kernels as Triton or C, and puts them together as a plan."""
