"""Prints kernels as vectorised, threaded C."""
