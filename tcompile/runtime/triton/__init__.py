"""Builds Triton kernels for a chip, or interprets them on the CPU."""
