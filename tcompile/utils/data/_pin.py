"""Moves a batch into page-locked memory, from which a GPU can fetch it while it computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._collate import is_sequence, like


def pinned(batch: Any) -> Any:
    """Calls `pin_memory()` on all that has it, and keeps the containers around them."""
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if isinstance(batch, Mapping):
        return like(batch, {key: pinned(value) for key, value in batch.items()})
    if isinstance(batch, tuple) and not hasattr(batch, "_fields"):
        return type(batch)(map(pinned, batch))
    return like(batch, [pinned(item) for item in batch]) if is_sequence(batch) else batch
