"""Control over `compile`, spelled as in `torch.compiler`."""

from .capture.compile import compile, disable, is_compiling, reset

__all__ = ["compile", "disable", "is_compiling", "reset"]
