"""Finds the matmuls and the attention that NVIDIA's libraries should run, and makes them `Extern`s."""
