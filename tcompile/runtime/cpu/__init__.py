"""Builds C kernels, and runs them on a thread pool."""
