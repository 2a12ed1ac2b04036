"""Blocks in which the libraries' switches have other values."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..core.state import change_settings, shared, state


@contextmanager
def changed_settings(**changes: bool) -> Iterator[None]:
    before = {name: getattr(shared.settings, name) for name in changes}
    change_settings(**{name: bool(value) for name, value in changes.items()})
    try:
        yield
    finally:
        change_settings(**before)


@contextmanager
def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> Iterator[None]:
    """Choose attention's kernels for a block. Without `enable_cudnn`, they are generated.

    A graph has one value of each switch. So a block within a compiled function changes none, where
    it would else cut the graph at every layer.
    """
    chosen = {
        "flash_attention": enable_flash,
        "math_attention": enable_math,
        "efficient_attention": enable_mem_efficient,
        "cudnn_attention": enable_cudnn,
    }
    with changed_settings(**chosen if state.tape is None else {}):
        yield
