"""NVIDIA GPUs: the driver, memory, launches and NVIDIA's libraries."""
