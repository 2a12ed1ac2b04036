"""tcompile's version. `cuda` is the newest CUDA that the driver runs, or None without a GPU."""

__version__ = "0.1.0"
hip = None


def __getattr__(name: str) -> str | None:
    if name != "cuda":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .runtime.cuda.inventory import cuda_version  # the runtime imports this module
    from .runtime.devices import gpu_count

    return cuda_version() if gpu_count() else None
