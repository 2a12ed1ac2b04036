"""Lets Hugging Face's `Trainer` take `torch_compile_backend="tcompile"`."""

from typing import Any

_NAME = "TCOMPILE"


def register(backends: Any) -> None:
    """Accelerate checks the name against an enum of PyTorch's own back ends. This adds a member."""
    if not hasattr(backends, _NAME):
        member: Any = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        setattr(backends, _NAME, member)
        backends._value2member_map_[_NAME] = member
