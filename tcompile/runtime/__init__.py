"""Internal. Memory, threads, toolchains, the disk cache, and launching."""
