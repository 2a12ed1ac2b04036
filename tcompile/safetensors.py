"""Safetensors files, spelled as in `safetensors.torch`. They need the `safetensors` package."""

from .serialization._safetensors import load, load_file, save, save_file

__all__ = ["load", "load_file", "save", "save_file"]
